"""A version's tables become the arrays of its samples, of their images and of their scans.

`sample_data.json` has a record for each file of each sensor, which `_SensorFiles` lays out as a grid with a
row for each sample and a column for each camera and LiDAR. `Keyframes` and `Scans` are read off that grid.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import require
from flashbev_det.data.sensors.plausibility import check_mounts, check_rotations, require_all
from flashbev_det.data.tables import schema
from flashbev_det.data.tables.annotations import read_annotations
from flashbev_det.data.tables.cameras import read_lenses
from flashbev_det.data.tables.index import (
    CAMERAS,
    LIDAR,
    SYNTHETIC_VEHICLE,
    Contents,
    Keyframes,
    Scans,
    in_camera_order,
)
from flashbev_det.data.tables.origin import DEFAULTS, is_imported, read_stated
from flashbev_det.data.tables.radars import is_radar
from flashbev_det.data.tables.schema import Table, read_table

_MAX_TILT = 60  # Degrees between the vehicle's z and the map's.
_MAX_DRIVE = 100  # Metres between the ego poses of one sample's sensors.


def parse_tables(folder: Path) -> Contents:
    """Read and check all that we take from the tables in `folder`, except the radars' records."""
    notes: list[str] = []
    scenes = read_table(folder, "scene", schema.Named)
    samples = read_table(folder, "sample", schema.SampleRecord).within(scenes, "scene_token", notes)
    require(samples, f"{folder} has no samples")
    files = _read_sensor_files(folder, samples, notes)
    _check_calibrations(files)

    if len(unposed := np.flatnonzero(files.reference < 0)):
        notes.append(
            f"{len(unposed)} samples have no record of a camera or of the LiDAR, and are left out. "
            f"The first is {samples[unposed[0]].token}."
        )
    scene = np.array(scenes.values("name"), dtype=str)[samples.rows_in(scenes, "scene_token")]
    order = np.lexsort((samples.numbers("timestamp"), scene))
    order = order[~np.isin(order, unposed)]
    samples = samples.take(order)
    files = replace(files, grid=files.grid[order], reference=files.reference[order])
    _check_ego_poses(files)

    keyframes, scans = _keyframes_and_scans(samples, scene[order], files, notes)
    categories, annotations = read_annotations(folder, samples, keyframes, notes)
    vehicles = read_table(folder, "log", schema.Log, needed=False).values("vehicle")
    return Contents(
        synthetic=np.array(SYNTHETIC_VEHICLE in vehicles),
        cameras=np.array(files.cameras, dtype=str),
        categories=categories,
        remarks=np.array(notes, dtype=str),
        keyframes=keyframes,
        scans=scans,
        annotations=annotations,
    )


@dataclass(frozen=True)
class _SensorFiles:
    """These are the F records of `sample_data.json` that we use: the keyframes, and the LiDARs' sweeps.

    Attributes:
        calibrations: Each record's calibration. `ego_poses` likewise has the vehicle's pose at its time.
        column: (F,): its sensor's place among the cameras and then the LiDARs, or -1 for a radar.
        grid: (S, cameras + LiDARs): the record of each sample and column, or -1 if there is none.
        reference: (S,): the record that gives each sample its ego pose, or -1. It is the first LiDAR's that
            has one, or else the first camera's, or else a radar's.
    """

    cameras: list[str]
    lidars: list[str]
    records: Table[schema.SampleData]
    calibrations: Table[schema.Calibration]
    ego_poses: Table[schema.Pose]
    column: np.ndarray
    grid: np.ndarray
    reference: np.ndarray

    @cached_property
    def paths(self) -> np.ndarray:
        return np.array([record.path for record in self.records], dtype=bytes)

    @cached_property
    def global_from_ego(self) -> np.ndarray:
        return self.ego_poses.poses()

    @cached_property
    def ego_from_sensor(self) -> np.ndarray:
        return self.calibrations.poses()


