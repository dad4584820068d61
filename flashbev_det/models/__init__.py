"""The camera model's parts: plain modules that configs and checkpoints name by these paths."""

from flashbev_det.models.camera import CameraDetector
from flashbev_det.models.decoder import BEVDecoder
from flashbev_det.models.encoder import ImageEncoder
from flashbev_det.models.heads import DenseHead, SparseHead
from flashbev_det.models.view import SamplingView

__all__ = ["BEVDecoder", "CameraDetector", "DenseHead", "ImageEncoder", "SamplingView", "SparseHead"]
