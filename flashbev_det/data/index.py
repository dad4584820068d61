"""A dataset's tables, read once into flat arrays, which data workers share without copying."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nuscenes.eval.detection.utils import category_to_detection_name

from flashbev_det.classes import ATTRIBUTES, CLASSES
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.boxes import Cuboids, Rows, WorldBoxes
from flashbev_det.geometry.frames import affine, rotation_matrices

CAMERAS = ("CAM_FRONT", "CAM_FRONT_LEFT", "CAM_FRONT_RIGHT", "CAM_BACK_LEFT", "CAM_BACK", "CAM_BACK_RIGHT")
LIDAR = "LIDAR_TOP"
SYNTHETIC_VEHICLE = "synthetic"  # How a generated world's logs name their vehicle.

Record = dict[str, Any]


@dataclass(frozen=True)
class Keyframes(Rows):
    """Samples by scene and time."""

    token: np.ndarray  # (S,) str
    scene: np.ndarray  # (S,) str: the scene's name
    previous: np.ndarray  # (S,): the preceding keyframe's row, or -1
    global_from_ego: np.ndarray  # (S, 4, 4), at the LiDAR's time
    image_file: np.ndarray  # (S, 6) UTF-8, from the root; empty for a camera without a record
    image_size: np.ndarray  # (S, 6, 2): the width and height that the intrinsics belong to
    intrinsics: np.ndarray  # (S, 6, 3, 3)
    global_from_camera: np.ndarray  # (S, 6, 4, 4), each at its camera's own time
    ego_from_camera: np.ndarray  # (S, 6, 4, 4)
    scan: np.ndarray  # (S,): the row of its scan


@dataclass(frozen=True)
class Scans(Rows):
    """The LiDAR's keyframes and the sweeps between them."""

    file: np.ndarray  # (L,) UTF-8, from the root
    previous: np.ndarray  # (L,): the preceding scan's row, or its own if there is none
    timestamp: np.ndarray  # (L,) microseconds
    global_from_lidar: np.ndarray  # (L, 4, 4)

    def history(self, rows: np.ndarray, length: int) -> np.ndarray:
        """(..., length): `rows` and the scans before them. A short history repeats its oldest scan."""
        chain = [rows]
        for _ in range(length - 1):
            chain.append(self.previous[chain[-1]])
        return np.stack(chain, axis=-1)


@dataclass(frozen=True)
class Annotations(Rows):
    """By keyframe, and within one in the table's order."""

    boxes: WorldBoxes
    is_vehicle: np.ndarray  # (M,): by category, so cycles and emergency vehicles too
    is_rack: np.ndarray  # (M,)
    is_hidden: np.ndarray  # (M,): less than 40% visible
    lidar_points: np.ndarray  # (M,)


@dataclass(frozen=True)
class Index:
    root: Path
    version: str
    synthetic: bool
    keyframes: Keyframes
    scans: Scans
    annotations: Annotations


def read_index(root: Path, version: str) -> Index:
    folder = root / version
    try:
        samples = _read_table(folder, "sample")
        keyframes, scans = _read_keyframes(folder, samples)
        annotations = _read_annotations(folder, samples, keyframes)
        synthetic = any(log["vehicle"] == SYNTHETIC_VEHICLE for log in _read_table(folder, "log").values())
    except KeyError as error:
        raise UserError(
            f"the tables in {folder} need the field or token {error}, which is missing"
        ) from error
    except (TypeError, ValueError) as error:
        raise UserError(f"the tables in {folder} hold a malformed record: {error}") from error
    return Index(root, version, synthetic, keyframes, scans, annotations)


def _read_table(folder: Path, name: str, keep: Callable[[Record], bool] = bool) -> dict[str, Record]:
    """Records by token. Those not kept are dropped while parsing: nine in ten sensor records are sweeps."""
    path = folder / f"{name}.json"
    require(path.is_file(), f"the table {path} is missing")
    try:
        records = json.loads(path.read_bytes(), object_hook=lambda record: record if keep(record) else None)
    except ValueError as error:
        raise UserError(f"the table {path} is not valid JSON: {error}") from error
    require(isinstance(records, list), f"the table {path} must hold a list of records")
    return {record["token"]: record for record in records if record is not None}


def _column(records: list[Record], field: str, *shape: int) -> np.ndarray:
    values = np.array([record[field] for record in records], dtype=float).reshape(len(records), *shape)
    if not np.isfinite(values).all():
        raise ValueError(f"a {field} is not finite")
    return values


def _poses(records: list[Record]) -> np.ndarray:
    return affine(rotation_matrices(_column(records, "rotation", 4)), _column(records, "translation", 3))


