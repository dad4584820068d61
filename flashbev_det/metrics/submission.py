"""The official submission format. A full one has three million boxes, so it is handled a sample at a time."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from flashbev_det.classes import ATTRIBUTES, MOVING_SPEED, NUSCENES, USUAL_ATTRIBUTES, Classes
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.boxes import Cuboids, WorldBoxes
from flashbev_det.geometry.frames import quaternions, rotation_matrices
from flashbev_det.jsonfile import read_json
from flashbev_det.metrics.scoring import PROTOCOL
from flashbev_det.outputs import write_file


@dataclass(frozen=True)
class Submission:
    samples: np.ndarray  # (S,): the split's samples that it covers, with or without boxes
    boxes: WorldBoxes  # by sample
    meta: dict[str, Any]


class _Box(msgspec.Struct, gc=False, kw_only=True):
    sample_token: str | None = None
    translation: tuple[float | None, float | None, float | None]
    size: tuple[float | None, float | None, float | None]
    rotation: tuple[float | None, float | None, float | None, float | None]
    velocity: tuple[float | None, float | None]
    detection_name: str
    detection_score: float | None
    attribute_name: str
    num_pts: float | None = None


class _File(msgspec.Struct):
    results: dict[str, msgspec.Raw]
    meta: Any = {}


_BOXES = msgspec.json.Decoder(list[_Box], strict=False)
_NUMBERS = {"translation": 3, "size": 3, "rotation": 4, "velocity": 2}


def submission_meta(sensors: Collection[str]) -> dict[str, Any]:
    """What a submission declares of its inputs."""
    used = [sensor.removesuffix("s") for sensor in sensors]
    return {f"use_{name}": name in used for name in ("camera", "lidar", "radar", "map", "external")}


def to_world(
    sample: np.ndarray,
    boxes: np.ndarray,
    score: np.ndarray,
    label: np.ndarray,
    global_from_grid: np.ndarray,
    classes: Classes = NUSCENES,
) -> WorldBoxes:
    """Move flat boxes (M, 9) from their samples' own frames to the global one. Speed sets the attribute."""
    cuboids = Cuboids.from_flat(boxes.astype(float)).moved(global_from_grid[sample])
    moving = np.linalg.norm(cuboids.velocity[:, :2], axis=1) > MOVING_SPEED
    usual = [list(map(ATTRIBUTES.index, USUAL_ATTRIBUTES.get(name, ("", "")))) for name in classes.names]
    attribute = np.array(usual)[label, moving.astype(int)]
    return WorldBoxes(sample, cuboids, label, attribute, score.astype(float), np.full(len(sample), -1))


def write_submission(
    path: Path, submission: Submission, tokens: np.ndarray, classes: Classes = NUSCENES
) -> None:
    boxes, cuboids = submission.boxes, submission.boxes.cuboids
    columns = {
        "sample_token": tokens.astype(object)[boxes.sample],
        "translation": cuboids.centre,
        "size": cuboids.size[:, [1, 0, 2]],
        "rotation": quaternions(cuboids.axes),
        "velocity": cuboids.velocity[:, :2],
        "detection_name": np.array(classes.names, dtype=object)[boxes.label],
        "detection_score": boxes.score,
        "attribute_name": np.array(ATTRIBUTES, dtype=object)[boxes.attribute],
    }
    starts, results = np.searchsorted(boxes.sample, np.arange(len(tokens) + 1)), {}
    for sample in submission.samples.tolist():
        own = [column[starts[sample] : starts[sample + 1]].tolist() for column in columns.values()]
        entries = [dict(zip(columns, row, strict=True)) for row in zip(*own, strict=True)]
        results[str(tokens[sample])] = msgspec.Raw(msgspec.json.encode(entries))
    write_file(path, msgspec.json.encode({"meta": submission.meta, "results": results}))


def read_submission(
    path: Path, tokens: np.ndarray, classes: Classes = NUSCENES
) -> tuple[Submission, list[str]]:
    """The part of a file that is about `tokens`, and its other samples' tokens."""
    require(path.is_file(), f"results: {path} is not a file")
    try:
        content = read_json(path, _File)
    except msgspec.ValidationError as error:
        raise UserError(
            f'{path} is not a nuScenes submission, which maps sample tokens to boxes under "results"'
        ) from error
    row_of = {token: row for row, token in enumerate(tokens.tolist())}
    covered, others = [
        [token for token in content.results if (token in row_of) == own] for own in (True, False)
    ]
    names = {"detection_name": classes.names, "attribute_name": ATTRIBUTES}
    tables = [_parse_boxes(path, token, content.results[token], names) for token in covered]
    meta, counts = content.meta, np.array([len(table) for table in tables], dtype=int)
    del content  # Its text is most of the memory.
    table = np.concatenate([np.empty((0, 16)), *tables])
    del tables

    samples = np.array([row_of[token] for token in covered], dtype=int)
    centre, size, rotation, velocity, score, whole = np.split(table, [3, 6, 10, 12, 13], axis=1)
    # A size or a rotation matters only in a box that matches, so it is the scorer that refuses a bad one.
    unturnable = np.linalg.norm(rotation, axis=1) == 0
    rotation[unturnable] = 1
    axes = rotation_matrices(rotation)
    axes[unturnable] = np.nan
    cuboids = Cuboids(centre, size[:, [1, 0, 2]], axes, np.pad(velocity, [(0, 0), (0, 1)]))
    label, attribute, points = whole.astype(int).T
    boxes = WorldBoxes(samples.repeat(counts), cuboids, label, attribute, score[:, 0], points)
    return Submission(samples, boxes, meta), others


def _parse_boxes(path: Path, token: str, text: msgspec.Raw, names: dict[str, tuple[str, ...]]) -> np.ndarray:
    """(M, 16): the `_NUMBERS`, the score, the positions in `names`, and 0 for a box without points or -1."""
    try:
        boxes = _BOXES.decode(text)
    except msgspec.ValidationError as error:
        raise UserError(
            f"{path}: sample {token} must have a list of boxes in the official format: {error}"
        ) from error
    limit, a_box = PROTOCOL.max_boxes_per_sample, f"{path}: a box of sample {token} has"
    require(len(boxes) <= limit, f"{path}: sample {token} has {len(boxes)} boxes; the limit is {limit}")
    require({box.sample_token for box in boxes} <= {token, None}, f"{a_box} another sample's sample_token")

    columns = {
        field: np.array([*chain.from_iterable(map(attrgetter(field), boxes))], dtype=float).reshape(-1, width)
        for field, width in _NUMBERS.items()
    }
    columns["detection_score"] = np.array([box.detection_score for box in boxes], dtype=float)
    for field, values in columns.items():  # A velocity may be unknown.
        require(field == "velocity" or np.isfinite(values).all(), f"{a_box} a {field} that is not finite")
    for field, choices in names.items():
        index_of = {name: index for index, name in enumerate(choices)}
        try:
            columns[field] = np.fromiter(map(index_of.__getitem__, map(attrgetter(field), boxes)), int)
        except KeyError as error:
            raise UserError(f"{a_box} the {field} {error}, which is none of {choices}") from None
    return np.column_stack([*columns.values(), [0 if box.num_pts == 0 else -1 for box in boxes]])
