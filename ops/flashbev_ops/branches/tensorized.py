"""Packed pointwise branches in plain PyTorch, which is also how they train."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_ops.branches.weights import EPS, BranchWeights


def pointwise_branches(
    rows: Tensor, weights: BranchWeights, widths: Sequence[int], listed: Tensor | None, training: bool = False
) -> Tensor:
    """See `flashbev_ops.branches.pointwise_branches`. In `training` the norm takes the batch's statistics."""
    if listed is None:
        hidden = F.linear(rows, weights.hidden.flatten(0, 1))
    else:
        hidden = torch.einsum("bgkc,ghc->bkgh", take_listed(rows[:, None], listed), weights.hidden).flatten(2)
    normed = F.batch_norm(
        hidden.flatten(0, 1), weights.mean, weights.variance, weights.scale, weights.shift, training, eps=EPS
    )
    groups, _, size = weights.output.shape
    branches = normed.relu_().view(*hidden.shape[:2], groups, len(widths), size).unbind(3)
    outputs = [
        torch.einsum("brgh,goh->bgro", branch, weight)
        for branch, weight in zip(branches, weights.output.split(list(widths), dim=1), strict=True)
    ]
    result = torch.cat(outputs, dim=-1) + weights.bias[:, None]
    return result if listed is None else result.where(listed[..., None] >= 0, 0.0)


def take_listed(values: Tensor, listed: Tensor) -> Tensor:
    """Rows (B, G, K) of (B, G or 1, R, C) as (B, G, K, C), and zeros for row -1."""
    if values.shape[2] == 0:  # A sum of nothing is zero, and still gives the weights a gradient.
        values = values.sum(2, keepdim=True)
    index = listed.clamp(min=0).long()[..., None].expand(-1, -1, -1, values.shape[-1])
    return values.expand(-1, listed.shape[1], -1, -1).gather(2, index).where(listed[..., None] >= 0, 0.0)
