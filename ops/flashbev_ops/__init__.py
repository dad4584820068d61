"""This package holds fused ops for bird's-eye-view perception. They depend on torch and Triton only.

The names below and those of `flashbev_ops.lowlevel` are the public interface. Other submodules are internal.
"""

from flashbev_ops.attention import spatial_cross_attention
from flashbev_ops.backend import Backend
from flashbev_ops.grid import BEVGrid
from flashbev_ops.nms import rotated_iou, rotated_nms
from flashbev_ops.sparse import Sites, SparseConv, sparse_conv
from flashbev_ops.view import Height, view_transform

__all__ = [
    "BEVGrid",
    "Backend",
    "Height",
    "Sites",
    "SparseConv",
    "rotated_iou",
    "rotated_nms",
    "sparse_conv",
    "spatial_cross_attention",
    "view_transform",
]