def _read_sensor_files(folder: Path, samples: Table[schema.SampleRecord], notes: list[str]) -> _SensorFiles:
    sensors = read_table(folder, "sensor", schema.Sensor)
    calibrations = read_table(folder, "calibrated_sensor", schema.Calibration)
    records = read_table(folder, "sample_data", schema.SampleData)
    is_marked = np.array(records.values("is_key_frame"), dtype=bool)
    require(is_marked.any(), f"{records.path} has no record with is_key_frame")
    records.take(np.flatnonzero(is_marked)).within(samples, "sample_token", notes)  # This notes any strays.
    sample = samples.find(records.values("sample_token"))
    is_key = is_marked & (sample >= 0)

    # An excerpt may lack what its sweeps refer to. Such a sweep has the row -1, and so the appended entries.
    calibration = records.rows_in(calibrations, "calibrated_sensor_token", needed=is_key)
    is_of_keyframe = np.isin(np.arange(len(calibrations)), calibration[is_key])
    sensor = np.append(calibrations.rows_in(sensors, "sensor_token", needed=is_of_keyframe), -1)[calibration]
    cameras, lidars = _choose_channels(sensors.take(np.unique(sensor[is_key])))
    columns = {channel: place for place, channel in enumerate([*cameras, *lidars])}
    column = np.array([*(columns.get(each.channel, -1) for each in sensors), -1])[sensor]
    is_of_radar = np.array([*map(is_radar, sensors), False])[sensor]

    is_wanted = is_key & (column >= 0)
    # Elsewhere, as in nuScenes' own tables, a sample with only radars is the sign of an excerpt.
    if not columns or is_imported(folder.parent, folder.name):
        is_wanted |= is_key & is_of_radar & ~np.isin(sample, sample[is_wanted])
    require(is_wanted.any(), f"{sensors.path} has no camera or lidar or radar that recorded a keyframe")
    is_lidar_sweep = ~is_marked & (column >= len(cameras))

    # Nine in ten records are of radars, or are images between keyframes, so their poses are not looked up.
    used = np.flatnonzero(is_wanted | is_lidar_sweep)
    ego_poses = read_table(folder, "ego_pose", schema.Pose)
    pose = records.take(used).rows_in(ego_poses, "ego_pose_token", needed=is_key[used])
    used = used[pose >= 0]

    keys = np.flatnonzero(is_key[used])
    grid = np.full((len(samples), len(columns) + 1), -1)  # The last column, which is -1, takes the radars.
    grid[sample[used[keys]], column[used[keys]]] = keys
    of_cameras, of_lidars, of_radars = np.split(grid, [len(cameras), len(columns)], axis=1)
    preferred = np.hstack([of_lidars, of_cameras, of_radars])
    return _SensorFiles(
        cameras=cameras,
        lidars=lidars,
        records=records.take(used),
        calibrations=calibrations.take(calibration[used]),
        ego_poses=ego_poses.take(pose[pose >= 0]),
        column=column[used],
        grid=grid[:, :-1],
        reference=preferred[np.arange(len(samples)), (preferred >= 0).argmax(1)],
    )


def _choose_channels(sensors: Table[schema.Sensor]) -> tuple[list[str], list[str]]:
    """List the cameras and the LiDARs. The first LiDAR gives a cloud its frame and its time."""
    cameras = {
        each.channel for each in sensors if each.modality.lower() == "camera" or each.channel in CAMERAS
    }
    lidars = {each.channel for each in sensors if each.modality.lower() == "lidar" or each.channel == LIDAR}
    ordered = in_camera_order(cameras)
    chosen = read_stated(sensors.path.parent).lidars
    if chosen is None:
        return ordered, sorted(lidars, key=lambda name: (name != LIDAR, name))
    require(
        len(lidars & set(chosen)) == len(chosen),
        f"{sensors.path.with_name(DEFAULTS)}: lidars must be some of {sorted(lidars)}, each once",
    )
    return ordered, chosen


def _check_calibrations(files: _SensorFiles) -> None:
    for column, channel in enumerate([*files.cameras, *files.lidars]):
        used = files.calibrations.take(np.flatnonzero(files.column == column))
        distinct = Table(used.path, {each.token: each for each in used}.values())
        with distinct.blamed(f" of {channel}"):
            check_rotations(distinct.numbers("rotation", 4))
            check_mounts(distinct.numbers("translation", 3))
            if channel in files.cameras:
                has_matrix = np.array([len(each.camera_intrinsic or ()) == 3 for each in distinct])
                require_all(has_matrix, lambda _: "it needs a camera_intrinsic of 3 x 3")


def _check_ego_poses(files: _SensorFiles) -> None:
    tilt = np.degrees(np.arccos(files.global_from_ego[:, 2, 2].clip(-1, 1)))
    position = files.global_from_ego[:, :3, 3]
    sample, column = np.nonzero(files.grid >= 0)
    keys = files.grid[sample, column]
    drive = np.zeros(len(position))  # From each keyframe's record to its sample's reference.
    drive[keys] = np.linalg.norm(position[keys] - position[files.reference[sample]], axis=1)
    with files.ego_poses.blamed():
        require_all(
            tilt <= _MAX_TILT,
            lambda row: (
                f"the vehicle leans by {tilt[row]:.0f} degrees; "
                "rotation must be (w, x, y, z), with z up in the map and in the vehicle"
            ),
        )
        require_all(
            drive <= _MAX_DRIVE,
            lambda row: (
                f"it is {drive[row]:.0f} away from another ego pose of its sample; "
                "translation must be in metres, and in one map"
            ),
        )


