"""Annotations that cannot be right.

Real labels hold odd boxes, while a wrong unit or convention changes them all. So most rules ask about a
majority, and name the first box of it.
"""

import numpy as np

from flashbev_det.data.index import Annotations, Keyframes
from flashbev_det.data.labels import covers
from flashbev_det.data.plausible import require_all

_USUAL_SIDE, _USUAL_DISTANCE = (0.02, 30), (0.1, 500)  # In metres, of most boxes.
_MAX_SIDE = 200
_SHIP_SIDE, _SHIP_HEIGHT = 500, 60  # Ships, trains and aircraft are longer than other things, but not tall.
_MAX_HEIGHT, _USUAL_HEIGHT = 4, 1.7  # Of cars and pedestrians.
_UNITS = {"kilometres": 1000, "feet": 0.3048, "inches": 0.0254, "centimetres": 0.01, "millimetres": 0.001}


def check_boxes(annotations: Annotations, categories: np.ndarray, keyframes: Keyframes) -> None:
    cuboids, sample = annotations.boxes.cuboids, annotations.boxes.sample
    (length, width, height), longest = cuboids.size.T, cuboids.size.max(1)
    scene = np.unique(keyframes.scene, return_inverse=True)[1][sample]
    is_car, is_pedestrian = (
        np.array([covers(name, category) for category in categories.tolist()], bool)[annotations.category]
        for name in ("car", "pedestrian")
    )

    def its_size(row: int) -> str:
        return f"its size is {width[row]:g} x {length[row]:g} x {height[row]:g}"

    def in_another_unit(row: int) -> str:
        usual = np.median(height[wrong & (scene == scene[row])])
        unit = min(_UNITS, key=lambda name: abs(np.log(usual * _UNITS[name] / _USUAL_HEIGHT)))
        return f"{its_size(row)}, but sizes must be in metres. Are they in {unit}?"

    require_all(cuboids.size.min(1) > 0, lambda row: f"{its_size(row)}, but each side must be positive")
    # A size in a smaller unit makes a box tower, or swallow the vehicle.
    to_vehicle = keyframes.global_from_ego[sample, :3, 3] - cuboids.centre
    offsets = np.abs(to_vehicle[:, None] @ cuboids.axes)[:, 0]
    is_ship = (longest > _USUAL_SIDE[1]) & (longest <= _SHIP_SIDE) & (height <= _SHIP_HEIGHT)
    is_ship &= (offsets > cuboids.size / 2)[:, :2].any(1)
    wrong = ~is_ship & (longest > _MAX_SIDE)
    wrong |= _most_of_scene(~is_ship & _outside(longest, _USUAL_SIDE), scene)
    wrong |= _share_of(height > _MAX_HEIGHT, is_car | is_pedestrian, 0.5)
    require_all(~wrong, in_another_unit)
    require_all(
        ~_share_of(width > 1.5 * length, is_car, 0.5),
        lambda row: f"{its_size(row)}, and most cars are as wide: the order must be width, length, height",
    )

    distance = np.linalg.norm(to_vehicle[:, :2], axis=1)
    require_all(
        ~_most_of_scene(_outside(distance, _USUAL_DISTANCE), scene),
        lambda row: (
            f"it is {distance[row]:.4g} from the vehicle, and most boxes of its scene are as implausible: "
            "translation must be in metres, and in the same global frame as in ego_pose.json"
        ),
    )
    # With w last, a box leans by as much as it should be turned, so some still stand upright.
    require_all(
        ~_share_of(cuboids.axes[:, 2, 2] < 0.5, np.ones(len(sample), bool), 0.25),
        lambda _: "it leans by over 60 degrees, like many others: rotation must be (w, x, y, z), with z up",
    )


def _outside(values: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    return (values < limits[0]) | (values > limits[1])


def _most_of_scene(odd: np.ndarray, scene: np.ndarray) -> np.ndarray:
    """The `odd` boxes of those scenes in which they are the majority."""
    return odd & (2 * np.bincount(scene, odd) > np.bincount(scene))[scene]


def _share_of(odd: np.ndarray, among: np.ndarray, share: float) -> np.ndarray:
    """The `odd` boxes `among` some, if they are more than `share` of those."""
    return odd & among & ((odd & among).sum() > share * among.sum())