def _read_keyframes(folder: Path, samples: dict[str, Record]) -> tuple[Keyframes, Scans]:
    scenes, sensors = _read_table(folder, "scene"), _read_table(folder, "sensor")
    calibrations = _read_table(folder, "calibrated_sensor")
    channel_of = {token: sensors[rig["sensor_token"]]["channel"] for token, rig in calibrations.items()}

    def is_scan(capture: Record) -> bool:
        return channel_of[capture["calibrated_sensor_token"]] == LIDAR

    captures = _read_table(folder, "sample_data", lambda record: record["is_key_frame"] or is_scan(record))
    used = {capture["ego_pose_token"] for capture in captures.values()}
    poses = _read_table(folder, "ego_pose", lambda record: record["token"] in used)

    scene = {token: scenes[sample["scene_token"]]["name"] for token, sample in samples.items()}
    tokens = sorted(samples, key=lambda token: (scene[token], samples[token]["timestamp"]))
    row_of = {token: row for row, token in enumerate(tokens)}
    by_channel: dict[str, dict[str, Record]] = {channel: {} for channel in (LIDAR, *CAMERAS)}
    for capture in captures.values():
        if capture["is_key_frame"]:
            channel = channel_of[capture["calibrated_sensor_token"]]
            by_channel.setdefault(channel, {})[capture["sample_token"]] = capture
    for token in tokens:
        require(
            token in by_channel[LIDAR], f"sample {token} has no {LIDAR} record in {folder}/sample_data.json"
        )

    shots = [by_channel[camera].get(token) for token in tokens for camera in CAMERAS]
    present = [shot for shot in shots if shot]
    rigs = [calibrations[shot["calibrated_sensor_token"]] for shot in present]
    slots = np.array([bool(shot) for shot in shots], dtype=bool).reshape(-1, len(CAMERAS))

    def by_camera(values: np.ndarray) -> np.ndarray:
        table = np.zeros(slots.shape + values.shape[1:], values.dtype)
        table[slots] = values
        return table

    sweeps = list(filter(is_scan, captures.values()))
    scan_of = {sweep["token"]: row for row, sweep in enumerate(sweeps)}
    scans = Scans(
        file=np.array([sweep["filename"].encode() for sweep in sweeps], dtype=bytes),
        previous=np.array([scan_of.get(sweep["prev"], row) for row, sweep in enumerate(sweeps)], dtype=int),
        timestamp=_column(sweeps, "timestamp"),
        global_from_lidar=_poses([poses[sweep["ego_pose_token"]] for sweep in sweeps])
        @ _poses([calibrations[sweep["calibrated_sensor_token"]] for sweep in sweeps]),
    )
    keyframes = Keyframes(
        token=np.array(tokens, dtype=str),
        scene=np.array([scene[token] for token in tokens], dtype=str),
        previous=np.array([row_of.get(samples[token]["prev"], -1) for token in tokens], dtype=int),
        global_from_ego=_poses([poses[by_channel[LIDAR][token]["ego_pose_token"]] for token in tokens]),
        image_file=by_camera(np.array([shot["filename"].encode() for shot in present], dtype=bytes)),
        image_size=by_camera(
            np.column_stack([_column(present, "width"), _column(present, "height")]).astype(int)
        ),
        intrinsics=by_camera(_column(rigs, "camera_intrinsic", 3, 3)),
        global_from_camera=by_camera(
            _poses([poses[shot["ego_pose_token"]] for shot in present]) @ _poses(rigs)
        ),
        ego_from_camera=by_camera(_poses(rigs)),
        scan=np.array([scan_of[by_channel[LIDAR][token]["token"]] for token in tokens], dtype=int),
    )
    return keyframes, scans


def _read_annotations(folder: Path, samples: dict[str, Record], keyframes: Keyframes) -> Annotations:
    categories, instances = _read_table(folder, "category"), _read_table(folder, "instance")
    attributes = _read_table(folder, "attribute")
    row_of = {token: row for row, token in enumerate(keyframes.token.tolist())}
    records = sorted(
        _read_table(folder, "sample_annotation").values(), key=lambda r: row_of[r["sample_token"]]
    )

    names = [categories[instances[record["instance_token"]]["category_token"]]["name"] for record in records]
    label_of = {name: _position(CLASSES, category_to_detection_name(name), -1) for name in set(names)}
    attribute_of = {token: _position(ATTRIBUTES, record["name"], 0) for token, record in attributes.items()}
    centre, size = _column(records, "translation", 3), _column(records, "size", 3)[:, [1, 0, 2]]
    seconds = 1e-6 * np.array([samples[record["sample_token"]]["timestamp"] for record in records])
    axes = rotation_matrices(_column(records, "rotation", 4))
    boxes = WorldBoxes(
        sample=np.array([row_of[record["sample_token"]] for record in records], dtype=int),
        cuboids=Cuboids(centre, size, axes, _velocities(records, centre, seconds)),
        label=np.array([label_of[name] for name in names], dtype=int),
        attribute=np.array(
            [attribute_of[r["attribute_tokens"][0]] if r["attribute_tokens"] else 0 for r in records]
        ),
        score=np.ones(len(records)),
        points=(_column(records, "num_lidar_pts") + _column(records, "num_radar_pts")).astype(int),
    )
    return Annotations(
        boxes,
        is_vehicle=np.array(["vehicle" in name for name in names], dtype=bool),
        is_rack=np.array([name == "static_object.bicycle_rack" for name in names], dtype=bool),
        is_hidden=np.array([record["visibility_token"] == "1" for record in records], dtype=bool),
        lidar_points=_column(records, "num_lidar_pts").astype(int),
    )


def _position(names: tuple[str, ...], name: str | None, default: int) -> int:
    return names.index(name) if name in names else default


def _velocities(records: list[Record], centre: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """The devkit's estimate, level: a difference over the neighbouring annotations, at most 1.5 s each."""
    row_of = {record["token"]: row for row, record in enumerate(records)}
    first, last = (
        np.array([row_of[record[side] or record["token"]] for record in records], dtype=int)
        for side in ("prev", "next")
    )
    own = np.arange(len(records))
    span = seconds[last] - seconds[first]
    known = (span > 0) & (span <= 1.5 * ((first != own).astype(int) + (last != own)))
    return (centre[last] - centre[first]) * (1, 1, 0) / np.where(known, span, np.nan)[:, None]
