"""The models and their parts: plain modules that configs and checkpoints name by these paths."""

from flashbev_det.models.attention import CrossAttentionView
from flashbev_det.models.backbone import VoxelBackbone
from flashbev_det.models.camera import CameraDetector
from flashbev_det.models.decoder import BEVDecoder
from flashbev_det.models.encoder import ImageEncoder
from flashbev_det.models.heads import DenseHead, SparseHead, VoxelHead
from flashbev_det.models.lidar import LidarDetector
from flashbev_det.models.segmenter import CameraSegmenter
from flashbev_det.models.view import SamplingView
from flashbev_det.models.voxels import Voxelizer

Model = CameraDetector | CameraSegmenter | LidarDetector

__all__ = [
    "BEVDecoder",
    "CameraDetector",
    "CameraSegmenter",
    "CrossAttentionView",
    "DenseHead",
    "ImageEncoder",
    "LidarDetector",
    "SamplingView",
    "SparseHead",
    "VoxelBackbone",
    "VoxelHead",
    "Voxelizer",
]
