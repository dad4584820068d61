"""The official submission files. A full one has three million boxes, so it is handled a sample at a time."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from flashbev_det.classes import ATTRIBUTES, MOVING_SPEED, NUSCENES, USUAL_ATTRIBUTES, Classes
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.boxes import Cuboids, WorldBoxes
from flashbev_det.geometry.frames import quaternions, rotation_matrices
from flashbev_det.jsonfile import read_json
from flashbev_det.metrics.entries import DETECTIONS, TRACKS, EntryReader, Format
from flashbev_det.metrics.protocol import PROTOCOL
from flashbev_det.outputs import write_file


@dataclass(frozen=True)
class Submission:
    samples: np.ndarray  # (S,): the split's samples that it covers, with or without boxes
    boxes: WorldBoxes  # by sample
    meta: dict[str, Any]
    identities: np.ndarray | None = None  # (M,) integers, in a tracking submission


class _File(msgspec.Struct):
    results: dict[str, msgspec.Raw]
    meta: Any = {}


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
    }
    names = np.array(classes.names, dtype=object)[boxes.label]
    if submission.identities is None:
        attributes = np.array(ATTRIBUTES, dtype=object)[boxes.attribute]
        columns |= {"detection_name": names, "detection_score": boxes.score, "attribute_name": attributes}
    else:
        identities = np.array([*map(str, submission.identities.tolist())], dtype=object)
        columns |= {"tracking_id": identities, "tracking_name": names, "tracking_score": boxes.score}
    starts, results = np.searchsorted(boxes.sample, np.arange(len(tokens) + 1)), {}
    # A dictionary for each box would take most of the time, and keep the garbage collector busy.
    entry = msgspec.defstruct("Entry", list(columns), gc=False)
    for sample in submission.samples.tolist():
        own = [_values(column[starts[sample] : starts[sample + 1]]) for column in columns.values()]
        results[str(tokens[sample])] = msgspec.Raw(msgspec.json.encode([*map(entry, *own)]))
    write_file(path, msgspec.json.encode({"meta": submission.meta, "results": results}))


def _values(column: np.ndarray) -> Iterable[Any]:
    """One for each row. Python makes tuples faster than NumPy makes lists."""
    return column.tolist() if column.ndim == 1 else zip(*column.T.tolist(), strict=True)


def read_submission(
    path: Path,
    tokens: np.ndarray,
    classes: Classes = NUSCENES,
    form: Format = DETECTIONS,
    limit: float = PROTOCOL.max_boxes_per_sample,
) -> tuple[Submission, list[str]]:
    """Return the part of a file that is about `tokens`, and its other tokens. `limit` is for one sample."""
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
    reader = EntryReader(path, classes, form, limit)
    tables = [reader.table(token, content.results[token]) for token in covered]
    meta, counts = content.meta, np.array([len(table) for table in tables], dtype=int)
    del content  # Its text is most of the memory.
    table = np.concatenate([np.empty((0, reader.COLUMNS)), *tables])
    del tables

    samples = np.array([row_of[token] for token in covered], dtype=int)
    centre, size, rotation, velocity, score, whole = np.split(table, [3, 6, 10, 12, 13], axis=1)
    # A size or a rotation matters only in a box that matches, so it is the scorer that refuses a bad one.
    unturnable = np.linalg.norm(rotation, axis=1) == 0
    rotation[unturnable] = 1
    axes = rotation_matrices(rotation)
    axes[unturnable] = np.nan
    cuboids = Cuboids(centre, size[:, [1, 0, 2]], axes, np.pad(velocity, [(0, 0), (0, 1)]))
    label, attribute, points, identity = whole.astype(int).T
    boxes = WorldBoxes(samples.repeat(counts), cuboids, label, attribute, score[:, 0], points)
    return Submission(samples, boxes, meta, identity if form is TRACKS else None), others
