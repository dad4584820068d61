"""Losses, from logits and in float32 whatever the network's precision."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_VEHICLE_POSITIVE_WEIGHT = 2.13  # SimpleBEV's.
_VELOCITY_WEIGHT = 0.2  # One frame hardly shows speed, so its error must not drown the others.


class Losses(NamedTuple):
    """Weighted scalars, whose sum is trained."""

    vehicle: Tensor
    foreground: Tensor
    heat: Tensor
    box: Tensor


def focal_loss(logits: Tensor, heat: Tensor) -> Tensor:
    """CornerNet's loss on a heat map, divided by the number of peaks."""
    logits, peak = logits.float(), heat == 1
    score = logits.sigmoid()
    on_peak = (1 - score) ** 2 * F.logsigmoid(logits)
    elsewhere = (1 - heat) ** 4 * score**2 * F.logsigmoid(-logits)
    return -torch.where(peak, on_peak, elsewhere).sum() / peak.sum().clamp(min=1)


def box_loss(codes: Tensor, targets: Tensor, used: Tensor) -> Tensor:
    """The absolute error of codes (B, M, 10) for each `used` box. Unknown (NaN) targets cost nothing."""
    known = used[..., None] & ~targets.isnan()
    error = (codes.float() - targets.where(known, 0.0)).abs().where(known, 0.0)
    return (error[..., :8].sum() + _VELOCITY_WEIGHT * error[..., 8:].sum()) / used.sum().clamp(min=1)


def vehicle_loss(logits: Tensor, vehicle: Tensor, valid: Tensor) -> Tensor:
    """Binary cross-entropy, as a mean over the valid cells."""
    logits = logits.float()
    loss = -torch.where(vehicle, _VEHICLE_POSITIVE_WEIGHT * F.logsigmoid(logits), F.logsigmoid(-logits))
    return loss.where(valid, 0.0).sum() / valid.sum().clamp(min=1)
