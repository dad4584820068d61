"""The official submission format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flashbev_det.classes import ATTRIBUTES, CLASSES, MOVING_SPEED, USUAL_ATTRIBUTES
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.boxes import Cuboids, WorldBoxes
from flashbev_det.geometry.frames import quaternions, rotation_matrices
from flashbev_det.metrics.scoring import PROTOCOL

_ATTRIBUTE_BY_MOTION = np.array(
    [[ATTRIBUTES.index(name) for name in USUAL_ATTRIBUTES[cls]] for cls in CLASSES]
)


@dataclass(frozen=True)
class Submission:
    samples: np.ndarray  # (S,): the split's samples that it covers, with or without boxes
    boxes: WorldBoxes
    meta: dict[str, Any]


def submission_meta(sensor: str) -> dict[str, Any]:
    """What a submission declares of its inputs."""
    return {f"use_{name}": name == sensor for name in ("camera", "lidar", "radar", "map", "external")}


def to_world(
    sample: np.ndarray, boxes: np.ndarray, score: np.ndarray, label: np.ndarray, global_from_grid: np.ndarray
) -> WorldBoxes:
    """Move flat boxes (M, 9) from their samples' own frames to the global one. Speed sets the attribute."""
    cuboids = Cuboids.from_flat(boxes.astype(float)).moved(global_from_grid[sample])
    moving = np.linalg.norm(cuboids.velocity[:, :2], axis=1) > MOVING_SPEED
    attribute = _ATTRIBUTE_BY_MOTION[label, moving.astype(int)]
    return WorldBoxes(sample, cuboids, label, attribute, score.astype(float), np.full(len(sample), -1))


def write_submission(path: Path, submission: Submission, tokens: np.ndarray) -> None:
    boxes, cuboids = submission.boxes, submission.boxes.cuboids
    columns = {
        "sample_token": tokens.astype(object)[boxes.sample],
        "translation": cuboids.centre,
        "size": cuboids.size[:, [1, 0, 2]],
        "rotation": quaternions(cuboids.axes),
        "velocity": cuboids.velocity[:, :2],
        "detection_name": np.array(CLASSES, dtype=object)[boxes.label],
        "detection_score": boxes.score,
        "attribute_name": np.array(ATTRIBUTES, dtype=object)[boxes.attribute],
    }
    results: dict[str, list[dict[str, Any]]] = {token: [] for token in tokens[submission.samples].tolist()}
    for row in zip(*(column.tolist() for column in columns.values()), strict=True):
        results[row[0]].append(dict(zip(columns, row, strict=True)))
    path.write_text(json.dumps({"meta": submission.meta, "results": results}))


def read_submission(path: Path, tokens: np.ndarray) -> tuple[Submission, int]:
    """The part of a file that is about `tokens`, and how many other samples it has."""
    require(path.is_file(), f"results: {path} is not a file")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    require(
        isinstance(content, dict) and isinstance(content.get("results"), dict),
        f'{path} is not a nuScenes submission, which maps sample tokens to boxes under "results"',
    )
    row_of = {token: row for row, token in enumerate(tokens.tolist())}
    results = {token: boxes for token, boxes in content["results"].items() if token in row_of}
    limit = PROTOCOL.max_boxes_per_sample
    for token, boxes in results.items():
        require(isinstance(boxes, list), f"{path}: sample {token} must have a list of boxes")
        require(len(boxes) <= limit, f"{path}: sample {token} has {len(boxes)} boxes; the limit is {limit}")
    samples = np.array([row_of[token] for token in results], dtype=int)
    try:
        world_boxes = _parse_boxes(results, samples)
    except ValueError:
        raise UserError(f"{path}: {_first_fault(results)}") from None
    return Submission(samples, world_boxes, content.get("meta", {})), len(content["results"]) - len(results)


def _first_fault(results: dict[str, list[Any]]) -> str:
    for token, boxes in results.items():
        try:
            _parse_boxes({token: boxes}, np.zeros(1, int))
        except ValueError as error:
            return f"a box of sample {token} {error}"
    raise AssertionError("a file fails only if one of its samples does")


def _parse_boxes(results: dict[str, list[Any]], samples: np.ndarray) -> WorldBoxes:
    """Raises a ValueError whose text completes "a box ..."."""
    boxes = [box for listed in results.values() for box in listed]
    if not all(isinstance(box, dict) for box in boxes):
        raise ValueError("is not an object")
    if any(box.get("sample_token", token) != token for token, listed in results.items() for box in listed):
        raise ValueError("has another sample's sample_token")
    size, rotation = _numbers(boxes, "size", 3), _numbers(boxes, "rotation", 4)
    if (size <= 0).any():
        raise ValueError("has a size that is not positive")
    if not np.linalg.norm(rotation, axis=1).all():
        raise ValueError("has a rotation of zero length")
    velocity = np.pad(_numbers(boxes, "velocity", 2), [(0, 0), (0, 1)])
    return WorldBoxes(
        sample=np.repeat(samples, np.array([len(listed) for listed in results.values()], dtype=int)),
        cuboids=Cuboids(
            _numbers(boxes, "translation", 3), size[:, [1, 0, 2]], rotation_matrices(rotation), velocity
        ),
        label=_positions(boxes, "detection_name", CLASSES),
        attribute=_positions(boxes, "attribute_name", ATTRIBUTES),
        score=_numbers(boxes, "detection_score"),
        points=np.array([0 if box.get("num_pts") == 0 else -1 for box in boxes], dtype=int),
    )


def _numbers(boxes: list[dict[str, Any]], field: str, *shape: int) -> np.ndarray:
    try:
        values = np.array([box[field] for box in boxes], dtype=float) if boxes else np.empty((0, *shape))
    except (KeyError, TypeError, ValueError, OverflowError):
        values = None
    if values is None or values.shape[1:] != shape:
        raise ValueError(f"needs a {field} of {f'{shape[0]} numbers' if shape else 'one number'}")
    if field != "velocity" and not np.isfinite(values).all():  # A velocity may be unknown.
        raise ValueError(f"has a {field} that is not finite")
    return values


def _positions(boxes: list[dict[str, Any]], field: str, names: tuple[str, ...]) -> np.ndarray:
    for box in boxes:
        if box.get(field) not in names:
            raise ValueError(f"has the {field} {box.get(field)!r}, which is none of {names}")
    return np.array([names.index(box[field]) for box in boxes], dtype=int)
