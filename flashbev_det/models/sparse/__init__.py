"""The sparse convolutions run by our kernels, by spconv, or in plain PyTorch, on the same weights."""

from flashbev_det.models.sparse.layers import SubmanifoldConv, SwitchableConv, own_backend
from flashbev_ops import Sites

__all__ = ["Sites", "SubmanifoldConv", "SwitchableConv", "own_backend"]
