"""The tracker takes one frame at a time and never looks ahead. It sees only boxes, and no appearance."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.optimize import linear_sum_assignment

from flashbev_det.core.geometry.rows import Rows
from flashbev_det.settings.verbs import MAX_GAP

_LEAST_DEVIATION = 0.35  # Metres, of a detected centre.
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
        covariance[:, 0, 0] = covariance[:, 1, 1] = position_noise(boxes)
        covariance[:, 2:, 2:] = _SIDEWAYS_SPEED**2 * np.eye(2) + (
            (speed**2 - _SIDEWAYS_SPEED**2)[:, None, None] * along[:, :, None] * along[:, None]
        )
        return KalmanStates(np.column_stack([boxes[:, :2], np.zeros((len(boxes), 2))]), covariance)

    def after(self, seconds: float) -> "KalmanStates":
        """Predict the states that many `seconds` later."""
        step = np.eye(4) + seconds * np.eye(4, k=2)
        drift = np.diag(np.repeat([seconds**3 / 3, seconds], 2))
        drift += seconds**2 / 2 * (np.eye(4, k=2) + np.eye(4, k=-2))
        # This is step @ covariance @ step.T, as one product for all rows.
        moved = self.covariance.reshape(-1, 16) @ np.einsum("ik,jl->klij", step, step).reshape(16, 16)
        return KalmanStates(self.mean @ step.T, moved.reshape(-1, 4, 4) + _ACCELERATION * drift)

    def spread(self, noise: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give the covariances xx, xy and yy of where a box is seen, if its own variance is `noise`."""
        return self.covariance[:, 0, 0] + noise, self.covariance[:, 0, 1], self.covariance[:, 1, 1] + noise

    def corrected(self, boxes: np.ndarray) -> "KalmanStates":
        """Update each row by its flat box."""
        xx, xy, yy = self.spread(position_noise(boxes))
        inverse = (np.array([[yy, -xy], [-xy, xx]]) / (xx * yy - xy**2)).T
        gain = self.covariance[:, :, :2] @ inverse
        shift = gain @ (boxes[:, :2] - self.mean[:, :2])[:, :, None]
        return KalmanStates(self.mean + shift[:, :, 0], self.covariance - gain @ self.covariance[:, :2])


def position_noise(boxes: np.ndarray) -> np.ndarray:
    """Return the variance (M,) of each detected centre along any axis. A long object's is harder to place."""
    return (_LEAST_DEVIATION + 0.05 * boxes[:, 3].clip(0, 20)) ** 2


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
        new = np.delete(np.arange(len(boxes)), found)

        identity = np.empty(len(boxes), dtype=int)
        identity[found] = old.identity[track]
        identity[new] = self._issued + 1 + np.arange(len(new))
        self._issued += len(new)
        rows = np.concatenate([found, new])
        motion = old.motion[track].corrected(boxes[found]) + KalmanStates.first_seen(boxes[new])
        seen = _Tracks(identity[rows], labels[rows], boxes[rows], scores[rows], np.zeros(len(rows)), motion)
        self._tracks = seen + old[np.delete(np.arange(len(old)), track)]
        return identity, motion.mean[np.argsort(rows), 2:]


