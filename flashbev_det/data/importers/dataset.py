"""Recordings are split, counted and written as a dataset, which is opened at once to check it."""

import json
import logging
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
from flashbev_det.data.importers.radars import read_capture, write_sweep
from flashbev_det.data.importers.recordings import RecordedFrame, Recordings, SensorFile, check_spellings
from flashbev_det.data.importers.records import TableBuilder
from flashbev_det.data.sensors.lidar import NUSCENES_LAYOUT, ScanLayout, read_scan
from flashbev_det.data.synthetic.world import VERSION, shared_tables
from flashbev_det.data.tables.labelled import LABELLED, labelled_json
from flashbev_det.data.tables.origin import DEFAULTS, Defaults
from flashbev_det.data.tables.point_counts import COUNTED, count_inside, stamp
from flashbev_det.data.tables.root import Index, open_dataset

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


def count_points(recordings: Recordings, layout: ScanLayout) -> np.ndarray:
    """Count each box's LiDAR and radar points (M, 2). The first is -1 in a frame without a LiDAR's scan.

    Every scan is read, so a damaged one stops the import.
    """
    boxes = recordings.boxes
    if first := next((frame.scan for frame in recordings.frames if frame.scan), None):
        read_scan(first.path, layout)  # A wrong layout is blamed on this file, whichever thread is faster.
    rows_of = defaultdict(list)
    for row, name in enumerate(boxes.frame.tolist()):
        rows_of[name].append(row)
    frames = [(frame, np.array(rows_of[frame.name], int)) for frame in recordings.frames]
    jobs = (delayed(_count)(frame, boxes.cuboids[rows], layout) for frame, rows in frames)
    results = Parallel(-1, prefer="threads", return_as="generator")(jobs)
    progress = tqdm(results, "Counting points", len(frames), unit="frame", disable=None)
    counts = np.empty((len(boxes), 2), int)
    for inside, (_, rows) in zip(progress, frames, strict=True):
        counts[rows] = inside
    return counts


def _count(frame: RecordedFrame, cuboids: Cuboids, layout: ScanLayout) -> np.ndarray:
    counts = np.tile([-1, 0], (len(cuboids), 1))
    if scan := frame.scan:
        counts[:, 0] = _inside(cuboids, scan, read_scan(scan.path, layout)[:, :3])
    for sweep in frame.radars.values():
        points = read_capture(sweep)[:, :3]
        counts[:, 1] += _inside(cuboids, sweep, points, is_flat=not points[:, 2].any())
    return counts


def _inside(
    cuboids: Cuboids, capture: SensorFile, points: np.ndarray, *, is_flat: bool = False
) -> np.ndarray:
    """Count a sensor's points (P, 3) in each box. If it measures no heights, those above and below count."""
    cuboids = cuboids.moved(np.linalg.inv(capture.ego_from_sensor))
    if is_flat:
        cuboids.centre[:, 2] = 0
    return count_inside(cuboids, points)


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
    defaults = Defaults(
        classes=classes, has_motion=recordings.has_motion, stationary=recordings.is_stationary
    )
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
