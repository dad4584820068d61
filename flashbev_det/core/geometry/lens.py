"""A lens follows one of OpenCV's two models, and a network gets pinhole views of a camera that has one.

A `PinholeView` is in degrees, as users write it. A camera's frame has x right, y down and z forward.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy.ndimage import median_filter
from scipy.spatial.transform import Rotation

from flashbev_det.core.geometry.frames import affine

PINHOLE_TERMS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4", "taux", "tauy")
FISHEYE_TERMS = ("k1", "k2", "k3", "k4")
_PINHOLE_LIMIT = 89.5  # Degrees from the axis.
_FISHEYE_LIMIT = 140
_FOLD_STEP = 0.2  # Degrees between the angles that are tested for a fold.
_FOLD_SPAN = 4  # Steps to either side of an angle that is tested.


@dataclass(frozen=True)
class PinholeView:
    """A view is an ideal camera in a real one's place, tilted up by `pitch`, then turned left by `yaw`."""

    yaw: float = 0.0
    pitch: float = 0.0
    field: float = 90.0  # Across the image's width.

    def camera_from_view(self) -> np.ndarray:
        """Give its rotation (3, 3)."""
        return Rotation.from_euler("XY", [self.pitch, -self.yaw], degrees=True).as_matrix()

    def intrinsic(self, size: tuple[int, int]) -> np.ndarray:
        """Give its intrinsic (3, 3) for an image of `size` (width, height)."""
        focal_length = size[0] / 2 / np.tan(np.radians(self.field) / 2)
        return affine(focal_length * np.eye(2), np.subtract(size, 1) / 2)


@dataclass(frozen=True)
class Lens:
    """A lens says how a camera bends its rays. An ideal pinhole camera has None in place of a lens."""

    coefficients: tuple[float, ...]  # The first of `PINHOLE_TERMS`, or the `FISHEYE_TERMS`.
    fisheye: bool = False
    views: tuple[PinholeView, ...] = ()  # Without any, a model gets the camera's own axis and intrinsic.

    def project(self, points: np.ndarray, intrinsic: np.ndarray) -> np.ndarray:
        """Project (..., 3) in the camera's frame to pixels (..., 2), which are NaN beyond `max_angle`."""
        x, y, z = np.moveaxis(points, -1, 0)
        angle = np.arctan2(np.hypot(x, y), z)
        plane = self._bend(np.where(angle <= self.max_angle, angle, np.nan), np.arctan2(y, x))
        matrix = intrinsic @ self._tilt()
        scaled = plane @ matrix[:, :2].T + matrix[:, 2]
        return scaled[..., :2] / np.where(scaled[..., 2:] > 0, scaled[..., 2:], np.nan)

    @property
    def max_angle(self) -> float:
        """The coefficients can be believed up to this angle from the axis, in radians.

        They are fitted within the image. Farther out the polynomial often turns back, and would put things
        that the camera cannot see into the middle of its image.
        """
        return _max_angle(self)

    def pinholes(self, intrinsic: np.ndarray, size: tuple[int, int]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Give each view's intrinsic for an image of `size`, and its `camera_from_view`. Both are (3, 3)."""
        views = [(view.intrinsic(size), view.camera_from_view()) for view in self.views]
        return views or [(intrinsic, np.eye(3))]

    def fields(self, intrinsic: np.ndarray, size: tuple[int, int]) -> tuple[float, float]:
        """Give the degrees that an image spans through its principal point, and those kept in some view."""
        angles = np.radians(np.arange(-180, 180, _FOLD_STEP))
        rays = np.column_stack([np.sin(angles), np.zeros_like(angles), np.cos(angles)])
        seen = is_inside(self.project(rays, intrinsic), size)
        kept = np.zeros(len(rays), bool)
        for pinhole, camera_from_view in self.pinholes(intrinsic, size):
            scaled = rays @ camera_from_view @ pinhole.T
            kept |= is_inside(scaled[:, :2] / np.where(scaled[:, 2:] > 0, scaled[:, 2:], np.nan), size)
        return _FOLD_STEP * seen.sum(), _FOLD_STEP * (seen & kept).sum()

    def _bend(self, angle: np.ndarray, azimuth: np.ndarray) -> np.ndarray:
        """Find where (..., 2) rays meet the image plane at a focal length of 1, before the sensor's tilt."""
        cos, sin = np.cos(azimuth), np.sin(azimuth)
        if self.fisheye:  # OpenCV divides by z first, which would mirror the rays beyond 90 degrees.
            radius = angle * polyval(angle**2, [1, *self.coefficients])
            return np.stack([radius * cos, radius * sin], axis=-1)
        k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4 = self._padded()[:12]
        radius = np.tan(angle)
        x, y = radius * cos, radius * sin
        r2 = radius**2
        with np.errstate(divide="ignore", invalid="ignore"):
            gain = polyval(r2, [1, k1, k2, k3]) / polyval(r2, [1, k4, k5, k6])
        across = gain * x + 2 * p1 * x * y + p2 * (r2 + 2 * x**2) + r2 * (s1 + s2 * r2)
        down = gain * y + p1 * (r2 + 2 * y**2) + 2 * p2 * x * y + r2 * (s3 + s4 * r2)
        return np.stack([across, down], axis=-1)

    def _tilt(self) -> np.ndarray:
        """Give the (3, 3) from the image plane onto a tilted sensor, along lines through the lens."""
        turn = Rotation.from_euler("xy", np.negative(self._padded()[12:])).as_matrix()
        return affine(turn[2, 2] * np.eye(2), -turn[:2, 2]) @ turn

    def _padded(self) -> tuple[float, ...]:
        return self.coefficients + (0.0,) * (len(PINHOLE_TERMS) - len(self.coefficients))


def is_inside(pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Tell whether each pixel (..., 2) lies in an image of `size` (width, height). NaN does not."""
    return np.all((pixels >= -0.5) & (pixels < np.subtract(size, 0.5)), axis=-1)


def view_count(lens: Lens | None) -> int:
    """Count the images that a model gets of a camera."""
    return len(lens.views) if lens and lens.views else 1


def view_names(cameras: Sequence[str], lenses: Sequence[Lens | None]) -> list[str]:
    """Name each image that a model gets of these cameras."""
    return [
        f"{name}, view {view + 1}" if count > 1 else name
        for name, count in zip(cameras, map(view_count, lenses), strict=True)
        for view in range(count)
    ]


@lru_cache(maxsize=1024)
def _max_angle(lens: Lens) -> float:
    """Follow rays away from the axis in many directions, until the first of them stops moving outward."""
    angles = np.radians(np.arange(0, _FISHEYE_LIMIT if lens.fisheye else _PINHOLE_LIMIT, _FOLD_STEP))
    azimuths = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    plane = lens._bend(angles[:, None], azimuths)
    outward = plane[..., 0] * np.cos(azimuths) + plane[..., 1] * np.sin(azimuths)
    # A rational fit can have a pole that a zero all but cancels. That is a spike and no fold, so the
    # comparison is between filtered values that lie some way apart.
    smooth = median_filter(outward, size=(5, 1), mode="nearest")
    grows = (smooth[2 * _FOLD_SPAN :] > smooth[: -2 * _FOLD_SPAN]).all(1)
    return float(angles[-1] if grows.all() else angles[grows.argmin() + _FOLD_SPAN])
