"""The networks that branches and tasks are made of. Configs and checkpoints name them by these paths."""

from importlib import import_module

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
RELEASED = ("BEVDecoder", "CameraDetector", "CameraSegmenter", "LidarDetector")


def __getattr__(name: str) -> object:
    """The classes of release 0.1 are built from the layers above this one, so they load on first use."""
    if name not in RELEASED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("flashbev_det.parts.compat"), name)
