"""`frames.csv`: each frame's scene, split, time and pose."""

import logging
import math
from itertools import pairwise
from pathlib import Path

import numpy as np

from flashbev_det.data.plausible import Implausible, check_rotations
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.frames import affine, rotation_matrices
from flashbev_det.importing.names import FrameNames, check_spellings
from flashbev_det.importing.recordings import RecordedFrame
from flashbev_det.importing.sheets import Sheet, read_sheet

log = logging.getLogger(__name__)

ONLY_SCENE = "recording"  # The name of the scene, if the source has none.

_POSITION, _ROTATION = ("x", "y", "z"), ("qw", "qx", "qy", "qz")
_STATED_TIMES = ("timestamp_s", "timestamp_ms", "timestamp_us", "timestamp_ns")  # In the order of `_UNITS`.
_NUMERIC = ("timestamp", *_STATED_TIMES, *_POSITION, *_ROTATION)
_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")
_UNIX_TIME = (1e9, 3e9)  # From 2001 to 2065.
_SHORTEST_INTERVAL = 0.009  # Seconds. From here to a thousand times as much, only one unit fits.
_VIDEO_INTERVAL = 0.032  # Seconds. Frames that seem closer may as well be a thousand times as far apart.
_SPLITS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def read_frames(path: Path, names: FrameNames) -> list[RecordedFrame]:
    """In the order of the file, and still without their captures."""
    sheet = read_sheet(path, ["frame"], ["scene", "split", *_NUMERIC], _NUMERIC)
    require(sheet.lines, f"{path} lists no frames")
    splits = [_SPLITS.get(name.lower(), name.lower()) for name in sheet.texts("split", needed=False)]
    if sheet.has_all("scene"):
        scenes = sheet.texts("scene")
    else:
        scenes = [f"{ONLY_SCENE}-{split}" if split else ONLY_SCENE for split in splits]

    frames: list[RecordedFrame] = []
    first_rows: dict[str, int] = {}
    for row, cell in enumerate(sheet.texts("frame")):
        name = names.find(cell, sheet.origin(row))
        first = first_rows.setdefault(name, row)
        require(first == row, f"{sheet.origin(row)}: the frame {name} is also on line {sheet.lines[first]}")
        frames.append(RecordedFrame(name, sheet.origin(row), {}, scenes[row], splits[row]))
    check_spellings("scene", scenes, [frame.origin for frame in frames])
    if timed := [column for column in ("timestamp", *_STATED_TIMES) if sheet.has_all(column)]:
        require(len(timed) == 1, f"{path} has {' and '.join(timed)}; keep one")
        for frame, time in zip(frames, _microseconds(sheet, timed[0], scenes), strict=True):
            frame.microseconds = time
    if sheet.has_all(*_POSITION, *_ROTATION):
        for frame, pose in zip(frames, _poses(sheet), strict=True):
            frame.global_from_ego = pose
    return frames


def _poses(sheet: Sheet) -> np.ndarray:
    position, rotation = (np.column_stack(list(map(sheet.numbers, each))) for each in (_POSITION, _ROTATION))
    try:
        check_rotations(rotation)
    except Implausible as error:
        raise UserError(f"{sheet.origin(error.row)}: {error}") from None
    return affine(rotation_matrices(rotation), position)


def _microseconds(sheet: Sheet, column: str, scenes: list[str]) -> list[int]:
    times = sheet.numbers(column)
    order = np.lexsort((times, np.array(scenes))).tolist()
    successive = [(before, row) for before, row in pairwise(order) if scenes[before] == scenes[row]]
    if column in _STATED_TIMES:
        power = _STATED_TIMES.index(column)
    else:
        power = _unit(sheet.path, times, [times[row] - times[before] for before, row in successive])
    microseconds = (times * 1000.0 ** (2 - power)).round()
    sheet.check(np.abs(microseconds) < 2**53, column, f"the others are in {_UNITS[power]}")
    for before, row in successive:
        require(
            microseconds[before] < microseconds[row],
            f"{sheet.origin(row)}: its timestamp is also that of line {sheet.lines[before]}, in one scene. "
            "Has a spreadsheet rounded them?",
        )
    log.info("The timestamps of %s are taken as %s.", sheet.path.name, _UNITS[power])
    return microseconds.astype(int).tolist()


def _unit(path: Path, times: np.ndarray, intervals: list[float]) -> int:
    """A position in `_UNITS`: the unit in which these are Unix times, or else frames at a camera's rate."""
    usual = np.median(intervals) if intervals else 0
    for power in range(len(_UNITS)):
        # Microseconds since power-on can look like Unix time in seconds, but for their long intervals.
        if _UNIX_TIME[0] <= np.median(times) / 1000**power < _UNIX_TIME[1] and usual / 1000**power < 3600:
            return power
    power = math.floor(math.log(usual / _SHORTEST_INTERVAL, 1000)) if usual > 0 else 0
    power = min(max(power, 0), len(_UNITS) - 1)
    seconds = usual / 1000**power
    in_whole_minutes = power == 1 and usual % 60 == 0
    require(
        not power or not (seconds < _VIDEO_INTERVAL or in_whole_minutes),
        f"{path}: frames are {usual:g} apart, which may be {_UNITS[power - 1]} or {_UNITS[power]}; "
        f"call the column {_STATED_TIMES[power - 1]} or {_STATED_TIMES[power]}",
    )
    return power
