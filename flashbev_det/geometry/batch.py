"""What the models take and give.

Each model's grid has its own frame, called "ego" throughout, and in training moved by augmentation:

- `CameraBatch`: the ego frame at the keyframe's LiDAR time; x forward, y left, z up.
- `SimpleBEVBatch`: a reference camera's frame, as x forward, y right, z down.
- `LidarBatch`: the keyframe's LiDAR frame.

These are named tuples because data loaders pin them, and Lightning moves them, as they are.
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

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.images, self.image_from_ego


class MaskLabels(NamedTuple):
    vehicle: Tensor  # As in `Labels`, and so is the next.
    valid: Tensor
    centre: Tensor  # (B, X, Y) float32: a Gaussian about each vehicle's centre
    offset: Tensor  # (B, 2, X, Y) float32: twice the cells from its vehicle's centre, along y and then x


class SimpleBEVBatch(NamedTuple):
    images: Tensor  # As in `CameraBatch`, and so are the next two.
    image_from_ego: Tensor
    samples: Tensor
    labels: MaskLabels
    mirrored: Tensor  # (B, N) bool: the images that the encoder is to see mirrored
    flipped: Tensor  # (B, 2) bool: whether the decoder is to see x, and y, reversed

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.images, self.image_from_ego


class BoxLabels(NamedTuple):
    boxes: Tensor  # As in `Labels`, and so is the next.
    classes: Tensor


class LidarBatch(NamedTuple):
    points: Tensor  # (B, P, 5) float32: x, y, z, intensity, and seconds before the keyframe; NaN is padding
    samples: Tensor  # As in `CameraBatch`.
    labels: BoxLabels

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.points,)


Batch = CameraBatch | SimpleBEVBatch | LidarBatch


class Detections(NamedTuple):
    """Each class group's boxes in turn, best first, with unused places in between."""

    boxes: Tensor  # (B, K, 9) float32 flat boxes
    scores: Tensor  # (B, K) float32; 0 in unused places
    classes: Tensor  # (B, K) int32; -1 in unused places


class Prediction(NamedTuple):
    """None stands for what a model does not give."""

    detections: Detections | None = None
    vehicle_logits: Tensor | None = None  # (B, X, Y)
    active: Tensor | None = None  # (B, X, Y) bool: the cells that the camera model's head looked at
