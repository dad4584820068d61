"""Recordings are counted and written as a dataset, which is opened at once to check it."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from joblib import Parallel, delayed
from tqdm import tqdm

from flashbev_det.core.classes import MAX_CLASSES, Classes, parse_classes
from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import write_file
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.data.importers.names import check_spellings
from flashbev_det.data.importers.radars import read_radar_file, write_sweep
from flashbev_det.data.importers.recordings import ORIGINAL, LabelledBoxes, RecordedFrame, Recordings
from flashbev_det.data.importers.records import ImportedTables
from flashbev_det.data.sensors.lidar import NUSCENES_LAYOUT, ScanLayout, read_scan
from flashbev_det.data.tables.expansion import write_maps
from flashbev_det.data.tables.labelled import LABELLED, labelled_json
from flashbev_det.data.tables.origin import DEFAULTS, Defaults
from flashbev_det.data.tables.point_counts import COUNTED, count_inside, stamp
from flashbev_det.data.tables.root import Index, open_dataset, with_lidar_gains
from flashbev_det.data.tables.writer import VERSION

# The rules for a dataset speak of its tables. This is what they mean to someone who wrote none.
_REWORDED = {
    r"its size is (\S+) x (\S+) x (\S+),": r"its length, width and height are \2, \1 and \3,",
    "the order must be width, length, height": "length must be the side that points along the yaw",
    r"translation must be in metres, and in the same global .*": "x, y and z must be metres in the ego frame",
}


def dataset_folders(recordings: Recordings) -> list[str]:
    """List what `write_dataset` makes, with the tables last."""
    linked = [ORIGINAL] if recordings.original else []
    return ["samples", "maps", *linked, *{Path(file).parts[0] for file in recordings.files}, VERSION]


def write_dataset(
    root: Path, recordings: Recordings, splits: dict[str, list[str]], layout: ScanLayout
) -> Index:
    """Fill the empty folder `root`, and open it with the dataset's own classes, which are its default."""
    boxes = recordings.boxes
    check_spellings("class", boxes.category, boxes.origin)
    for name, origin in zip(boxes.category.tolist(), boxes.origin, strict=True):
        require("${" not in name, f"{origin}: the class {name} contains ${{, which no run's settings can")
    # The scans are stamped first, so that one which changes while it is counted is counted again later.
    stamps = {
        _link_name(frame, sensor): stamp(scan.path)
        for frame in recordings.frames
        for sensor, scan in frame.lidars.items()
    }
    tables = ImportedTables(recordings, _count_points(recordings, layout), _link_name)
    _write_files(root, recordings)

    defaults = _defaults(recordings)
    names = sorted(set(boxes.category.tolist()))
    if 0 < len(names) <= MAX_CLASSES:
        defaults.classes = names
    if layout != NUSCENES_LAYOUT and stamps:
        defaults.scan_columns = list(layout.columns)
        defaults.scan_dtype = layout.dtype
    _write_tables(root, tables, defaults)
    write_maps(root, recordings.maps)
    write_file(root / VERSION / COUNTED, msgspec.json.encode(stamps))
    write_file(root / VERSION / "splits.json", json.dumps(splits, indent=1, ensure_ascii=False))
    write_file(root / VERSION / LABELLED, labelled_json(recordings.labelled, recordings.unlabelled))
    index = _open(root, tables, parse_classes(defaults.classes), layout)
    if len(boxes):  # Opening it has inferred the region, if none was given.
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
    """Open recordings as the unlabelled dataset that they would be imported as, leaving the files in place.

    The folder `scratch` gets the tables and the radars' sweeps, and must last as long as the index.
    """

    def filename(frame: RecordedFrame, sensor: str) -> str:
        capture = frame.captures[sensor]
        path = scratch / _link_name(frame, sensor) if capture.radar else capture.path
        return str(path.relative_to(source) if path.is_relative_to(source) else path.absolute())

    for frame in recordings.moments:
        for sensor, capture in frame.radars.items():
            write_sweep(capture, Path(filename(frame, sensor)))
    tables = ImportedTables(replace(recordings, boxes=LabelledBoxes.none()), np.empty((0, 2)), filename)
    _write_tables(scratch, tables, _defaults(recordings))
    index = _open(scratch, tables, classes, layout, cameras)
    return with_lidar_gains(replace(index, root=source, version=""))  # Only this root has the scans.


