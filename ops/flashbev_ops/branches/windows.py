"""Packed branches of two 3 x 3 convolutions run on a whole map, or only around selected cells."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_ops.branches.tensorized import Norm
from flashbev_ops.branches.weights import BRANCH_NORM_EPS, BranchWeights, joined_outputs


def window_branches(
    maps: Tensor,
    weights: BranchWeights,
    widths: Sequence[int],
    selected: Tensor | None,
    norm: Norm | None = None,
) -> Tensor:
    """Evaluate G groups of branches.

    Args:
        maps: (B, C, X, Y).
        weights: With kernels for matrices: `hidden` is (G * n * H, C, 3, 3), and `output` (G * O, H, 3, 3).
        widths: The outputs of each of a group's n branches; O in all.
        selected: (B, G, K): the cells, as x * Y + y, that each group is wanted at, or -1. None for all.
        norm: In training, the batch norm that replaces the running statistics. It needs all cells.

    Returns:
        (B, G, K, O), zero at -1; or (B, G, X * Y, O) for all cells.
    """
    groups, outputs = weights.bias.shape
    if selected is None:
        hidden = _activate(F.conv2d(maps, weights.hidden, padding=1), weights, norm)
        result = F.conv2d(hidden, _joined(weights, widths), weights.bias.flatten(), padding=1, groups=groups)
        return result.flatten(2).unflatten(1, (groups, outputs)).mT

    windows, inside = _windows(maps, selected)
    hidden = _activate(F.conv2d(windows, weights.hidden, groups=groups), weights, None)
    # One product for each tap reads the hidden values as they lie, and leaves little to mask.
    kernels = _joined(weights, widths).unflatten(0, (groups, outputs))
    taps = torch.einsum("nghxy,gohxy->xygno", hidden.unflatten(1, (groups, -1)), kernels)
    # Off the map, the second convolution reads its own padding, not the first one's answer to zeros.
    result = taps.where(inside[..., None], 0.0).sum((0, 1)) + weights.bias[:, None]
    result = result.unflatten(1, (len(selected), selected.shape[2])).transpose(0, 1)
    return result.where(selected[..., None] >= 0, 0.0)


def _activate(hidden: Tensor, weights: BranchWeights, norm: Norm | None) -> Tensor:
    if norm:
        return norm(hidden)
    statistics = weights.mean, weights.variance
    # cuDNN's channels-last float32 kernel is several times slower than PyTorch's own.
    normed, *_ = torch.native_batch_norm(
        hidden, weights.scale, weights.shift, *statistics, False, 0.0, BRANCH_NORM_EPS
    )
    return normed.relu_()


def _joined(weights: BranchWeights, widths: Sequence[int]) -> Tensor:
    """Join each group's last kernels into one, (G * O, n * H, 3, 3), with zeros between the branches."""
    return joined_outputs(weights.output.unflatten(0, weights.bias.shape), widths).flatten(0, 1)


def _windows(maps: Tensor, selected: Tensor) -> tuple[Tensor, Tensor]:
    """Return the 5 x 5 cells around each selected one (B * K, G * C, 5, 5), channels-last, and which of the
    middle 3 x 3 are on the map (3, 3, G, B * K).
    """
    batch, _, X, Y = maps.shape
    cells = selected.clamp(min=0).mT[:, :, None, None].long()  # (B, K, 1, 1, G)
    step = torch.arange(5, device=maps.device)
    x, y = cells // Y + step[:, None, None], cells % Y + step[:, None]  # On the map with a border of 2.
    sample = torch.arange(batch, device=maps.device)[:, None, None, None, None]
    windows = F.pad(maps.permute(0, 2, 3, 1), (0, 0, 2, 2, 2, 2))[sample, x, y]
    inside = ((x >= 2) & (x < X + 2)) & ((y >= 2) & (y < Y + 2))
    return (
        windows.flatten(4).flatten(0, 1).permute(0, 3, 1, 2),
        inside[:, :, 1:4, 1:4].flatten(0, 1).movedim(0, -1),
    )
