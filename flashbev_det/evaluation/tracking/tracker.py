"""The tracker takes one frame at a time and never looks ahead. It sees only boxes, and no appearance."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from flashbev_det.core.geometry.rows import Rows
from flashbev_det.settings.verbs import MAX_GAP

_ACCELERATION = 0.5  # The spectral density of an object's random acceleration, in m^2/s^3.
_SIDEWAYS_SPEED = 1.5  # m/s
_NEW_OBJECTS = 3e-4  # Per square metre. A box starts a track unless an old one makes it likelier than this.
_VELOCITY_NOISE = 0.6  # m/s, of a detector's velocities.
_WRONG_VELOCITIES = 0.1  # The share of a detector's velocities that are far off.
_SIZE_NOISE = 0.25  # Of the logarithm of a side.
_FADING = 1.0  # The evidence that a track loses for each second in which it was missed.


@dataclass(frozen=True)
class KalmanStates(Rows):
    """Each row is a Gaussian estimate of x, y, vx and vy."""

    mean: np.ndarray  # (M, 4)
    covariance: np.ndarray  # (M, 4, 4)

    @staticmethod
    def first_seen(boxes: np.ndarray) -> "KalmanStates":
        """Start from flat boxes (M, 9). A long object may be fast, but only along its length."""
        along = np.column_stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])])
        speed = np.clip(4 * boxes[:, 3], _SIDEWAYS_SPEED, 10)
        covariance = np.zeros((len(boxes), 4, 4))
        covariance[:, :2, :2] = position_noise(boxes)
        covariance[:, 2:, 2:] = _SIDEWAYS_SPEED**2 * np.eye(2) + (
            (speed**2 - _SIDEWAYS_SPEED**2)[:, None, None] * along[:, :, None] * along[:, None]
        )
        return KalmanStates(np.pad(boxes[:, :2], [(0, 0), (0, 2)]), covariance)

    def after(self, seconds: float) -> "KalmanStates":
        """Predict the states that many `seconds` later."""
        step = np.kron([[1, seconds], [0, 1]], np.eye(2))
        drift = np.kron([[seconds**3 / 3, seconds**2 / 2], [seconds**2 / 2, seconds]], np.eye(2))
        return KalmanStates(self.mean @ step.T, step @ self.covariance @ step.T + _ACCELERATION * drift)

    def corrected(self, boxes: np.ndarray) -> "KalmanStates":
        """Update each row by its flat box."""
        spread = self.covariance[:, :2, :2] + position_noise(boxes)
        gain = self.covariance[:, :, :2] @ np.linalg.inv(spread)
        shift = gain @ (boxes[:, :2] - self.mean[:, :2])[:, :, None]
        return KalmanStates(self.mean + shift[:, :, 0], self.covariance - gain @ self.covariance[:, :2])


def position_noise(boxes: np.ndarray) -> np.ndarray:
    """Return the covariance (M, 2, 2) of each detected centre. A long object's is harder to place."""
    deviation = 0.35 + 0.05 * np.clip(boxes[:, 3], 0, 20)
    return deviation[:, None, None] ** 2 * np.eye(2)


