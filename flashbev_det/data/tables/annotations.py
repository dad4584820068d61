"""The tables' annotations become arrays here, and those that cannot be right are refused.

Real labels hold odd boxes, while a wrong unit or convention changes them all. So most rules ask about a
majority, and name the first box of it.
"""

import re
from pathlib import Path

import numpy as np

from flashbev_det.core.classes import ATTRIBUTES
from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.boxes import Cuboids, WorldBoxes
from flashbev_det.data.sensors.plausibility import check_intervals, require_all
from flashbev_det.data.tables import schema
from flashbev_det.data.tables.index import Annotations, Keyframes
from flashbev_det.data.tables.labels import covers
from flashbev_det.data.tables.schema import Table, read_table

# All lengths are in metres.
_USUAL_SIDE = (0.02, 30)  # Of most boxes.
_USUAL_DISTANCE = (0.1, 500)
_MAX_SIDE = 200
_SHIP_SIDE = 500  # Ships, trains and aircraft are longer than other things, but not tall.
_SHIP_HEIGHT = 60
_USUAL_HEIGHT = 1.7  # Of cars and pedestrians.
_MAX_HEIGHT = 4
_UNITS = {"kilometres": 1000, "feet": 0.3048, "inches": 0.0254, "centimetres": 0.01, "millimetres": 0.001}

# The most percent that is visible at each level. The T4 format's own tools take "none" for nuScenes' "v0-40".
_NAMED_LEVELS = {"none": 40, "partial": 60, "most": 80, "full": 100, "unavailable": -1}
_NUMBERED_LEVELS = {"1": 40, "2": 60, "3": 80, "4": 100}  # nuScenes' tokens; TruckScenes' levels.


def read_annotations(
    folder: Path, samples: Table[schema.SampleRecord], keyframes: Keyframes, notes: list[str]
) -> tuple[np.ndarray, Annotations]:
    """Read the categories' names, and the annotations of `samples`."""
    records = read_table(folder, "sample_annotation", schema.Annotation, needed=False)
    if not records.path.exists():
        notes.append(f"There is no {records.path.name}, so the dataset has no labels.")
    records = records.within(samples, "sample_token", notes)
    instances = read_table(folder, "instance", schema.Instance, needed=bool(records))
    categories = read_table(folder, "category", schema.Named, needed=bool(records))
    used, instance = np.unique(records.rows_in(instances, "instance_token"), return_inverse=True)
    category = instances.take(used).rows_in(categories, "category_token")[instance]
    names = np.array(categories.values("name"), dtype=str)
    sample = records.rows_in(samples, "sample_token")

    centre = records.numbers("translation", 3)
    size = records.numbers("size", 3)[:, [1, 0, 2]]
    velocity = _velocities(records, centre, samples.numbers("timestamp")[sample], notes)
    stated = records.values("global_velocity")
    if given := [row for row, each in enumerate(stated) if each]:
        velocity[given] = [(*stated[row], 0) for row in given]
    lidar_points = records.numbers("num_lidar_pts").astype(int)
    radar_points = records.numbers("num_radar_pts").astype(int)
    boxes = WorldBoxes(
        sample=sample,
        cuboids=Cuboids(centre, size, records.rotations(), velocity),
        label=np.full(len(records), -1),
        attribute=_attributes(folder, records, notes),
        score=np.ones(len(records)),
        points=np.where(lidar_points < 0, -1, lidar_points + radar_points),
    )
    visibility = _visibility(folder, records, notes)
    is_hidden = (visibility >= 0) & (visibility <= 40)
    annotations = Annotations(boxes, category, instance, is_hidden, lidar_points, radar_points, visibility)
    with records.blamed():
        check_boxes(annotations, names, keyframes)
    return names, annotations[np.argsort(sample, kind="stable")]


def _velocities(
    records: Table[schema.Annotation], centre: np.ndarray, microseconds: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Estimate level velocities as the devkit does: between the neighbours, if at most 1.5 s away each."""
    own = np.arange(len(records))
    links = [records.linked(side, notes) for side in ("prev", "next")]
    first, last = [np.where(rows >= 0, rows, own) for rows in links]
    try:
        check_intervals((microseconds - microseconds[first])[first != own], "an object's successive boxes")
    except UserError as error:
        raise UserError(f"{records.path.with_name('sample.json')}: {error}") from None
    span = 1e-6 * microseconds[last] - 1e-6 * microseconds[first]
    known = (span > 0) & (span <= 1.5 * ((first != own).astype(int) + (last != own)))
    return (centre[last] - centre[first]) * (1, 1, 0) / np.where(known, span, np.nan)[:, None]


def _attributes(folder: Path, records: Table[schema.Annotation], notes: list[str]) -> np.ndarray:
    """Find the position in `ATTRIBUTES` of each record's first attribute, where 0 is none."""
    attributes = read_table(folder, "attribute", schema.Named, needed=False)
    firsts = [tokens[0] if tokens else "" for tokens in records.values("attribute_tokens")]
    rows = attributes.find(firsts)
    if lost := sum(map(bool, firsts)) - np.count_nonzero(rows >= 0):
        notes.append(f"{lost} boxes name an attribute that is missing from attribute.json, and so have none.")
    known = [ATTRIBUTES.index(name) if name in ATTRIBUTES else 0 for name in attributes.values("name")]
    return np.array([*known, 0])[rows]


def _visibility(folder: Path, records: Table[schema.Annotation], notes: list[str]) -> np.ndarray:
    """Find the most percent visible of each record, by its token's level in `visibility.json`, or -1."""
    table = read_table(folder, "visibility", schema.Visibility, needed=False)
    levels = {str(each.token): str(each.level).strip().lower() for each in table}
    tokens = ["" if token is None else str(token) for token in records.values("visibility_token")]
    used = set(tokens) - {""}
    if used and not levels and used <= set(_NUMBERED_LEVELS):
        notes.append("Without levels in visibility.json, the token 1 is taken as under 40% visible.")
        levels = {token: token for token in used}

    # Numbers are understood only on TruckScenes' scale, since another may start at 0 or run the other way.
    meanings = _NAMED_LEVELS | (_NUMBERED_LEVELS if set(levels.values()) <= set(_NUMBERED_LEVELS) else {})
    for level in levels.values():
        if percent := re.fullmatch(r"v?\d+ ?- ?(\d+) ?%?", level):
            meanings[level] = min(int(percent[1]), 100)
    percents = {token: meanings[level] for token, level in levels.items() if level in meanings}
    if unknown := sorted(levels.get(token, token) for token in used - set(percents)):
        notes.append(
            f"The visibility {', '.join(unknown[:5])} is no level of visibility.json such as v0-40 or none, "
            "so its boxes count as visible."
        )
    return np.array([percents.get(token, -1) for token in tokens], dtype=np.int8)


def check_boxes(annotations: Annotations, categories: np.ndarray, keyframes: Keyframes) -> None:
    """Refuse sizes, positions and rotations that show a wrong unit or convention."""
    cuboids = annotations.boxes.cuboids
    sample = annotations.boxes.sample
    length, width, height = cuboids.size.T
    longest = cuboids.size.max(1)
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
    """Keep the `odd` boxes of those scenes in which they are the majority."""
    return odd & (2 * np.bincount(scene, odd) > np.bincount(scene))[scene]


def _share_of(odd: np.ndarray, among: np.ndarray, share: float) -> np.ndarray:
    """Keep the `odd` boxes `among` some, if they are more than `share` of those."""
    return odd & among & ((odd & among).sum() > share * among.sum())
