"""Fused ops for bird's-eye-view perception. They depend on torch and Triton only.

The names below are the public interface; the submodules are internal.
"""

from flashbev_ops.attention import spatial_cross_attention
from flashbev_ops.grid import BEVGrid
from flashbev_ops.nms import rotated_iou, rotated_nms
from flashbev_ops.view import view_transform

__all__ = ["BEVGrid", "rotated_iou", "rotated_nms", "spatial_cross_attention", "view_transform"]
