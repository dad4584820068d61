"""The frames that `flashbev predict` runs on: of a frame file, of a dataset, or of a folder of recordings."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from flashbev_det.core.batch import Frame
from flashbev_det.core.errors import require
from flashbev_det.core.geometry.frames import transform
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.importers.dataset import index_in_place
from flashbev_det.data.importers.radars import prepare_radars
from flashbev_det.data.importers.recordings import Recordings
from flashbev_det.data.loader import build_dataset
from flashbev_det.data.sensors.lidar import ScanLayout
from flashbev_det.data.tables.root import open_stored
from flashbev_det.inference import Camera, Predictor, Result
from flashbev_det.inference.frame_file import PointSensors, read_points
from flashbev_det.inference.inputs import as_sweeps
from flashbev_det.settings.data import StoredSamples
from flashbev_det.viz.frame_writer import chosen_samples, chosen_scenes
from flashbev_det.viz.frames import predicted_scene, rig_scene, with_result
from flashbev_det.viz.recorded import camera_view
from flashbev_det.viz.scene import Scene
from flashbev_det.viz.video import USUAL_RATE

log = logging.getLogger(__name__)

_RATES = 1, 50  # Frames a second. Players show a faster GIF slowly.


@dataclass(frozen=True)
class Job:
    """One frame, with its prediction."""

    entry: dict[str, object]  # What names it in `detections.json`.
    frame: Frame
    result: Result
    draw: Callable[..., Scene]  # Takes the result, a heat map and a threshold.


@dataclass(frozen=True)
class Jobs:
    """Each frame is read and run only when it is asked for."""

    items: Iterator[Job]
    count: int
    rate: float = USUAL_RATE  # Frames a second.


def frame_jobs(
    predictor: Predictor, given: StoredSamples, name: str, cameras: list[Camera], others: PointSensors
) -> Jobs:
    scan, radars, model = others.scan, others.radars, predictor.model
    require(scan or not given.given(), f"{name} names no scan, so a scan's layout has no effect")
    layout, mount = ScanLayout.of(given.over(predictor.settings)), others.ego_from_lidar
    points = shown = read_points(scan, layout, predictor.settings.intensity_scale) if scan else None
    if points is not None and mount is not None:
        shown = np.column_stack([transform(mount, points[:, :3]), points[:, 3:]])
    if model.frame == "lidar" and mount is not None:  # The grid follows the LiDAR, so its points stay.
        require(model.sensors == ("lidar",), f"{name}: this model takes all sensors in the LiDAR's frame")
        frame, ego_from_grid = predictor.prepare(None, points)[0], mount
    else:
        frame, ego_from_grid = predictor.prepare(cameras, shown, radars)
    views = [camera_view(c.name, c.image, c.intrinsic, c.lens, c.ego_from_camera) for c in cameras]
    scene = rig_scene(name, views, shown, None if radars is None else as_sweeps(radars), predictor.classes)
    job = Job({"name": name}, frame, predictor.run(frame, ego_from_grid), partial(with_result, scene))
    return Jobs(iter([job]), 1)


def dataset_jobs(predictor: Predictor, given: StoredSamples) -> Jobs:
    """These go through the dataset that `eval` uses, so that the boxes are the same."""
    index, data = open_stored(given, predictor.settings)
    needs, is_sequence = predictor.model.needs().inputs_only(), given.scene is not None
    dataset = build_dataset(
        index, data, needs.streamed() if is_sequence else needs, chosen_scenes(given, index)
    )
    return _sample_jobs(predictor, dataset, chosen_samples(given, dataset.split), is_sequence=is_sequence)


def source_jobs(
    predictor: Predictor, given: StoredSamples, source: Path, recordings: Recordings, scratch: Path
) -> Jobs:
    """Run recordings through a dataset too, so that they get the boxes that they would after an import.

    The empty folder `scratch` must last until the last frame has run.
    """
    data, needs = given.over(predictor.settings), predictor.model.needs().inputs_only().streamed()
    if "radar" in needs.sensors:
        prepare_radars(recordings.frames)
    else:  # Then a radar's files are neither converted nor able to stop the run.
        recordings = _without_radars(recordings)
        require(recordings.frames, f"{source} has only radars, which this model does not read")
    sensors = {sensor for frame in recordings.frames for sensor in frame.captures}

    def chosen(key: str) -> list[str] | None:
        """The sensors that the model was trained with mean nothing on another rig."""
        names: list[str] | None = getattr(data, key)
        return names if getattr(given, key) is not None or set(names or ()) <= sensors else None

    index = index_in_place(
        source, recordings, predictor.classes, ScanLayout.of(data), chosen("cameras"), scratch
    )
    if (radars := chosen("radars")) is not None:
        index = replace(index, radar_source=replace(index.radar_source, chosen=tuple(radars)))
    # A model of several sensors does without those that the folder lacks.
    has_radar = "radar" in needs.sensors and len(index.radars.channels)
    there = {"cameras": len(index.cameras), "lidar": len(index.scans), "radar": has_radar}
    lacking = [sensor for sensor in needs.sensors if not there.get(sensor)]
    without = lacking if len(lacking) < len(needs.sensors) else []
    require(without or "cameras" not in lacking, f"{source} has no camera, which this model needs")
    if without:
        log.warning("%s has no %s, so the model does without.", source, " and no ".join(without))
    scenes = list(dict.fromkeys(frame.scene for frame in recordings.frames))
    dataset = build_dataset(index, data, needs, scenes, without=without)
    # The index has its scenes in the order of the alphabet, in which run10 comes before run9.
    sample_of = {name: sample for sample, name in enumerate(dataset.split.keyframes.token.tolist())}
    samples = [sample_of[frame.name] for frame in recordings.frames if frame.name in sample_of]
    return _sample_jobs(predictor, dataset, samples, is_sequence=True)


def _without_radars(recordings: Recordings) -> Recordings:
    frames = [
        replace(frame, captures={name: each for name, each in frame.captures.items() if not each.radar})
        for frame in recordings.frames
    ]
    return replace(recordings, frames=[frame for frame in frames if frame.captures])


def _sample_jobs(
    predictor: Predictor, dataset: FrameDataset, samples: list[int], *, is_sequence: bool
) -> Jobs:
    frames = dataset.split.keyframes
    scenes, seconds = frames.scene[samples], frames.timestamp[samples] / 1e6

    def items() -> Iterator[Job]:
        for number, sample in enumerate(samples):
            if number == 0 or scenes[number] != scenes[number - 1]:
                stream = predictor.stream()
            frame, ego_from_grid = dataset[sample].frame, dataset.ego_from_grid(sample)
            if is_sequence:
                moment = ego_from_grid, frames.global_from_ego[sample], seconds[number]
                frame = stream.continued(frame, *moment)  # A picture's heat map needs the same memory.
                result = stream.run(frame, *moment)
            else:
                result = predictor.run(frame, ego_from_grid)
            entry: dict[str, object] = {"name": str(frames.token[sample]), "scene": str(scenes[number])}
            yield Job(entry, frame, result, partial(predicted_scene, dataset, sample))

    intervals = np.diff(seconds)[(scenes[1:] == scenes[:-1]) & (np.diff(seconds) > 0)]
    rate = np.clip(1 / np.median(intervals), *_RATES).round(1) if len(intervals) else USUAL_RATE
    return Jobs(items(), len(samples), float(rate))
