"""A split becomes a model's dataset, once its files are found to suit the model. This needs no Lightning.

A grid is refused if it is tilted, or if it misses the dataset's labels or points.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.geometry.radar import GROUND_VELOCITY, RELATIVE_VELOCITY
from flashbev_det.data.augment.dropout import leave_out
from flashbev_det.data.dataset import FrameDataset, Needs
from flashbev_det.data.sensors.intensity import intensity_gain, scale_of
from flashbev_det.data.sensors.radar_sweeps import needed_span
from flashbev_det.data.tables.origin import MOTION
from flashbev_det.data.tables.root import Index
from flashbev_det.data.tables.splits import select_split
from flashbev_det.data.tables.usable import dataset_intensities, posed_sweeps, spread
from flashbev_det.settings.data import DataSettings
from flashbev_ops import BEVGrid

log = logging.getLogger(__name__)

_MAX_TILT = 5  # Degrees. nuScenes' LiDAR and front camera are within 2 of level.
_SWEEPS_TRIED = 32


def build_dataset(
    index: Index,
    settings: DataSettings,
    needs: Needs,
    choice: str | list[str] | None,
    *,
    augment: bool = False,
    key: str = "data.split",
    without: Sequence[str] = (),
) -> FrameDataset:
    """Build the dataset of the split `choice`, and check that its files are there and suit the model.

    `without` names sensors, or single cameras and radars, that are to be left out.
    """
    settings.check_for(needs.sensors, needs.frame)
    if without:
        index, gone = leave_out(index, without, needs.sensors, needs.frame)
        needs = replace(needs, gone=gone)
    split = select_split(
        index,
        choice,
        images="cameras" in needs.working,
        sweeps=settings.sweeps or 0 if "lidar" in needs.working else 0,
        radar_sweeps=settings.radar_sweeps or 0 if "radar" in needs.working else 0,
        key=key,
    )
    if without:
        split = replace(split, notes=(*split.notes, f"The model ran without {', '.join(without)}."))
    carriers = {"camera": len(index.cameras), "lidar": len(index.scans)}.get(needs.frame, 1)
    require(carriers, f"{index.root / index.version} lacks the sensor of model.frame={needs.frame}")
    scenes = split.keyframes.scene
    require(
        needs.past is None or split.has_motion or not (scenes[1:] == scenes[:-1]).any(),
        f"a temporal model must know how the sensors moved, so {index.root} needs {MOTION}",
    )
    if "lidar" in needs.working:
        gain = intensity_gain(dataset_intensities(index), settings.intensity_scale, index.root)
        split = replace(split, scan_layout=replace(split.scan_layout, intensity_gain=gain))
    if "radar" in needs.working and settings.radar_span is None:
        settings.radar_span = _span_of_imports(index)  # A new model's checkpoints keep it.
    dataset = FrameDataset(split, settings, needs, augment=augment)
    if needs.frame == "lidar":
        _check_level(dataset)
    _check_points(dataset)
    return dataset


def _span_of_imports(index: Index) -> float | None:
    """Give a `data.radar_span` if an import lacked the motion to take out of its radars' velocities.

    Such a sweep has the same velocities over the ground as relative to its radar.
    """
    spans = []
    for own in [each for _, each in index.members] or [index]:
        posed = []
        if own.imported and not own.is_stationary:
            with suppress(UserError):  # A damaged sweep is named by the run that needs it.
                posed = [each for each in posed_sweeps(own, _SWEEPS_TRIED) if _is_as_measured(each[0].points)]
        if not posed:
            continue
        if span := needed_span(posed):
            spans.append(span)
            log.warning(
                "The radial velocities of %s are relative to its radars, and the model takes them over the "
                "ground, so each sweep's static points give the radar's motion (data.radar_span=%g).",
                own.root,
                span,
            )
        elif not own.has_motion:
            log.warning(
                "The radial velocities of %s count as over the ground. Relative ones need %s.",
                own.root,
                MOTION,
            )
    return min(spans, default=None)


def _is_as_measured(points: np.ndarray) -> bool:
    velocities = points[:, GROUND_VELOCITY]
    return bool(velocities.any() and (velocities == points[:, RELATIVE_VELOCITY]).all())


def training_dataset(index: Index, settings: DataSettings, needs: Needs) -> FrameDataset:
    """Build the augmented dataset of the training split, and check that the grid suits it."""
    has_labels = len(index.annotations) or not needs.annotations
    require(has_labels, f"{index.root / index.version} has no annotations to train on")
    settle_intensity(index, settings, needs)
    choice = settings.train_split or index.default_splits[0]
    dataset = build_dataset(index, settings, needs, choice, augment=settings.augment, key="data.train_split")
    _check_level(dataset)
    if needs.annotations:
        _check_labels(dataset)
    return dataset


def settle_intensity(index: Index, settings: DataSettings, needs: Needs) -> None:
    """Fill in the scale that a new model learns. Its checkpoints keep that with the other `settings`."""
    if "lidar" in needs.sensors and settings.intensity_scale is None:
        settings.intensity_scale = scale_of(dataset_intensities(index))


def _check_level(dataset: FrameDataset) -> None:
    """Refuse a grid that follows a tilted sensor, since a model's boxes are upright in its grid."""
    frame = dataset.needs.frame
    ups = dataset.split.keyframes.global_from_ego[:, :3, 2]
    cosines = (dataset.global_from_grid[:, :3, 2] * ups).sum(1) * (-1 if frame == "camera" else 1)
    tilt = np.degrees(np.arccos(cosines.clip(-1, 1))).max(initial=0)
    require(
        tilt <= _MAX_TILT,
        f"with model.frame={frame} the grid follows a sensor that is tilted by {tilt:.0f} degrees, and all "
        "boxes would lean with it: train with model.frame=ego, as experiment=auto does",
    )


