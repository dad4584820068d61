"""The radars' records as flat arrays.

They are half of nuScenes' records, so they are indexed apart from the rest, and only when they are asked for.
A run without radar neither waits for them nor stops at a fault in them.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashbev_det.data import plausible, tables
from flashbev_det.data.index import RADARS
from flashbev_det.data.indexing import capture_file, is_radar
from flashbev_det.data.tables import Table, read_table
from flashbev_det.geometry.rows import Rows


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
    captures = _of(rigs, "sample_data", tables.Capture, "calibrated_sensor_token")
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
