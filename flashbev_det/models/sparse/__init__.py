"""The sparse convolutions run by our kernels, by spconv, or in plain PyTorch, on the same weights."""

from flashbev_det.models.sparse.layers import SparseConv, SubmanifoldConv, own_backend
from flashbev_ops import Sites

__all__ = ["Sites", "SparseConv", "SubmanifoldConv", "own_backend"]