def _check_points(dataset: FrameDataset) -> None:
    """Refuse a grid that none of a sensor's points reach, in several frames."""
    for sensor, axes in (("lidar", 3), ("radar", 2)):  # Many radars measure no heights.
        if sensor not in dataset.needs.working:
            continue
        reader = dataset.readers[sensor]
        missed = [np.empty((0, 3))]
        for sample in spread(np.arange(len(dataset))).tolist():
            recording = reader.read(dataset.split, sample)
            points = reader.prepare(recording, dataset.grid_from_global[sample]).numpy()[:, :3]
            if _is_inside(dataset.needs.grid, points, axes).any():
                break
            missed.append(points)
        else:
            _refuse_any(dataset, f"no point of the {sensor} reaches", np.concatenate(missed))


def _check_labels(dataset: FrameDataset) -> None:
    """Refuse a training split whose labels lie beside the grid, or mostly above or below it."""
    split = dataset.split
    grid = dataset.needs.grid
    boxes = split.annotations.boxes
    require(len(boxes), f"the split {split.name} has no labels to train on; data.train_split= names another")
    if (boxes.label >= 0).any():  # Else only masks, or a task of the user's, can learn from them.
        boxes = boxes[boxes.label >= 0]
    cuboids = boxes.cuboids.moved(dataset.grid_from_global[boxes.sample])
    is_over_grid = _is_inside(grid, cuboids.centre, 2)
    if not is_over_grid.any():
        _refuse_any(dataset, "no label reaches", cuboids.centre)
    cuboids = cuboids[is_over_grid]
    bottoms = cuboids.centre[:, 2] - cuboids.size[:, 2] / 2
    tops = cuboids.centre[:, 2] + cuboids.size[:, 2] / 2
    floats = (bottoms > grid.z[1]) | (tops < grid.z[0])
    if floats.mean() > 0.5:
        _refuse_any(dataset, "most labels lie above or below", cuboids.centre[floats])


def _is_inside(grid: BEVGrid, points: np.ndarray, axes: int) -> np.ndarray:
    """Tell which of the points (P, 3) are within the grid along its first `axes` axes."""
    low, high, _ = np.transpose([grid.x, grid.y, grid.z])
    return ((points >= low) & (points < high))[:, :axes].all(1)


def _refuse_any(dataset: FrameDataset, fault: str, places: np.ndarray) -> None:
    """Say where these `places` (P, 3) are and where the grid is, unless there are none."""
    if not len(places):
        return
    grid = dataset.needs.grid
    frame = dataset.needs.frame
    spans = ", ".join(
        f"{axis} from {getattr(grid, axis)[0]:g} to {getattr(grid, axis)[1]:g}" for axis in "xyz"
    )
    x, y, z = np.median(places, axis=0)
    remedy = "model.grid" if frame == "ego" else "model.frame=ego or model.grid"
    raise UserError(
        f"in the split {dataset.split.name}, {fault} the grid. It spans {spans} in the {frame} frame, and "
        f"they are around ({x:.1f}, {y:.1f}, {z:.1f}). Set {remedy}, or let experiment=auto plan the grid"
    )
