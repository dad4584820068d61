"""In a folder whose sensors are not in step, each file has its own time, and frames are matched by those."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby
from pathlib import Path

import numpy as np

from flashbev_det.data.importers.recordings import RecordedFrame
from flashbev_det.data.importers.sheets import UNIX_TIME, time_unit
from flashbev_det.data.importers.timing import Trajectory, nearest

_TIME = re.compile(r"\d{1,19}(\.\d+)?")


@dataclass(frozen=True)
class Match:
    """This is the file that a frame takes of one sensor."""

    name: str
    microseconds: int | None = None  # These two are None if it is in step.
    global_from_ego: np.ndarray | None = None


Matches = dict[str, dict[str, Match]]  # By sensor and frame.


def match_files(
    rows: list[RecordedFrame], files: Mapping[str, Mapping[str, Path]], lead: str, tolerance: int
) -> tuple[list[RecordedFrame], Matches]:
    """Give the frames, and their files of each sensor. Those have their frame's name, unless times tell more.

    Args:
        rows: What `frames.csv` lists, or else a frame for each name; by scene, and then in order.
        files: By sensor and name.
        lead: The sensor whose files are the frames, if the sensors are not in step.
    """
    by_name = {
        sensor: {row.name: Match(row.name) for row in rows if row.name in own}
        for sensor, own in files.items()
    }
    frames = [row for row in rows if row.name in files[lead]]
    times = _times(rows, files, lead) if frames else None
    if times is None:
        return rows, by_name

    moments = np.array([times[frame.name] for frame in frames])
    scenes = {row.name: row.scene for row in rows}
    by_time: Matches = {}
    for sensor, own in files.items():
        by_time[sensor] = {}
        for scene, group in groupby(range(len(frames)), lambda number: frames[number].scene):
            numbers = list(group)
            names = sorted(
                (name for name in own if name in times and scenes.get(name, scene) == scene),
                key=times.__getitem__,
            )
            if not names:
                continue
            found = nearest(np.array([times[name] for name in names]), moments[numbers], tolerance)
            by_time[sensor] |= {
                frames[n].name: Match(names[at]) for n, at in zip(numbers, found, strict=True) if at >= 0
            }
    if all(match.name in files[lead] for own in by_time.values() for match in own.values()):
        return rows, by_name

    for frame in frames:
        frame.microseconds = times[frame.name] if frame.microseconds is None else frame.microseconds
    for scene, members in groupby(frames, lambda frame: frame.scene):
        _add_times_and_poses(by_time, list(members), [row for row in rows if row.scene == scene], times)
    return frames, by_time


def _times(
    rows: list[RecordedFrame], files: Mapping[str, Mapping[str, Path]], lead: str
) -> dict[str, int] | None:
    """Give the files' microseconds, if `frames.csv` times each sensor's or else their names are times."""
    stated = {row.name: row.microseconds for row in rows if row.microseconds is not None}
    names = {name for own in files.values() for name in own}
    if all(stated.keys() & own.keys() for own in files.values()) and stated.keys() - files[lead].keys():
        return stated
    if not all(map(_TIME.fullmatch, names)):
        return None
    values = np.sort([float(name) for name in files[lead]])
    is_unix = any(UNIX_TIME[0] <= values[0] / 1000**power < UNIX_TIME[1] for power in range(4))
    is_apart = any(not own.keys() & files[lead].keys() for own in files.values())
    if not is_unix and not is_apart:  # Then the names count the frames.
        return None
    power = time_unit(next(iter(files[lead].values())).parent, values, np.diff(values).tolist())
    return {name: round(Decimal(name) * Decimal(1000) ** (2 - power)) for name in names}


def _add_times_and_poses(
    matches: Matches, frames: list[RecordedFrame], rows: list[RecordedFrame], times: dict[str, int]
) -> None:
    """Time the files of one scene's `frames` by their clock, and pose them on the path through its `rows`."""
    posed = {times[row.name]: row.global_from_ego for row in rows if row.global_from_ego is not None}
    path = Trajectory(np.array(sorted(posed)), np.array([posed[time] for time in sorted(posed)]))
    for own in matches.values():
        others = [frame for frame in frames if frame.name in own and own[frame.name].name != frame.name]
        moments = np.array([times[own[frame.name].name] for frame in others], int)
        poses = path.at(moments) if posed else [None] * len(others)
        for frame, time, pose in zip(others, moments.tolist(), poses, strict=True):
            name = own.pop(frame.name).name
            if pose is None or np.isfinite(pose).all():
                own[frame.name] = Match(name, (frame.microseconds or 0) + time - times[frame.name], pose)
