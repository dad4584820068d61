"""The official submission files are read, checked and written here.

A full one has three million boxes in over a gigabyte of text, which is therefore never held whole.
"""

import re
import struct
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from flashbev_det.core.classes import ATTRIBUTES, MOVING_SPEED, NUSCENES, USUAL_ATTRIBUTES, Classes
from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import decode_json, read_json, replacing
from flashbev_det.core.geometry.boxes import Cuboids, WorldBoxes
from flashbev_det.core.geometry.frames import quaternions, rotation_matrices
from flashbev_det.data.tables.root import Index
from flashbev_det.data.tables.splits import Split, select_split
from flashbev_det.evaluation.detection.protocol import PROTOCOL
from flashbev_det.evaluation.tracking.protocol import tracked_names

_Pair = tuple[float | None, float | None]
_NUMBERS = {"translation": 3, "size": 3, "rotation": 4, "velocity": 2}
_SCORE, _LABEL, _COLUMNS = 12, 13, 17  # Of a sample's table: the `_NUMBERS`, the score, and four integers.

_BLOCK = 1 << 21  # Bytes that are read at once.
_BETWEEN_SAMPLES = re.compile(rb"\}\s*\]\s*,")


@dataclass(frozen=True)
class Submission:
    """A submission holds one detector's or tracker's boxes on a split."""

    samples: np.ndarray  # (S,): the split's samples that it covers, with or without boxes
    boxes: WorldBoxes  # by sample
    meta: dict[str, bool]  # Which inputs the detector used.
    identities: np.ndarray | None = None  # (M,) integers, in a tracking submission


@dataclass(frozen=True)
class SubmissionFile:
    """This holds a file's boxes as they were read, in less memory than a `Submission` needs."""

    tables: dict[int, np.ndarray]  # By sample, from `_SampleReader.table`.
    meta: dict[str, bool]
    has_identities: bool

    def labels(self) -> set[int]:
        """Give the classes that have a box."""
        return {int(label) for table in self.tables.values() for label in np.unique(table[:, _LABEL])}

    def labels_with_velocity(self) -> set[int]:
        """Give the classes that have a box which moves."""
        labels = [table[is_moving(table[:, _SCORE - 2 : _SCORE]), _LABEL] for table in self.tables.values()]
        return {int(label) for each in labels for label in np.unique(each)}

    def submission(self, samples: Iterable[int] | None = None) -> Submission:
        """Give the boxes of those `samples` that the file covers, or else all in the file's order."""
        covered = [each for each in (self.tables if samples is None else samples) if each in self.tables]
        tables = [self.tables[sample] for sample in covered]
        table = np.concatenate([np.empty((0, _COLUMNS)), *tables])
        centre, size, rotation, velocity, score, whole = np.split(table, [3, 6, 10, _SCORE, _LABEL], axis=1)
        # A size or a rotation matters only in a box that matches, so it is the scorer that refuses a bad one.
        unturnable = np.linalg.norm(rotation, axis=1) == 0
        rotation[unturnable] = 1
        axes = rotation_matrices(rotation)
        axes[unturnable] = np.nan
        cuboids = Cuboids(centre.copy(), size[:, [1, 0, 2]], axes, np.pad(velocity, [(0, 0), (0, 1)]))
        label, attribute, points, identity = whole.astype(int).T
        rows = np.array(covered, dtype=int)
        sample = rows.repeat(np.array([*map(len, tables)], dtype=int))
        boxes = WorldBoxes(sample, cuboids, label, attribute, score[:, 0].copy(), points)
        return Submission(rows, boxes, self.meta, identity if self.has_identities else None)


class _File(msgspec.Struct):
    results: dict[str, msgspec.Raw]
    meta: object = None


class _Box(msgspec.Struct, gc=False, kw_only=True):
    sample_token: str | None = None
    translation: tuple[float | None, float | None, float | None]
    size: tuple[float | None, float | None, float | None]
    rotation: tuple[float | None, float | None, float | None, float | None]
    velocity: _Pair | None = None
    num_pts: float | None = None


class _BareDetection(_Box, kw_only=True):
    detection_name: str
    detection_score: float | None


