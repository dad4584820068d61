"""From recordings to a dataset on the disk, which is opened at once to check it."""

import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from flashbev_det.classes import MAX_CLASSES, Classes, parse_classes
from flashbev_det.data.defaults import DEFAULTS, Defaults
from flashbev_det.data.root import Index, open_dataset
from flashbev_det.data.scans import NUSCENES_LAYOUT, ScanLayout
from flashbev_det.errors import UserError, require
from flashbev_det.importing.counting import count_points
from flashbev_det.importing.names import check_spellings
from flashbev_det.importing.recordings import RecordedFrame, Recordings
from flashbev_det.importing.records import TableBuilder
from flashbev_det.outputs import write_file
from flashbev_det.synthetic.world import VERSION, shared_tables

FOLDERS = ("samples", "maps", VERSION)  # What `write_dataset` makes, with the tables last.

# The rules for a dataset speak of its tables. This is what they mean to someone who wrote none.
_REWORDED = {
    r"its size is (\S+) x (\S+) x (\S+),": r"its length, width and height are \2, \1 and \3,",
    "the order must be width, length, height": "length must be the side that points along the yaw",
    r"translation must be in metres, and in the same global .*": "x, y and z must be metres in the ego frame",
}


def write_dataset(
    root: Path, recordings: Recordings, splits: dict[str, list[str]], layout: ScanLayout
) -> Index:
    """Fills the empty folder `root`. The index has the dataset's own classes, which are its default."""
    check_spellings("class", recordings.boxes.category, recordings.boxes.origin)
    for name, origin in zip(recordings.boxes.category.tolist(), recordings.boxes.origin, strict=True):
        require("${" not in name, f"{origin}: the class {name} contains ${{, which no run's settings can")
    points = count_points(recordings, layout)
    builder = TableBuilder(recordings, points, _link_name)
    for sensor in {sensor for frame in recordings.frames for sensor in frame.captures}:
        (root / "samples" / sensor).mkdir(parents=True)
    for frame in recordings.frames:
        for sensor, capture in frame.captures.items():
            (root / _link_name(frame, sensor)).symlink_to(capture.path.resolve())

    names = sorted(set(recordings.boxes.category.tolist()))
    defaults = Defaults(classes=names if 0 < len(names) <= MAX_CLASSES else None)
    if layout != NUSCENES_LAYOUT and any(frame.scan for frame in recordings.frames):
        defaults.scan_columns, defaults.scan_dtype = list(layout.columns), layout.dtype
    _write_tables(root, builder)
    write_file(root / VERSION / "splits.json", json.dumps(splits, indent=1, ensure_ascii=False))
    write_file(root / VERSION / DEFAULTS, msgspec.json.format(msgspec.json.encode(defaults)))
    return _open(root, builder, parse_classes(defaults.classes), layout)


def index_in_place(
    source: Path, recordings: Recordings, classes: Classes, layout: ScanLayout, cameras: list[str] | None
) -> Index:
    """Unlabelled recordings as the dataset that they would be imported as, with the files where they are."""
    builder = TableBuilder(recordings, np.empty(0), _own_name)
    with tempfile.TemporaryDirectory() as folder:
        _write_tables(Path(folder), builder)
        index = _open(Path(folder), builder, classes, layout, cameras)
    return replace(index, root=source, version="")


def _link_name(frame: RecordedFrame, sensor: str) -> str:
    """By the frame, since KITTI's training and testing files have the same names."""
    return f"samples/{sensor}/{frame.name}{frame.captures[sensor].path.suffix.lower()}"


def _own_name(frame: RecordedFrame, sensor: str) -> str:
    return f"{sensor}/{frame.captures[sensor].path.name}"


def _write_tables(root: Path, builder: TableBuilder) -> None:
    own = builder.tables
    labels = {name: own[name] for name in ("sample_annotation", "instance", "category")}
    tables = shared_tables(root, [log["token"] for log in own["log"]]) | own | labels
    (root / VERSION).mkdir()
    for name, records in tables.items():
        write_file(root / VERSION / f"{name}.json", msgspec.json.encode(records))


def _open(
    root: Path, builder: TableBuilder, classes: Classes, layout: ScanLayout, cameras: list[str] | None = None
) -> Index:
    """A record that breaks a rule is named by the file and the line that it came from."""
    try:
        return open_dataset(root, VERSION, cameras=cameras, classes=classes, scan_layout=layout, cached=False)
    except UserError as error:
        fault = re.search(r"\.json: record (\w+): (.*)", str(error))
        if not fault or fault[1] not in builder.origins:
            raise
        reason = fault[2]
        for pattern, wording in _REWORDED.items():
            reason = re.sub(pattern, wording, reason)
        raise UserError(f"{builder.origins[fault[1]]}: {reason}") from None
