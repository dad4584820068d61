"""From the tables to arrays: the samples, and what their sensors recorded."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import require
from flashbev_det.core.geometry.rows import Rows
from flashbev_det.data.sensors import plausibility as plausible
from flashbev_det.data.sensors.plausibility import require_all
from flashbev_det.data.tables import schema as tables
from flashbev_det.data.tables.annotations import read_annotations
from flashbev_det.data.tables.cameras import read_lenses
from flashbev_det.data.tables.index import (
    CAMERAS,
    LIDAR,
    RADARS,
    SYNTHETIC_VEHICLE,
    Contents,
    Keyframes,
    Scans,
)
from flashbev_det.data.tables.origin import DEFAULTS, is_imported, read_stated
from flashbev_det.data.tables.schema import Table, read_table

_MAX_TILT = 60  # Degrees between the vehicle's z and the map's.
_MAX_DRIVE = 100  # Metres between the ego poses of one sample's sensors.


def parse_tables(folder: Path) -> Contents:
    notes: list[str] = []
    scenes = read_table(folder, "scene", tables.Named)
    samples = read_table(folder, "sample", tables.Sample).within(scenes, "scene_token", notes)
    require(samples, f"{folder} has no samples")
    records = _Records(folder, samples, notes)

    if len(unposed := np.flatnonzero(records.anchors < 0)):
        notes.append(
            f"{len(unposed)} samples have no record of a camera or of the LiDAR, and are left out. "
            f"The first is {samples[unposed[0]].token}."
        )
    scene = np.array(scenes.values("name"), dtype=str)[samples.rows_in(scenes, "scene_token")]
    order = np.lexsort((samples.numbers("timestamp"), scene))
    order = order[~np.isin(order, unposed)]
    samples = samples.take(order)
    keyframes, scans = records.arrays(samples, scene[order], records.slots[order], records.anchors[order])
    categories, annotations = read_annotations(folder, samples, keyframes, notes)
    vehicles = read_table(folder, "log", tables.Log, needed=False).values("vehicle")
    return Contents(
        synthetic=np.array(SYNTHETIC_VEHICLE in vehicles),
        cameras=np.array(records.cameras, dtype=str),
        categories=categories,
        remarks=np.array(notes, dtype=str),
        keyframes=keyframes,
        scans=scans,
        annotations=annotations,
    )


class _Records:
    """The records of `sample_data.json` that we use, each with its calibration and its ego pose.

    A record's `column` is its camera's place in `cameras`, and the LiDARs' come after those. `slots` has
    the record of each sample and column, or -1. `anchors` has the record that gives each sample its ego pose:
    a LiDAR's, or else the first camera's, or else a radar's, whose column is -1.
    """

    def __init__(self, folder: Path, samples: Table[tables.Sample], notes: list[str]) -> None:
        sensors = read_table(folder, "sensor", tables.Sensor)
        rigs = read_table(folder, "calibrated_sensor", tables.Calibration)
        captures = read_table(folder, "sample_data", tables.SampleData)
        marked = np.array(captures.values("is_key_frame"), dtype=bool)
        require(marked.any(), f"{captures.path} has no record with is_key_frame")
        captures.take(np.flatnonzero(marked)).within(samples, "sample_token", notes)
        sample = samples.find(captures.values("sample_token"))
        is_key = marked & (sample >= 0)

        # An excerpt may lack what its sweeps refer to. A row of -1 then gets the last entry, of no sensor.
        rig = captures.rows_in(rigs, "calibrated_sensor_token", needed=is_key)
        is_keyed = np.isin(np.arange(len(rigs)), rig[is_key])
        sensor = np.append(rigs.rows_in(sensors, "sensor_token", needed=is_keyed), -1)[rig]
        self.cameras, lidars = _choose_channels(sensors.take(np.unique(sensor[is_key])))
        channels = [*self.cameras, *lidars]
        places = [channels.index(name) if name in channels else -1 for name in sensors.values("channel")]
        column = np.array([*places, -1])[sensor]

        # In nuScenes' own tables, a sample with only radars is the sign of an excerpt.
        radars_suffice = not channels or is_imported(folder.parent, folder.name)
        is_needed = is_key & (column >= 0)
        is_of_radar = np.array([*map(is_radar, sensors), False])[sensor]
        is_needed |= radars_suffice & is_key & is_of_radar & ~np.isin(sample, sample[is_needed])
        require(is_needed.any(), f"{sensors.path} has no camera or lidar or radar that recorded a keyframe")

        # Nine in ten records are of radars, or are images between keyframes.
        used = np.flatnonzero(is_needed | (~marked & (column >= len(self.cameras))))
        poses = read_table(folder, "ego_pose", tables.Pose)
        pose = captures.take(used).rows_in(poses, "ego_pose_token", needed=is_key[used])
        used = used[pose >= 0]
        self.captures, self.rigs = captures.take(used), rigs.take(rig[used])
        self.poses, self.column, self.notes = poses.take(pose[pose >= 0]), column[used], notes
        keys = np.flatnonzero(is_key[used])
        slots = np.full((len(samples), len(channels) + 1), -1)
        slots[sample[used[keys]], self.column[keys]] = keys
        self.slots = slots[:, :-1]
        preferred = np.column_stack([np.roll(self.slots, len(lidars), axis=1), slots[:, -1]])
        self.anchors = preferred[np.arange(len(slots)), (preferred >= 0).argmax(1)]

        for place, channel in enumerate(channels):
            own = rigs.take(np.unique(rig[used][self.column == place]))
            with own.blamed(f" of {channel}"):
                plausible.check_rotations(own.numbers("rotation", 4))
                plausible.check_mounts(own.numbers("translation", 3))
                has_matrix = np.array([len(each.camera_intrinsic or ()) == 3 for each in own])
                require_all(
                    has_matrix | (channel in lidars), lambda _: "it needs a camera_intrinsic of 3 x 3"
                )

    def arrays(
        self, samples: Table[tables.Sample], scene: np.ndarray, slots: np.ndarray, anchors: np.ndarray
    ) -> tuple[Keyframes, Scans]:
        """`slots` and `anchors` have the rows of these `samples`, each of which has some record."""
        count, present = len(self.cameras), slots >= 0
        global_from_ego, ego_from_sensor = self._ego_poses(slots, anchors), self.rigs.poses()

        # A sensor that dropped a frame still has a place on the vehicle, which a grid may follow.
        rows = _filled(slots, scene)
        global_from_sensor = (
            global_from_ego[np.where(present, slots, anchors[:, None])] @ ego_from_sensor[rows]
        )
        files = np.array([capture_file(capture) for capture in self.captures], dtype=bytes)
        slot_files, shape = np.where(present, files[rows], b""), (len(slots), count)
        pictured = rows[:, :count].ravel()
        shots, rigs = self.captures.take(pictured), self.rigs.take(pictured)
        sizes = np.column_stack([shots.numbers("width"), shots.numbers("height")]).astype(int)
        lenses, faults = read_lenses(rigs, sizes, ego_from_sensor[pictured], self.cameras, self.notes)

        swept = np.flatnonzero(self.column >= count)
        scans = self._scans(swept, files[swept], global_from_ego[swept] @ ego_from_sensor[swept])
        scan = np.searchsorted(swept, anchors)
        dropped = np.flatnonzero(~present[:, count : count + 1].all(1))
        scan[dropped] = len(scans) + np.arange(len(dropped))
        if len(dropped):
            times = samples.numbers("timestamp")[dropped]
            scans += _blank_scans(scan[dropped], times, global_from_sensor[dropped, count])
        if (others := slots[:, count + 1 :]).size:
            blank = len(scans)
            scans += _blank_scans(np.array([blank]), np.zeros(1), np.eye(4)[None])
            partners = np.full((len(scans), others.shape[1]), blank)
            is_partner = others >= 0
            partners[scan] = np.where(is_partner, np.searchsorted(swept, others), blank)
            scans = replace(scans, partners=partners)

        keyframes = Keyframes(
            token=np.array(samples.values("token"), dtype=str),
            scene=scene,
            timestamp=samples.numbers("timestamp"),
            previous=samples.linked("prev", self.notes),
            global_from_ego=global_from_ego[anchors],
            image_file=slot_files[:, :count],
            image_size=sizes.reshape(*shape, 2),
            intrinsics=rigs.numbers("camera_intrinsic", 3, 3).reshape(*shape, 3, 3),
            global_from_camera=global_from_sensor[:, :count],
            ego_from_camera=ego_from_sensor[rows[:, :count]],
            lens=lenses.reshape(shape),
            lens_fault=np.where(slot_files[:, :count] == b"", b"", faults.reshape(shape)),
            scan=scan,
        )
        return keyframes, scans

    def _ego_poses(self, slots: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        poses, present = self.poses.poses(), slots >= 0
        tilt, drive = np.degrees(np.arccos(poses[:, 2, 2].clip(-1, 1))), np.zeros(len(poses))
        drive[slots[present]] = np.linalg.norm(poses[slots, :3, 3] - poses[anchors, None, :3, 3], axis=2)[
            present
        ]
        with self.poses.blamed():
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
        return poses

    def _scans(self, rows: np.ndarray, files: np.ndarray, global_from_lidar: np.ndarray) -> Scans:
        sweeps = self.captures.take(rows)
        previous = sweeps.linked("prev", self.notes)
        continues = (previous >= 0) & (files != b"") & (files[previous] != b"")
        previous = np.where(continues, previous, np.arange(len(rows)))
        return Scans(files, previous, sweeps.numbers("timestamp"), global_from_lidar, _no_partners(rows))


def _blank_scans(rows: np.ndarray, times: np.ndarray, global_from_lidar: np.ndarray) -> Scans:
    """Make the scans without a file that will have these `rows`."""
    return Scans(np.full(len(rows), b""), rows, times, global_from_lidar, _no_partners(rows))


def _no_partners(rows: np.ndarray) -> np.ndarray:
    return np.empty((len(rows), 0), int)


def _choose_channels(sensors: Table[tables.Sensor]) -> tuple[list[str], list[str]]:
    """List the cameras and the LiDARs. The first LiDAR gives a cloud its frame and its time."""
    cameras = {
        each.channel for each in sensors if each.modality.lower() == "camera" or each.channel in CAMERAS
    }
    lidars = {each.channel for each in sensors if each.modality.lower() == "lidar" or each.channel == LIDAR}
    ordered = [name for name in CAMERAS if name in cameras] + sorted(cameras - set(CAMERAS))
    chosen = read_stated(sensors.path.parent).lidars
    if chosen is None:
        return ordered, sorted(lidars, key=lambda name: (name != LIDAR, name))
    require(
        len(lidars & set(chosen)) == len(chosen),
        f"{sensors.path.with_name(DEFAULTS)}: lidars must be some of {sorted(lidars)}, each once",
    )
    return ordered, chosen


def is_radar(sensor: tables.Sensor) -> bool:
    return sensor.modality.lower() == "radar" or sensor.channel in RADARS


def capture_file(capture: tables.SampleData) -> bytes:
    """Empty for a dropped frame. It takes the separators of Windows, too."""
    return b"" if capture.is_valid is False else capture.filename.replace("\\", "/").encode()


def _filled(slots: np.ndarray, scene: np.ndarray) -> np.ndarray:
    """Replaces each -1 by its column's previous record in that scene, or else by the nearest later one."""
    own, end = np.arange(len(slots))[:, None], len(slots)
    before = np.maximum.accumulate(np.where(slots >= 0, own, -1))
    after = np.minimum.accumulate(np.where(slots >= 0, own, end)[::-1])[::-1]
    takes_before = (after == end) | ((before >= 0) & (scene[before] == scene[:, None]))
    return np.take_along_axis(slots, np.where(takes_before, before, after), axis=0)


