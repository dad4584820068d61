"""A generated scene has a road, the ego car's drive along it, and objects made of coloured blocks.

Places on it are (along, left) in metres from its centre line.
"""

import colorsys
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import cv2
import numpy as np
import shapely

from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import affine, rotation_matrices, yaw_matrices
from flashbev_det.data.tables.expansion import Layers

Block = tuple[float, float, float, float, float, str]  # back, front, half width, bottom, top, material

_FIXED_COLOURS = {
    "glass": (35, 45, 60),
    "tyre": (22, 22, 24),
    "headlight": (250, 245, 210),
    "taillight": (200, 25, 25),
    "white": (235, 235, 230),
    "orange": (240, 105, 25),
    "metal": (120, 124, 130),
    "skin": (195, 150, 120),
    "bark": (85, 62, 42),
}

# These are widths, from the centre line outwards.
LANE = 3.6
PARKING = 2.8
PAVEMENT = 3.0
_TEXEL = 0.125  # Metres.
_TEXELS = 768  # So the texture repeats every 96 m.

_RANGE = 62.0  # How far ahead of and behind the ego car there are objects.
_MAPPED = 100.0  # Likewise for the map.
_FASTEST = 12  # In m/s.

# Relative frequencies of what drives, is parked by the kerb, is on the pavement, and lies beyond it.
TRAFFIC = {"car": 70, "truck": 10, "bus": 7, "motorcycle": 8, "bicycle": 5}
_PARKED = {"car": 50, "truck": 6, "trailer": 3, "motorcycle": 4, "barrier": 18, "traffic_cone": 19}
ON_PAVEMENT = {"pedestrian": 60, "bicycle": 10, "pole": 18, "traffic_cone": 12}
BEYOND = {
    "car": 34,
    "truck": 4,
    "construction_vehicle": 7,
    "trailer": 3,
    "pedestrian": 8,
    "tree": 26,
    "hedge": 18,
}


@dataclass(frozen=True)
class Kind:
    """A kind describes what all objects of one class, or of one sort of scenery, are made of."""

    category: str  # In nuScenes; empty for scenery, which has no annotation.
    size: tuple[float, float, float]  # Typical length, width and height.
    blocks: tuple[Block, ...]  # As shares of the size, from the middle of the floor.
    spread: float = 0.07  # Of the size's logarithm.


def _wheels(*axles: float, length: float, top: float) -> tuple[Block, ...]:
    return tuple((x - length / 2, x + length / 2, 0.5, 0, top, "tyre") for x in axles)


def _lights(bottom: float, top: float) -> tuple[Block, ...]:
    return (0.48, 0.5, 0.42, bottom, top, "headlight"), (-0.5, -0.48, 0.42, bottom, top, "taillight")