class _Detection(_BareDetection, kw_only=True):
    velocity: _Pair
    attribute_name: str


class _Tracked(_Box, kw_only=True):
    tracking_name: str
    tracking_score: float | None
    tracking_id: str | int | float


@dataclass(frozen=True)
class Format:
    """A format is what a file of one task must give for each box."""

    task: str
    decoder: msgspec.json.Decoder


DETECTIONS = Format("detection", msgspec.json.Decoder(list[_Detection], strict=False))
BARE_DETECTIONS = Format("detection", msgspec.json.Decoder(list[_BareDetection], strict=False))  # To track.
TRACKS = Format("tracking", msgspec.json.Decoder(list[_Tracked], strict=False))

_OTHER_TASK = {
    "detection": (
        TRACKS,
        "a tracking submission, not one of detections: it is for flashbev score task=tracking",
    ),
    "tracking": (
        BARE_DETECTIONS,
        "a detection submission, not one of tracks: give its boxes identities with flashbev track, "
        "or score it with task=detection",
    ),
}


def submission_meta(sensors: Collection[str]) -> dict[str, bool]:
    """Return what a submission declares of its inputs."""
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


def is_moving(velocity: np.ndarray) -> np.ndarray:
    """Tell which velocities (M, 2) are known and not zero. A detector without any writes zeros."""
    return np.isfinite(velocity).all(1) & velocity.any(1)


def labelled_split(index: Index, choice: str | list[str] | None) -> Split:
    """Select the split to score against, and refuse one without annotations."""
    split = select_split(index, choice)
    require(len(split.annotations), f"the split {split.name} has no annotations to score against")
    return split


def read_results(
    path: Path, index: Index, split: Split, form: Format = DETECTIONS
) -> tuple[Submission, list[str]]:
    """Return a file's part that is about `split`, and notes for its scores."""
    file, notes = read_split(path, index, split, form)
    submission = file.submission()
    return submission, [*notes, *_unfound(submission, split)]


def read_split(path: Path, index: Index, split: Split, form: Format) -> tuple[SubmissionFile, list[str]]:
    """Return a file's part that is about `split`, and notes. A file without samples covers them all."""
    tokens = split.keyframes.token
    limit = np.inf if split.imported else PROTOCOL.max_boxes_per_sample
    file, others = _read(path, tokens, _SampleReader(path, split.classes, form, limit))
    require(file.tables or not others, f"{path} has no sample of {split.name}: check data.split")
    # Tables that are an excerpt, as v1.0-mini is, lack most samples of a file for the whole dataset.
    unknown = sorted(set(others) - set(index.keyframes.token.tolist()))
    require(
        not unknown or len(tokens) == len(file.tables) <= len(unknown),
        f"{path} has sample tokens that {index.root / index.version} does not know ({len(unknown)}, such as "
        f"{' '.join(unknown[:1])}): remove them, or check data.root and data.version",
    )
    if not file.tables:
        file = replace(file, tables=dict.fromkeys(range(len(tokens)), np.empty((0, _COLUMNS))))
    ignored = f"{len(others)} samples of the file are not in {split.name}, and are left out."
    return file, [ignored] if others else []


def read_submission(
    path: Path, tokens: np.ndarray, form: Format = DETECTIONS
) -> tuple[Submission, list[str]]:
    """Return the part of a file of nuScenes' classes that is about `tokens`, and its other tokens."""
    file, others = _read(path, tokens, _SampleReader(path, NUSCENES, form, PROTOCOL.max_boxes_per_sample))
    return file.submission(), others


def _read(path: Path, tokens: np.ndarray, reader: "_SampleReader") -> tuple[SubmissionFile, list[str]]:
    require(path.is_file(), f"results: {path} is not a file")
    row_of = {token: row for row, token in enumerate(tokens.tolist())}
    tables = {}
    others = set()
    meta = {}
    for piece in _pieces(path):
        for token, text in piece.results.items():
            if token in row_of:
                tables[row_of[token]] = reader.table(token, text)
            else:
                others.add(token)
        # The format has only flags here. Anything else, such as a checkpoint's path, is not passed on.
        if isinstance(piece.meta, dict):
            meta = {key: value for key, value in piece.meta.items() if isinstance(value, bool)}
    return SubmissionFile(tables, meta, reader.form is TRACKS), sorted(others)


