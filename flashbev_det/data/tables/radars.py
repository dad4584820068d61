"""The radars' records become arrays here. They are indexed apart from the rest, since few runs need them."""

from pathlib import Path

import numpy as np

from flashbev_det.data.sensors.plausibility import check_mounts
from flashbev_det.data.tables import schema
from flashbev_det.data.tables.index import RADARS, RadarFiles, Radars
from flashbev_det.data.tables.schema import AnyRecord, Table, read_table


def is_radar(sensor: schema.Sensor) -> bool:
    return sensor.modality.lower() == "radar" or sensor.channel in RADARS


def parse_radars(folder: Path | None) -> Radars:
    """Index the radars of the tables in `folder`. Without a folder or any radar, no large table is read."""
    notes: list[str] = []
    sensors = read_table(folder, "sensor", schema.Sensor, needed=False) if folder else Table(Path(), [])
    sensors = sensors.take(np.flatnonzero(list(map(is_radar, sensors))))
    calibrations = _owned_by(sensors, "calibrated_sensor", schema.Calibration, "sensor_token")
    records = _owned_by(calibrations, "sample_data", schema.SampleData, "calibrated_sensor_token")
    poses = read_table(records.path.parent, "ego_pose", schema.Pose) if records else Table(Path(), [])

    # A sweep without a pose or a file is left out.
    is_key = np.array(records.values("is_key_frame"), dtype=bool)
    pose = records.rows_in(poses, "ego_pose_token", needed=is_key)
    paths = np.array([record.path for record in records], dtype=bytes)
    used = np.flatnonzero((pose >= 0) & (paths != b""))
    records = records.take(used)
    rows, calibration = np.unique(
        records.rows_in(calibrations, "calibrated_sensor_token"), return_inverse=True
    )
    calibrations = calibrations.take(rows)
    with calibrations.blamed(" of a radar"):
        check_mounts(calibrations.numbers("translation", 3))

    # Each array gets one more entry, for the sweep that was not recorded.
    global_from_ego = np.concatenate([poses.take(pose[used]).poses(), [np.eye(4)]])
    ego_from_radar = np.concatenate([calibrations.poses()[calibration], [np.eye(4)]])
    sweeps = RadarFiles(
        file=np.append(paths[used], b""),
        previous=np.append(records.linked("prev", notes), -1),
        timestamp=np.append(records.numbers("timestamp"), 0),
        global_from_radar=global_from_ego @ ego_from_radar,
    )

    keys = np.flatnonzero(is_key[used])
    sensor = calibrations.rows_in(sensors, "sensor_token")[calibration[keys]]
    channel = np.array(sensors.values("channel"), dtype=str)[sensor]
    present = set(channel.tolist())
    channels = [name for name in RADARS if name in present] + sorted(present - set(RADARS))
    owners = np.array(records.take(keys).values("sample_token"), dtype=str)
    token, sample = np.unique(owners, return_inverse=True)
    latest = np.full((len(token) + 1, len(channels)), -1)
    first = np.full(len(token) + 1, -1)  # Each sample's sweep of the first radar that recorded one.
    for column, name in enumerate(channels):
        latest[sample[channel == name], column] = keys[channel == name]
        first = np.where(first < 0, latest[:, column], first)
    return Radars(
        channels=np.array(channels, dtype=str),
        remarks=np.array([f"Of the radars, {note}" for note in notes], dtype=str),
        token=token,
        latest=latest,
        global_from_ego=global_from_ego[first],
        timestamp=sweeps.timestamp[first],
        sweeps=sweeps,
    )


def _owned_by(owners: Table, name: str, record: type[AnyRecord], field: str) -> Table[AnyRecord]:
    """Read the records of a table whose `field` names one of `owners`. Without owners, it is not opened."""
    if not owners:
        return Table(owners.path, [])
    table = read_table(owners.path.parent, name, record)
    return table.take(np.flatnonzero(owners.find(table.values(field)) >= 0))
