"""Untrained models made to find a crowd of boxes, and the check that two forms find the same one."""

import torch
from torch import Tensor, nn

from flashbev_det.core.batch import Detections, Frame
from flashbev_det.models.heads.center import CenterHead
from flashbev_det.models.layers import MaskedBatchNorm
from flashbev_det.models.ops import Ops

_SURVIVORS = (250, 120, 60, 150, 80, 220)  # Of the threshold, in each group.


def fit_norms(model: nn.Module, frame: Frame) -> None:
    """Leaves `model` in evaluation mode, with the statistics of `frame`."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm1d | MaskedBatchNorm):
            module.momentum = 1.0
    model.train()(frame, Ops())
    model.eval()


def make_busy(head: CenterHead, rows: Tensor) -> None:
    """Move an untrained head's biases until it finds car-sized boxes, as many as in a crowded frame."""
    logits = head.heat.infer(rows, None, "tensorized")[0, 0].split(head.group_sizes, dim=-1)
    biases, cutoff = (
        head.heat.bias.data[0].split(head.group_sizes),
        torch.tensor(head.score_threshold).logit(),
    )
    for group, bias, survivors in zip(logits, biases, _SURVIVORS, strict=True):
        bias += cutoff - group.flatten().topk(survivors + 1).values[-2:].mean()
    head.box.bias.data[:, 3:7] = torch.tensor([1.5, 0.7, 0.5, 1.0])


def box_difference(a: Detections, b: Detections) -> float:
    """How far one sample's boxes are from their best matches. Boxes of nearly equal score may swap.

    Unlike `deploy.compare`, it lets no box go without a match.
    """
    first, second = [torch.cat([d.boxes, d.scores[..., None], d.classes[..., None]], -1)[0] for d in (a, b)]
    distances = (first[:, None] - second).abs().amax(-1)
    return max(distances.amin(0).max().item(), distances.amin(1).max().item())
