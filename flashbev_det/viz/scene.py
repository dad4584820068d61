"""A scene is what one picture shows. All of it is in one frame, with x forward, y left and z up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.lens import Lens
from flashbev_det.core.geometry.region import Coverage

Tag = int | str  # What is written beside a box: its object's identity, or a remark.


@dataclass(frozen=True)
class View:
    name: str
    image: np.ndarray  # (H, W, 3) uint8 RGB
    image_from_ego: np.ndarray  # (3, 4), as if there were no lens
    lens: Lens | None = None
    intrinsic: np.ndarray | None = None  # (3, 3): the one in `image_from_ego`. A lens needs it.


@dataclass(frozen=True)
class Objects:
    cuboids: Cuboids
    labels: np.ndarray  # (M,) in the scene's classes
    tags: Sequence[Tag | None] = ()  # One for each box, or none at all.
    scores: Sequence[float] = ()  # Likewise.


@dataclass(frozen=True)
class Raster:
    values: np.ndarray  # (X, Y) from 0 to 1
    ego_from_cell: np.ndarray  # (2, 3), with the cells' centres at integers


@dataclass(frozen=True)
class ClassMap:
    """A class map gives each voxel one class. With a single layer of voxels, it lies flat on the ground."""

    name: str  # Such as "occupancy".
    kind: str  # "predicted" or "labelled".
    classes: np.ndarray  # (X, Y, Z): positions in `key`. A voxel with any higher number is empty.
    key: Mapping[str, tuple[int, int, int]]  # Each class's colour.
    ego_from_voxel: np.ndarray  # (4, 4), with the voxels' centres at integers

    @property
    def colours(self) -> np.ndarray:
        """These are the RGBA colours (X, Y, Z, 4) in uint8. An empty voxel's are zeros."""
        palette = [*((*colour, 255) for colour in self.key.values()), (0, 0, 0, 0)]
        return np.array(palette, np.uint8).take(self.classes, axis=0, mode="clip")


@dataclass(frozen=True)
class Moment:
    """A moment says when and where a frame of a log was recorded."""

    log: str  # The name of the dataset's scene.
    seconds: float
    global_from_ego: np.ndarray  # (4, 4)


@dataclass(frozen=True)
class Scene:
    title: str
    classes: tuple[str, ...]
    radius: float = 50.0  # Metres from the origin to the edge of the views from above.
    views: list[View] = field(default_factory=list)
    points: np.ndarray | None = None  # (P, 3+)
    predicted: Objects | None = None
    labelled: Objects | None = None
    predicted_masks: dict[str, Raster] = field(default_factory=dict)  # By class.
    labelled_masks: dict[str, Raster] = field(default_factory=dict)  # By class.
    heat: Raster | None = None
    radar: np.ndarray | None = None  # (P, 19), in the columns of `geometry.radar`
    depth: np.ndarray | None = None  # (N, h, w) metres, for the images as the model got them
    coverage: Coverage | None = None  # Where objects are labelled; None stands for everywhere.
    moment: Moment | None = None
    class_maps: Sequence[ClassMap] = ()

    @property
    def has_plan(self) -> bool:
        """Say whether it gets the view from above with the boxes and the points."""
        return bool(self.predicted or self.labelled) or self.radar is not None
