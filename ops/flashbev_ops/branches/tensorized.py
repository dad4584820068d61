"""Packed pointwise branches in plain PyTorch, which is also how they train."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_ops.branches.weights import BRANCH_NORM_EPS, BranchWeights, joined_outputs

Norm = Callable[[Tensor], Tensor]  # A batch norm in training, with the ReLU after it.


def pointwise_branches(
    rows: Tensor,
    weights: BranchWeights,
    widths: Sequence[int],
    selected: Tensor | None,
    norm: Norm | None = None,
) -> Tensor:
    """See `flashbev_ops.branches.pointwise_branches`. Training gives a `norm`, and selects no cells."""
    if selected is None:
        hidden = F.linear(rows, weights.hidden.flatten(0, 1))
    else:
        hidden = torch.einsum(
            "bgkc,ghc->bkgh", take_selected(rows[:, None], selected), weights.hidden
        ).flatten(2)
    groups, _, size = weights.output.shape
    if norm:
        # Tensor cores are far slower on a number of outputs that is no multiple of 8.
        last = F.pad(joined_outputs(weights.output, widths), (0, 0, 0, -sum(widths) % 8))
        normed = norm(hidden.flatten(0, 1)).view(*hidden.shape[:2], groups, last.shape[2])
        return torch.einsum("brgh,goh->bgro", normed, last)[..., : sum(widths)] + weights.bias[:, None]
    statistics = weights.mean, weights.variance, weights.scale, weights.shift
    normed = F.batch_norm(hidden.flatten(0, 1), *statistics, eps=BRANCH_NORM_EPS).relu_()
    branches = normed.view(*hidden.shape[:2], groups, len(widths), size).unbind(3)
    outputs = [
        torch.einsum("brgh,goh->bgro", branch, weight)
        for branch, weight in zip(branches, weights.output.split(list(widths), dim=1), strict=True)
    ]
    result = torch.cat(outputs, dim=-1) + weights.bias[:, None]
    return result if selected is None else result.where(selected[..., None] >= 0, 0.0)


def take_selected(values: Tensor, selected: Tensor) -> Tensor:
    """Gather (B, G, K, C) from `values` (B, G or 1, R, C) at the indices (B, G, K). Index -1 gives zeros."""
    if values.shape[2] == 0:  # A sum of nothing is zero, and still gives the weights a gradient.
        values = values.sum(2, keepdim=True)
    index = selected.clamp(min=0).long()[..., None].expand(-1, -1, -1, values.shape[-1])
    return values.expand(-1, selected.shape[1], -1, -1).gather(2, index).where(selected[..., None] >= 0, 0.0)