# fmt: off
KINDS = {
    "car": Kind("vehicle.car", (4.6, 1.95, 1.7), (
        (-0.49, 0.49, 0.49, 0.14, 0.58, "paint"), (-0.36, 0.2, 0.43, 0.58, 0.93, "glass"),
        (-0.33, 0.14, 0.44, 0.93, 1, "paint"), *_wheels(-0.3, 0.3, length=0.15, top=0.36),
        *_lights(0.42, 0.52),
    )),
    "truck": Kind("vehicle.truck", (6.9, 2.5, 2.85), (
        (-0.49, 0.2, 0.49, 0.22, 1, "trim"), (0.22, 0.49, 0.47, 0.14, 0.52, "paint"),
        (0.22, 0.46, 0.45, 0.52, 0.78, "glass"), *_wheels(-0.28, 0.34, length=0.14, top=0.3),
        *_lights(0.23, 0.3),
    ), spread=0.12),
    "construction_vehicle": Kind("vehicle.construction", (6.4, 2.8, 3.2), (
        (-0.45, 0.2, 0.5, 0, 0.25, "tyre"), (-0.5, 0.12, 0.44, 0.25, 0.58, "yellow"),
        (-0.15, 0.1, 0.3, 0.58, 0.92, "glass"), (0.1, 0.46, 0.08, 0.85, 1, "yellow"),
        (0.4, 0.5, 0.2, 0.2, 0.85, "metal"),
    ), spread=0.12),
    "bus": Kind("vehicle.bus.rigid", (11.1, 2.9, 3.5), (
        (-0.495, 0.495, 0.49, 0.1, 0.48, "paint"), (-0.49, 0.49, 0.48, 0.48, 0.82, "glass"),
        (-0.495, 0.495, 0.49, 0.82, 1, "trim"), *_wheels(-0.28, 0.3, length=0.09, top=0.27),
        *_lights(0.2, 0.27),
    )),
    "trailer": Kind("vehicle.trailer", (12.2, 2.9, 3.85), (
        (-0.495, 0.5, 0.49, 0.3, 1, "paint"), (0.3, 0.32, 0.35, 0, 0.3, "metal"),
        *_wheels(-0.38, -0.27, length=0.09, top=0.27), _lights(0.3, 0.35)[1],
    )),
    "barrier": Kind("movable_object.barrier", (0.5, 2.5, 1.0), (
        (-0.5, 0.5, 0.5, 0, 0.3, "metal"), (-0.25, 0.25, 0.5, 0.3, 0.7, "white"),
        (-0.25, 0.25, 0.5, 0.7, 1, "orange"),
    )),
    "motorcycle": Kind("vehicle.motorcycle", (2.1, 0.8, 1.45), (
        (-0.5, 0.5, 0.12, 0, 0.4, "tyre"), (-0.38, 0.34, 0.36, 0.28, 0.68, "paint"),
        (0.22, 0.3, 0.5, 0.68, 0.78, "metal"), (-0.18, 0.08, 0.3, 0.68, 1, "trim"),
    )),
    "bicycle": Kind("vehicle.bicycle", (1.7, 0.6, 1.3), (
        (-0.5, -0.1, 0.05, 0, 0.52, "tyre"), (0.1, 0.5, 0.05, 0, 0.52, "tyre"),
        (-0.25, 0.28, 0.08, 0.45, 0.72, "paint"), (0.22, 0.29, 0.5, 0.72, 1, "metal"),
    )),
    "pedestrian": Kind("human.pedestrian.adult", (0.72, 0.67, 1.76), (
        (-0.3, 0.3, 0.3, 0, 0.48, "trim"), (-0.25, 0.25, 0.45, 0.48, 0.85, "paint"),
        (-0.1, 0.22, 0.15, 0.85, 1, "skin"),
    )),
    "traffic_cone": Kind("movable_object.trafficcone", (0.42, 0.42, 1.05), (
        (-0.5, 0.5, 0.5, 0, 0.1, "tyre"), (-0.35, 0.35, 0.35, 0.1, 0.45, "orange"),
        (-0.24, 0.24, 0.24, 0.45, 0.7, "white"), (-0.13, 0.13, 0.13, 0.7, 1, "orange"),
    )),
    "building": Kind("", (16, 10, 9), (
        (-0.49, 0.49, 0.49, 0, 1, "wall"), (-0.42, 0.42, 0.5, 0.2, 0.36, "glass"),
        (-0.5, 0.5, 0.4, 0.58, 0.74, "glass"),
    ), spread=0.25),
    "tree": Kind("", (2.8, 2.8, 6), (
        (-0.07, 0.07, 0.07, 0, 0.5, "bark"), (-0.5, 0.5, 0.5, 0.5, 0.82, "leaves"),
        (-0.3, 0.3, 0.3, 0.82, 1, "leaves"),
    ), spread=0.15),
    "hedge": Kind("", (3.5, 1.2, 1.1), ((-0.5, 0.5, 0.5, 0, 1, "leaves"),), spread=0.2),
    "pole": Kind("", (0.2, 0.2, 6), ((-0.5, 0.5, 0.5, 0, 1, "metal"),)),
}
# fmt: on


@dataclass(frozen=True)
class Shape:
    """A shape holds one object's blocks in metres, about the centre of its box."""

    size: np.ndarray  # (3,)
    low: np.ndarray  # (P, 3)
    high: np.ndarray  # (P, 3)
    colours: np.ndarray  # (P, 3) RGB from 0 to 255


