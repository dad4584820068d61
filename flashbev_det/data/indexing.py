"""From the tables to arrays."""

from pathlib import Path

import numpy as np

from flashbev_det.classes import ATTRIBUTES
from flashbev_det.data import tables
from flashbev_det.data.index import CAMERAS, LIDAR, SYNTHETIC_VEHICLE, Annotations, Contents, Keyframes, Scans
from flashbev_det.data.tables import Table, read_table
from flashbev_det.errors import UserError
from flashbev_det.geometry.boxes import Cuboids, WorldBoxes


def parse_tables(folder: Path) -> Contents:
    samples, scenes = read_table(folder, "sample", tables.Sample), read_table(folder, "scene", tables.Named)
    scene = np.array(scenes.values("name"), dtype=str)[samples.rows_in(scenes, samples.values("scene_token"))]
    order = np.lexsort((samples.numbers("timestamp"), scene))
    samples, categories = samples.take(order), read_table(folder, "category", tables.Named)
    cameras, keyframes, scans = _read_sensors(folder, samples, scene[order])
    return Contents(
        synthetic=np.array(SYNTHETIC_VEHICLE in read_table(folder, "log", tables.Log).values("vehicle")),
        cameras=np.array(cameras, dtype=str),
        categories=np.array(categories.values("name"), dtype=str),
        keyframes=keyframes,
        scans=scans,
        annotations=_read_annotations(folder, samples, categories),
    )


def _read_sensors(
    folder: Path, samples: Table[tables.Sample], scene: np.ndarray
) -> tuple[list[str], Keyframes, Scans]:
    sensors = read_table(folder, "sensor", tables.Sensor)
    rigs = read_table(folder, "calibrated_sensor", tables.Calibration)
    captures = read_table(folder, "sample_data", tables.Capture)
    rig = captures.rows_in(rigs, captures.values("calibrated_sensor_token"))
    sensor = rigs.rows_in(sensors, rigs.values("sensor_token"))[rig]
    is_key = np.array(captures.values("is_key_frame"), dtype=bool)
    cameras, lidar = _choose_channels(sensors.take(np.unique(sensor[is_key])))
    channels = [*cameras, lidar]
    column = np.array([channels.index(s.channel) if s.channel in channels else -1 for s in sensors], int)[
        sensor
    ]

    # Nine in ten records are of radars, or are images between keyframes.
    used = np.flatnonzero((is_key & (column >= 0)) | (column == len(cameras)))
    captures, rigs, is_key, column = captures.take(used), rigs.take(rig[used]), is_key[used], column[used]
    poses = read_table(folder, "ego_pose", tables.Pose)
    poses = poses.take(captures.rows_in(poses, captures.values("ego_pose_token")))
    global_from_ego, ego_from_sensor = poses.poses(), rigs.poses()
    global_from_sensor = global_from_ego @ ego_from_sensor

    keys, slots = captures.take(np.flatnonzero(is_key)), np.full((len(samples), len(channels)), -1)
    slots[keys.rows_in(samples, keys.values("sample_token")), column[is_key]] = np.flatnonzero(is_key)
    anchors = slots[:, -1 if lidar else 0]
    if (anchors < 0).any():
        token, channel = samples[int(anchors.argmin())].token, lidar or channels[0] or "sensor"
        raise UserError(f"sample {token} has no {channel} record in {captures.path}")

    present = slots[:, :-1] >= 0
    rows, scan_rows = slots[:, :-1][present], np.flatnonzero(column == len(cameras))
    shots, lenses, sweeps = captures.take(rows), rigs.take(rows), captures.take(scan_rows)
    has_matrix = np.array([len(lens.camera_intrinsic or ()) == 3 for lens in lenses], dtype=bool)
    lenses.require(has_matrix, "a camera needs a camera_intrinsic of 3 x 3")

    def by_camera(values: np.ndarray) -> np.ndarray:
        table = np.zeros(present.shape + values.shape[1:], values.dtype)
        table[present] = values
        return table

    keyframes = Keyframes(
        token=np.array(samples.values("token"), dtype=str),
        scene=scene,
        previous=_linked(samples, "prev", otherwise=np.array(-1)),
        global_from_ego=global_from_ego[anchors],
        image_file=by_camera(_files(shots)),
        image_size=by_camera(np.column_stack([shots.numbers("width"), shots.numbers("height")]).astype(int)),
        intrinsics=by_camera(lenses.numbers("camera_intrinsic", 3, 3)),
        global_from_camera=by_camera(global_from_sensor[rows]),
        ego_from_camera=by_camera(ego_from_sensor[rows]),
        scan=np.searchsorted(scan_rows, anchors),
    )
    previous = _linked(sweeps, "prev", otherwise=np.arange(len(sweeps)))
    return (
        cameras,
        keyframes,
        Scans(_files(sweeps), previous, sweeps.numbers("timestamp"), global_from_sensor[scan_rows]),
    )


