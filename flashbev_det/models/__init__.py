"""Branches and tasks are made of these networks. Configs and checkpoints name them by these paths."""

from flashbev_det.models.camera.attention import CrossAttentionView
from flashbev_det.models.camera.depth import DepthNet
from flashbev_det.models.camera.encoder import ImageEncoder
from flashbev_det.models.camera.view import SamplingView
from flashbev_det.models.heads import DenseHead, IoUObjective, SparseHead, VoxelHead
from flashbev_det.models.sparse.backbone import VoxelBackbone, Voxelizer

__all__ = [
    "CrossAttentionView",
    "DenseHead",
    "DepthNet",
    "ImageEncoder",
    "IoUObjective",
    "SamplingView",
    "SparseHead",
    "VoxelBackbone",
    "VoxelHead",
    "Voxelizer",
]
