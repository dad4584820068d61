"""What stands in the world: each kind's size, and its shape as a few coloured blocks."""

import colorsys
from dataclasses import dataclass

import numpy as np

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


@dataclass(frozen=True)
class Kind:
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
    """One object's blocks in metres, about the centre of its box."""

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
