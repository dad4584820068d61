"""What the camera model takes and gives.

Its grid lies in the ego frame at the keyframe's LiDAR time: x forward, y left, z up. In training,
"ego" is that frame after augmentation. These are named tuples because data loaders pin them, and
Lightning moves them, as they are.
"""

from typing import NamedTuple

from torch import Tensor


class Labels(NamedTuple):
    boxes: Tensor  # (B, M, 9) float32 flat boxes; an unknown velocity is NaN
    classes: Tensor  # (B, M) int64; -1 is padding
    vehicle: Tensor  # (B, X, Y) bool
    valid: Tensor  # (B, X, Y) bool: false under vehicles that are less than 40% visible


class CameraBatch(NamedTuple):
    images: Tensor  # (B, N, 3, H, W) uint8, RGB
    image_from_ego: Tensor  # (B, N, 3, 4) float32: metres to homogeneous pixels, centres at integers
    samples: Tensor  # (B,) int64: positions in the split
    labels: Labels


class Detections(NamedTuple):
    """Each class group's boxes in turn, best first, with unused places in between."""

    boxes: Tensor  # (B, K, 9) float32 flat boxes
    scores: Tensor  # (B, K) float32; 0 in unused places
    classes: Tensor  # (B, K) int32; -1 in unused places


class Prediction(NamedTuple):
    detections: Detections
    vehicle_logits: Tensor  # (B, X, Y)
    active: Tensor  # (B, X, Y) bool: the cells that the sparse head looked at
