"""`boxes.csv`: the labels of the folder format."""

from pathlib import Path

import numpy as np

from flashbev_det.geometry.boxes import Cuboids
from flashbev_det.importing.names import FrameNames
from flashbev_det.importing.recordings import LabelledBoxes
from flashbev_det.importing.sheets import is_blank, read_sheet

_SIZE, _VELOCITY = ("length", "width", "height"), ("vx", "vy")
_BOX = ("x", "y", "z", *_SIZE, "yaw")
_MAX_YAW = 3 * np.pi  # A full turn, and room for the quarter or half that a change of convention adds.


def read_boxes(path: Path, names: FrameNames) -> LabelledBoxes:
    sheet = read_sheet(path, ["frame", "class", *_BOX], [*_VELOCITY, "track"], [*_BOX, *_VELOCITY])
    numbers = {column: sheet.numbers(column) for column in _BOX}
    for column in _SIZE:
        sheet.check(numbers[column] > 0, column, "it must be positive")
    sheet.check(np.abs(numbers["yaw"]) <= _MAX_YAW, "yaw", "it must be in radians, not degrees")

    velocity = np.full((len(sheet.lines), 2), np.nan)
    if sheet.has_all(*_VELOCITY):
        velocity = np.column_stack([sheet.numbers(column, needed=False) for column in _VELOCITY])
        for column, known in zip(_VELOCITY, np.isfinite(velocity).T, strict=True):
            sheet.check(known | np.isnan(velocity).all(1), column, "a velocity needs both vx and vy")

    origins = [sheet.origin(row) for row in range(len(sheet.lines))]
    frames = list(map(names.find, sheet.texts("frame"), origins))
    # Trackers write -1 for a box that belongs to no track.
    cells = [cell.removesuffix(".0") for cell in sheet.texts("track", needed=False)]
    tracks = ["" if is_blank(cell) or cell == "-1" else cell for cell in cells]
    return LabelledBoxes(
        frame=np.array(frames, str),
        origin=np.array(origins, object),
        category=np.array(sheet.texts("class"), str),
        cuboids=Cuboids.from_flat(np.column_stack([*numbers.values(), velocity])),
        track=np.array(tracks, str),
        visibility=np.full(len(frames), ""),
    )
