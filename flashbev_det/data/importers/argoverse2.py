"""The Sensor Dataset of Argoverse 2 has a folder for each log, within one for each split.

Its scans and boxes are in the vehicle's frame, whose origin is the middle of the rear axle. Its images are
undistorted already, so the coefficients beside their intrinsics do not apply.
"""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import shapely
from tqdm import tqdm

from flashbev_det.core.errors import UserError, blamed, require
from flashbev_det.core.files import read_json
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import affine, quaternions, rotation_matrices
from flashbev_det.data.importers.names import IMAGES, files_by_frame
from flashbev_det.data.importers.recordings import (
    LabelledBoxes,
    RecordedFrame,
    Recordings,
    SensorFile,
    name_apart,
)
from flashbev_det.data.importers.timing import Trajectory, nearest, report_gaps, thinned
from flashbev_det.data.sensors.calibration import CameraCalibration, Mount
from flashbev_det.data.sensors.scan_formats import Fields, all_fields
from flashbev_det.data.tables.expansion import Layers
from flashbev_det.data.tables.index import LIDAR

_POSES = "city_SE3_egovehicle.feather"
_POSE = ("qw", "qx", "qy", "qz", "tx_m", "ty_m", "tz_m")
_SIZE = ("length_m", "width_m", "height_m")
_SPLITS = ("train", "val", "test")
_EGO_FROM_VEHICLE = affine(np.eye(3), [0, 0, 0.33])  # Our ego frame is on the ground below the axle.


class _Point(msgspec.Struct, gc=False):
    x: float
    y: float


class _Area(msgspec.Struct):
    area_boundary: list[_Point]


class _Crossing(msgspec.Struct):
    edge1: list[_Point]
    edge2: list[_Point]


class _Lane(msgspec.Struct):
    left_lane_boundary: list[_Point]
    left_lane_mark_type: str
    right_lane_boundary: list[_Point]
    right_lane_mark_type: str


class _VectorMap(msgspec.Struct):
    drivable_areas: dict[str, _Area]
    pedestrian_crossings: dict[str, _Crossing]
    lane_segments: dict[str, _Lane]


def read_argoverse2(source: Path, rate: float | None, tolerance: int) -> Recordings:
    """Read a log, a split or the whole dataset. Each log is a scene, and each scan is a frame."""
    logs = find_logs(source)
    require(logs, f"source: {source} neither is nor holds a log of Argoverse 2, which has {_POSES}")
    progress = tqdm(logs, "Reading logs", unit="log", disable=None)
    scenes = [thinned(_frames(log, tolerance), rate) for log in progress]
    by_time = [{int(frame.name): frame for frame in scene} for scene in scenes]
    frames = [frame for scene in scenes for frame in scene]
    name_apart(frames)
    tables = [log / "annotations.feather" for log in logs]
    boxes = [_boxes(table, own) for table, own in zip(tables, by_time, strict=True) if table.is_file()]
    report_gaps(frames, sorted({sensor for frame in frames for sensor in frame.captures}), tolerance)
    maps = {log.resolve().name: _map(path) for log in logs for path in log.glob("map/log_map_archive_*.json")}
    return Recordings(frames, LabelledBoxes.joined([LabelledBoxes.none(), *boxes]), maps=maps)


def find_logs(source: Path) -> list[Path]:
    """List the logs that `source` is or holds."""
    return sorted(path.parent for depth in range(4) for path in source.glob("*/" * depth + _POSES))


def _frames(log: Path, tolerance: int) -> list[RecordedFrame]:
    table = _table(log / _POSES, "timestamp_ns", *_POSE)
    times, rows = np.unique(table["timestamp_ns"] // 1000, return_index=True)
    trajectory = Trajectory(times, _poses(table)[rows] @ np.linalg.inv(_EGO_FROM_VEHICLE))
    scans, moments = _files(log / "sensors/lidar", (".feather",))
    require(scans, f"{log / 'sensors/lidar'} has no scans")

    folder = log.resolve()
    split = folder.parent.name if folder.parent.name in _SPLITS else ""
    frames = []
    for scan, time, pose in zip(scans, moments.tolist(), trajectory.at(moments), strict=True):
        require(np.isfinite(pose).all(), f"{log / _POSES} has no pose at the time of {scan}")
        captures = {LIDAR: SensorFile(scan, _mount(_EGO_FROM_VEHICLE))}
        frames.append(RecordedFrame(scan.stem, str(scan), captures, folder.name, split, time, pose))

    for name, camera in _ring_cameras(log).items():
        images, times = _files(camera.path, IMAGES)
        if not images:
            continue
        found = nearest(times, moments, tolerance)
        for frame, row, pose in zip(frames, found, trajectory.at(times[found]), strict=True):
            if row >= 0 and np.isfinite(pose).all():
                own = replace(camera, path=images[row], microseconds=int(times[row]), global_from_ego=pose)
                frame.captures[name] = own
    return frames


def _ring_cameras(log: Path) -> dict[str, SensorFile]:
    """Describe each ring camera whose images were downloaded. Its path is that of its folder."""
    folders = {path.name: path for path in sorted(log.glob("sensors/cameras/ring_*"))}
    if not folders:
        return {}
    placed = _table(log / "calibration/egovehicle_SE3_sensor.feather", "sensor_name", *_POSE)
    mounts = dict(zip(placed["sensor_name"], _EGO_FROM_VEHICLE @ _poses(placed), strict=True))
    columns = "sensor_name", "fx_px", "fy_px", "cx_px", "cy_px", "width_px", "height_px"
    optics = _table(log / "calibration/intrinsics.feather", *columns)
    cameras = {}
    for name, fx, fy, cx, cy, width, height in zip(*optics.values(), strict=True):
        if name in folders and name in mounts:
            calibration = CameraCalibration(
                np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), _mount(mounts[name]), None
            )
            cameras[name] = SensorFile(folders[name], calibration, (int(width), int(height)))
    require(
        len(cameras) == len(folders), f"{log / 'calibration'} lacks {', '.join(folders.keys() - cameras)}"
    )
    return cameras