@dataclass(frozen=True)
class Sweeps(Rows):
    """The last row has no file and no predecessor, so that a row of -1 is a sweep that was not recorded."""

    file: np.ndarray  # (L,) UTF-8, from the root
    previous: np.ndarray  # (L,): the row of that radar's sweep before, or -1
    timestamp: np.ndarray  # (L,) microseconds
    global_from_radar: np.ndarray  # (L, 4, 4)


@dataclass(frozen=True)
class Radars:
    channels: np.ndarray  # (R,) str: those of `RADARS` in that order, then any others by name
    remarks: np.ndarray  # str
    token: np.ndarray  # (S,) str, sorted: the samples that have a radar's record
    latest: np.ndarray  # (S + 1, R): each radar's row in `sweeps`, or -1. The last row is of other samples.
    global_from_ego: np.ndarray  # (S + 1, 4, 4), at the time of the sample's first radar
    timestamp: np.ndarray  # (S + 1,): that time
    sweeps: Sweeps

    def find(self, tokens: np.ndarray) -> np.ndarray:
        """Each sample's row, or -1."""
        if not len(self.token):
            return np.full(np.shape(tokens), -1)
        rows = np.searchsorted(self.token, tokens).clip(max=len(self.token) - 1)
        return np.where(self.token[rows] == tokens, rows, -1)

    def history(self, tokens: np.ndarray, length: int) -> np.ndarray:
        """(..., length, R): the samples' sweeps, newest first. A short history ends in -1."""
        chain = [self.latest[self.find(tokens)]]
        for _ in range(length - 1):
            chain.append(self.sweeps.previous[chain[-1]])
        return np.stack(chain, axis=-2)


