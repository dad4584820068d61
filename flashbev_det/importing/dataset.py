"""From recordings to a dataset on the disk, which is opened at once to check it."""

import json
import re
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from flashbev_det.classes import MAX_CLASSES, Classes, parse_classes
from flashbev_det.data.defaults import DEFAULTS, Defaults
from flashbev_det.data.labelled import LABELLED, labelled_json
from flashbev_det.data.point_counts import COUNTED, stamp
from flashbev_det.data.root import Index, open_dataset
from flashbev_det.data.scans import NUSCENES_LAYOUT, ScanLayout
from flashbev_det.errors import UserError, require
from flashbev_det.importing.counting import count_points
from flashbev_det.importing.names import check_spellings
from flashbev_det.importing.radars import write_sweep
from flashbev_det.importing.recordings import RecordedFrame, Recordings
from flashbev_det.importing.records import TableBuilder
from flashbev_det.outputs import write_file
from flashbev_det.synthetic.world import VERSION, shared_tables

# The rules for a dataset speak of its tables. This is what they mean to someone who wrote none.
_REWORDED = {
    r"its size is (\S+) x (\S+) x (\S+),": r"its length, width and height are \2, \1 and \3,",
    "the order must be width, length, height": "length must be the side that points along the yaw",
    r"translation must be in metres, and in the same global .*": "x, y and z must be metres in the ego frame",
}


def dataset_folders(recordings: Recordings) -> list[str]:
    """List what `write_dataset` makes, with the tables last."""
    return ["samples", "maps", *{Path(file).parts[0] for file in recordings.files}, VERSION]


def write_dataset(
    root: Path, recordings: Recordings, splits: dict[str, list[str]], layout: ScanLayout
) -> Index:
    """Fills the empty folder `root`. The index has the dataset's own classes, which are its default."""
    check_spellings("class", recordings.boxes.category, recordings.boxes.origin)
    for name, origin in zip(recordings.boxes.category.tolist(), recordings.boxes.origin, strict=True):
        require("${" not in name, f"{origin}: the class {name} contains ${{, which no run's settings can")
    stamps = {
        _link_name(frame, sensor): stamp(capture.path)
        for frame in recordings.frames
        for sensor, capture in frame.captures.items()
        if capture.modality == "lidar"
    }
    points = count_points(recordings, layout)
    builder = TableBuilder(recordings, points, _link_name)
    moments = [each for frame in recordings.frames for each in frame.moments]
    for sensor in {sensor for frame in moments for sensor in frame.captures}:
        (root / "samples" / sensor).mkdir(parents=True)
    for frame in moments:
        for sensor, capture in frame.captures.items():
            if capture.radar:
                write_sweep(capture, root / _link_name(frame, sensor))
            else:
                (root / _link_name(frame, sensor)).symlink_to(capture.path.resolve())
    for file, content in recordings.files.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        write_file(root / file, content)

    names = sorted(set(recordings.boxes.category.tolist()))
    classes = names if 0 < len(names) <= MAX_CLASSES else None
    defaults = Defaults(classes=classes, has_motion=recordings.has_motion)
    if layout != NUSCENES_LAYOUT and any(frame.scan for frame in recordings.frames):
        defaults.scan_columns, defaults.scan_dtype = list(layout.columns), layout.dtype
    _write_tables(root, builder, defaults)
    write_file(root / VERSION / COUNTED, msgspec.json.encode(stamps))
    write_file(root / VERSION / "splits.json", json.dumps(splits, indent=1, ensure_ascii=False))
    write_file(root / VERSION / LABELLED, labelled_json(recordings.labelled, recordings.unlabelled))
    index = _open(root, builder, parse_classes(defaults.classes), layout)
    # Opening it has inferred the region, if none was given.
    write_file(root / VERSION / LABELLED, labelled_json(index.labelled, recordings.unlabelled))
    return index


def index_in_place(
    source: Path,
    recordings: Recordings,
    classes: Classes,
    layout: ScanLayout,
    cameras: list[str] | None,
    scratch: Path,
) -> Index:
    """Open unlabelled recordings as the dataset that they would be imported as, leaving the files in place.

    The empty folder `scratch` gets the tables and the radars' sweeps, and must last as long as the index.
    """

    def filename(frame: RecordedFrame, sensor: str) -> str:
        capture = frame.captures[sensor]
        return str(scratch / _link_name(frame, sensor)) if capture.radar else f"{sensor}/{capture.path.name}"

    for frame in recordings.frames:
        for sensor, capture in frame.radars.items():
            write_sweep(capture, Path(filename(frame, sensor)))
    builder = TableBuilder(recordings, np.empty((0, 2)), filename)
    _write_tables(scratch, builder, Defaults(has_motion=recordings.has_motion))
    return replace(_open(scratch, builder, classes, layout, cameras), root=source, version="")


def _link_name(frame: RecordedFrame, sensor: str) -> str:
    """By the frame, since KITTI's training and testing files have the same names."""
    capture = frame.captures[sensor]
    return f"samples/{sensor}/{frame.name}{'.pcd' if capture.radar else capture.path.suffix.lower()}"


def _write_tables(root: Path, builder: TableBuilder, defaults: Defaults) -> None:
    own = builder.tables
    labels = {name: own[name] for name in ("sample_annotation", "instance", "category")}
    tables = shared_tables(root, [log["token"] for log in own["log"]]) | own | labels
    (root / VERSION).mkdir()
    for name, records in tables.items():
        write_file(root / VERSION / f"{name}.json", msgspec.json.encode(records))
    write_file(root / VERSION / DEFAULTS, msgspec.json.format(msgspec.json.encode(defaults)))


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
