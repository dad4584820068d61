"""This op evaluates many two-layer branches of a head at once, on all cells or only on selected ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flashbev_ops.backend import HAS_TRITON, Backend, uses_kernels
from flashbev_ops.branches import tensorized
from flashbev_ops.branches.tensorized import Norm
from flashbev_ops.branches.weights import BranchWeights
from flashbev_ops.branches.windows import window_branches

if HAS_TRITON:
    from flashbev_ops.branches import fused


def train_branches(
    features: Tensor, weights: BranchWeights, widths: Sequence[int], norm: Norm | None
) -> Tensor:
    """Evaluate the branches on all cells in plain PyTorch, with a gradient, and return (B, G, R, O).

    The arguments are those of `infer_branches`. A `norm` replaces the running statistics.
    """
    form = window_branches if features.ndim == 4 else tensorized.pointwise_branches
    return form(features, weights, widths, None, norm)


def infer_branches(
    features: Tensor, weights: BranchWeights, widths: Sequence[int], selected: Tensor | None, backend: Backend
) -> Tensor:
    """Evaluate the branches without a gradient, on all cells or on the `selected` ones.

    On rows (B, R, C) the layers are pointwise; see `pointwise_branches`. On a map (B, C, X, Y) they are 3 x 3
    convolutions, which are cuDNN's with either backend; see `window_branches`.
    """
    if features.ndim == 3:
        return pointwise_branches(features, weights, widths, selected, backend)
    with torch.no_grad():
        return window_branches(features, weights, widths, selected).float()


def pointwise_branches(
    rows: Tensor, weights: BranchWeights, widths: Sequence[int], selected: Tensor | None, backend: Backend
) -> Tensor:
    """Evaluate the branches with batch norm's running statistics, without a gradient.

    The kernel folds batch norm in as it runs, so there is no copy of the weights to go stale. It has float32
    accuracy (three-pass TF32), and a cell's result is bit-identical with and without `selected`.

    Args:
        rows: (B, R, C), the feature vectors of R cells.
        weights: The weights of G groups of branches.
        widths: The number of outputs of each branch in a group. They add up to O.
        selected: (B, G, K) int32 indices of the cells to evaluate for each group, padded with -1; or None.

    Returns:
        (B, G, K, O) float32, zero where the index is -1; or (B, G, R, O) for all cells if `selected` is None.
    """
    if torch.is_grad_enabled():
        rows = rows.detach()
        weights = BranchWeights(*[tensor.detach() for tensor in weights])
    if uses_kernels(backend, rows.device):
        return fused.pointwise_branches(rows, list(weights), list(widths), selected)
    return tensorized.pointwise_branches(rows, weights, widths, selected).float()
