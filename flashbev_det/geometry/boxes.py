"""Boxes in three dimensions.

A model's box is nine numbers, (x, y, z, length, width, height, yaw, vx, vy). It is called "flat", because it
has no pitch and roll. z is its centre, and the length lies along the yaw, which turns anticlockwise from +x.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np

from flashbev_det.classes import Classes
from flashbev_det.geometry.frames import headings, rotate, transform, yaw_matrices

AnyRows = TypeVar("AnyRows", bound="Rows")

_OUTLINE = [(1, 1), (-1, 1), (-1, -1), (1, -1)]
_CORNERS = np.array([(x, y, z) for z in (1, -1) for x, y in _OUTLINE]) / 2


@dataclass(frozen=True)
class Rows:
    """A table of arrays with one row for each item. Indexing it selects the same rows of every array."""

    def __getitem__(self: AnyRows, rows: np.ndarray | slice) -> AnyRows:
        if not isinstance(rows, np.ndarray) or rows.ndim != 1:
            return replace(self, **{name: values[rows] for name, values in self._columns()})
        # On a million rows, `take` is several times faster than indexing, above all with a mask.
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        taken = {name: v[rows] if isinstance(v, Rows) else v.take(rows, 0) for name, v in self._columns()}
        return replace(self, **taken)

    def _columns(self) -> list[tuple[str, Any]]:
        return [(field.name, getattr(self, field.name)) for field in fields(self)]

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __add__(self: AnyRows, other: AnyRows) -> AnyRows:
        """The rows of both tables, in turn."""
        pairs = [(getattr(self, field.name), getattr(other, field.name)) for field in fields(self)]
        return type(self)(*[a + b if isinstance(a, Rows) else np.concatenate([a, b]) for a, b in pairs])


@dataclass(frozen=True)
class Cuboids(Rows):
    """Boxes with their full rotation, which a change of frame keeps."""

    centre: np.ndarray  # (M, 3)
    size: np.ndarray  # (M, 3): length, width, height
    axes: np.ndarray  # (M, 3, 3): unit columns along the length, width and height
    velocity: np.ndarray  # (M, 3) over the ground; NaN if unknown

    @staticmethod
    def from_flat(boxes: np.ndarray) -> "Cuboids":
        return Cuboids(
            boxes[:, :3], boxes[:, 3:6], yaw_matrices(boxes[:, 6]), np.pad(boxes[:, 7:], [(0, 0), (0, 1)])
        )

    def flat(self) -> np.ndarray:
        """(M, 9), without pitch and roll."""
        return np.column_stack([self.centre, self.size, headings(self.axes), self.velocity[:, :2]])

    def moved(self, a_from_b: np.ndarray) -> "Cuboids":
        """The boxes in frame a. `a_from_b` is (4, 4) or (M, 4, 4), and may scale evenly and mirror."""
        axes = a_from_b[..., :3, :3] @ self.axes
        scale = np.linalg.norm(axes, axis=1)
        centre, velocity = transform(a_from_b, self.centre), rotate(a_from_b, self.velocity)
        return Cuboids(centre, self.size * scale, axes / scale[:, None], velocity)

    def corners(self) -> np.ndarray:
        """(M, 8, 3): around the roof, then around the floor."""
        return self.centre[:, None] + (_CORNERS * self.size[:, None]) @ self.axes.swapaxes(1, 2)

    def contain(self, points: np.ndarray) -> np.ndarray:
        """(M, P): whether each of the (P, 3) points lies in or on each box."""
        local = (points - self.centre[:, None]) @ self.axes
        return (np.abs(local) <= self.size[:, None] / 2).all(-1)


@dataclass(frozen=True)
class WorldBoxes(Rows):
    """Annotations or detections of many samples, in the global frame."""

    sample: np.ndarray  # (M,) positions in a list of sample tokens
    cuboids: Cuboids
    label: np.ndarray  # (M,) in the classes' names; -1 for an annotation of no detection class
    attribute: np.ndarray  # (M,) in ATTRIBUTES
    score: np.ndarray  # (M,); 1 for annotations
    points: np.ndarray  # (M,) LiDAR and radar points inside; -1 if unknown


@dataclass(frozen=True)
class GroundTruth:
    """What detections on a split are scored against."""

    tokens: np.ndarray  # (S,) sample tokens
    global_from_ego: np.ndarray  # (S, 4, 4), at the LiDAR's time
    boxes: WorldBoxes  # by sample
    is_rack: np.ndarray  # (M,): which of the boxes are bicycle racks
    classes: Classes
