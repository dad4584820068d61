"""The sweeps of a sample's radars are read with their poses, and gathered into one cloud."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flashbev_det.core.geometry import radar
from flashbev_det.data.sensors.radar import is_trusted, read_sweep, without_own_motion
from flashbev_det.data.tables.splits import Split

NEAR = {"own": 1.0, "simplebev": 2.2}  # Metres along a sensor's x and y, within which it sees its own car.


@dataclass(frozen=True)
class Sweep:
    """A sweep is what one radar measured at one moment."""

    points: np.ndarray  # (P, 19) in the columns of `geometry.radar`, unfiltered
    world_from_radar: np.ndarray | None  # (4, 4); None for points that are in the world's frame already


def recorded_sweeps(
    split: Split, sample: int, count: int, now: float, world_from_global: np.ndarray
) -> list[Sweep]:
    """Read up to `count` sweeps of each radar in turn, newest first. `now` is in microseconds."""
    rows = split.radars.history(split.keyframes.token[sample], count).T.ravel()
    records = split.radars.sweeps[rows[rows >= 0]]
    sweeps = []
    for file, time, pose in zip(records.file, records.timestamp, records.global_from_radar, strict=True):
        points = read_sweep(split.root / file.decode())
        points[:, radar.AGE] = (now - time) / 1e6
        sweeps.append(Sweep(points, world_from_global @ pose))
    return sweeps


def compensated(sweep: Sweep, world_from_ego: np.ndarray, span: float) -> Sweep:
    """Give a sweep the velocities over the ground that its static points show. That needs its own frame."""
    if sweep.world_from_radar is None:
        return sweep
    forward = (world_from_ego[:3, 0] @ sweep.world_from_radar[:3, :3])[:2]
    return Sweep(without_own_motion(sweep.points, forward, span), sweep.world_from_radar)


def gathered(
    sweeps: Sequence[Sweep], a_from_world: np.ndarray, filters: bool = True, rules: str = "own"
) -> np.ndarray:
    """Gather the sweeps' points (P, 19) in frame a. Under SimpleBEV's `rules`, velocities do not turn."""
    clouds = [np.zeros((0, len(radar.COLUMNS)))]
    for sweep in sweeps:
        points = sweep.points[is_trusted(sweep.points)] if filters else sweep.points
        pose = a_from_world
        if sweep.world_from_radar is not None:
            points = points[np.abs(points[:, :2]).max(1) >= NEAR[rules]]
            pose = a_from_world @ sweep.world_from_radar
        clouds.append(radar.moved(points, pose, velocities=rules != "simplebev"))
    return np.concatenate(clouds)
