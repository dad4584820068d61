"""CLEAR MOT matches one class's annotated tracks to predicted ones, at many score thresholds at once.

An object keeps its last track while that is near enough. The others are assigned so that the most are
matched, with the least distance in all. Only the frames of one scene depend on each other, so each step
handles the n-th frame of every scene at every threshold.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from flashbev_det.core.geometry.rows import Rows


@dataclass(frozen=True)
class TrackPoints(Rows):
    """This table holds box centres by frame. Frames are numbered in order of scene and time."""

    frame: np.ndarray  # (M,)
    track: np.ndarray  # (M,): from 0, in order of first appearance. No track is in two scenes.
    label: np.ndarray  # (M,)
    centre: np.ndarray  # (M, 2), in the global frame
    score: np.ndarray  # (M,)


def numbered(scene: np.ndarray, identity: np.ndarray) -> np.ndarray:
    """Number the tracks as `TrackPoints.track` does, from scenes and identities that count from 0."""
    keys = scene * (identity.max(initial=0) + 1) + identity
    _, first, track = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[track]


def with_mean_scores(points: TrackPoints) -> TrackPoints:
    """Give each box its track's mean score, to the devkit's last bit, since scores become thresholds."""
    order = np.argsort(points.track, kind="stable")
    lengths = np.bincount(points.track)
    starts = np.cumsum(lengths) - lengths
    means = np.empty(len(lengths))
    for length in np.unique(lengths):
        tracks = np.flatnonzero(lengths == length)
        means[tracks] = points.score[order[starts[tracks, None] + np.arange(length)]].mean(1)
    return replace(points, score=means[points.track])


def without_gaps(points: TrackPoints, timestamps: np.ndarray, *, as_devkit: bool) -> TrackPoints:
    """Add a point for each frame that a track skips, after that frame's own points.

    The devkit gives the larger weight to the end of the gap that is further away in time, so an object
    crosses a long gap backwards. It also blends the two equal scores, which may change their last bit.
    `as_devkit` does both, to get its figures.
    """
    order = np.argsort(points.track, kind="stable")
    skipped = np.where(np.diff(points.track[order]) == 0, np.diff(points.frame[order]) - 1, 0)
    before = points[order[:-1].repeat(skipped)]
    after = points[order[1:].repeat(skipped)]
    frame = after.frame + np.arange(len(after)) - np.cumsum(skipped).repeat(skipped)
    span = np.maximum(timestamps[after.frame] - timestamps[before.frame], 1)
    weight = np.abs(timestamps[frame] - timestamps[after.frame if as_devkit else before.frame]) / span
    centre = (1 - weight[:, None]) * before.centre + weight[:, None] * after.centre
    score = (1 - weight) * before.score + weight * after.score if as_devkit else after.score
    joined = points + TrackPoints(frame, after.track, after.label, centre, score)
    return joined[np.argsort(joined.frame, kind="stable")]


@dataclass(frozen=True)
class TrackMatches:
    """These are the matches of G annotations in F frames, at T thresholds."""

    found: np.ndarray  # (T, G): the row of the prediction, or -1 for a miss
    is_switch: np.ndarray  # (T, G): whether the object's match before was with another track
    distance: np.ndarray  # (T, G); 0 for a miss
    predictions: np.ndarray  # (T, F): how many reach the threshold


@dataclass(frozen=True)
class _NearPairs(Rows):
    """These annotations and predictions are near enough to match. A frame's are in order of annotation."""

    wanted: np.ndarray  # (P,)
    found: np.ndarray  # (P,)
    distance: np.ndarray  # (P, 2): among other predictions, and as the only one of its frame


