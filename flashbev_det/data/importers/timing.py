"""Sensors that are not in step are matched by their times, and the vehicle's pose is found for each time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from flashbev_det.core.geometry.frames import affine
from flashbev_det.data.importers.recordings import RecordedFrame
from flashbev_det.settings.recordings import RecordingSource

log = logging.getLogger(__name__)

# Microseconds between a frame and a recording that it may take. At 10 Hz, one is always this near.
USUAL_TOLERANCE = 60_000

_LONGEST_GAP = 1_000_000  # Microseconds between two poses that are interpolated, unless all are that rare.
_CLOUD = 500_000  # Microseconds that a model's sweeps span, in nuScenes' recipes and in the planned ones.
_INSTANT = 50_000  # Microseconds before and after a time, between which a velocity is measured.
_OVERHANG = 100_000  # Microseconds for which a motion is continued past its first and last pose.


def tolerance_of(keys: RecordingSource) -> int:
    return USUAL_TOLERANCE if keys.tolerance is None else round(1e6 * keys.tolerance)


def report_gaps(frames: list[RecordedFrame], sensors: list[str], tolerance: int) -> None:
    """Say how far each sensor is out of step, and which frames lack it."""
    for sensor in sensors:
        times = [
            (frame.captures[sensor].microseconds, frame.microseconds)
            for frame in frames
            if sensor in frame.captures
        ]
        offset = max(
            (abs(own - common) for own, common in times if own is not None and common is not None), default=0
        )
        if offset:
            log.info(
                "%s is up to %.0f ms from its frames, of %.0f that are tolerated.",
                sensor,
                offset / 1e3,
                tolerance / 1e3,
            )
        if dropped := [frame.name for frame in frames if sensor not in frame.captures]:
            log.warning("%s has no file of %d frames, such as %s.", sensor, len(dropped), dropped[0])


def nearest(times: np.ndarray, wanted: np.ndarray, tolerance: float) -> np.ndarray:
    """Find the position of each `wanted` time's nearest among the rising `times`, or -1 if none is near."""
    after = np.searchsorted(times, wanted).clip(max=len(times) - 1)
    before = (after - 1).clip(min=0)
    best = np.where(wanted - times[before] <= times[after] - wanted, before, after)
    return np.where(np.abs(times[best] - wanted) <= tolerance, best, -1)


def at_rate(microseconds: np.ndarray, rate: float | None) -> np.ndarray:
    """Choose among rising times those that come nearest to `rate` a second, and give their positions."""
    if rate is None or len(microseconds) < 2:
        return np.arange(len(microseconds))
    # Half an interval's head start keeps a clock's jitter from moving a time into the period before.
    elapsed = microseconds - microseconds[0] + 0.45 * np.median(np.diff(microseconds))
    return np.unique(elapsed * rate // 1e6, return_index=True)[1]


def thinned(frames: list[RecordedFrame], rate: float | None) -> list[RecordedFrame]:
    """Keep `rate` of a scene's frames a second. With poses, each has the scans just before it as its sweeps.

    A model that takes several sweeps thus gets the same cloud at any rate.
    """
    times = np.array([frame.microseconds for frame in frames])
    kept = []
    first = 0
    for row in at_rate(times, rate).tolist():
        first = max(first, int(np.searchsorted(times, times[row] - _CLOUD)))
        earlier = [frame for frame in frames[first:row] if frame.global_from_ego is not None]
        kept.append(replace(frames[row], sweeps=[sweep for frame in earlier for sweep in frame.as_sweep()]))
        first = row + 1
    return kept


@dataclass(frozen=True)
class Trajectory:
    """A trajectory is a frame's pose over time. Between two poses it keeps its speed and its rate of turn."""

    microseconds: np.ndarray  # (T,), rising
    poses: np.ndarray  # (T, 4, 4)

    def at(self, microseconds: np.ndarray) -> np.ndarray:
        """Give the poses (N, 4, 4) at these times. One that no known pose is near is NaN."""
        times = self.microseconds
        is_known = nearest(times, microseconds, _OVERHANG) >= 0
        if len(times) == 1:
            return np.where(is_known[:, None, None], self.poses, np.nan)
        first = (np.searchsorted(times, microseconds, side="right") - 1).clip(0, len(times) - 2)
        interval = times[first + 1] - times[first]
        share = (microseconds - times[first]) / interval
        is_known |= (
            (share >= 0) & (share <= 1) & (interval <= max(_LONGEST_GAP, 2 * np.median(np.diff(times))))
        )

        step = np.linalg.inv(self.poses[first]) @ self.poses[first + 1]
        turn = Rotation.from_matrix(step[:, :3, :3]).as_rotvec()
        travel = np.linalg.solve(_arc(turn), step[:, :3, 3:]) * share[:, None, None]
        turn *= share[:, None]
        poses = self.poses[first] @ affine(
            Rotation.from_rotvec(turn).as_matrix(), (_arc(turn) @ travel)[..., 0]
        )
        return np.where(is_known[:, None, None], poses, np.nan)


def own_velocities(poses_at: Callable[[np.ndarray], np.ndarray], microseconds: np.ndarray) -> np.ndarray:
    """Give a sensor's velocities (N, 3) over the ground along its own axes, from its poses at any times."""
    before, now, after = (poses_at(microseconds + shift) for shift in (-_INSTANT, 0, _INSTANT))
    return np.einsum("nij,ni->nj", now[:, :3, :3], (after - before)[:, :3, 3]) / (2e-6 * _INSTANT)


def _arc(turn: np.ndarray) -> np.ndarray:
    """Give the matrices (N, 3, 3) that bend a straight travel into the chord of a steady `turn` (N, 3)."""
    angle = np.linalg.norm(turn, axis=1).clip(min=1e-4)[:, None, None]
    cross = np.cross(np.eye(3), turn[:, None])
    return (
        np.eye(3)
        + (1 - np.cos(angle)) / angle**2 * cross
        + (angle - np.sin(angle)) / angle**3 * cross @ cross
    )
