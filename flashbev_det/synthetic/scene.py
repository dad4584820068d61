"""One scene: a road, the ego car's drive along it, and everything around."""

from dataclasses import dataclass

import numpy as np

from flashbev_det.geometry.boxes import Cuboids
from flashbev_det.geometry.frames import affine, rotation_matrices, yaw_matrices
from flashbev_det.synthetic.road import LANE, PARKING, PAVEMENT, Road, random_road
from flashbev_det.synthetic.shapes import KINDS, Shape, random_colour, random_shape

_REACH = 62.0  # How far ahead of and behind the ego car there are objects.

# Relative frequencies of what drives, is parked by the kerb, is on the pavement, and lies beyond it.
_TRAFFIC = {"car": 70, "truck": 10, "bus": 7, "motorcycle": 8, "bicycle": 5}
_PARKED = {"car": 50, "truck": 6, "trailer": 3, "motorcycle": 4, "barrier": 18, "traffic_cone": 19}
_ON_PAVEMENT = {"pedestrian": 60, "bicycle": 10, "pole": 18, "traffic_cone": 12}
_BEYOND = {
    "car": 34,
    "truck": 4,
    "construction_vehicle": 7,
    "trailer": 3,
    "pedestrian": 8,
    "tree": 26,
    "hedge": 18,
}


@dataclass(frozen=True)
class Actor:
    kind: str
    shape: Shape
    along: float  # At time 0.
    left: float
    speed: float  # Along the road; negative against it.
    yaw: float  # From the road's heading.


@dataclass(frozen=True)
class Scene:
    road: Road
    ego: Actor
    actors: list[Actor]
    sun: np.ndarray  # (3,) unit vector towards it
    sky: np.ndarray  # (3,) RGB
    exposure: float
    sway_phase: np.ndarray  # (2,)

    def global_from_ego(self, time: float) -> np.ndarray:
        """The ego car rolls and pitches a little on its springs."""
        box = self._place([self.ego], time)
        tilt = 0.002 * np.sin(4 * time + self.sway_phase)
        return affine(box.axes[0] @ rotation_matrices([1, *tilt / 2, 0]), box.centre[0] * (1, 1, 0))

    def boxes(self, time: float) -> Cuboids:
        """The actors in the global frame; their velocities are left to the annotations' reader."""
        return self._place(self.actors, time)

    def _place(self, actors: list[Actor], time: float) -> Cuboids:
        along, left, yaw = np.array([(a.along + a.speed * time, a.left, a.yaw) for a in actors]).T
        size = np.array([actor.shape.size for actor in actors])
        position, heading = self.road.to_global(along, left)
        centre = np.column_stack([position, size[:, 2] / 2 + 0.01])  # Clear of the ground's LiDAR points.
        return Cuboids(centre, size, yaw_matrices(heading + yaw), np.full_like(centre, np.nan))


def random_scene(duration: float, rng: np.random.Generator) -> Scene:
    road = random_road(rng)
    lane_speeds = {
        -direction * (lane + 0.5) * LANE: direction * rng.uniform(3, 12)
        for lane in range(road.lanes)
        for direction in (1, -1)
    }
    ego_left = -(rng.integers(road.lanes) + 0.5) * LANE
    ego_shape = random_shape(KINDS["car"], rng)
    ego = Actor("car", ego_shape, 0, ego_left, lane_speeds[ego_left], rng.normal(0, 0.03))
    # The ego frame's origin is the rear axle, so the car's own place is further ahead.
    taken = [_footprint(Actor("car", ego_shape, 1.4, ego.left, ego.speed, 0), duration, clearance=1.2)]
    actors = []

    def scatter(
        kinds: dict[str, int], spacing: float, lefts: tuple[float, float], speed: float, turn: float
    ) -> None:
        """Try a place every `spacing` metres on average, wherever the ego car will come near."""
        passed = (ego.speed - speed) * duration
        start, stop = min(passed, 0) - _REACH, max(passed, 0) + _REACH
        for _ in range(rng.poisson((stop - start) / spacing)):
            kind = str(rng.choice(list(kinds), p=np.divide(list(kinds.values()), sum(kinds.values()))))
            left = rng.uniform(min(lefts), max(lefts))
            own_speed, yaw = speed, (np.pi if left > 0 else 0) + rng.uniform(-turn, turn)
            if kind == "barrier":
                yaw += np.pi / 2
            if kind == "pedestrian" and rng.random() < 0.6:
                own_speed = rng.choice([-1, 1]) * rng.uniform(0.8, 1.7)
                yaw = 0 if own_speed > 0 else np.pi
            actor = Actor(
                kind, random_shape(KINDS[kind], rng), rng.uniform(start, stop), left, own_speed, yaw
            )
            footprint = _footprint(actor, duration)
            if not _collides(footprint, np.array(taken)):
                taken.append(footprint)
                actors.append(actor)

    for left, speed in lane_speeds.items():
        scatter(_TRAFFIC, rng.uniform(25, 60), (left - 0.3, left + 0.3), speed, 0.03)
    for side in (1, -1):
        parking, kerb = road.lanes * LANE + PARKING / 2, road.lanes * LANE + PARKING
        scatter(_PARKED, rng.uniform(10, 30), (side * parking, side * (parking + 0.3)), 0, 0.06)
        scatter(_ON_PAVEMENT, 18, (side * (kerb + 0.5), side * (kerb + PAVEMENT)), 0, np.pi)
        scatter({"building": 1}, 22, (side * (kerb + 22), side * (kerb + 32)), 0, 0.1)
        scatter(_BEYOND, 13, (side * (kerb + PAVEMENT + 4), side * (kerb + 20)), 0, np.pi)

    sun = np.array([*rng.normal(size=2), rng.uniform(0.6, 2)])
    sky = np.array(random_colour(rng, (0.52, 0.64), (0.05, 0.5), (0.7, 1)))
    return Scene(
        road, ego, actors, sun / np.linalg.norm(sun), sky, rng.uniform(0.8, 1.15), rng.uniform(0, 7, 2)
    )


def _footprint(actor: Actor, duration: float, clearance: float = 0.15) -> np.ndarray:
    """(first along, last along, left, half length, half width) of a rectangle in line with the road."""
    length, width = np.abs(yaw_matrices(actor.yaw)[:2, :2]) @ actor.shape.size[:2] / 2
    # Distances along the road shrink on the inside of its curve, by up to a quarter.
    stretch = 1 + abs(actor.left) / 110
    last = actor.along + actor.speed * duration
    return np.array([actor.along, last, actor.left, (length + clearance) * stretch, width + 0.15])


def _collides(new: np.ndarray, taken: np.ndarray) -> bool:
    first, last, beside = (taken[:, :3] - new[:3]).T
    nearest = np.where(first * last < 0, 0, np.minimum(np.abs(first), np.abs(last)))
    return bool(((nearest < taken[:, 3] + new[3]) & (np.abs(beside) < taken[:, 4] + new[4])).any())
