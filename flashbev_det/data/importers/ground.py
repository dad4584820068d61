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

_NEARBY = (2, 25)  # Metres from a LiDAR, between which its points show the ground that it stands on.
_FLATNESS = 0.1  # Metres by which those stray from a plane.
_STEEPEST = 45  # Degrees by which a LiDAR may lean.
_TRIED_PLANES = 300
_LEAST_CELLS = 20
_LEAST_SHARE = 0.3  # Of the cells.


@dataclass(frozen=True)
class GroundPlane:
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


def ground_under(floors: np.ndarray, usual_height: float) -> GroundPlane:
    """Fit the ground to the middles (M, 3) of labels' floors, in a sensor's frame.

    The sensor counts as level and at its `usual_height`, unless the labels clearly show otherwise.
    """
    up = _UP
    if len(floors) >= _LEAST_LABELS:
        fitted = GroundPlane(_normal(floors), usual_height)
        if fitted.tilt > _LEVEL and _spread(floors[:, 2]) > max(3 * _spread(floors @ fitted.up), _ROUGHNESS):
            up = fitted.up
    height = -float(np.median(floors @ up))
    is_usual = up is _UP and abs(height - usual_height) < _ROUGHNESS + _SCATTER / np.sqrt(len(floors))
    return GroundPlane(up, usual_height if is_usual else height)


def ground_in_scans(scans: list[np.ndarray], sensor: np.ndarray) -> GroundPlane | None:
    """Find the plane on which most of the lowest points around a `sensor` (3,) lie, if there is one.

    The scans (P, 3) are in a frame whose z is roughly up, and the result is that frame's ground. Its
    height is rounded to centimetres, and it counts as level unless it clearly is not.
    """
    lowest = np.concatenate([np.empty((0, 3)), *(_lowest_in_cells(scan, sensor) for scan in scans)])
    if len(lowest) < _LEAST_CELLS:
        return None
    corners = lowest[np.random.default_rng(0).integers(len(lowest), size=(3, _TRIED_PLANES))]
    normals = np.cross(corners[1] - corners[0], corners[2] - corners[0])
    normals *= np.sign(normals[:, 2:]) / np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-9)
    levels = (normals * corners[0]).sum(1)
    is_ground = (normals[:, 2] > np.cos(np.radians(_STEEPEST))) & (normals @ sensor > levels + _FLATNESS)
    is_on = (np.abs(lowest @ normals.T - levels) < _FLATNESS) & is_ground
    on_ground = lowest[is_on[:, is_on.sum(0).argmax()]]
    if len(on_ground) < max(_LEAST_CELLS, _LEAST_SHARE * len(lowest)):
        return None
    fitted = GroundPlane(_normal(on_ground), 0)
    height = -float(np.median(on_ground @ fitted.up))
    return GroundPlane(fitted.up if fitted.tilt > _LEVEL else _UP, round(height, 2))


def _lowest_in_cells(points: np.ndarray, sensor: np.ndarray) -> np.ndarray:
    """Give the lowest point of each square metre, so that a wall or the vehicle's own roof counts little."""
    distance = np.linalg.norm((points - sensor)[:, :2], axis=1)
    points = points[(distance > _NEARBY[0]) & (distance < _NEARBY[1])]
    points = points[points[:, 2].argsort()]
    return points[np.unique(np.floor(points[:, :2]), axis=0, return_index=True)[1]]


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