def _keyframes_and_scans(
    samples: Table[schema.SampleRecord], scene: np.ndarray, files: _SensorFiles, notes: list[str]
) -> tuple[Keyframes, Scans]:
    # A sensor that dropped a frame still has a place on the vehicle, which a model's grid may follow. It
    # takes its calibration from another sample, and its ego pose from its own sample's reference.
    is_recorded = files.grid >= 0
    calibrated = _filled(files.grid, scene)
    posed = np.where(is_recorded, files.grid, files.reference[:, None])
    global_from_sensor = files.global_from_ego[posed] @ files.ego_from_sensor[calibrated]

    count = len(files.cameras)
    images = calibrated[:, :count]
    image_file = np.where(is_recorded[:, :count], files.paths[images], b"")
    records = files.records.take(images.ravel())
    calibrations = files.calibrations.take(images.ravel())
    sizes = np.column_stack([records.numbers("width"), records.numbers("height")]).astype(int)
    mounts = files.ego_from_sensor[images]
    lenses, faults = read_lenses(calibrations, sizes, mounts.reshape(-1, 4, 4), files.cameras, notes)

    timestamp = samples.numbers("timestamp")
    scans, scan = _scans(files, timestamp, global_from_sensor[:, count:], notes)
    keyframes = Keyframes(
        token=np.array(samples.values("token"), dtype=str),
        scene=scene,
        timestamp=timestamp,
        previous=samples.linked("prev", notes),
        global_from_ego=files.global_from_ego[files.reference],
        image_file=image_file,
        image_size=sizes.reshape(*images.shape, 2),
        intrinsics=calibrations.numbers("camera_intrinsic", 3, 3).reshape(*images.shape, 3, 3),
        global_from_camera=global_from_sensor[:, :count],
        ego_from_camera=mounts,
        lens=lenses.reshape(images.shape),
        lens_fault=np.where(image_file == b"", b"", faults.reshape(images.shape)),
        scan=scan,
    )
    return keyframes, scans


def _filled(grid: np.ndarray, scene: np.ndarray) -> np.ndarray:
    """Replace each -1 by its column's previous record in that scene, or else by the nearest later one."""
    end = len(grid)
    own = np.arange(end)[:, None]
    before = np.maximum.accumulate(np.where(grid >= 0, own, -1))
    after = np.minimum.accumulate(np.where(grid >= 0, own, end)[::-1])[::-1]
    takes_before = (after == end) | ((before >= 0) & (scene[before] == scene[:, None]))
    return np.take_along_axis(grid, np.where(takes_before, before, after), axis=0)


def _scans(
    files: _SensorFiles, timestamp: np.ndarray, global_from_lidar: np.ndarray, notes: list[str]
) -> tuple[Scans, np.ndarray]:
    """Give all scans, and each sample's row (S,) among them.

    Args:
        timestamp: (S,): each sample's time.
        global_from_lidar: (S, K, 4, 4): each LiDAR's pose in each sample, even if it dropped that frame.
    """
    rows = np.flatnonzero(files.column >= len(files.cameras))
    scans = _recorded_scans(files, rows, notes)
    if not files.lidars:
        return scans, np.zeros(len(timestamp), int)
    grid = files.grid[:, len(files.cameras) :]
    keyframe = np.searchsorted(rows, grid)  # (S, K): as rows of `scans`, where there is a record

    # Where the first LiDAR dropped a frame, a scan without a file still gives the cloud its frame and time.
    if len(dropped := np.flatnonzero(grid[:, 0] < 0)):
        keyframe[dropped, 0] = len(scans) + np.arange(len(dropped))
        scans = scans.with_blanks(timestamp[dropped], global_from_lidar[dropped, 0])
    if len(files.lidars) > 1:  # One more stands for every frame that another LiDAR dropped.
        blank = len(scans)
        scans = scans.with_blanks(np.zeros(1), np.eye(4)[None])
        partners = np.full((len(scans), len(files.lidars) - 1), blank)
        partners[keyframe[:, 0]] = np.where(grid[:, 1:] >= 0, keyframe[:, 1:], blank)
        scans = replace(scans, partners=partners)
    return scans, keyframe[:, 0]


def _recorded_scans(files: _SensorFiles, rows: np.ndarray, notes: list[str]) -> Scans:
    """Give the scans of these records, as yet without partners. A chain of sweeps ends at a dropped one."""
    records = files.records.take(rows)
    paths = files.paths[rows]
    previous = records.linked("prev", notes)
    continues = (previous >= 0) & (paths != b"") & (paths[previous] != b"")
    return Scans(
        file=paths,
        previous=np.where(continues, previous, np.arange(len(rows))),
        timestamp=records.numbers("timestamp"),
        global_from_lidar=files.global_from_ego[rows] @ files.ego_from_sensor[rows],
        partners=np.empty((len(rows), 0), int),
    )