class Matcher:
    """A matcher finds the near pairs once, and then matches them at any thresholds.

    Args:
        wanted: The annotations.
        found: The predictions.
        step: (F,) each frame's position in its scene.
        match_distance: The distance that a match must be under.
        as_devkit: Whether distances get the devkit's rounding errors, which grow with the coordinates.
    """

    def __init__(
        self,
        wanted: TrackPoints,
        found: TrackPoints,
        step: np.ndarray,
        match_distance: float,
        *,
        as_devkit: bool,
    ) -> None:
        self._wanted = wanted
        self._found = found
        self._frames = len(step)
        self._starts = [np.searchsorted(each.frame, np.arange(len(step) + 1)) for each in (wanted, found)]
        pairs = self._near_pairs(match_distance, as_devkit)
        steps = step[wanted.frame[pairs.wanted]]
        order = np.argsort(steps, kind="stable")
        self._steps = [pairs[rows] for rows in np.split(order, np.flatnonzero(np.diff(steps[order])) + 1)]

    def match(self, thresholds: np.ndarray) -> TrackMatches:
        """Match at the ascending `thresholds` (T,). A prediction counts at those that its score reaches."""
        wanted = self._wanted
        found = self._found
        count = len(thresholds)
        reached = np.searchsorted(thresholds, found.score, side="right")
        tally = np.bincount(reached * self._frames + found.frame, minlength=(count + 1) * self._frames)
        predictions = tally.reshape(count + 1, -1)[:0:-1].cumsum(0)[::-1]
        shape = count, len(wanted)
        matches = TrackMatches(np.full(shape, -1), np.zeros(shape, bool), np.zeros(shape), predictions)
        last_track = np.full((count, wanted.track.max() + 1), -1)

        for pairs in self._steps:
            # From here on there is one entry for each pair at each threshold that it reaches.
            level, pair = np.nonzero(np.arange(count)[:, None] < reached[pairs.found])
            row = pairs.wanted[pair]
            column = pairs.found[pair]
            frame = wanted.frame[row]
            last = last_track[level, wanted.track[row]]
            distance = pairs.distance[pair, (predictions[level, frame] == 1).astype(int)]
            rows, columns = (
                level * len(pairs) + np.unique(each, return_inverse=True)[1][pair]
                for each in (pairs.wanted, pairs.found)
            )

            # Of two objects whose last track is the same, the first keeps it.
            kept = np.flatnonzero(last == found.track[column])
            kept = kept[np.unique(columns[kept], return_index=True)[1]]
            free = np.flatnonzero(~_among(rows, rows[kept]) & ~_among(columns, columns[kept]))
            contested = free[_repeated(rows[free]) | _repeated(columns[free])]
            group = (level * self._frames + frame)[free]
            crowded = np.unique(level[contested] * self._frames + frame[contested])
            is_chosen = np.ones(len(free), bool)
            for start, stop in np.searchsorted(group, np.column_stack([crowded, crowded + 1])).tolist():
                own = free[start:stop]
                is_chosen[start:stop] = self._assign(
                    frame[own[0]], thresholds[level[own[0]]], row[own], column[own], distance[own]
                )

            chosen = np.concatenate([kept, free[is_chosen]])
            level = level[chosen]
            row = row[chosen]
            column = column[chosen]
            last = last[chosen]
            matches.found[level, row] = column
            matches.distance[level, row] = distance[chosen]
            matches.is_switch[level, row] = (last >= 0) & (last != found.track[column])
            last_track[level, wanted.track[row]] = found.track[column]
        return matches

    def _assign(
        self, frame: int, threshold: float, row: np.ndarray, column: np.ndarray, distance: np.ndarray
    ) -> np.ndarray:
        """Say which of a frame's free pairs match. The solver gets motmetrics' table, so ties fall alike."""
        (top, bottom), (left, right) = (starts[frame : frame + 2] for starts in self._starts)
        counted = (self._found.score[left:right] >= threshold).cumsum()
        row = row - top
        column = counted[column - left] - 1
        shape = (bottom - top, counted[-1])
        costs = np.full(shape, 2 * min(shape) * (distance.max() + 1) + 1)
        costs[row, column] = distance
        is_chosen = np.zeros(shape, bool)
        is_chosen[linear_sum_assignment(costs)] = True
        return is_chosen[row, column]

    def _near_pairs(self, match_distance: float, as_devkit: bool) -> _NearPairs:
        squared_distances = _expanded_squares if as_devkit else _exact_squares
        parts = [(np.empty(0, int), np.empty(0, int), np.empty(0), np.empty(0))]
        wanted, found = (
            np.column_stack([each.centre, np.square(each.centre).sum(1)])
            for each in (self._wanted, self._found)
        )
        for (top, bottom), (left, right) in zip(*(pairwise(s.tolist()) for s in self._starts), strict=True):
            if top < bottom and left < right:
                squared = squared_distances(wanted[top:bottom], found[left:right])
                row, column = np.nonzero(squared < match_distance**2)
                best = left + self._found.score[left:right].argmax()
                alone = squared_distances(wanted[top:bottom], found[best : best + 1])
                parts.append((top + row, left + column, squared[row, column], alone[row, 0]))
        row, column, *distances = map(np.concatenate, zip(*parts, strict=True))
        return _NearPairs(row, column, np.sqrt(np.maximum(np.column_stack(distances), 0)))


def _exact_squares(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return cdist(a[:, :2], b[:, :2], "sqeuclidean")


def _expanded_squares(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the squared distances (M, N) between rows of x, y and x^2 + y^2.

    The devkit expands the square like this. A kilometre from the origin, rounding then puts two equal points
    up to 3e-5 m apart, and differently if `b` has one row, for which BLAS has another routine. Exact
    distances would miss its AMOTP by over 1e-6 on boxes that are copies of the annotations.
    """
    return -2 * (a[:, :2] @ b[:, :2].T) + a[:, 2:] + b[:, 2]


def _among(keys: np.ndarray, taken: np.ndarray) -> np.ndarray:
    return np.bincount(taken, minlength=keys.max(initial=0) + 1)[keys] > 0


def _repeated(keys: np.ndarray) -> np.ndarray:
    return np.bincount(keys)[keys] > 1
