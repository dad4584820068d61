"""An export's capacities for points and sites are measured on a dataset, a frame file or generated frames."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from flashbev_det.core.batch import Frame, map_tensors
from flashbev_det.core.errors import require
from flashbev_det.data.sensors.lidar import ScanLayout
from flashbev_det.inference import Predictor
from flashbev_det.inference.export.examples import (
    chosen_dataset,
    generated_cameras,
    generated_cloud,
    generated_radars,
)
from flashbev_det.inference.frame_file import PointSensors, read_frame
from flashbev_det.parts import BEVModel
from flashbev_det.parts.capacities import SparseLayer, capacity_for, sparse_layers, watching
from flashbev_det.settings.ops import Ops
from flashbev_det.settings.verbs import Export
from flashbev_det.viz.frame_writer import chosen_samples
from flashbev_ops import Sites, SparseConv

log = logging.getLogger(__name__)

_GENERATED_FRAMES = 4
_RADAR_SWEEP = 625  # The most points that nuScenes' five radars give at once. Generated ones give far fewer.


@dataclass(frozen=True)
class Sizes:
    points: dict[str, int]  # By the field of `Frame`.
    sites: dict[str, int]  # By the name of the layer that makes them.


@dataclass(frozen=True)
class MeasuredFrames:
    read: Callable[[int], Frame]  # Gives one of `count` preprocessed frames, without a batch axis.
    count: int
    generated: list[str]  # The sensors whose points are not real.


@dataclass(frozen=True)
class MeasuredCapacities:
    frames: MeasuredFrames
    measured: Sizes  # The most of any one frame.
    points: dict[str, int]  # The rows of each input, for one sample.
    sites: dict[str, int]  # Each layer's capacity, for the whole batch.

    def batch(self, size: int, number: int) -> Frame:
        """Return the points (B, P, C) of the `number`th batch of the measured frames, which therefore fit.

        A later batch leaves out `number` points of each ten, so that it differs even if there is one frame.
        """

        def thinned(points: Tensor) -> Tensor:
            return points[torch.arange(len(points)) % 10 >= number]

        frames = [self.frames.read((number * size + each) % self.frames.count) for each in range(size)]
        # Only generated points can be more than the rows that the user asked for.
        fields: dict = {
            sensor: padded([thinned(getattr(frame, sensor))[:rows] for frame in frames], rows)
            for sensor, rows in self.points.items()
        }
        return Frame(**fields)


def measure_capacities(predictor: Predictor, settings: Export) -> MeasuredCapacities | None:
    """Measure the frames that `settings` name. Return None for a model that reads no points."""
    if not point_sensors(predictor.model):
        return None
    room = settings.room
    asked = {"lidar": room.lidar_points, "radar": room.radar_points}
    from_dataset = settings.data.as_samples().given() and not settings.frame
    frames = _of_dataset(predictor, settings) if from_dataset else _of_file_or_generated(predictor, settings)
    if frames.generated:
        log.warning(
            "The room for %s points is measured on generated frames, and yours may not fit. "
            "Give real ones with data.root= or frame=.",
            " and ".join(frames.generated),
        )
    numbers = tqdm(range(frames.count), "Measuring", unit="frame", disable=None)
    measured = _largest_counts(predictor.model, map(frames.read, numbers), predictor.ops)
    points = {}
    for sensor, most in measured.points.items():
        rows = capacity_for(most, room.margin)
        if sensor == "radar" and sensor in frames.generated:
            rows = max(rows, _RADAR_SWEEP * (predictor.settings.radar_sweeps or 1))
        points[sensor] = asked[sensor] or rows
        require(
            most <= points[sensor] or sensor in frames.generated,
            f"room.{sensor}_points is {points[sensor]:,}, but one of the frames has {most:,} points",
        )
    sites = {
        name: settings.batch_size * capacity_for(most, room.margin) for name, most in measured.sites.items()
    }
    return MeasuredCapacities(frames, measured, points, sites)


def point_sensors(model: BEVModel) -> list[str]:
    return [sensor for sensor in model.sensors if sensor != "cameras"]


def padded(clouds: list[Tensor], rows: int) -> Tensor:
    """Stack B clouds (P, C) of at most `rows` points into (B, rows, C), in which NaN is padding."""
    batch = clouds[0].new_full((len(clouds), rows, clouds[0].shape[1]), torch.nan)
    for sample, points in zip(batch, clouds, strict=True):
        sample[: len(points)] = points
    return batch


@torch.no_grad()
def _largest_counts(model: BEVModel, frames: Iterable[Frame], ops: Ops) -> Sizes:
    """Find the most that any of `frames` has. They have no batch axis, and the model has no capacities."""
    names = {layer: name for name, layer in model.named_modules()}
    device = next(model.parameters()).device
    # A submanifold convolution keeps its input's sites.
    layers = [
        each
        for each in sparse_layers(model)
        if not (isinstance(each, SparseConv) and each.window.submanifold)
    ]
    points: Counter[str] = Counter()
    sites: Counter[str] = Counter()

    def note(layer: SparseLayer, features: Tensor, made: Sites) -> None:
        sites[names[layer]] = max(sites[names[layer]], len(made))

    with watching(layers, note):
        for frame in frames:
            for sensor in point_sensors(model):
                points[sensor] = max(points[sensor], len(getattr(frame, sensor)))
            if layers and frame.lidar is not None:
                model(map_tensors(lambda tensor: tensor[None].to(device), frame), ops)
    unmeasured = [names[layer] for layer in layers if names[layer] not in sites]
    require(
        not unmeasured, f"only sites from a LiDAR can be exported, and not those of {', '.join(unmeasured)}"
    )
    return Sizes(dict(points), dict(sites))


def _of_dataset(predictor: Predictor, settings: Export) -> MeasuredFrames:
    """Take samples that are spread evenly, since those of one scene are much alike."""
    choice = settings.data.as_samples()
    dataset = chosen_dataset(predictor, choice)
    samples = range(len(dataset)) if choice.sample is None else chosen_samples(choice, dataset.split)
    count = min(len(samples), settings.room.samples)
    return MeasuredFrames(lambda number: dataset[samples[number * len(samples) // count]].frame, count, [])


def _of_file_or_generated(predictor: Predictor, settings: Export) -> MeasuredFrames:
    """Take any frame file's points, and generate those of each sensor that it lacks."""
    model = predictor.model
    data = predictor.settings
    cameras, given = read_frame(Path(settings.frame)) if settings.frame else ([], PointSensors())
    if not cameras and ("cameras" in model.sensors or model.frame == "camera"):
        cameras = generated_cameras(1, np.random.default_rng(0))
    layout = ScanLayout.of(settings.data.as_samples().over(data))
    points = given.read_cloud(layout, data.intensity_scale) if given.scans else None
    if points is not None and model.frame != "lidar":
        points = given.in_ego_frame(points)
    real = {"lidar": points is not None, "radar": bool(given.radars)}
    generated = [sensor for sensor in point_sensors(model) if not real[sensor]]

    def read(number: int) -> Frame:
        rng = np.random.default_rng(number)
        cloud = generated_cloud(data.sweeps or 1, model.frame, rng) if "lidar" in generated else points
        radars = generated_radars(data.radar_sweeps or 1, rng) if "radar" in generated else given.radars
        return predictor.prepare(cameras, cloud, radars)[0]

    for sensor, sweeps in (("lidar", data.sweeps), ("radar", data.radar_sweeps)):
        if real[sensor] and sensor in model.sensors and (sweeps or 1) > 1:
            ages = getattr(read(0), sensor)[:, -1]
            if len(ages.unique()) == 1:
                log.warning(
                    "The model was trained on %d %s sweeps, but %s has one, and so the room is for one. "
                    "For more, measure a dataset with data.root=.",
                    *(sweeps, sensor, settings.frame),
                )
    return MeasuredFrames(read, _GENERATED_FRAMES if generated else 1, generated)
