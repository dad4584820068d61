"""Sparse convolution, by spconv or by its PyTorch twin. Weights are the same for both."""

from flashbev_det.models.sparse.engine import uses_spconv
from flashbev_det.models.sparse.layers import RowNorm, SparseConv, SubmanifoldConv
from flashbev_det.models.sparse.sites import Sites

__all__ = ["RowNorm", "Sites", "SparseConv", "SubmanifoldConv", "uses_spconv"]
