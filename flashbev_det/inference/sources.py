"""A predictor runs over a whole source of frames: a frame file, a dataset, or a folder of recordings."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from flashbev_det.core.batch import Frame
from flashbev_det.core.errors import require
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.importers.dataset import index_in_place
from flashbev_det.data.importers.radars import prepare_radars
from flashbev_det.data.importers.recordings import RecordedFrame, Recordings
from flashbev_det.data.sensors.lidar import ScanLayout
from flashbev_det.data.tables.origin import MOTION
from flashbev_det.data.tables.root import Index, open_stored
from flashbev_det.data.tables.splits import Split
from flashbev_det.inference import Camera, Predictor, Result
from flashbev_det.inference.frame_file import PointSensors
from flashbev_det.inference.inputs import as_sweeps
from flashbev_det.settings.data import StoredSamples
from flashbev_det.viz.frame_writer import chosen_samples, chosen_scenes
from flashbev_det.viz.frames import predicted_scene, rig_scene, with_result
from flashbev_det.viz.recorded import camera_view
from flashbev_det.viz.scene import Scene
from flashbev_det.viz.video import USUAL_RATE, frame_rate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictedFrame:
    name: str
    scene: str | None  # None for a frame file.
    frame: Frame  # What the model was given, with any memory.
    result: Result
    draw: Callable[[Result, Tensor | None, float | None], Scene]  # Takes a heat map and a threshold too.


@dataclass(frozen=True)
class PredictedFrames:
    """Each frame is read and run only when it is asked for, so that memory stays bounded."""

    items: Iterator[PredictedFrame]
    count: int
    rate: float = USUAL_RATE  # Frames a second.
    split: Split | None = None  # What the frames are samples of; None for a frame file.
    samples: list[int] = field(default_factory=list)  # Their positions in it.


def predict_frame_file(
    predictor: Predictor, given: StoredSamples, name: str, cameras: list[Camera], others: PointSensors
) -> PredictedFrames:
    """Predict the frame that `read_frame` gave. `given` may state the layout of its scan."""
    require(others.scans or not given.given(), f"{name} names no scan, so a scan's layout has no effect")
    model = predictor.model
    points = in_ego_frame = None
    if others.scans:
        layout = ScanLayout.of(given.over(predictor.settings))
        points = others.read_cloud(layout, predictor.settings.intensity_scale)
        in_ego_frame = others.in_ego_frame(points)
    if model.frame == "lidar" and not np.array_equal(others.ego_from_lidar, np.eye(4)):
        require(model.sensors == ("lidar",), f"{name}: this model takes all sensors in the LiDAR's frame")
        frame, _ = predictor.prepare(None, points)  # The grid follows the LiDAR, so its points stay.
        ego_from_grid = others.ego_from_lidar
    else:
        frame, ego_from_grid = predictor.prepare(cameras, in_ego_frame, others.radars)
    views = [camera_view(c.name, c.image, c.intrinsic, c.lens, c.ego_from_camera) for c in cameras]
    sweeps = None if others.radars is None else as_sweeps(others.radars)
    scene = rig_scene(name, views, in_ego_frame, sweeps, predictor.classes)
    draw = partial(with_result, scene, tasks=model.tasks.values())
    predicted = PredictedFrame(name, None, frame, predictor.run(frame, ego_from_grid), draw)
    return PredictedFrames(iter([predicted]), 1)


def predict_dataset(predictor: Predictor, given: StoredSamples) -> PredictedFrames:
    """Predict a sample or a scene, through the dataset that `eval` uses, so that the boxes are the same."""
    index, data = open_stored(given, predictor.settings)
    is_sequence = given.scene is not None
    needs = predictor.model.needs().inputs_only()
    scenes = chosen_scenes(given, index)
    dataset = build_dataset(index, data, needs.streamed() if is_sequence else needs, scenes)
    return _predict_samples(predictor, dataset, chosen_samples(given, dataset.split), is_sequence=is_sequence)


def predict_folder(
    predictor: Predictor, given: StoredSamples, source: Path, recordings: Recordings, scratch: Path
) -> PredictedFrames:
    """Predict recordings through a dataset too, so that they get the boxes that they would after an import.

    The folder `scratch` must last until the last frame has run.
    """
    stored = predictor.settings
    if recordings.scan_columns:  # An earlier import knows its own files better than a checkpoint does.
        stored = replace(stored, scan_columns=recordings.scan_columns, scan_dtype=recordings.scan_dtype)
    data = given.over(stored)
    needs = predictor.model.needs().inputs_only().streamed()
    if "radar" in needs.sensors:
        prepare_radars(recordings.frames)
    else:  # Then a radar's files are neither converted nor able to stop the run.
        recordings = _without_radars(recordings)
        require(recordings.frames, f"{source} has only radars, which this model does not read")
    recorded = {sensor for frame in recordings.frames for sensor in frame.captures}

    def chosen(key: str) -> list[str] | None:
        """Return the sensors to use. Those that the model was trained with mean nothing on another rig."""
        names: list[str] | None = getattr(data, key)
        return names if getattr(given, key) is not None or set(names or ()) <= recorded else None

    index = index_in_place(
        source, recordings, predictor.classes, ScanLayout.of(data), chosen("cameras"), scratch
    )
    if (radars := chosen("radars")) is not None:
        index = replace(index, radar_source=replace(index.radar_source, chosen=tuple(radars)))
    scenes = list(dict.fromkeys(frame.scene for frame in recordings.frames))
    dataset = build_dataset(index, data, needs, scenes, without=_lacking(index, needs.sensors, source))
    # The index has its scenes in the order of the alphabet, in which run10 comes before run9.
    sample_of = {name: sample for sample, name in enumerate(dataset.split.keyframes.token.tolist())}
    samples = [sample_of[frame.name] for frame in recordings.frames if frame.name in sample_of]
    return _predict_samples(predictor, dataset, samples, is_sequence=True)


def _lacking(index: Index, sensors: Sequence[str], source: Path) -> list[str]:
    """Return the sensors that a model of several must do without, because the folder lacks them."""
    has_radar = "radar" in sensors and len(index.radars.channels)
    there = {"cameras": len(index.cameras), "lidar": len(index.scans), "radar": has_radar}
    lacking = [sensor for sensor in sensors if not there.get(sensor)]
    if len(lacking) == len(sensors):  # The dataset names a missing LiDAR or radar itself.
        require("cameras" not in lacking, f"{source} has no camera, which this model needs")
        return []
    if lacking:
        log.warning("%s has no %s, so the model does without.", source, " and no ".join(lacking))
    return lacking


def _without_radars(recordings: Recordings) -> Recordings:
    def stripped(frames: list[RecordedFrame]) -> list[RecordedFrame]:
        return [
            replace(frame, captures=others, sweeps=stripped(frame.sweeps))
            for frame in frames
            if (others := {name: each for name, each in frame.captures.items() if not each.radar})
        ]

    return replace(recordings, frames=stripped(recordings.frames))


def _predict_samples(
    predictor: Predictor, dataset: FrameDataset, samples: list[int], *, is_sequence: bool
) -> PredictedFrames:
    """Run a sequence through one stream for each scene, if the dataset tells how its rig moved."""
    frames = dataset.split.keyframes
    scenes = frames.scene[samples]
    seconds = frames.timestamp[samples] / 1e6
    continues = scenes[1:] == scenes[:-1]
    is_streamed = is_sequence and dataset.split.has_motion
    if continues.any() and not is_streamed and predictor.model.box_head is not None:
        log.info("Boxes get no identities, because tracking needs %s.", MOTION)

    def items() -> Iterator[PredictedFrame]:
        for number, sample in enumerate(samples):
            if number == 0 or not continues[number - 1]:
                stream = predictor.stream()
            frame = dataset[sample].frame
            ego_from_grid = dataset.ego_from_grid(sample)
            if is_streamed:
                moment = ego_from_grid, frames.global_from_ego[sample], seconds[number]
                frame = stream.continued(frame, *moment)  # A picture's heat map needs the same memory.
                result = stream.run(frame, *moment)
            else:
                result = predictor.run(frame, ego_from_grid)
            draw = partial(predicted_scene, dataset, sample, tasks=predictor.model.tasks.values())
            yield PredictedFrame(str(frames.token[sample]), str(scenes[number]), frame, result, draw)

    return PredictedFrames(items(), len(samples), frame_rate(scenes, seconds), dataset.split, samples)
