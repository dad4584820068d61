"""These are the fields that we read of nuScenes' tables. Those with a default may be absent."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import read_json
from flashbev_det.core.geometry.frames import affine, rotation_matrices
from flashbev_det.data.sensors.plausibility import Implausible, check_rotations, require_all

Number = float | None
Vector = tuple[Number, Number, Number]


class Record(msgspec.Struct, gc=False):
    token: str


class Named(Record):
    name: str


class Log(Record):
    vehicle: str | None = None


class Visibility(Record):
    token: str | int  # type: ignore[assignment]
    level: str | int | None = None


class Sensor(Record):
    channel: str
    modality: str = ""


class Instance(Record):
    category_token: str


class SampleRecord(Record):
    scene_token: str
    timestamp: Number
    prev: str | None = ""


class Pose(Record):
    translation: Vector
    rotation: tuple[Number, Number, Number, Number]


class Calibration(Pose):
    sensor_token: str
    camera_intrinsic: tuple[Vector, ...] | None = None


class SampleData(Record):
    sample_token: str
    ego_pose_token: str
    calibrated_sensor_token: str
    filename: str
    is_key_frame: bool
    timestamp: Number = 0
    width: Number = 0
    height: Number = 0
    prev: str | None = ""
    is_valid: bool | None = True  # The T4 format fills a dropped frame with a blank one, and marks it so.

    @property
    def path(self) -> bytes:
        """The file's path is in UTF-8, with the separators of Windows turned. A dropped frame's is empty."""
        return b"" if self.is_valid is False else self.filename.replace("\\", "/").encode()


class Annotation(Pose):
    sample_token: str
    instance_token: str
    size: Vector
    prev: str | None = ""
    next: str | None = ""
    attribute_tokens: tuple[str, ...] | None = None
    visibility_token: str | int | None = None
    num_lidar_pts: Number = -1
    num_radar_pts: Number = 0
    global_velocity: tuple[float, float] | None = None  # As `flashbev import` writes a given one.


AnyRecord = TypeVar("AnyRecord", bound=Record)
OtherRecord = TypeVar("OtherRecord", bound=Record)


class Table(list[AnyRecord]):
    """A table holds records of the file `path`, and reports their faults with its name."""

    def __init__(self, path: Path, records: Iterable[AnyRecord]) -> None:
        super().__init__(records)
        self.path = path

    def take(self, rows: np.ndarray) -> "Table[AnyRecord]":
        return Table(self.path, map(self.__getitem__, rows.tolist()))

    def values(self, field: str) -> list[Any]:
        return list(map(attrgetter(field), self))

    def numbers(self, field: str, *shape: int) -> np.ndarray:
        """Gather a field into an array of floats, with this `shape` for each record. All must be finite."""
        values = self.values(field)
        for _ in shape:
            values = list(chain.from_iterable(values))
        numbers = np.array(values, dtype=float).reshape(len(self), *shape)
        with self.blamed():
            finite = np.isfinite(numbers).all(tuple(range(1, numbers.ndim)))
            require_all(finite, lambda _: f"its {field} is not finite")
        return numbers

    def rotations(self) -> np.ndarray:
        quaternions = self.numbers("rotation", 4)
        with self.blamed():
            check_rotations(quaternions)
        return rotation_matrices(quaternions)

    def poses(self) -> np.ndarray:
        return affine(self.rotations(), self.numbers("translation", 3))

    def find(self, tokens: Sequence[str | None]) -> np.ndarray:
        """Find each token's row, or -1."""
        row_of = dict(zip(self.values("token"), range(len(self)), strict=True))
        return np.fromiter(map(row_of.get, tokens, repeat(-1)), int, len(tokens))

    def rows_in(
        self, other: "Table[OtherRecord]", field: str, needed: np.ndarray | bool = True
    ) -> np.ndarray:
        """Find the row of `other` that each record's `field` names. It may be -1 only if not `needed`."""
        tokens = self.values(field)
        rows = other.find(tokens)
        if len(lost := np.flatnonzero((rows < 0) & needed)):
            raise UserError(
                f"{self.path}: record {self[lost[0]].token} names the token {tokens[lost[0]]!r}, "
                f"which is not in {other.path.name}; take all tables from one release"
            )
        return rows

    def within(self, other: "Table[OtherRecord]", field: str, notes: list[str]) -> "Table[AnyRecord]":
        """Keep the records that belong to one of `other`. An excerpt may have cut only that table short."""
        rows = np.flatnonzero(other.find(self.values(field)) >= 0)
        if not len(rows):  # Then it is no excerpt.
            self.rows_in(other, field)
        if len(rows) < len(self):
            owner = f"belong to no usable record of {other.path.name}"
            notes.append(f"{len(self) - len(rows)} records of {self.path.name} {owner}, and are left out.")
        return self.take(rows)

    def linked(self, field: str, notes: list[str]) -> np.ndarray:
        """Find the row that each record's `field` leads to, or -1 at the end of a chain."""
        tokens = self.values(field)
        rows = self.find(tokens)
        if dangling := sum(map(bool, tokens)) - np.count_nonzero(rows >= 0):
            notes.append(
                f"{dangling} {field} links of {self.path.name} lead to records that are missing, "
                "so their chains end there."
            )
        return rows

    @contextmanager
    def blamed(self, owner: str = "") -> Iterator[None]:
        """Name the file and the record, if a rule on arrays with one row for each record is broken."""
        try:
            yield
        except Implausible as error:
            raise UserError(f"{self.path}: record {self[error.row].token}{owner}: {error}") from None


def read_table(folder: Path, name: str, record: type[AnyRecord], *, needed: bool = True) -> Table[AnyRecord]:
    """Read the table called `name`. One that is missing and not `needed` is empty."""
    path = folder / f"{name}.json"
    if not path.is_file():
        require(not needed, f"the table {path} is missing; unpack the dataset's metadata again")
        return Table(path, [])
    try:
        records = read_json(path, list[record])  # type: ignore[valid-type]
    except msgspec.ValidationError as error:
        raise UserError(f"the table {path} is malformed: {error}".replace("`", "'")) from error

    # Joining two datasets repeats the records that they share, which is harmless, or reuses their tokens.
    by_token = {each.token: each for each in records}
    if len(by_token) < len(records):
        for each in records:
            if each != by_token[each.token]:
                raise UserError(f"{path}: different records have the token {each.token}; give each its own")
    return Table(path, by_token.values())