def _boxes(path: Path, frames: dict[int, RecordedFrame]) -> LabelledBoxes:
    """Read the boxes of the frames, which are given by their nanoseconds."""
    table = _table(path, "timestamp_ns", "track_uuid", "category", *_SIZE, *_POSE)
    rows = np.flatnonzero(np.isin(table["timestamp_ns"], list(frames)))
    table = {name: values[rows] for name, values in table.items()}
    poses = _EGO_FROM_VEHICLE @ _poses(table)
    size = np.column_stack([table[name] for name in _SIZE])
    return LabelledBoxes(
        frame=np.array([frames[time].name for time in table["timestamp_ns"].tolist()], str),
        origin=np.array([f"{path}, row {row}" for row in rows], object),
        category=table["category"].astype(str),
        cuboids=Cuboids(poses[:, :3, 3], size, poses[:, :3, :3], np.full((len(rows), 3), np.nan)),
        track=table["track_uuid"].astype(str),
        visibility=np.full(len(rows), ""),
    )


def _map(path: Path) -> Layers:
    """Read a log's vector map as nuScenes' layers. A yellow line divides a road, and any other its lanes."""

    def places(points: list[_Point]) -> list[tuple[float, float]]:
        return [(point.x, point.y) for point in points]

    try:
        found: _VectorMap = read_json(path, _VectorMap)
        areas = [shapely.Polygon(places(each.area_boundary)) for each in found.drivable_areas.values()]
        crossings = [places(each.edge1 + each.edge2) for each in found.pedestrian_crossings.values()]
        marks = {  # Neighbours share a boundary, in either direction.
            shapely.LineString(places(boundary)).normalize(): mark
            for lane in found.lane_segments.values()
            for boundary, mark in (
                (lane.left_lane_boundary, lane.left_lane_mark_type),
                (lane.right_lane_boundary, lane.right_lane_mark_type),
            )
            if mark not in ("NONE", "UNKNOWN")
        }
    except (ValueError, shapely.errors.GEOSException) as error:
        raise UserError(f"{path} is no vector map of Argoverse 2: {error}") from None
    hulls = [shapely.MultiPoint(corners).convex_hull for corners in crossings]
    return {
        "drivable_area": areas,
        "ped_crossing": [hull for hull in hulls if hull.area],
        "road_divider": [line for line, mark in marks.items() if "YELLOW" in mark],
        "lane_divider": [line for line, mark in marks.items() if "YELLOW" not in mark],
    }


def _files(folder: Path, endings: tuple[str, ...]) -> tuple[list[Path], np.ndarray]:
    """List a sensor's files in the order of time, and their microseconds."""
    files = files_by_frame(folder, endings)
    for name, path in files.items():
        require(name.isdecimal(), f"{path} is not named by its time in nanoseconds")
    names = sorted(files, key=int)
    return [files[name] for name in names], np.array([int(name) // 1000 for name in names], int)


def _table(path: Path, *columns: str) -> Fields:
    require(path.is_file(), f"{path} is missing")
    with blamed(path):
        table = all_fields(path.read_bytes(), "Feather")
        missing = [name for name in columns if name not in table]
        require(not missing, f"it has no column {', '.join(missing)}")
    return {name: table[name] for name in columns}


def _poses(table: Fields) -> np.ndarray:
    numbers = np.column_stack([table[name] for name in _POSE])
    return affine(rotation_matrices(numbers[:, :4]), numbers[:, 4:])


def _mount(pose: np.ndarray) -> Mount:
    return Mount(pose[:3, 3], quaternions(pose[:3, :3]))
