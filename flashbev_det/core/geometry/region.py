"""Objects may be labelled in only a part of a scene, which is described here.

A bearing is in degrees in the ego frame, anticlockwise from straight ahead.
"""

from dataclasses import dataclass, replace

import numpy as np

from flashbev_det.core.geometry.frames import transform
from flashbev_det.core.geometry.rows import Rows

_OBJECT_HEIGHT = 0.9  # Metres above the ground, where the centre of a car or a person is.


@dataclass(frozen=True)
class Region:
    """A region says where a dataset's objects are labelled, in the same words for all its samples."""

    cameras: bool = False  # Whether only what lies in a camera's view is labelled.
    bearing: tuple[float, float] | None = None  # Anticlockwise from the first to the second.
    range: float | None = None  # Metres from the ego frame's origin, as seen from above.

    @property
    def kind(self) -> str:
        """The kind is "all", "cameras" or "sector"."""
        if self.cameras:
            return "cameras"
        return "all" if self == Region() else "sector"

    def __str__(self) -> str:
        where = "all around the vehicle"
        if self.cameras:
            where = "in the cameras' view"
        elif self.bearing:
            where = "at bearings from {:g} to {:g} degrees".format(*self.bearing)
        return f"Objects are labelled {where}" + (f", within {self.range:g} m." if self.range else ".")


@dataclass(frozen=True)
class Coverage(Rows):
    """A coverage holds the labelled region of each of S samples: some wedges, less some frusta.

    A wedge has no top and no bottom, since a near object is labelled even if its centre is below the image.
    """

    ego_from_frame: np.ndarray  # (S, 4, 4), from the frame of the points that are tested
    apex: np.ndarray  # (S, W, 2): each wedge's x and y in the ego frame
    bearing: np.ndarray  # (S, W, 2): it runs anticlockwise from the first to the second, which is greater
    range: np.ndarray  # (S,) metres, or infinity
    frusta: np.ndarray  # (S, K, 3, 4): projections that take an unlabelled frustum to the unit square, or 0

    def moved(self, a_from_b: np.ndarray) -> "Coverage":
        """Give the coverage that tests points of frame a, where this one tests those of frame b."""
        return replace(self, ego_from_frame=self.ego_from_frame @ np.linalg.inv(a_from_b))

    def is_everywhere(self, sample: int) -> bool:
        is_round = (np.diff(self.bearing[sample]) >= 360).any()
        return bool(is_round and np.isinf(self.range[sample]) and not self.frusta[sample].any())

    def from_above(self, places: np.ndarray) -> np.ndarray:
        """Tell whether an object that stands at each x and y (..., 2) is labelled in the first sample."""
        flat = places.reshape(-1, 2)
        up = self.ego_from_frame[0, 2]  # The frame may be tilted, raised or upside down.
        z = (_OBJECT_HEIGHT - flat @ up[:2] - up[3]) / up[2]
        return self.contains(0, np.column_stack([flat, z])).reshape(places.shape[:-1])

    def contains(self, samples: np.ndarray | int, points: np.ndarray) -> np.ndarray:
        """Tell whether each of the points (P, 3) is labelled in its sample (P,), or in the one sample."""
        points = transform(self.ego_from_frame[samples], points)
        x, y = np.ascontiguousarray(points[:, :2].T)
        middle = np.radians(self.bearing.mean(-1))
        half = np.radians(np.diff(self.bearing)[..., 0] / 2)
        least_cosine = np.where(half < np.pi, np.cos(half), -2)
        wedges = np.stack([*np.moveaxis(self.apex, -1, 0), np.cos(middle), np.sin(middle), least_cosine])

        inside = np.zeros(len(points), bool)
        for wedge in range(self.apex.shape[1]):
            apex_x, apex_y, cos, sin, least = wedges[:, samples, wedge]
            dx = x - apex_x
            dy = y - apex_y
            inside |= dx * cos + dy * sin >= least * np.sqrt(dx * dx + dy * dy)
        inside &= x * x + y * y <= self.range[samples] ** 2

        is_used = np.asarray(self.frusta.any((2, 3)))
        for frustum in range(self.frusta.shape[1]):
            if is_used[samples, frustum].any():
                rows = np.flatnonzero(inside & is_used[samples, frustum])
                owners = samples[rows] if isinstance(samples, np.ndarray) else samples
                u, v, depth = transform(self.frusta[owners, frustum], points.take(rows, 0)).T
                inside[rows] = (u < 0) | (u > depth) | (v < 0) | (v > depth)
        return inside
