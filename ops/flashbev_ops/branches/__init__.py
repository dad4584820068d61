"""Many two-layer pointwise branches at once, on all rows or on listed ones."""

from collections.abc import Sequence

from torch import Tensor

from flashbev_ops.backend import HAS_TRITON, Backend, uses_kernels
from flashbev_ops.branches import tensorized
from flashbev_ops.branches.weights import BranchWeights

if HAS_TRITON:
    from flashbev_ops.branches import fused

__all__ = ["BranchWeights", "pointwise_branches"]


def pointwise_branches(
    rows: Tensor, weights: BranchWeights, widths: Sequence[int], listed: Tensor | None, backend: Backend
) -> Tensor:
    """Evaluate the branches with the norm's running statistics, without a gradient.

    The kernel folds the norm in as it runs, so there is no copy of the weights to go stale. It has
    float32 accuracy (three-pass TF32), and gives a row the same bits whether it is listed or not.

    Args:
        rows: (B, R, C).
        weights: Of G groups.
        widths: The outputs of each of a group's branches; O in all.
        listed: (B, G, K) int32: the rows that each group is wanted at, or -1. None for all rows.
        backend: "fused" or "tensorized".

    Returns:
        (B, G, K, O) float32, zero at -1; or (B, G, R, O) for all rows.
    """
    rows, weights = rows.detach(), BranchWeights(*[tensor.detach() for tensor in weights])
    if uses_kernels(backend, rows.device):
        return fused.pointwise_branches(rows, list(weights), list(widths), listed)
    return tensorized.pointwise_branches(rows, weights, widths, listed).float()