def _pieces(path: Path) -> Iterator[_File]:
    """Give a file as smaller ones of a few samples each. A sample may come twice, and is then the same.

    The text is cut where a sample's boxes seem to end, and each piece is completed to a whole file. A mark
    that is added at the cut proves it right, since it turns up among the samples only then.
    """
    try:
        with path.open("rb") as file:
            held = [file.read(_BLOCK).removeprefix(BOM_UTF8)]
            while block := file.read(_BLOCK):
                if cut := _BETWEEN_SAMPLES.search(block):
                    piece = decode_json(
                        b"".join([*held, block[: cut.end()], rb'"\u0000":0}}']).decode(), _File
                    )
                    del piece.results["\0"]
                    yield piece
                    held = [b'{"results":{']
                held.append(block[cut.end() :] if cut else block)
            yield decode_json(b"".join(held).decode(), _File)
    except (ValueError, KeyError, RecursionError):  # It is in UTF-16, or has a fault that the whole explains.
        try:
            yield read_json(path, _File)
        except msgspec.ValidationError as error:
            raise UserError(
                f'{path} is not a nuScenes submission, which maps sample tokens to boxes under "results"'
            ) from error


def _unfound(submission: Submission, split: Split) -> list[str]:
    """Note the classes without a box, which lower the scores here but not in their model's `eval`."""
    classes = split.classes
    found = set(np.unique(submission.boxes.label).tolist())
    # A class that an imported split lacks lowers no score.
    wanted = set(split.annotations.boxes.label.tolist()) if split.imported else set(range(len(classes.names)))
    unfound = ", ".join(name for label, name in enumerate(classes.names) if label in wanted - found)
    if not found or not unfound or set(classes.names) == set(NUSCENES.names):
        return []
    return [f"The file has no box of {unfound}. If its model has fewer classes, name them with data.classes."]


def write_submission(
    path: Path, submission: Submission, tokens: np.ndarray, classes: Classes = NUSCENES
) -> None:
    """Write the official file: of tracks if the boxes have identities, and else of detections."""
    with submission_writer(path, submission.meta, tokens, classes) as write:
        write(submission)


@contextmanager
def submission_writer(
    path: Path, meta: Mapping[str, bool], tokens: np.ndarray, classes: Classes
) -> Iterator[Callable[[Submission], None]]:
    """Give a function that adds samples to the official file, which is complete after the `with` block."""
    separators = chain([b""], repeat(b","))

    def write(submission: Submission) -> None:
        for sample, boxes in zip(submission.samples, _encoded(submission, tokens, classes), strict=True):
            file.writelines([next(separators), msgspec.json.encode(str(tokens[sample])), b":", boxes])

    with replacing(path) as partial, partial.open("wb") as file:
        file.write(b'{"meta":%b,"results":{' % msgspec.json.encode(meta))
        yield write
        file.write(b"}}")


def _encoded(submission: Submission, tokens: np.ndarray, classes: Classes) -> Iterator[bytes]:
    """Give the list of each sample's boxes as JSON."""
    boxes = submission.boxes
    cuboids = submission.boxes.cuboids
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
    starts, ends = [np.searchsorted(boxes.sample, submission.samples, side) for side in ("left", "right")]
    # A dictionary for each box would take most of the time, and keep the garbage collector busy.
    entry = msgspec.defstruct("Entry", list(columns), gc=False)
    for start, end in zip(starts, ends, strict=True):
        own = [_values(column[start:end]) for column in columns.values()]
        yield msgspec.json.encode([*map(entry, *own)])


def _values(column: np.ndarray) -> Iterable[object]:
    """Give a value for each row. Python makes tuples faster than NumPy makes lists."""
    return column.tolist() if column.ndim == 1 else zip(*column.T.tolist(), strict=True)


