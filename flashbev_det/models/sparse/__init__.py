"""Sparse convolution, by spconv or in plain PyTorch. Weights are the same for both."""

from flashbev_det.models.sparse.engine import uses_spconv
from flashbev_det.models.sparse.layers import SparseConv, SubmanifoldConv
from flashbev_det.models.sparse.sites import Sites

__all__ = ["Sites", "SparseConv", "SubmanifoldConv", "uses_spconv"]