def random_shape(kind: Kind, rng: np.random.Generator) -> Shape:
    size = kind.size * np.exp(kind.spread * rng.normal(size=3).clip(-2, 2))
    colours = _FIXED_COLOURS | {
        "paint": random_colour(rng, (0, 1), (0, 0.9), (0.15, 0.95)),
        "trim": random_colour(rng, (0, 1), (0, 0.5), (0.2, 0.95)),
        "wall": random_colour(rng, (0, 0.15), (0, 0.4), (0.4, 0.85)),
        "yellow": random_colour(rng, (0.09, 0.15), (0.7, 1), (0.7, 0.95)),
        "leaves": random_colour(rng, (0.2, 0.36), (0.4, 0.8), (0.25, 0.5)),
    }
    back, front, half, bottom, top = np.array([block[:5] for block in kind.blocks]).T
    inner = size - 0.02  # Keeps LiDAR points on the surface inside the annotated box.
    return Shape(
        size=size,
        low=np.column_stack([back, -half, bottom - 0.5]) * inner,
        high=np.column_stack([front, half, top - 0.5]) * inner,
        colours=np.array([colours[block[5]] for block in kind.blocks]),
    )


def random_colour(rng: np.random.Generator, *hsv_ranges: tuple[float, float]) -> tuple[float, float, float]:
    red, green, blue = colorsys.hsv_to_rgb(*[rng.uniform(*bounds) for bounds in hsv_ranges])
    return 255 * red, 255 * green, 255 * blue


def random_kind(frequencies: dict[str, int], rng: np.random.Generator) -> str:
    return str(
        rng.choice(list(frequencies), p=np.divide(list(frequencies.values()), sum(frequencies.values())))
    )