def _choose_channels(sensors: Table[tables.Sensor]) -> tuple[list[str], str | None]:
    """The cameras, and the LiDAR if there is one."""
    cameras = {
        sensor.channel for sensor in sensors if sensor.modality == "camera" or sensor.channel in CAMERAS
    }
    lidars = {sensor.channel for sensor in sensors if sensor.modality == "lidar" or sensor.channel == LIDAR}
    ordered = [name for name in CAMERAS if name in cameras] + sorted(cameras - set(CAMERAS))
    return ordered, LIDAR if LIDAR in lidars else min(lidars, default=None)


def _files(captures: Table[tables.Capture]) -> np.ndarray:
    return np.array([capture.filename.encode() for capture in captures], dtype=bytes)


def _linked(table: Table, field: str, otherwise: np.ndarray) -> np.ndarray:
    """The row that each record's `field` names. An excerpt's chains may end in records that it lacks."""
    row_of = table.row_of()
    rows = np.array([row_of.get(token, -1) for token in table.values(field)], dtype=int)
    return np.where(rows >= 0, rows, otherwise)


def _read_annotations(
    folder: Path, samples: Table[tables.Sample], categories: Table[tables.Named]
) -> Annotations:
    instances, attributes = (
        read_table(folder, "instance", tables.Instance),
        read_table(folder, "attribute", tables.Named),
    )
    records = read_table(folder, "sample_annotation", tables.Annotation)
    sample = records.rows_in(samples, records.values("sample_token"))
    instance = records.rows_in(instances, records.values("instance_token"))
    category = instances.rows_in(categories, instances.values("category_token"))[instance]

    attributes.append(tables.Named("", ""))
    known = np.array(
        [ATTRIBUTES.index(name) if name in ATTRIBUTES else 0 for name in attributes.values("name")]
    )
    first_attributes = [tokens[0] if tokens else "" for tokens in records.values("attribute_tokens")]
    centre, size = records.numbers("translation", 3), records.numbers("size", 3)[:, [1, 0, 2]]
    velocity = _velocities(records, centre, 1e-6 * samples.numbers("timestamp")[sample])
    lidar_points = records.numbers("num_lidar_pts").astype(int)
    boxes = WorldBoxes(
        sample=sample,
        cuboids=Cuboids(centre, size, records.rotations(), velocity),
        label=np.full(len(records), -1),
        attribute=known[records.rows_in(attributes, first_attributes)],
        score=np.ones(len(records)),
        points=np.where(lidar_points < 0, -1, lidar_points + records.numbers("num_radar_pts").astype(int)),
    )
    annotations = Annotations(
        boxes,
        category=category,
        is_hidden=np.array([token in ("1", 1) for token in records.values("visibility_token")], dtype=bool),
        lidar_points=lidar_points,
    )
    return annotations[np.argsort(sample, kind="stable")]


def _velocities(records: Table[tables.Annotation], centre: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """The devkit's estimate, level: a difference over the neighbouring annotations, at most 1.5 s each."""
    first, last = (
        records.rows_in(records, [getattr(record, side) or record.token for record in records])
        for side in ("prev", "next")
    )
    own = np.arange(len(records))
    span = seconds[last] - seconds[first]
    known = (span > 0) & (span <= 1.5 * ((first != own).astype(int) + (last != own)))
    return (centre[last] - centre[first]) * (1, 1, 0) / np.where(known, span, np.nan)[:, None]
