"""Five radars like nuScenes' give few points, in a plane, with noise, misses and clutter."""

import numpy as np

from flashbev_det.core.geometry.frames import affine, yaw_matrices
from flashbev_det.data.synthetic.scene import GeneratedScene
from flashbev_det.data.tables.index import RADARS
from flashbev_det.data.tables.writer import RADAR_POINT

INTERVAL = 1 / 13  # Seconds between two sweeps.
LEAD = 0.014  # Seconds from the last sweep to its keyframe.

_PLACES = ((3.41, 0, 0.5), (2.42, 0.8, 0.78), (2.42, -0.8, 0.78), (-0.56, 0.63, 0.53), (-0.56, -0.62, 0.53))
_MOUNTS = affine(yaw_matrices(np.radians([0, 88, -91, 174, -176])), _PLACES)
EGO_FROM_RADAR = dict(zip(RADARS, _MOUNTS, strict=True))

_RAYS = 90
_HALF_FIELD = np.radians(60)
_RANGE = 80.0
_NOISE = np.array([0.15, np.radians(0.5), 0.1, 3.0])  # Of range, azimuth, radial velocity and cross-section.
_HALF_GAP = 8.0  # Metres: at this distance, every other ray that meets a large object gives no point.
_BEHIND = 0.3  # What is left of the chance of a point behind each nearer object, as waves pass under cars.
_CLUTTER = 10  # False points in a sweep, on average.
_STEP = 0.01  # Seconds, over which velocities are taken.


def sweep_all(scene: GeneratedScene, time: float, rng: np.random.Generator) -> list[np.ndarray]:
    """Give the records of the points that each of `RADARS` sees, in its own frame."""
    poses, later = [scene.global_from_ego(moment) @ _MOUNTS for moment in (time, time + _STEP)]
    boxes = scene.boxes(time)
    # Places and directions in the plane are complex numbers, so that a product turns them.
    centre = _complex(boxes.centre)
    heading = _complex(boxes.axes[:, :, 0])
    velocity = (_complex(scene.boxes(time + _STEP).centre) - centre) / _STEP
    origin = _complex(poses[:, :3, 3])
    axis = _complex(poses[:, :3, 0])
    own_velocity = (_complex(later[:, :3, 3]) - origin) / _STEP

    azimuth = _HALF_FIELD * (2 * (np.arange(_RAYS) + rng.random((len(RADARS), _RAYS))) / _RAYS - 1)
    rays = axis[:, None] / np.abs(axis[:, None]) * np.exp(1j * azimuth)
    radar, ray, actor, distance = _meet(origin, rays, centre, heading, boxes.size)
    order = np.lexsort((distance, ray, radar))
    radar, ray, actor, distance = radar[order], ray[order], actor[order], distance[order]
    number = radar * _RAYS + ray
    nearer = np.arange(len(number)) - np.searchsorted(number, number)
    area = boxes.size[actor, :2].max(1).clip(max=5) * boxes.size[actor, 2].clip(max=2)
    # Many rays meet a near object, but a radar resolves only a few points of it.
    chance = 0.6 * distance / (distance + _HALF_GAP) * np.sqrt(area / 10).clip(0.4) * _BEHIND**nearer
    seen = rng.random(len(chance)) < chance
    speed = (velocity[actor] * rays[radar, ray].conj()).real
    hits = np.column_stack([distance, azimuth[radar, ray], speed, 10 * np.log10(area)])[seen]
    hits += _NOISE * rng.normal(size=hits.shape)

    count = rng.poisson(_CLUTTER * len(RADARS))
    ghosts = rng.uniform((2, -_HALF_FIELD, -8, -8), (_RANGE, _HALF_FIELD, 8, 4), (count, 4))
    ghosts[:, 2] *= np.where(rng.random(count) < 0.2, 1, 0.02)  # Most of them stand still.
    radar = np.concatenate([radar[seen], rng.integers(len(RADARS), size=count)])
    # The radar flags half of its clutter, and now and then a true point.
    doubted = rng.random(len(radar)) < np.repeat([0.05, 0.5], [len(hits), count])
    points = _records(np.concatenate([hits, ghosts]), (own_velocity * axis.conj())[radar], doubted)
    sweeps = [rng.permutation(points[radar == number]) for number in range(len(RADARS))]
    for sweep in sweeps:
        sweep["id"] = np.arange(len(sweep))
    return sweeps


def _complex(vectors: np.ndarray) -> np.ndarray:
    return vectors[..., 0] + 1j * vectors[..., 1]


def _meet(
    origin: np.ndarray, rays: np.ndarray, centre: np.ndarray, heading: np.ndarray, size: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Find the radar, the ray, the actor and the distance of each entry of rays (R, K) into a footprint."""
    offset = centre - origin[:, None]
    radar, actor = np.nonzero(np.abs(offset) < _RANGE)
    # A ray must pass through the circle around a footprint, which rules out nearly all pairs.
    along = offset[radar, actor, None] * rays[radar].conj()
    radius = np.hypot(size[actor, :1], size[actor, 1:2]) / 2
    pair, ray = np.nonzero((np.abs(along.imag) < radius) & (along.real > -radius))
    radar, actor = radar[pair], actor[pair]

    middle, way = [each * heading[actor].conj() for each in (offset[radar, actor], rays[radar, ray])]
    middle, way = [np.column_stack([each.real, each.imag]) for each in (middle, way)]
    sides = np.stack([middle - size[actor, :2] / 2, middle + size[actor, :2] / 2]) / np.where(way, way, 1e-9)
    enter = sides.min(0).max(1)
    leave = sides.max(0).min(1)
    met = (enter > 0) & (enter <= leave)
    return radar[met], ray[met], actor[met], enter[met]


def _records(measured: np.ndarray, own_velocity: np.ndarray, doubted: np.ndarray) -> np.ndarray:
    """Make points from rows of range, azimuth, radial velocity over the ground and cross-section."""
    distance, azimuth, speed, rcs = measured.T
    ray = np.exp(1j * azimuth)
    points = np.zeros(len(measured), RADAR_POINT)
    relative = speed - (own_velocity * ray.conj()).real
    for x, y, length in (("x", "y", distance), ("vx", "vy", relative), ("vx_comp", "vy_comp", speed)):
        points[x], points[y] = length * ray.real, length * ray.imag
    points["rcs"] = np.round(2 * rcs) / 2
    points["invalid_state"] = doubted
    points["dyn_prop"] = np.select([speed > 0.5, speed < -0.5], [0, 2], 1)  # Moving, oncoming, stationary.
    points["is_quality_valid"] = points["pdh0"] = 1
    points["ambig_state"] = 3
    # These codes of the deviations are the usual ones in nuScenes.
    points["x_rms"], points["y_rms"], points["vx_rms"], points["vy_rms"] = 19, 19, 16, 3
    return points
