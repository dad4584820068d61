"""The sweeps of several radars and moments are gathered into one cloud."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flashbev_det.core.geometry import radar
from flashbev_det.core.geometry.radar import GROUND_VELOCITY
from flashbev_det.data.sensors.radar import TOLERANCE, is_trusted, radial_velocities, without_own_motion

NEAR = {"own": 1.0, "simplebev": 2.2}  # Metres along a sensor's x and y, within which it sees its own car.

_NO_WRAP = 2000.0  # A span in m/s that no velocity reaches.
_MORE_STATIC = 0.1  # The share of a radar's points that its own motion must explain.


@dataclass(frozen=True)
class Sweep:
    """A sweep is what one radar measured at one moment."""

    points: np.ndarray  # (P, 19) in the columns of `geometry.radar`, unfiltered
    world_from_radar: np.ndarray | None  # (4, 4); None for points that are in the world's frame already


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


def needed_span(posed: Sequence[tuple[Sweep, np.ndarray]]) -> float | None:
    """Give a `data.radar_span` if these sweeps' velocities over the ground still hold their radars' motion.

    Each sweep comes with its frame's `world_from_ego`. Velocities count as wrapping around at the highest
    that was seen only if far more points then stand still.
    """
    radial = np.concatenate([radial_velocities(sweep.points)[1] for sweep, _ in posed])
    seen = max(round(2 * float(np.abs(radial).max(initial=0)), 2), 1)
    as_given, unwrapped, wrapped = (static_share(posed, span) for span in (None, _NO_WRAP, seen))
    span, share = (seen, wrapped) if wrapped >= unwrapped + _MORE_STATIC else (_NO_WRAP, unwrapped)
    return span if share > as_given + _MORE_STATIC else None


def static_share(posed: Sequence[tuple[Sweep, np.ndarray]], span: float | None) -> float:
    """Measure the share of points that stand still, as they come or compensated within `span`."""
    sweeps = [compensated(sweep, pose, span) if span else sweep for sweep, pose in posed]
    velocities = np.concatenate([sweep.points[:, GROUND_VELOCITY] for sweep in sweeps])
    return np.count_nonzero(np.linalg.norm(velocities, axis=1) < TOLERANCE) / max(len(velocities), 1)
