"""The losses take logits, and are computed in float32 whatever the network's precision."""

from collections.abc import Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

_POSITIVE_WEIGHT = 2.13  # SimpleBEV counts a mask's cell this many times more than an empty one.
_BESIDE = 0.001  # The heat at the edge of an object's Gaussian.
CODE_WEIGHTS = (1.0,) * 8 + (0.2, 0.2)  # One frame hardly shows speed, so it must not drown the rest.


def check_weights(**weights: object) -> None:
    """Refuse a loss weight that is not a number from 0, and name it by its keyword."""
    for name, weight in weights.items():
        if not (isinstance(weight, int | float) and weight >= 0):
            raise ValueError(f"{name} must be a number from 0, not {weight}")


def focal_loss(logits: Tensor, heat: Tensor, labelled: Tensor | None = None) -> Tensor:
    """Compute CornerNet's loss on a heat map, divided by the number of peaks."""
    return focal_terms(logits, heat, labelled).sum() / (heat == 1).sum().clamp(min=1)


def focal_terms(logits: Tensor, heat: Tensor, labelled: Tensor | None) -> Tensor:
    """Compute each cell's part of `focal_loss`. An unlabelled cell counts only beside a known object."""
    logits = logits.float()
    score = logits.sigmoid()
    on_peak = (1 - score) ** 2 * F.logsigmoid(logits)
    elsewhere = (1 - heat) ** 4 * score**2 * F.logsigmoid(-logits)
    terms = -torch.where(heat == 1, on_peak, elsewhere)
    return terms if labelled is None else terms.where(labelled | (heat > _BESIDE), 0.0)


def box_loss(
    codes: Tensor,
    targets: Tensor,
    used: Tensor,
    weights: Sequence[float] = CODE_WEIGHTS,
    velocity_beta: float = 0.0,
) -> Tensor:
    """Average the absolute error of codes (B, M, 10) over the `used` boxes. NaN targets cost nothing.

    A velocity's error is squared below `velocity_beta` m/s, as in the smooth L1 loss. Most objects stand
    still, and under the absolute error their pull towards zero can silence the velocity branch for good.
    """
    known = used[..., None] & ~targets.isnan()
    error = (codes.float() - targets.where(known, 0.0)).abs().where(known, 0.0)
    if velocity_beta:
        others, velocity = error.split([8, 2], -1)
        smooth = F.smooth_l1_loss(velocity, torch.zeros_like(velocity), reduction="none", beta=velocity_beta)
        error = torch.cat([others, smooth], -1)
    # The weights are filled in on the device, since a CUDA graph cannot hold a copy from the host.
    runs = [error.new_full((len(list(equal)),), weight) for weight, equal in groupby(weights)]
    weighted = error.sum((0, 1)) * torch.cat(runs)
    return weighted.sum() / used.sum().clamp(min=1)


def mask_loss(logits: Tensor, mask: Tensor, valid: Tensor) -> Tensor:
    """Average the binary cross-entropy over the valid cells."""
    logits = logits.float()
    loss = -torch.where(mask, _POSITIVE_WEIGHT * F.logsigmoid(logits), F.logsigmoid(-logits))
    return _mean_over(loss, valid)


def centre_loss(logits: Tensor, centre: Tensor) -> Tensor:
    """Average the squared error, with the cells near a centre weighing as much as all others."""
    error = (logits.float().sigmoid() - centre).square()
    return (_mean_over(error, centre > 0.5) + _mean_over(error, centre < 0.5)) / 2


def offset_loss(offsets: Tensor, targets: Tensor, used: Tensor) -> Tensor:
    """Average the absolute error of the offsets (B, 2, X, Y) over the `used` cells."""
    return _mean_over((offsets.float() - targets).abs().sum(1), used)


def _mean_over(values: Tensor, cells: Tensor) -> Tensor:
    return values.where(cells, 0.0).sum() / cells.sum().clamp(min=1)
