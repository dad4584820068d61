"""A dataset that `import` wrote is read back as recordings, so that labels can be added to it.

A dataset holds only labelled frames. One that was made from another links to that, which has the rest.
"""

from bisect import bisect_left, bisect_right
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import require
from flashbev_det.core.files import read_json
from flashbev_det.data.importers.names import in_natural_order
from flashbev_det.data.importers.recordings import (
    NO_SPLIT,
    ORIGINAL,
    LabelledBoxes,
    RecordedFrame,
    Recordings,
    SensorFile,
)
from flashbev_det.data.sensors.calibration import read_calibration, read_mount
from flashbev_det.data.sensors.radar import SELF_DESCRIBED
from flashbev_det.data.tables import schema
from flashbev_det.data.tables.expansion import FOLDER, read_map
from flashbev_det.data.tables.labelled import infer_region, stated_labelled
from flashbev_det.data.tables.origin import UNLABELLED, is_imported, read_stated
from flashbev_det.data.tables.root import Index, open_dataset
from flashbev_det.data.tables.schema import read_table
from flashbev_det.data.tables.splits import own_splits
from flashbev_det.data.tables.writer import VERSION, VISIBILITY_LEVELS, Record


def read_imported(root: Path) -> Recordings:
    """Read all frames of an import, with the labels and the splits that it has so far."""
    require(is_imported(root, VERSION), f"source: {root} is no dataset that flashbev import wrote")
    index = open_dataset(root, VERSION, cached=False)
    frames = _frames(index)
    original = root
    if (root / ORIGINAL).is_symlink():
        original = (root / ORIGINAL).resolve()
        require(is_imported(original, VERSION), f"{root} was made from {original}, which is gone")
        frames = _among(_frames(open_dataset(original, VERSION, cached=False)), frames)
    stated = read_stated(root / VERSION)
    region, unlabelled = stated_labelled(root / VERSION)
    boxes = index.annotations.boxes
    is_inferred = len(boxes) and region == infer_region(
        index.keyframes, boxes
    )  # More labels may show another.
    return Recordings(
        frames,
        _boxes(index),
        labelled=None if is_inferred else region,
        unlabelled=unlabelled,
        maps={path.stem: read_map(path) for path in sorted((root / FOLDER).glob("[!.]*.json"))},
        is_stationary=stated.stationary,
        lidar_order=stated.lidars or [],
        scan_columns=stated.scan_columns,
        scan_dtype=stated.scan_dtype,
        original=original,
    )


def _frames(index: Index) -> list[RecordedFrame]:
    keyframes = index.keyframes
    splits = {scene: name for name, scenes in own_splits(index).items() for scene in scenes}
    annotated = {splits.get(scene) for scene in keyframes.scene[index.annotations.boxes.sample].tolist()}
    frames: dict[str, RecordedFrame] = {}
    for row, (name, scene) in enumerate(zip(keyframes.token.tolist(), keyframes.scene.tolist(), strict=True)):
        split = splits.get(scene, NO_SPLIT)
        frames[name] = RecordedFrame(
            name,
            f"{index.root}, frame {name}",
            {},
            scene,
            "" if split == UNLABELLED else split,
            int(keyframes.timestamp[row]),
            keyframes.global_from_ego[row],
            is_labelled=bool(annotated) and split in (*annotated, "train", "val", NO_SPLIT),
        )
    _add_captures(index, frames)
    if not index.has_motion:  # Then the times or the poses only fill the place of unknown ones.
        is_posed = index.is_stationary or not np.allclose(keyframes.global_from_ego, np.eye(4))
        for frame in frames.values():
            if is_posed:
                frame.microseconds = None
                frame.captures = {
                    name: replace(each, microseconds=None) for name, each in frame.captures.items()
                }
            else:
                frame.global_from_ego = None
    place = {scene: number for number, scene in enumerate(in_natural_order(set(keyframes.scene.tolist())))}
    return sorted(frames.values(), key=lambda frame: place[frame.scene])


