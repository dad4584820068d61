"""Boxes are held with their full rotation, and flattened for a model.

A model's box is nine numbers, (x, y, z, length, width, height, yaw, vx, vy). It is called "flat", because it
has no pitch and roll. z is its centre, and the length lies along the yaw, which turns anticlockwise from +x.
"""

from dataclasses import dataclass

import numpy as np

from flashbev_det.core.classes import Classes
from flashbev_det.core.geometry.frames import headings, rotate, transform, yaw_matrices
from flashbev_det.core.geometry.region import Coverage
from flashbev_det.core.geometry.rows import Rows

_OUTLINE = [(1, 1), (-1, 1), (-1, -1), (1, -1)]
_CORNERS = np.array([(x, y, z) for z in (1, -1) for x, y in _OUTLINE]) / 2
_NEAR = 0.1  # Metres. What is nearer to the camera's plane, or behind it, is cut off a box.


@dataclass(frozen=True)
class Cuboids(Rows):
    """Cuboids are M boxes with their full rotation, which a change of frame keeps."""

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
        """Give the boxes as (M, 9), without pitch and roll."""
        return np.column_stack([self.centre, self.size, headings(self.axes), self.velocity[:, :2]])

    def moved(self, a_from_b: np.ndarray) -> "Cuboids":
        """Move the boxes into frame a. `a_from_b` is (4, 4) or (M, 4, 4), and may scale evenly and mirror."""
        axes = a_from_b[..., :3, :3] @ self.axes
        scale = np.linalg.norm(axes, axis=1)
        centre = transform(a_from_b, self.centre)
        velocity = rotate(a_from_b, self.velocity)
        return Cuboids(centre, self.size * scale, axes / scale[:, None], velocity)

    def corners(self) -> np.ndarray:
        """Give the corners (M, 8, 3), first around the roof, and then around the floor."""
        return self.centre[:, None] + (_CORNERS * self.size[:, None]) @ self.axes.swapaxes(1, 2)

    def contain(self, points: np.ndarray) -> np.ndarray:
        """Tell (M, P) whether each of the points (P, 3) lies in or on each box."""
        local = (points - self.centre[:, None]) @ self.axes
        return (np.abs(local) <= self.size[:, None] / 2).all(-1)


@dataclass(frozen=True)
class WorldBoxes(Rows):
    """These are annotations or detections of many samples, in the global frame."""

    sample: np.ndarray  # (M,) positions in a list of sample tokens
    cuboids: Cuboids
    label: np.ndarray  # (M,) in the classes' names; -1 for an annotation of no detection class
    attribute: np.ndarray  # (M,) in ATTRIBUTES
    score: np.ndarray  # (M,); 1 for annotations
    points: np.ndarray  # (M,) LiDAR and radar points inside; -1 if unknown


@dataclass(frozen=True)
class GroundTruth:
    """Detections on a split are scored against this."""

    tokens: np.ndarray  # (S,) sample tokens
    global_from_ego: np.ndarray  # (S, 4, 4), at the LiDAR's time
    boxes: WorldBoxes  # by sample
    is_rack: np.ndarray  # (M,): which of the boxes are bicycle racks
    classes: Classes
    imported: bool = False  # Whether `flashbev import` wrote it, so that nuScenes' rules do not hold.
    coverage: Coverage | None = None  # Where each sample is labelled; None stands for everywhere.

    def is_labelled(self, samples: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """Tell whether objects are labelled at each of the global centres (M, 3), in its sample (M,)."""
        if self.coverage is None:
            return np.ones(len(centres), bool)
        return self.coverage.contains(samples, centres)


def image_rectangles(corners: np.ndarray, projection: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Bound (M, 4) boxes' corners (M, 8, 3) in the image of a projection (3, 4). Unseen ones are empty."""
    projected = transform(projection, corners)
    # The lines between any two corners lie in the box, and its edges are among them.
    start, end = [projected[:, corner] for corner in np.triu_indices(8, 1)]
    crosses = (start[..., 2] < _NEAR) != (end[..., 2] < _NEAR)
    share = (_NEAR - start[..., 2]) / np.where(crosses, end[..., 2] - start[..., 2], 1)
    points = np.concatenate([projected, start + share[..., None] * (end - start)], 1)
    is_ahead = np.concatenate([projected[..., 2] >= _NEAR, crosses], 1)[..., None]
    pixels = points[..., :2] / np.where(is_ahead, points[..., 2:], 1)
    low = pixels.min(1, where=is_ahead, initial=np.inf)
    high = pixels.max(1, where=is_ahead, initial=-np.inf)
    last = np.subtract(size, 1)
    return np.column_stack([low.clip(0, last), high.clip(0, last)])
