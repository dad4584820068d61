"""The fields that we read of nuScenes' tables. Those with a default may be absent."""

from collections.abc import Iterable, Mapping
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from flashbev_det.errors import UserError, require
from flashbev_det.geometry.frames import affine, rotation_matrices
from flashbev_det.jsonfile import read_json

Number = float | None
Vector = tuple[Number, Number, Number]


class Record(msgspec.Struct, gc=False):
    token: str


class Named(Record):
    name: str


class Log(Record):
    vehicle: str | None = None


class Sensor(Record):
    channel: str
    modality: str = ""


class Instance(Record):
    category_token: str


class Sample(Record):
    scene_token: str
    timestamp: Number
    prev: str | None = ""


class Pose(Record):
    translation: Vector
    rotation: tuple[Number, Number, Number, Number]


class Calibration(Pose):
    sensor_token: str
    camera_intrinsic: tuple[Vector, ...] | None = None


class Capture(Record):
    sample_token: str
    ego_pose_token: str
    calibrated_sensor_token: str
    filename: str
    is_key_frame: bool
    timestamp: Number = 0
    width: Number = 0
    height: Number = 0
    prev: str | None = ""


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


AnyRecord = TypeVar("AnyRecord", bound=Record)


class Table(list[AnyRecord]):
    """Records of the file `path`, whose faults are reported with its name."""

    def __init__(self, path: Path, records: Iterable[AnyRecord]) -> None:
        super().__init__(records)
        self.path = path

    def take(self, rows: np.ndarray) -> "Table[AnyRecord]":
        return Table(self.path, map(self.__getitem__, rows.tolist()))

    def values(self, field: str) -> list[Any]:
        return list(map(attrgetter(field), self))

    def numbers(self, field: str, *shape: int) -> np.ndarray:
        values = self.values(field)
        for _ in shape:
            values = list(chain.from_iterable(values))
        numbers = np.array(values, dtype=float).reshape(len(self), *shape)
        self.require(np.isfinite(numbers).all(tuple(range(1, numbers.ndim))), f"its {field} is not finite")
        return numbers

    def rotations(self) -> np.ndarray:
        quaternions = self.numbers("rotation", 4)
        self.require(quaternions.any(1), "its rotation is all zeros")
        return rotation_matrices(quaternions)

    def poses(self) -> np.ndarray:
        return affine(self.rotations(), self.numbers("translation", 3))

    def row_of(self) -> Mapping[str, int]:
        return dict(zip(self.values("token"), range(len(self)), strict=True))

    def rows_in(self, other: "Table[Any]", tokens: list[str]) -> np.ndarray:
        """Where in `other` the `tokens` are, of which each of our records names one."""
        try:
            return np.fromiter(map(other.row_of().__getitem__, tokens), int, len(tokens))
        except KeyError as error:
            raise UserError(
                f"{self.path}: record {self[tokens.index(error.args[0])].token} names the token {error}, "
                f"which is not in {other.path.name}; take all tables from one release"
            ) from None

    def require(self, holds: np.ndarray, otherwise: str) -> None:
        if not holds.all():
            raise UserError(
                f"{self.path}: record {self[int(holds.argmin())].token} is malformed: {otherwise}"
            )


def read_table(folder: Path, name: str, record: type[AnyRecord]) -> Table[AnyRecord]:
    path = folder / f"{name}.json"
    require(path.is_file(), f"the table {path} is missing; unpack the dataset's metadata again")
    try:
        return Table(path, read_json(path, list[record]))  # type: ignore[valid-type]
    except msgspec.ValidationError as error:
        raise UserError(f"the table {path} is malformed: {error}".replace("`", "'")) from error