def parse_radars(folder: Path | None) -> Radars:
    """Empty, and quick, without a folder, or if its `sensor.json` is missing or lists no radar."""
    notes: list[str] = []
    sensors = read_table(folder, "sensor", tables.Sensor, needed=False) if folder else Table(Path(), [])
    sensors = sensors.take(np.flatnonzero(list(map(is_radar, sensors))))
    rigs = _of(sensors, "calibrated_sensor", tables.Calibration, "sensor_token")
    captures = _of(rigs, "sample_data", tables.SampleData, "calibrated_sensor_token")
    poses = read_table(rigs.path.parent, "ego_pose", tables.Pose) if captures else Table(Path(), [])

    is_key = np.array(captures.values("is_key_frame"), dtype=bool)
    pose = captures.rows_in(poses, "ego_pose_token", needed=is_key)
    files = np.array([capture_file(capture) for capture in captures], dtype=bytes)
    used = np.flatnonzero((pose >= 0) & (files != b""))
    captures, poses, keys = captures.take(used), poses.take(pose[used]), np.flatnonzero(is_key[used])
    mounted, rig = np.unique(captures.rows_in(rigs, "calibrated_sensor_token"), return_inverse=True)
    rigs = rigs.take(mounted)
    with rigs.blamed(" of a radar"):
        plausible.check_mounts(rigs.numbers("translation", 3))
    global_from_ego = np.concatenate([poses.poses(), [np.eye(4)]])
    sweeps = Sweeps(
        np.append(files[used], b""),
        np.append(captures.linked("prev", notes), -1),
        np.append(captures.numbers("timestamp"), 0),
        global_from_ego @ np.concatenate([rigs.poses()[rig], [np.eye(4)]]),
    )

    names = np.array(sensors.values("channel"), dtype=str)[rigs.rows_in(sensors, "sensor_token")][rig[keys]]
    present = set(names.tolist())
    channels = [name for name in RADARS if name in present] + sorted(present - set(RADARS))
    owners = np.array(captures.take(keys).values("sample_token"), dtype=str)
    token, sample = np.unique(owners, return_inverse=True)
    latest, first = np.full((len(token) + 1, len(channels)), -1), np.full(len(token) + 1, -1)
    for column, channel in enumerate(channels):
        latest[sample[names == channel], column] = keys[names == channel]
        first = np.where(first < 0, latest[:, column], first)
    texts = np.array(channels, dtype=str), np.array([f"Of the radars, {note}" for note in notes], dtype=str)
    return Radars(*texts, token, latest, global_from_ego[first], sweeps.timestamp[first], sweeps)


def _of(owners: Table, name: str, record: type, field: str) -> Table:
    """The records of a table whose `field` names one of `owners`. Without owners, it is not even read."""
    if not owners:
        return Table(owners.path, [])
    table: Table = read_table(owners.path.parent, name, record)
    return table.take(np.flatnonzero(owners.find(table.values(field)) >= 0))
