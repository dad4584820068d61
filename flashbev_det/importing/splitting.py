"""Which scenes are for training, and which for validation."""

import logging

from flashbev_det.errors import require
from flashbev_det.importing.recordings import RecordedFrame

log = logging.getLogger(__name__)

_USUAL_SHARE = 0.2
_GAP_MICROSECONDS, _GAP_FRAMES = 5_000_000, 10  # Between the parts of one scene; the latter without times.


def split_scenes(frames: list[RecordedFrame], val_share: float | None) -> dict[str, list[str]]:
    """The content of `splits.json`. The frames of a single scene are moved into scenes of their own.

    Successive frames are nearly alike, so a split that mixed them would flatter every score.
    """
    named: dict[str, RecordedFrame] = {}
    for frame in filter(lambda frame: frame.split, frames):
        first = named.setdefault(frame.scene, frame)
        require(
            first.split == frame.split,
            f"{frame.origin}: the scene {frame.scene} is in {frame.split} here, and in {first.split} in "
            f"{first.origin}; a scene has one split, so give its parts different names",
        )
    splits: dict[str, list[str]] = {}
    for scene, frame in named.items():
        splits.setdefault(frame.split, []).append(scene)

    others = [frame for frame in frames if frame.scene not in named]
    if not others or "val" in splits:
        require(val_share is None, "val_share has no effect, since the source names its own splits")
        found = {"train": _scenes(others)} if others else {}
    else:
        found = _last_for_validation(others, val_share or _USUAL_SHARE)
    return {name: splits.get(name, []) + found.get(name, []) for name in found | splits}


def _last_for_validation(frames: list[RecordedFrame], share: float) -> dict[str, list[str]]:
    def training_count(count: int) -> int:
        return count - min(max(round(share * count), 1), count - 1)

    scenes = _scenes(frames)
    if len(frames) == 1:
        log.warning("There is only one frame to split, so it is for validation, and not for training.")
        return {"val": scenes}
    if len(scenes) > 1:
        cut = training_count(len(scenes))
        return {"train": scenes[:cut], "val": scenes[cut:]}
    cut = training_count(len(frames))
    gap = _gap(frames[:cut], frames[cut])
    for number, frame in enumerate(frames):
        frame.scene += "-train" if number < cut - gap else "-gap" if number < cut else "-val"
    log.warning(
        "There is only one scene, so its last %d frames are for validation, and the %d before them are in "
        "no split. Scores are more honest on a scene of another place or day.",
        len(frames) - cut,
        gap,
    )
    return {"train": [frames[0].scene], "val": [frames[-1].scene]}


def _gap(before: list[RecordedFrame], first_of_val: RecordedFrame) -> int:
    """Count the frames that are too like the first of val to train on. Training keeps most of its own."""
    alike = _GAP_FRAMES
    if (start := first_of_val.microseconds) is not None:
        alike = sum(start - (frame.microseconds or 0) <= _GAP_MICROSECONDS for frame in before)
    return min(alike, max(len(before) // 4, 1), len(before) - 1)


def _scenes(frames: list[RecordedFrame]) -> list[str]:
    return list(dict.fromkeys(frame.scene for frame in frames))
