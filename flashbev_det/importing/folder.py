"""The folder format: `rig.yaml`, a folder for each sensor, `frames.csv` and `boxes.csv`."""

import logging
from pathlib import Path

import numpy as np

from flashbev_det.errors import require
from flashbev_det.importing.boxes_table import read_boxes
from flashbev_det.importing.frames_table import ONLY_SCENE, read_frames
from flashbev_det.importing.names import FrameNames, in_natural_order
from flashbev_det.importing.recordings import RecordedFrame, Recordings
from flashbev_det.importing.rig import read_rig

log = logging.getLogger(__name__)


def read_folder(source: Path, *, labels: bool = True) -> Recordings:
    """Without `labels`, any `boxes.csv` is left unread."""
    require(source.is_dir(), f"source: {source} is not a folder")
    rig = read_rig(source)
    recorded = in_natural_order({name for sensor in rig.sensors.values() for name in sensor.files})
    names, table = FrameNames(recorded), source / "frames.csv"
    if table.is_file():
        frames = read_frames(table, names)
        if left_out := len(recorded) - len(frames):
            log.warning("%d recorded frames are not in %s, and are left out.", left_out, table.name)
    else:
        frames = [RecordedFrame(name, str(source), {}, ONLY_SCENE) for name in recorded]

    place = {name: number for number, name in enumerate(recorded)}
    scenes = {name: number for number, name in enumerate(in_natural_order({each.scene for each in frames}))}
    frames.sort(key=lambda frame: (scenes[frame.scene], frame.microseconds or 0, place[frame.name]))
    rig.add_captures(frames)
    _check_gaps(source, frames, list(rig.sensors))
    if not labels:
        return Recordings(frames)

    path = source / "boxes.csv"
    require(path.is_file(), f"{source} has no boxes.csv. flashbev predict takes recordings without labels")
    boxes = read_boxes(path, names)
    listed = np.isin(boxes.frame, [frame.name for frame in frames])
    require(listed.any(), f"{path} has no boxes" + (f" of the frames in {table.name}" if len(boxes) else ""))
    if not listed.all():
        first = boxes.origin[listed.argmin()]
        log.warning("%d boxes are of frames that are left out. The first is in %s.", (~listed).sum(), first)
    if empty := len(frames) - len(set(boxes.frame[listed])):
        log.warning(
            "%d frames have no boxes, and count as empty. If they are unlabelled, list the others in %s.",
            empty,
            table.name,
        )
    return Recordings(frames, boxes[listed], rig.labelled)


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