def _add_captures(index: Index, frames: dict[str, RecordedFrame]) -> None:
    """Give each frame its files and its sweeps. A sweep's file is named after the frame that it once was."""
    tables = index.root / VERSION
    sensors = {each.token: each for each in read_table(tables, "sensor", schema.Sensor)}
    calibrations = {
        each["token"]: each for each in read_json(tables / "calibrated_sensor.json", list[Record])
    }
    records = read_table(tables, "sample_data", schema.SampleData)
    poses = read_table(tables, "ego_pose", schema.Pose)
    global_from_ego = poses.take(records.rows_in(poses, "ego_pose_token")).poses()
    kinds: dict[str, SensorFile] = {}  # By calibration, what its files have in common.
    sweeps: dict[str, RecordedFrame] = {}
    for row in np.argsort(records.numbers("timestamp"), kind="stable").tolist():
        record = records[row]
        path = index.root / record.filename
        time = int(record.timestamp)
        entry = calibrations[record.calibrated_sensor_token]
        sensor = sensors[str(entry["sensor_token"])]
        if record.calibrated_sensor_token not in kinds:
            is_camera = sensor.modality == "camera"
            calibration = (
                read_calibration({**entry, "intrinsic": entry["camera_intrinsic"]}) if is_camera else None
            )
            radar = SELF_DESCRIBED if sensor.modality == "radar" else None
            kinds[record.calibrated_sensor_token] = SensorFile(
                path, calibration or read_mount(entry), radar=radar
            )
        frame = frames[record.sample_token]
        if not record.is_key_frame:
            if path.stem not in sweeps:
                sweeps[path.stem] = RecordedFrame(
                    path.stem, frame.origin, {}, frame.scene, "", time, global_from_ego[row]
                )
                frame.sweeps.append(sweeps[path.stem])
            frame = sweeps[path.stem]
        frame.captures[sensor.channel] = replace(
            kinds[record.calibrated_sensor_token],
            path=path,
            size=(int(record.width or 0), int(record.height or 0)),
            microseconds=time,
            global_from_ego=global_from_ego[row] if index.has_motion else None,
        )


def _among(originals: list[RecordedFrame], labelled: list[RecordedFrame]) -> list[RecordedFrame]:
    """Give the original frames the scenes and the splits of the `labelled` ones, so that none changes sides.

    Where a scene was cut, a frame between two of its parts belongs to neither.
    """
    known = {frame.name: frame for frame in labelled}
    frames = []
    for scene, group in groupby(originals, lambda frame: frame.scene):
        own = list(group)
        places = [place for place, frame in enumerate(own) if frame.name in known]
        for place, frame in enumerate(own):
            if not places:
                frames.append(frame)
                continue
            after = min(bisect_left(places, place), len(places) - 1)
            before = max(bisect_right(places, place) - 1, 0)
            sides = {
                (known[own[places[each]].name].scene, known[own[places[each]].name].split)
                for each in (before, after)
            }
            part, split = sides.pop() if len(sides) == 1 else (f"{scene}-gap", NO_SPLIT)
            is_labelled = frame.name in known and known[frame.name].is_labelled
            frames.append(replace(frame, scene=part, split=split, is_labelled=is_labelled))
    return frames


def _boxes(index: Index) -> LabelledBoxes:
    annotations = index.annotations
    boxes = annotations.boxes
    names = index.keyframes.token[boxes.sample]
    cuboids = boxes.cuboids.moved(np.linalg.inv(index.keyframes.global_from_ego)[boxes.sample])
    levels = {percent: str(level) for level, percent in enumerate(VISIBILITY_LEVELS) if level}
    is_tracked = np.bincount(annotations.instance)[annotations.instance] > 1
    return LabelledBoxes(
        frame=names,
        origin=np.array([f"{index.root}, frame {name}" for name in names.tolist()], object),
        category=index.categories[annotations.category],
        cuboids=replace(cuboids, size=boxes.cuboids.size),
        # No table's cell starts with a space, so these tracks stay apart from those that are added.
        track=np.where(is_tracked, np.char.add(" ", annotations.instance.astype(str)), ""),
        visibility=np.array([levels.get(percent, "") for percent in annotations.visibility.tolist()], str),
    )