def _count_points(recordings: Recordings, layout: ScanLayout) -> np.ndarray:
    """Count each box's points (M, 2) of all LiDARs and of all radars. The first is -1 without any scan.

    Every scan is read, so a damaged one stops the import.
    """
    boxes = recordings.boxes
    if first := next((scan for frame in recordings.frames for scan in frame.lidars.values()), None):
        read_scan(first.path, layout)  # A wrong layout is blamed on this file, whichever thread is faster.
    rows_of = defaultdict(list)
    for row, name in enumerate(boxes.frame.tolist()):
        rows_of[name].append(row)
    frames = [(frame, np.array(rows_of[frame.name], int)) for frame in recordings.frames]
    jobs = (delayed(_count_in_frame)(frame, boxes.cuboids[rows], layout) for frame, rows in frames)
    results = Parallel(-1, prefer="threads", return_as="generator")(jobs)
    progress = tqdm(results, "Counting points", len(frames), unit="frame", disable=None)
    counts = np.empty((len(boxes), 2), int)
    for inside, (_, rows) in zip(progress, frames, strict=True):
        counts[rows] = inside
    return counts


def _count_in_frame(frame: RecordedFrame, cuboids: Cuboids, layout: ScanLayout) -> np.ndarray:
    counts = np.tile([0 if frame.lidars else -1, 0], (len(cuboids), 1))
    for scan in frame.lidars.values():
        counts[:, 0] += _count_in_file(cuboids, frame.ego_from(scan), read_scan(scan.path, layout)[:, :3])
    for sweep in frame.radars.values():
        points = read_radar_file(sweep)[:, :3]
        counts[:, 1] += _count_in_file(cuboids, frame.ego_from(sweep), points, is_flat=not points[:, 2].any())
    return counts


def _count_in_file(
    cuboids: Cuboids, ego_from_sensor: np.ndarray, points: np.ndarray, *, is_flat: bool = False
) -> np.ndarray:
    """Count a sensor's points (P, 3) in each box. If it measures no heights, those above and below count."""
    if not len(cuboids):
        return np.zeros(0, int)
    cuboids = cuboids.moved(np.linalg.inv(ego_from_sensor))
    if is_flat:
        cuboids.centre[:, 2] = 0
    return count_inside(cuboids, points)


def _write_files(root: Path, recordings: Recordings) -> None:
    """Link or move the images and the scans, convert the radars' files, and write what else is kept."""
    for sensor in {sensor for frame in recordings.moments for sensor in frame.captures}:
        (root / "samples" / sensor).mkdir(parents=True)
    moved: dict[Path, Path] = {}
    for frame in recordings.moments:
        for sensor, capture in frame.captures.items():
            path = root / _link_name(frame, sensor)
            if capture.radar:
                write_sweep(capture, path)
            elif not recordings.is_unpacked:
                path.symlink_to(capture.path.resolve())
            elif capture.path in moved:  # A slow sensor's file serves two frames.
                path.symlink_to(moved[capture.path].name)
            else:
                moved[capture.path] = capture.path.rename(path)
    if recordings.original:
        (root / ORIGINAL).symlink_to(recordings.original.resolve())
    for file, content in recordings.files.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        write_file(root / file, content)


def _link_name(frame: RecordedFrame, sensor: str) -> str:
    """Name a file after its frame, since KITTI's training and testing files have the same names."""
    capture = frame.captures[sensor]
    return f"samples/{sensor}/{frame.name}{'.pcd' if capture.radar else capture.path.suffix.lower()}"


def _defaults(recordings: Recordings) -> Defaults:
    """Say what the tables cannot of the rig: whether it moved, and which of several LiDARs is the first."""
    recorded = {name for frame in recordings.frames for name in frame.lidars}
    lidars = [name for name in recordings.lidar_order if name in recorded]
    return Defaults(
        lidars=lidars if len(lidars) > 1 else None,
        has_motion=recordings.has_motion,
        stationary=recordings.is_stationary,
    )


def _write_tables(root: Path, tables: ImportedTables, defaults: Defaults) -> None:
    tables.writer.write(root)
    write_file(root / VERSION / DEFAULTS, msgspec.json.format(msgspec.json.encode(defaults)))


def _open(
    root: Path, tables: ImportedTables, classes: Classes, layout: ScanLayout, cameras: list[str] | None = None
) -> Index:
    """Open what was written. A record that breaks a rule is named by the file and line that it came from."""
    try:
        return open_dataset(root, VERSION, cameras=cameras, classes=classes, scan_layout=layout, cached=False)
    except UserError as error:
        fault = re.search(r"\.json: record (\w+): (.*)", str(error))
        if not fault or fault[1] not in tables.origins:
            raise
        reason = fault[2]
        for pattern, wording in _REWORDED.items():
            reason = re.sub(pattern, wording, reason)
        raise UserError(f"{tables.origins[fault[1]]}: {reason}") from None
