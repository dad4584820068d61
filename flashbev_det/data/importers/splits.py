"""Recordings are split by whole scenes, since nearly equal frames in two splits would flatter a score."""

import logging

from flashbev_det.core.errors import require
from flashbev_det.data.importers.recordings import NO_SPLIT, RecordedFrame, Recordings
from flashbev_det.data.tables.origin import UNLABELLED

log = logging.getLogger(__name__)

_USUAL_SHARE = 0.2
# This much lies between the two parts of one scene. Frames are counted only if they have no times.
_GAP_MICROSECONDS = 5_000_000
_GAP_FRAMES = 10


def split_scenes(recordings: Recordings, val_share: float | None) -> dict[str, list[str]]:
    """Give the content of `splits.json`. If a lone scene must be cut, its frames get new scene names."""
    splits = _stated_splits(recordings.frames)
    stated = {scene for scenes in splits.values() for scene in scenes}
    others = [frame for frame in recordings.frames if frame.scene not in stated]
    splits.pop(NO_SPLIT, None)
    if not len(recordings.boxes):  # Which frames get labels will decide how they are best split.
        require(val_share is None, "val_share has no effect until there are labels")
        found = {UNLABELLED: _scenes(others)} if others else {}
    elif not others or "val" in splits:
        require(val_share is None, "val_share has no effect, since the source names its own splits")
        found = {"train": _scenes(others)} if others else {}
    elif len(others) == 1:
        log.warning("There is only one frame to split, so it is for validation, and not for training.")
        found = {"val": _scenes(others)}
    elif recordings.scenes == "known":
        found = _last_scenes(others, val_share or _USUAL_SHARE)
    else:
        require(
            recordings.scenes == "unknown" or val_share,
            "frames of different calibrations alternate, as in KITTI itself, so a split by name would put "
            "each drive into both training and validation. List the splits in ImageSets/train.txt and "
            "ImageSets/val.txt, or take the last frames anyway with val_share=0.2",
        )
        train, _, val = _cut(others, val_share or _USUAL_SHARE)
        found = {"train": _scenes(train), "val": _scenes(val)}
    return {name: splits.get(name, []) + found.get(name, []) for name in found | splits}


def _stated_splits(frames: list[RecordedFrame]) -> dict[str, list[str]]:
    """List the scenes of each split that the frames name. One frame speaks for its whole scene."""
    firsts: dict[str, RecordedFrame] = {}
    for frame in frames:
        if frame.split:
            first = firsts.setdefault(frame.scene, frame)
            require(
                first.split == frame.split,
                f"{frame.origin}: the scene {frame.scene} is in {frame.split} here, and in {first.split} in "
                f"{first.origin}; a scene has one split, so give its parts different names",
            )
    splits: dict[str, list[str]] = {}
    for scene, frame in firsts.items():
        splits.setdefault(frame.split, []).append(scene)
    return splits


def _last_scenes(frames: list[RecordedFrame], share: float) -> dict[str, list[str]]:
    """Take the last scenes for validation, or else the last part of the only one."""
    scenes = _scenes(frames)
    if len(scenes) > 1:
        count = _training_count(len(scenes), share)
        return {"train": scenes[:count], "val": scenes[count:]}
    for name, part in zip(("train", "gap", "val"), _cut(frames, share), strict=True):
        for frame in part:
            frame.scene += f"-{name}"
    return {"train": [frames[0].scene], "val": [frames[-1].scene]}


def _cut(frames: list[RecordedFrame], share: float) -> tuple[list[RecordedFrame], ...]:
    """Cut one recording into the frames for training, a gap, and the frames for validation."""
    end = _training_count(len(frames), share)
    alike = _GAP_FRAMES
    if (start := frames[end].microseconds) is not None:
        alike = sum(start - (frame.microseconds or 0) <= _GAP_MICROSECONDS for frame in frames[:end])
    gap = min(alike, max(end // 4, 1), end - 1)  # Training keeps most of its frames.
    log.warning(
        "The source names no splits and no separate scenes, so its last %d frames are for validation, and "
        "the %d before them are in no split. Scores are more honest on a scene of another place or day.",
        len(frames) - end,
        gap,
    )
    return frames[: end - gap], frames[end - gap : end], frames[end:]


def _training_count(count: int, val_share: float) -> int:
    """Count the items that are left for training. Each split gets at least one."""
    return count - min(max(round(val_share * count), 1), count - 1)


def _scenes(frames: list[RecordedFrame]) -> list[str]:
    return list(dict.fromkeys(frame.scene for frame in frames))