def _associate(
    tracks: _Tracks, boxes: np.ndarray, labels: np.ndarray, scores: np.ndarray, elapsed: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of tracks and of boxes that belong together, with the most evidence in all."""
    faded = _FADING * (tracks.unseen - elapsed)
    track, found = _candidates(tracks, boxes, labels, faded)
    evidence = _evidence(tracks, boxes, track, found) - faded[track]
    track = track[evidence > 0]
    found = found[evidence > 0]
    evidence = evidence[evidence > 0]
    # Detectors surround an object with weak boxes, which must not take its track from the strong one.
    evidence *= np.sqrt(np.clip(np.minimum(tracks.score[track], scores[found]), 1e-4, 1))

    # The pairs come by class. The solver's time grows so fast that several small tables are quicker.
    bounds = [0, *np.flatnonzero(np.diff(labels[found])) + 1, len(found)]
    chosen = [
        start + _best_pairs(track[start:end], found[start:end], evidence[start:end])
        for start, end in pairwise(bounds)
    ]
    return track[np.concatenate(chosen)], found[np.concatenate(chosen)]


def _best_pairs(track: np.ndarray, found: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """Choose the pairs that have the most evidence in all, of which no two share a track or a box."""
    row, column = [(np.bincount(each) > 0).cumsum()[each] - 1 for each in (track, found)]
    table = np.zeros((row.max(initial=0) + 1, column.max(initial=0) + 1))
    table[row, column] = -evidence
    partner = np.full(len(table), -1)
    np.put(partner, *linear_sum_assignment(table))
    return np.flatnonzero(partner[row] == column)


def _candidates(
    tracks: _Tracks, boxes: np.ndarray, labels: np.ndarray, faded: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the pairs of one class within four deviations of the filter's guess, or of the velocity's.

    Those beyond `_evidence_radius` are left out too, which changes no result and spares most of the work.
    """
    guess = tracks.motion.mean[:, :2]
    xx, _, yy = tracks.motion.spread(position_noise(tracks.box))
    carried = tracks.box[:, :2] + tracks.box[:, 7:] * tracks.unseen[:, None]
    radius = np.fmax(4 * np.sqrt(xx + yy), _lengths(carried - guess) + 4)
    radius = np.minimum(radius, _evidence_radius(tracks, boxes, labels, faded))
    # The product of these rows and columns is the squared radius less the squared distance.
    origin = guess[:1].sum(0)
    centres = guess - origin
    places = boxes[:, :2] - origin
    rows = np.column_stack([2 * centres, radius**2 - _lengths(centres) ** 2, np.ones(len(tracks))])
    columns = np.vstack([places.T, np.ones(len(boxes)), -(_lengths(places) ** 2)])
    pairs = [np.empty((2, 0), dtype=int)]
    for label in set(labels.tolist()):
        [track] = (tracks.label == label).nonzero()
        [found] = (labels == label).nonzero()
        [cell] = (rows.take(track, 0) @ columns.take(found, 1) > 0).ravel().nonzero()
        row = cell // len(found)
        pairs.append(np.array([track[row], found[cell - row * len(found)]]))
    track, found = np.concatenate(pairs, axis=1)
    return track, found


def _evidence_radius(tracks: _Tracks, boxes: np.ndarray, labels: np.ndarray, faded: np.ndarray) -> np.ndarray:
    """Bound how far (T,) from the filter's guess a box may lie whose `_evidence` is more than `faded`."""

    def most_in_class(values: np.ndarray) -> np.ndarray:
        most = np.zeros(max(labels.max(initial=0), tracks.label.max(initial=0)) + 1)
        np.maximum.at(most, labels, values)
        return most[tracks.label]

    def within(log_peak: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Give the distance at which a Gaussian has no evidence left."""
        return np.sqrt(2 * variance * np.maximum(log_peak - np.log(2 * np.pi * _NEW_OBJECTS) - faded, 0))

    least_noise = _LEAST_DEVIATION**2
    most_noise = most_in_class(position_noise(boxes))
    own_speed = _lengths(tracks.box[:, 7:])
    xx, xy, yy = tracks.motion.spread(least_noise)
    widest = (xx + yy) / 2 + np.sqrt((xx - yy) ** 2 / 4 + xy**2)
    share = np.where(np.isnan(own_speed), 1, _WRONG_VELOCITIES)
    by_past = within(np.log(share**2 / (xx * yy - xy**2)) / 2, widest + most_noise)

    drift = (_VELOCITY_NOISE * tracks.unseen) ** 2
    most_speed = np.fmax(most_in_class(np.fmax(_lengths(boxes[:, 7:]), 0)), own_speed)
    travel = (np.fmin(own_speed, most_speed) + most_speed) / 2 * tracks.unseen
    by_velocity = within(-np.log(2 * least_noise + drift), 2 * most_noise + drift) + travel
    return np.maximum(by_past, by_velocity + _lengths(tracks.box[:, :2] - tracks.motion.mean[:, :2]))


def _evidence(tracks: _Tracks, boxes: np.ndarray, track: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Return for each pair of rows the log of how much likelier the box is the track's than a new object's.

    Either the two boxes' velocities or the track's own past may explain where the box is. So velocities help
    where they are right, and do little harm where they are not, as with a camera model that sees one frame.
    """
    # Each array has the pairs along its last axis, which NumPy computes on several times as fast.
    last, last_sides = [each.take(track, 1) for each in _columns(tracks.box)]
    box, sides = [each.take(found, 1) for each in _columns(boxes)]
    noise = position_noise(boxes)[found]
    seconds = tracks.unseen[track]

    x, y = box[:2] - tracks.motion.mean.T[:2].take(track, 1)
    xx, xy, yy = [each[track] for each in tracks.motion.spread(0)]
    xx += noise
    yy += noise
    determinant = xx * yy - xy**2
    by_past = -((yy * x**2 - 2 * xy * x * y + xx * y**2) / determinant + np.log(determinant)) / 2

    before = last[2:]
    now = box[2:]
    velocity = (np.where(np.isnan(before), now, before) + np.where(np.isnan(now), before, now)) / 2
    variance = 2 * noise + (_VELOCITY_NOISE * seconds) ** 2
    by_velocity = -np.square(box[:2] - last[:2] - velocity * seconds).sum(0) / variance / 2 - np.log(variance)

    place = np.where(
        np.isnan(by_velocity), by_past, np.maximum(by_velocity, by_past + np.log(_WRONG_VELOCITIES))
    )
    size = -np.log1p(np.square((last_sides - sides) / _SIZE_NOISE).sum(0))
    return place + size - np.log(2 * np.pi * _NEW_OBJECTS)


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(vectors[:, 0] ** 2 + vectors[:, 1] ** 2)


def _columns(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give x, y, vx and vy (4, M) of flat boxes, and the logarithms of their sides (3, M)."""
    return boxes.T[[0, 1, 7, 8]], np.log(np.maximum(boxes.T[[3, 4, 5]], 0.01))
