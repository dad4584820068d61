"""The folder format: `rig.yaml`, a folder for each sensor, `frames.csv` and `boxes.csv`."""

import logging
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from flashbev_det.errors import UserError, require
from flashbev_det.importing.boxes_table import read_boxes
from flashbev_det.importing.frames_table import ONLY_SCENE, read_frames
from flashbev_det.importing.names import FrameNames, in_natural_order
from flashbev_det.importing.recordings import RecordedFrame, Recordings
from flashbev_det.importing.rig import read_rig
from flashbev_det.importing.sensor_files import entry_of

log = logging.getLogger(__name__)

_UNREAD_TABLES = ("xlsx", "xls", "ods", "numbers", "csv.txt", "csv.csv")


def read_folder(source: Path, *, labels: bool = True) -> Recordings:
    """Without `labels`, any `boxes.csv` is left unread."""
    require(source.is_dir(), f"source: {source} is not a folder")
    rig = read_rig(source)
    recorded = in_natural_order({name for sensor in rig.sensors.values() for name in sensor.files})
    names = FrameNames(recorded)
    if table := _table(source, "frames"):
        frames = read_frames(table, names)
        if left_out := len(recorded) - len(frames):
            log.warning("%d recorded frames are not in %s, and are left out.", left_out, table.name)
    else:
        frames = [RecordedFrame(name, str(source), {}, ONLY_SCENE) for name in recorded]

    place = {name: number for number, name in enumerate(recorded)}
    scenes = {name: number for number, name in enumerate(in_natural_order({each.scene for each in frames}))}
    frames.sort(key=lambda frame: (scenes[frame.scene], frame.microseconds or 0, place[frame.name]))
    if rig.is_stationary:
        _stand_still(frames)
    rig.add_captures(frames)
    _check_gaps(source, frames, list(rig.sensors))
    if not labels:
        return Recordings(frames)

    path = _table(source, "boxes")
    if path is None:
        raise UserError(f"{source} has no boxes.csv. flashbev predict takes recordings without labels")
    boxes = read_boxes(path, names)
    listed = np.isin(boxes.frame, [frame.name for frame in frames])
    require(listed.any(), f"{path} has no boxes" + (" of the frames in frames.csv" if len(boxes) else ""))
    if not listed.all():
        first = boxes.origin[listed.argmin()]
        log.warning("%d boxes are of frames that are left out. The first is in %s.", (~listed).sum(), first)
    return Recordings(frames, boxes[listed], rig.labelled)


def without_unlabelled(recordings: Recordings) -> Recordings:
    """Leave out the frames without a box, which would be learned and scored as empty.

    Their scans remain as the next frame's sweeps. A further split without any box, such as test, stays.
    """
    labelled = set(recordings.boxes.frame.tolist())
    splits = {frame.scene: frame.split for frame in recordings.frames if frame.split}
    used = {"", "train", "val", *(splits.get(f.scene) for f in recordings.frames if f.name in labelled)}
    kept = []
    for scene, frames in groupby(recordings.frames, lambda frame: frame.scene):
        split = splits.get(scene, "")  # The row that names it may be among those left out.
        sweeps: list[RecordedFrame] = []
        for frame in frames:
            if frame.name in labelled or split not in used:
                kept.append(replace(frame, split=frame.split or split, sweeps=sweeps))
                sweeps = []
            elif recordings.has_motion:
                scans = {name: each for name, each in frame.captures.items() if each.modality != "camera"}
                sweeps += [replace(frame, captures=scans)] if scans else []
    if left_out := len(recordings.frames) - len(kept):
        log.warning(
            "%d frames have no box, and are left out as unlabelled. "
            "If they truly show no object, keep them with empty_frames=true.",
            left_out,
        )
    return replace(recordings, frames=kept)


def _table(source: Path, name: str) -> Path | None:
    """Find a table. One in a format that is not read must not pass for none."""
    path = entry_of(source, f"{name}.csv", f"{name}.tsv")
    if not path and (other := entry_of(source, *(f"{name}.{ending}" for ending in _UNREAD_TABLES))):
        raise UserError(f"{other} cannot be read: save it as {name}.csv")
    return path


def _stand_still(frames: list[RecordedFrame]) -> None:
    for frame in frames:
        require(
            frame.global_from_ego is None,
            f"{frame.origin}: it gives a pose, but rig.yaml has `stationary: true`; keep one of the two",
        )
        frame.global_from_ego = np.eye(4)


def _check_gaps(source: Path, frames: list[RecordedFrame], sensors: list[str]) -> None:
    """Sensors that name their files by their own clocks would give frames of one sensor each."""
    require(
        len(sensors) == 1 or any(len(frame.captures) > 1 for frame in frames),
        f"{source}: no two of {', '.join(sensors)} have a frame in common; "
        "the files of one frame must have the same name in each sensor's folder",
    )
    for sensor in sensors:
        if dropped := [frame.name for frame in frames if sensor not in frame.captures]:
            log.warning("%s has no file of %d frames, such as %s.", sensor, len(dropped), dropped[0])
