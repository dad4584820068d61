"""Boxes are written as the folder format's `boxes.csv`."""

import csv
from pathlib import Path

from flashbev_det.data.exporters.shared import LabelledSamples, rounded

_HEADER = ("frame", "class", "x", "y", "z", "length", "width", "height", "yaw", "track")


def write_sheet(path: Path, labelled: LabelledSamples) -> None:
    """Write a row for each box. It has no velocity, which `import` takes from the corrected track."""
    boxes = labelled.boxes
    columns = boxes.frame.tolist(), boxes.category.tolist(), boxes.cuboids.flat(), boxes.track.tolist()
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the byte order mark.
        rows = csv.writer(file)
        rows.writerow(_HEADER)
        for frame, category, box, track in zip(*columns, strict=True):
            rows.writerow([_as_text(frame), _as_text(category), *rounded(box[:7]), track])


def _as_text(name: str) -> str:
    """Keep a spreadsheet from running a name as a formula, by a space that `import` skips."""
    return f" {name}" if name.startswith(("=", "+", "-", "@")) else name
