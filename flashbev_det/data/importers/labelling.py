"""Labels are added to recordings, and the frames that nobody has labelled are set aside."""

import logging
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import require
from flashbev_det.data.importers.names import FrameNames
from flashbev_det.data.importers.recordings import NO_SPLIT, RecordedFrame, Recordings
from flashbev_det.data.importers.sheets import find_table, read_boxes
from flashbev_det.data.importers.sustechpoints import read_sustechpoints

log = logging.getLogger(__name__)


def with_labels(recordings: Recordings, path: Path) -> Recordings:
    """Add the labels of a `boxes.csv` or of a SUSTechPOINTS folder. They replace their frames' own."""
    require(path.exists(), f"labels: there is no {path}")
    names = FrameNames(frame.name for frame in recordings.frames)
    if table := find_table(path, "boxes") if path.is_dir() else path:
        boxes = read_boxes(table, names)
        require(len(boxes), f"{table} has no boxes")
        labelled = set(boxes.frame.tolist())
    else:
        inner = path / "sustechpoints"  # That is where `predict` puts the scenes.
        corrected = read_sustechpoints(inner if inner.is_dir() else path, needs_origin=True)
        boxes = corrected.boxes
        labelled = {frame.name for frame in corrected.frames}
        unknown = sorted(labelled - names.names)
        require(not unknown, f"{path} has frames that the source lacks, such as {''.join(unknown[:1])}")
    is_replaced = np.isin(recordings.boxes.frame, list(labelled))
    if is_replaced.any():
        count = len(set(recordings.boxes.frame[is_replaced].tolist()))
        log.info("The labels of %d frames are replaced by those of %s.", count, path)
    frames = [
        replace(each, is_labelled=each.is_labelled or each.name in labelled) for each in recordings.frames
    ]
    return replace(recordings, frames=frames, boxes=recordings.boxes[~is_replaced] + boxes)


def without_unlabelled(recordings: Recordings) -> Recordings:
    """Leave out the frames without a box, which would be learned and scored as empty.

    Their scans remain as the next frame's sweeps. A further split without any box, such as test, stays.
    """
    labelled = {*recordings.boxes.frame.tolist(), *(f.name for f in recordings.frames if f.is_labelled)}
    splits = {frame.scene: frame.split for frame in recordings.frames if frame.split}
    used = {
        "",
        "train",
        "val",
        NO_SPLIT,
        *(splits.get(f.scene) for f in recordings.frames if f.name in labelled),
    }
    kept = []
    for scene, frames in groupby(recordings.frames, lambda frame: frame.scene):
        split = splits.get(scene, "")  # The row that names it may be among those left out.
        sweeps: list[RecordedFrame] = []
        for frame in frames:
            sweeps += frame.sweeps
            if frame.name in labelled or split not in used:
                kept.append(replace(frame, split=frame.split or split, sweeps=sweeps))
                sweeps = []
            elif recordings.has_motion:
                sweeps += frame.as_sweep()
    if left_out := len(recordings.frames) - len(kept):
        log.warning(
            "%d frames have no box, and are left out as unlabelled. "
            "If they truly show no object, keep them with empty_frames=true.",
            left_out,
        )
    return replace(recordings, frames=kept)
