"""Tracks as the protocol scores them: each with one score, and without gaps."""

from dataclasses import dataclass, replace

import numpy as np

from flashbev_det.geometry.rows import Rows


@dataclass(frozen=True)
class TrackPoints(Rows):
    """Box centres by frame. Frames are numbered in order of scene and time."""

    frame: np.ndarray  # (M,)
    track: np.ndarray  # (M,): from 0, in order of first appearance. No track is in two scenes.
    label: np.ndarray  # (M,)
    centre: np.ndarray  # (M, 2), in the global frame
    score: np.ndarray  # (M,)


def numbered(scene: np.ndarray, identity: np.ndarray) -> np.ndarray:
    """`TrackPoints.track`, from boxes' scenes and identities, both as integers from 0."""
    keys = scene * (identity.max(initial=0) + 1) + identity
    _, first, track = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[track]


def with_mean_scores(points: TrackPoints) -> TrackPoints:
    """Scores later become thresholds, so they are summed in the devkit's order, which gives the same bits."""
    order, lengths = np.argsort(points.track, kind="stable"), np.bincount(points.track)
    starts, means = np.cumsum(lengths) - lengths, np.empty(len(lengths))
    for length in np.unique(lengths):
        tracks = np.flatnonzero(lengths == length)
        means[tracks] = points.score[order[starts[tracks, None] + np.arange(length)]].mean(1)
    return replace(points, score=means[points.track])


def without_gaps(points: TrackPoints, timestamps: np.ndarray, *, as_devkit: bool) -> TrackPoints:
    """Adds a point for each frame that a track skips, after that frame's own points.

    The devkit gives the larger weight to the end of the gap that is further away in time, so an object
    crosses a long gap backwards. It also blends the two equal scores, which may change their last bit.
    `as_devkit` does both, to get its figures.
    """
    order = np.argsort(points.track, kind="stable")
    skipped = np.where(np.diff(points.track[order]) == 0, np.diff(points.frame[order]) - 1, 0)
    before, after = points[order[:-1].repeat(skipped)], points[order[1:].repeat(skipped)]
    frame = after.frame + np.arange(len(after)) - np.cumsum(skipped).repeat(skipped)
    span = np.maximum(timestamps[after.frame] - timestamps[before.frame], 1)
    weight = np.abs(timestamps[frame] - timestamps[after.frame if as_devkit else before.frame]) / span
    centre = (1 - weight[:, None]) * before.centre + weight[:, None] * after.centre
    score = (1 - weight) * before.score + weight * after.score if as_devkit else after.score
    joined = points + TrackPoints(frame, after.track, after.label, centre, score)
    return joined[np.argsort(joined.frame, kind="stable")]