def log_density(offset: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the log density of offsets (P, 2) under centred Gaussians (P, 2, 2)."""
    x, y = offset.T
    xx = covariance[:, 0, 0]
    xy = covariance[:, 0, 1]
    yy = covariance[:, 1, 1]
    determinant = xx * yy - xy**2
    squared = (yy * x**2 - 2 * xy * x * y + xx * y**2) / determinant
    return -(squared + np.log(determinant)) / 2 - np.log(2 * np.pi)


@dataclass(frozen=True)
class _Tracks(Rows):
    identity: np.ndarray  # (T,)
    label: np.ndarray  # (T,)
    box: np.ndarray  # (T, 9): the last one
    score: np.ndarray  # (T,): that box's
    unseen: np.ndarray  # (T,) seconds since that box
    motion: KalmanStates


class Tracker:
    """A tracker gives each box the identity of the track of its class that explains it best, or a new one.

    Identities count up from 1, and none is given to a second track.

    Args:
        max_gap: The most seconds between two successive boxes of a track.
    """

    def __init__(self, max_gap: float = MAX_GAP) -> None:
        self.max_gap = max_gap
        self._issued = 0
        self.reset()

    def reset(self) -> None:
        """End every track."""
        none = np.empty(0, dtype=int)
        boxes = np.empty((0, 9))
        self._tracks = _Tracks(none, none, boxes, np.empty(0), np.empty(0), KalmanStates.first_seen(boxes))

    def update(
        self, boxes: np.ndarray, labels: np.ndarray, scores: np.ndarray, elapsed: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the identities (M,) of a frame's boxes, and their tracks' velocities (M, 2) by position.

        Args:
            boxes: (M, 9) flat, in a frame that is fixed to the ground. An unknown velocity is NaN.
            labels: (M,) their classes, as integers.
            scores: (M,) from 0 to 1.
            elapsed: Seconds since the frame before; not negative.
        """
        old = self._tracks[self._tracks.unseen + elapsed <= self.max_gap]
        old = replace(old, unseen=old.unseen + elapsed, motion=old.motion.after(elapsed))
        track, found = _associate(old, boxes, labels, scores, elapsed)
        new = np.setdiff1d(np.arange(len(boxes)), found)

        identity = np.empty(len(boxes), dtype=int)
        identity[found] = old.identity[track]
        identity[new] = self._issued + 1 + np.arange(len(new))
        self._issued += len(new)
        rows = np.concatenate([found, new])
        motion = old.motion[track].corrected(boxes[found]) + KalmanStates.first_seen(boxes[new])
        seen = _Tracks(identity[rows], labels[rows], boxes[rows], scores[rows], np.zeros(len(rows)), motion)
        self._tracks = seen + old[np.setdiff1d(np.arange(len(old)), track)]
        return identity, motion.mean[np.argsort(rows), 2:]


def _associate(
    tracks: _Tracks, boxes: np.ndarray, labels: np.ndarray, scores: np.ndarray, elapsed: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of tracks and of boxes that belong together, with the most evidence in all."""
    track, found = _candidates(tracks, boxes, labels)
    evidence = _evidence(tracks[track], boxes[found]) - _FADING * (tracks.unseen[track] - elapsed)
    track = track[evidence > 0]
    found = found[evidence > 0]
    evidence = evidence[evidence > 0]
    # Detectors surround an object with weak boxes, which must not take its track from the strong one.
    evidence *= np.sqrt(np.clip(np.minimum(tracks.score[track], scores[found]), 1e-4, 1))

    (track, row), (found, column) = (np.unique(each, return_inverse=True) for each in (track, found))
    table = np.zeros((len(track), len(found)))
    table[row, column] = evidence
    row, column = linear_sum_assignment(table, maximize=True)
    paired = table[row, column] > 0
    return track[row[paired]], found[column[paired]]


def _candidates(tracks: _Tracks, boxes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the pairs of one class within four deviations of the filter's guess, or of the velocity's."""
    spread = tracks.motion.covariance[:, :2, :2] + position_noise(tracks.box)
    radius = 4 * np.sqrt(spread[:, 0, 0] + spread[:, 1, 1])
    carried = tracks.box[:, :2] + tracks.box[:, 7:] * tracks.unseen[:, None]
    radius = np.fmax(radius, np.linalg.norm(carried - tracks.motion.mean[:, :2], axis=1) + 4)
    near = cdist(tracks.motion.mean[:, :2], boxes[:, :2], "sqeuclidean") < radius[:, None] ** 2
    track, found = np.nonzero(near & (tracks.label[:, None] == labels))
    return track, found


def _evidence(tracks: _Tracks, boxes: np.ndarray) -> np.ndarray:
    """Return for each pair the log of how much likelier the box is the track's than a new object's.

    Either the two boxes' velocities or the track's own past may explain where the box is. So velocities help
    where they are right, and do little harm where they are not, as with a camera model that sees one frame.
    """
    noise = position_noise(boxes)
    seconds = tracks.unseen[:, None]
    by_past = log_density(
        boxes[:, :2] - tracks.motion.mean[:, :2], tracks.motion.covariance[:, :2, :2] + noise
    )
    before = tracks.box[:, 7:]
    now = boxes[:, 7:]
    velocity = (np.where(np.isnan(before), now, before) + np.where(np.isnan(now), before, now)) / 2
    by_velocity = log_density(
        boxes[:, :2] - tracks.box[:, :2] - velocity * seconds,
        2 * noise + (_VELOCITY_NOISE * seconds[:, :, None]) ** 2 * np.eye(2),
    )
    place = np.where(
        np.isnan(by_velocity), by_past, np.maximum(by_velocity, by_past + np.log(_WRONG_VELOCITIES))
    )
    sides = [np.log(np.maximum(each[:, 3:6], 0.01)) for each in (tracks.box, boxes)]
    size = -np.log1p(np.square((sides[0] - sides[1]) / _SIZE_NOISE).sum(1))
    return place + size - np.log(_NEW_OBJECTS)
