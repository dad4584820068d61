"""These types are what a model takes and gives, all in the grid's frame, which `model.frame` chooses.

These are named tuples, because data loaders, Lightning and torch's compilers all handle those as they are.
Later releases may add fields, so read them by name.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Tree = TypeVar("Tree")
Tensors = dict[str, Tensor]

DEPTH_OUTPUT = "camera_depth"  # In `Prediction.outputs`: (B, N, h, w) metres along each camera's axis.


class Jpegs(NamedTuple):
    """These images are on their way from the data workers to a GPU, which decodes them for the model."""

    files: Tensor  # (B, L) uint8: one after another
    lengths: Tensor  # (B, N) int64; 0 for an image that is already decoded
    source_from_image: Tensor  # (B, N, 2, 3) float32: from the encoder's pixels to the file's
    colours: Tensor  # (B, N, 3, 4) float32: from (red, green, blue, 1) to the augmented colour


class Cameras(NamedTuple):
    """The N cameras of a frame come as their images and their projections."""

    images: Tensor  # (B, N, 3, H, W) uint8, RGB
    image_from_grid: Tensor  # (B, N, 3, 4) float32: metres to homogeneous pixels, with centres at integers
    mirrored: Tensor | None = None  # (B, N) bool: in training, the images that the encoder is to see mirrored
    jpegs: Jpegs | None = None  # Only within a data loader. `images` then holds just the decoded ones.


class Motion(NamedTuple):
    """The motion places a frame against the one before it."""

    previous_from_grid: Tensor  # (B, 4, 4) float32: from this frame's grid to that one's
    seconds: Tensor  # (B,) float32: the time between them; 0 if there is no frame before


class Memory(NamedTuple):
    """A memory holds the BEV maps of the last K frames, newest first. An empty one is all zeros."""

    maps: Tensor  # (B, K, C, X, Y) float32, each on its own frame's grid
    map_from_grid: Tensor  # (B, K, 4, 4): from the newest frame's grid to each map's; zeros in an unused slot
    ages: Tensor  # (B, K): seconds before the newest frame


class Frame(NamedTuple):
    """A frame is all that a model may see of one moment. A sensor that no branch reads is None.

    A sensor that has failed is there, but empty: it has no points, or cameras whose matrices are zeros.
    """

    cameras: Cameras | None = None
    lidar: Tensor | None = None  # (B, P, 5) float32: x, y, z, intensity and age in seconds; NaN is padding
    flipped: Tensor | None = None  # (B, 2) bool: in training, whether the sensors are mirrored along x and y
    motion: Motion | None = None  # For a temporal model.
    memory: Memory | None = None  # What the frame before gave.
    past: tuple["Frame", ...] = ()  # Earlier frames, oldest first, which take the place of a memory.
    radar: Tensor | None = None  # (B, P, 19) float32, in the columns of `geometry.radar`; NaN is padding

    def to(self, device: torch.device | str) -> "Frame":
        return map_tensors(lambda tensor: tensor.to(device), self)


class Batch(NamedTuple):
    """A batch is the input of a training or validation step, with its targets."""

    frame: Frame
    samples: Tensor  # (B,) int64: each sample's position in its split
    targets: dict[str, Tensors]  # What each task's `targets` gave, by the task's name.

    def to(self, device: torch.device | str) -> "Batch":
        return map_tensors(lambda tensor: tensor.to(device), self)


class Carried(NamedTuple):
    """A training step on clips leaves this for the next one."""

    samples: Tensor  # (B,) int64: those that the memory ends with
    memory: Memory


class Detections(NamedTuple):
    """A sample's boxes lie in K slots, of which some are unused. A class group's come best first."""

    boxes: Tensor  # (B, K, 9) float32: x, y, z, length, width, height, yaw, vx, vy
    scores: Tensor  # (B, K) float32; 0 in an unused slot
    classes: Tensor  # (B, K) int32; -1 in an unused slot


class Prediction(NamedTuple):
    """A task fills in the fields that are its own, and the model merges those of all its tasks."""

    detections: Detections | None = None
    masks: Tensors = {}  # Logits (B, X, Y), by class name.  # noqa: RUF012
    active: Tensor | None = None  # (B, X, Y) bool: the cells in which the head looked for boxes
    outputs: Tensors = {}  # Anything else (B, ...), by a name that the task chooses.  # noqa: RUF012
    memory: Memory | None = None  # A temporal model's, for the next frame.


def motion_between(previous_from_grid: np.ndarray, seconds: float) -> Motion:
    """Make the motion of one frame, without the batch axis."""
    return Motion(torch.tensor(previous_from_grid).float(), torch.tensor(float(seconds)))


def map_tensors(change: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Copy any of the types above, with `change` applied to each tensor."""
    return tree_map_only(Tensor, change, tree)


def as_array(tensor: Tensor) -> np.ndarray:
    """Copy to NumPy, with half precision as float32: NumPy has no bfloat16, and float16 sums overflow."""
    return (tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor).cpu().numpy()