class Ground(Protocol):
    """The ground of a scene is flat, and has a map."""

    @property
    def layers(self) -> Layers: ...

    def colours(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Give the ground's colours (H, W, 3) in uint8, at the global positions (H, W)."""


class Course(Protocol):
    """A course is a line on the ground that actors follow, or stand beside."""

    def to_global(self, along: np.ndarray, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the positions (..., 2) in the world, and the line's heading at each."""


@dataclass(frozen=True, eq=False)
class Road:
    """A road is an arc of a circle. It is the ground of its scene, and the course of every actor."""

    pivot: np.ndarray  # (2,): the centre of its curve, in the global frame
    radius: float  # Positive if it bends left.
    heading: float  # At along = 0.
    lanes: int  # In each direction.
    texture: np.ndarray  # (left, along, 3) uint8
    length: float  # The most that the ego car drives.

    @cached_property
    def layers(self) -> Layers:
        along = np.arange(-_MAPPED, self.length + _MAPPED + 5, 5)
        edge = self.lanes * LANE
        kerb = edge + PARKING

        def line(left: float) -> np.ndarray:
            return self.to_global(along, np.array(left))[0]

        def strip(right: float, left: float) -> shapely.Polygon:
            return shapely.Polygon(np.concatenate([line(right), line(left)[::-1]]))

        return {
            "drivable_area": [strip(-kerb, kerb)],
            "walkway": [strip(side * kerb, side * (kerb + PAVEMENT)) for side in (1, -1)],
            "carpark_area": [strip(side * edge, side * kerb) for side in (1, -1)],
            "road_divider": [shapely.LineString(line(0))],
            "lane_divider": [
                shapely.LineString(line(lane * LANE)) for lane in range(1 - self.lanes, self.lanes) if lane
            ],
        }

    def to_global(self, along: np.ndarray, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heading = self.heading + along / self.radius
        outwards = np.stack([np.sin(heading), -np.cos(heading)], axis=-1)
        return self.pivot + (self.radius - left)[..., None] * outwards, heading

    def colours(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        cos, sin = float(np.cos(self.heading)), float(np.sin(self.heading))
        side = float(np.sign(self.radius))
        x, y = (x - float(self.pivot[0])) * side, (y - float(self.pivot[1])) * side
        along = self.radius * np.arctan2(cos * x + sin * y, sin * x - cos * y)
        left = self.radius - side * np.sqrt(x * x + y * y)
        rows = left / _TEXEL + _TEXELS // 2
        # OpenCV 4 rounds every map to fixed point, and 5 does not. A seed must give one world with both.
        whole, fraction = cv2.convertMaps(along / _TEXEL, rows, cv2.CV_16SC2)
        whole -= whole // _TEXELS * _TEXELS  # OpenCV's own wrapping is slow, and so is NumPy's remainder.
        return cv2.remap(self.texture, whole, fraction, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)


def random_road(length: float, rng: np.random.Generator) -> Road:
    lanes = int(rng.integers(1, 3))
    radius = float(rng.choice([-1, 1]) / rng.uniform(1 / 1000, 1 / 150))
    heading = rng.uniform(-np.pi, np.pi)
    pivot = rng.uniform(400, 1600, 2) + radius * np.array([-np.sin(heading), np.cos(heading)])
    return Road(pivot, radius, heading, lanes, _random_texture(lanes, rng), length)


def _random_texture(lanes: int, rng: np.random.Generator) -> np.ndarray:
    along = np.arange(_TEXELS) * _TEXEL
    offset = np.abs(along - along[_TEXELS // 2])
    kerb = lanes * LANE + PARKING
    texture = np.empty((_TEXELS, _TEXELS, 3), np.float32)
    texture[:] = random_colour(rng, (0.08, 0.33), (0.1, 0.6), (0.3, 0.55))
    texture[offset < kerb + PAVEMENT] = random_colour(rng, (0, 0.15), (0, 0.2), (0.5, 0.7))
    texture[offset < kerb] = random_colour(rng, (0, 1), (0, 0.08), (0.25, 0.48))
    for line in range(lanes + 1):
        painted = (along % 8 < 3) | (line in (0, lanes))
        texture[np.ix_(np.abs(offset - line * LANE) < 0.1, painted)] = (215, 190, 70) if line == 0 else 220
    for cells, strength in ((24, 0.07), (384, 0.05)):
        noise = rng.normal(1, strength, (cells, cells)).astype(np.float32)
        texture *= cv2.resize(noise, (_TEXELS, _TEXELS))[..., None]
    return texture.clip(0, 255).astype(np.uint8)


@dataclass(frozen=True)
class Actor:
    """An actor is an object that stands by its course, or moves along it at a steady speed."""

    kind: str
    shape: Shape
    along: float  # At time 0.
    left: float
    speed: float  # Along the course; negative against it.
    yaw: float  # From the course's heading.
    course: Course


@dataclass(frozen=True)
class GeneratedScene:
    """A scene gives the place of the ego car and of every actor at any time, in seconds."""

    ground: Ground
    ego: Actor
    actors: list[Actor]
    sun: np.ndarray  # (3,) unit vector towards it
    sky: np.ndarray  # (3,) RGB
    exposure: float
    sway_phase: np.ndarray  # (2,)

    def global_from_ego(self, time: float) -> np.ndarray:
        """Give the pose (4, 4) of the ego car, which rolls and pitches a little on its springs."""
        box = self._place([self.ego], time)
        tilt = 0.002 * np.sin(4 * time + self.sway_phase)
        return affine(box.axes[0] @ rotation_matrices([1, *tilt / 2, 0]), box.centre[0] * (1, 1, 0))

    def boxes(self, time: float) -> Cuboids:
        """Place the actors in the global frame; their velocities are left to the annotations' reader."""
        return self._place(self.actors, time)

    def _place(self, actors: list[Actor], time: float) -> Cuboids:
        along, left, yaw = np.array([(a.along + a.speed * time, a.left, a.yaw) for a in actors]).T
        size = np.array([actor.shape.size for actor in actors])
        position = np.empty((len(actors), 2))
        heading = np.empty(len(actors))
        for course in {actor.course for actor in actors}:
            own = np.array([actor.course is course for actor in actors])
            position[own], heading[own] = course.to_global(along[own], left[own])
        centre = np.column_stack([position, size[:, 2] / 2 + 0.01])  # Clear of the ground's LiDAR points.
        return Cuboids(centre, size, yaw_matrices(heading + yaw), np.full_like(centre, np.nan))


def random_scene(duration: float, rng: np.random.Generator) -> GeneratedScene:
    road = random_road(_FASTEST * duration, rng)
    lane_speeds = {
        -direction * (lane + 0.5) * LANE: direction * rng.uniform(3, _FASTEST)
        for lane in range(road.lanes)
        for direction in (1, -1)
    }
    ego_left = -(rng.integers(road.lanes) + 0.5) * LANE
    ego_shape = random_shape(KINDS["car"], rng)
    ego = Actor("car", ego_shape, 0, ego_left, lane_speeds[ego_left], rng.normal(0, 0.03), road)
    # The ego frame's origin is the rear axle, so the car's own place is further ahead.
    taken = [_footprint(Actor("car", ego_shape, 1.4, ego.left, ego.speed, 0, road), duration, clearance=1.2)]
    actors = []

    def scatter(
        kinds: dict[str, int], spacing: float, lefts: tuple[float, float], speed: float, turn: float
    ) -> None:
        """Try a place every `spacing` metres on average, wherever the ego car will come near."""
        passed = (ego.speed - speed) * duration
        start, stop = min(passed, 0) - _RANGE, max(passed, 0) + _RANGE
        for _ in range(rng.poisson((stop - start) / spacing)):
            kind = random_kind(kinds, rng)
            left = rng.uniform(min(lefts), max(lefts))
            own_speed = speed
            yaw = (np.pi if left > 0 else 0) + rng.uniform(-turn, turn)
            if kind == "barrier":
                yaw += np.pi / 2
            if kind == "pedestrian" and rng.random() < 0.6:
                own_speed = rng.choice([-1, 1]) * rng.uniform(0.8, 1.7)
                yaw = 0 if own_speed > 0 else np.pi
            actor = Actor(
                kind, random_shape(KINDS[kind], rng), rng.uniform(start, stop), left, own_speed, yaw, road
            )
            footprint = _footprint(actor, duration)
            if not _collides(footprint, np.array(taken)):
                taken.append(footprint)
                actors.append(actor)

    for left, speed in lane_speeds.items():
        scatter(TRAFFIC, rng.uniform(25, 60), (left - 0.3, left + 0.3), speed, 0.03)
    for side in (1, -1):
        parking = road.lanes * LANE + PARKING / 2
        kerb = road.lanes * LANE + PARKING
        scatter(_PARKED, rng.uniform(10, 30), (side * parking, side * (parking + 0.3)), 0, 0.06)
        scatter(ON_PAVEMENT, 18, (side * (kerb + 0.5), side * (kerb + PAVEMENT)), 0, np.pi)
        scatter({"building": 1}, 22, (side * (kerb + 22), side * (kerb + 32)), 0, 0.1)
        scatter(BEYOND, 13, (side * (kerb + PAVEMENT + 4), side * (kerb + 20)), 0, np.pi)
    return lit_scene(road, ego, actors, rng)


def lit_scene(ground: Ground, ego: Actor, actors: list[Actor], rng: np.random.Generator) -> GeneratedScene:
    """Complete a scene with random weather."""
    sun = np.array([*rng.normal(size=2), rng.uniform(0.6, 2)])
    sky = np.array(random_colour(rng, (0.52, 0.64), (0.05, 0.5), (0.7, 1)))
    return GeneratedScene(
        ground, ego, actors, sun / np.linalg.norm(sun), sky, rng.uniform(0.8, 1.15), rng.uniform(0, 7, 2)
    )


def _footprint(actor: Actor, duration: float, clearance: float = 0.15) -> np.ndarray:
    """Give (first along, last along, left, half length, half width) of a rectangle along the road."""
    length, width = np.abs(yaw_matrices(actor.yaw)[:2, :2]) @ actor.shape.size[:2] / 2
    # Distances along the road shrink on the inside of its curve, by up to a quarter.
    stretch = 1 + abs(actor.left) / 110
    last = actor.along + actor.speed * duration
    return np.array([actor.along, last, actor.left, (length + clearance) * stretch, width + 0.15])


def _collides(new: np.ndarray, taken: np.ndarray) -> bool:
    first, last, beside = (taken[:, :3] - new[:3]).T
    nearest = np.where(first * last < 0, 0, np.minimum(np.abs(first), np.abs(last)))
    return bool(((nearest < taken[:, 3] + new[3]) & (np.abs(beside) < taken[:, 4] + new[4])).any())
