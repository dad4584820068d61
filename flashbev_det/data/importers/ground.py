"""Where no mount is stated, the ground under the sensors is found, so that the ego frame can stand on it."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from flashbev_det.core.geometry.frames import affine

_UP = np.array([0.0, 0, 1])
_LEVEL = 3.0  # Degrees by which a road may slope against a level sensor.
_ROUGHNESS = 0.3  # Metres by which labels' floors stray from a flat ground.
_SCATTER = 1.5  # Metres by which a single far label may, as on a hill.
_LEAST_LABELS = 4  # Any three fit a plane.


@dataclass(frozen=True)
class Ground:
    """The ground is a plane in a sensor's frame, whose x is roughly forward and whose z is roughly up."""

    up: np.ndarray  # (3,): its unit normal
    height: float  # The sensor's, above it.

    @property
    def tilt(self) -> float:
        """The tilt is the angle between the sensor's z and the vertical, in degrees."""
        return float(np.degrees(np.arccos(self.up[2].clip(-1, 1))))

    @property
    def ego_from_sensor(self) -> np.ndarray:
        """By this (4, 4), the ego frame stands on the ground below the sensor, and heads where that does."""
        left = np.cross(self.up, [1, 0, 0])
        left /= np.linalg.norm(left)
        return affine(np.array([np.cross(left, self.up), left, self.up]), [0, 0, self.height])


def ground_under(floors: np.ndarray, usual_height: float) -> Ground:
    """Fit the ground to the middles (M, 3) of labels' floors, in a sensor's frame.

    The sensor counts as level and at its `usual_height`, unless the labels clearly show otherwise.
    """
    up = _UP
    if len(floors) >= _LEAST_LABELS:
        fitted = Ground(_normal(floors), usual_height)
        if fitted.tilt > _LEVEL and _spread(floors[:, 2]) > max(3 * _spread(floors @ fitted.up), _ROUGHNESS):
            up = fitted.up
    height = -float(np.median(floors @ up))
    is_usual = up is _UP and abs(height - usual_height) < _ROUGHNESS + _SCATTER / np.sqrt(len(floors))
    return Ground(up, usual_height if is_usual else height)


def _normal(points: np.ndarray) -> np.ndarray:
    """Fit a plane, robustly. A slight penalty on its slopes keeps it level across a single row of points."""
    offsets = points - np.median(points, axis=0)

    def residuals(plane: np.ndarray) -> np.ndarray:
        return np.append(offsets[:, :2] @ plane[:2] + plane[2] - offsets[:, 2], plane[:2])

    slopes = least_squares(residuals, np.zeros(3), loss="soft_l1", f_scale=_ROUGHNESS).x[:2]
    normal = np.append(-slopes, 1)
    return normal / np.linalg.norm(normal)


def _spread(heights: np.ndarray) -> float:
    return float(np.abs(heights - np.median(heights)).mean())
