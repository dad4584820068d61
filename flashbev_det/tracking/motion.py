"""A constant-velocity Kalman filter over the ground, for many objects at once. It sees only positions."""

from dataclasses import dataclass

import numpy as np

from flashbev_det.geometry.rows import Rows

_ACCELERATION = 0.5  # The spectral density of an object's random acceleration, in m^2/s^3.
_SIDEWAYS_SPEED = 1.5  # m/s


@dataclass(frozen=True)
class Motion(Rows):
    """Gaussian estimates of x, y, vx and vy."""

    mean: np.ndarray  # (M, 4)
    covariance: np.ndarray  # (M, 4, 4)

    @staticmethod
    def first_seen(boxes: np.ndarray) -> "Motion":
        """From flat boxes (M, 9). A long object may be fast, but only along its length."""
        along = np.column_stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])])
        speed = np.clip(4 * boxes[:, 3], _SIDEWAYS_SPEED, 10)
        covariance = np.zeros((len(boxes), 4, 4))
        covariance[:, :2, :2] = position_noise(boxes)
        covariance[:, 2:, 2:] = _SIDEWAYS_SPEED**2 * np.eye(2) + (
            (speed**2 - _SIDEWAYS_SPEED**2)[:, None, None] * along[:, :, None] * along[:, None]
        )
        return Motion(np.pad(boxes[:, :2], [(0, 0), (0, 2)]), covariance)

    def after(self, seconds: float) -> "Motion":
        step = np.kron([[1, seconds], [0, 1]], np.eye(2))
        drift = np.kron([[seconds**3 / 3, seconds**2 / 2], [seconds**2 / 2, seconds]], np.eye(2))
        return Motion(self.mean @ step.T, step @ self.covariance @ step.T + _ACCELERATION * drift)

    def corrected(self, boxes: np.ndarray) -> "Motion":
        """Takes one flat box for each row."""
        spread = self.covariance[:, :2, :2] + position_noise(boxes)
        gain = self.covariance[:, :, :2] @ np.linalg.inv(spread)
        shift = gain @ (boxes[:, :2] - self.mean[:, :2])[:, :, None]
        return Motion(self.mean + shift[:, :, 0], self.covariance - gain @ self.covariance[:, :2])


def position_noise(boxes: np.ndarray) -> np.ndarray:
    """(M, 2, 2): the covariance of a detected centre. That of a long object is harder to place."""
    deviation = 0.35 + 0.05 * np.clip(boxes[:, 3], 0, 20)
    return deviation[:, None, None] ** 2 * np.eye(2)


def log_density(offset: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Of (P, 2) under centred Gaussians (P, 2, 2)."""
    (x, y), xx, xy, yy = offset.T, covariance[:, 0, 0], covariance[:, 0, 1], covariance[:, 1, 1]
    determinant = xx * yy - xy**2
    squared = (yy * x**2 - 2 * xy * x * y + xx * y**2) / determinant
    return -(squared + np.log(determinant)) / 2 - np.log(2 * np.pi)