def _floats(values: list[float | None]) -> np.ndarray:
    """Make an array in which None is NaN. `struct` is three times as fast as NumPy, but takes no None."""
    try:
        return np.frombuffer(struct.pack(f"{len(values)}d", *values))
    except struct.error:
        return np.array(values, dtype=float)


class _SampleReader:
    """This reads the samples of the file `path`, and numbers the identities as it meets them."""

    def __init__(self, path: Path, classes: Classes, form: Format, limit: float) -> None:
        self._limit = limit  # Of a sample's boxes.
        self._path = path
        self.form = form
        self._classes = classes
        names = tracked_names(classes) if form is TRACKS else classes.names
        self._labels = {name: classes.names.index(name) for name in names}
        self._attributes = {name: index for index, name in enumerate(ATTRIBUTES)}
        self._identities: dict[str, int] = {}

    def table(self, token: str, text: msgspec.Raw) -> np.ndarray:
        """Return (M, 17): the `_NUMBERS`, score, label, attribute, points (0 or -1) and identity."""
        path = self._path
        task = self.form.task
        limit = self._limit
        boxes = self._decoded(token, text)
        a_box = f"{path}: a box of sample {token} has"
        require(len(boxes) <= limit, f"{path}: sample {token} has {len(boxes)} boxes; the limit is {limit}")
        require(
            {box.sample_token for box in boxes} <= {token, None}, f"{a_box} another sample's sample_token"
        )

        def values(field: str) -> Iterator[Any]:
            return map(attrgetter(field), boxes)

        def positions(field: str, choices: Mapping[str, int]) -> np.ndarray:
            try:
                return np.fromiter(map(choices.__getitem__, values(field)), int)
            except KeyError as error:
                fault = f"{a_box} the {field} {error}, which is none of {tuple(choices)}"
                advice = self._class_advice(error.args[0]) if choices is self._labels else ""
                raise UserError(fault + advice) from None

        lists = {field: values(field) for field in _NUMBERS}
        lists["velocity"] = (box.velocity or (None, None) for box in boxes)
        numbers = {
            field: _floats([*chain.from_iterable(lists[field])]).reshape(-1, width)
            for field, width in _NUMBERS.items()
        }
        numbers[f"{task}_score"] = _floats([*values(f"{task}_score")])
        for field, column in numbers.items():  # A velocity may be unknown.
            require(field == "velocity" or np.isfinite(column).all(), f"{a_box} a {field} that is not finite")
        label = positions(f"{task}_name", self._labels)
        none = np.zeros(len(boxes))
        attribute = positions("attribute_name", self._attributes) if self.form is DETECTIONS else none
        identity = self._numbered(token, values("tracking_id")) if self.form is TRACKS else none
        points = [0 if box.num_pts == 0 else -1 for box in boxes]
        return np.column_stack([*numbers.values(), label, attribute, points, identity])

    def _class_advice(self, name: str) -> str:
        if name in self._classes.names:  # It is one that is not tracked.
            return ""
        usual = f"; nuScenes' are data.classes=[{','.join(NUSCENES.names)}]" if name in NUSCENES.names else ""
        return f". Name the classes of the file's model with data.classes{usual}"

    def _decoded(self, token: str, text: msgspec.Raw) -> list[_Box]:
        try:
            return self.form.decoder.decode(text)
        except msgspec.ValidationError as error:
            other, mistake = _OTHER_TASK[self.form.task]
            try:
                other.decoder.decode(text)
            except msgspec.ValidationError:
                raise UserError(
                    f"{self._path}: sample {token} must have a list of boxes in the official format: {error}"
                ) from error
            raise UserError(f"{self._path} is {mistake}") from None

    def _numbered(self, token: str, identities: Iterator[str | float]) -> list[int]:
        """Give each identity its number. Trackers write one as "7", 7 or 7.0."""
        names = [each if isinstance(each, str) else str(each).removesuffix(".0") for each in identities]
        if len(set(names)) < len(names):
            twice = max(names, key=names.count)
            raise UserError(
                f"{self._path}: sample {token} has the tracking_id {twice!r} more than once. "
                "Each object needs its own, whatever its class"
            )
        return [self._identities.setdefault(name, len(self._identities)) for name in names]
