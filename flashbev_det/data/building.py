"""A split becomes a model's dataset, once its files are found to suit the model. This needs no Lightning."""

from collections.abc import Sequence
from dataclasses import replace

from flashbev_det.core.errors import require
from flashbev_det.data.augment.dropout import leave_out
from flashbev_det.data.dataset import FrameDataset, Needs
from flashbev_det.data.grid_check import check_labels, check_level, check_points
from flashbev_det.data.sensors.intensity import intensity_gain, scale_of
from flashbev_det.data.tables.origin import MOTION
from flashbev_det.data.tables.root import Index
from flashbev_det.data.tables.splits import select_split
from flashbev_det.data.tables.usable import dataset_intensities
from flashbev_det.settings.data import DataSettings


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
    dataset = FrameDataset(split, settings, needs, augment=augment)
    if needs.frame == "lidar":
        check_level(dataset)
    check_points(dataset)
    return dataset


def training_dataset(index: Index, settings: DataSettings, needs: Needs) -> FrameDataset:
    """Build the augmented dataset of the training split, and check that the grid suits it."""
    has_labels = len(index.annotations) or not needs.annotations
    require(has_labels, f"{index.root / index.version} has no annotations to train on")
    settle_intensity(index, settings, needs)
    choice = settings.train_split or index.default_splits[0]
    dataset = build_dataset(index, settings, needs, choice, augment=settings.augment, key="data.train_split")
    check_level(dataset)
    if needs.annotations:
        check_labels(dataset)
    return dataset


def settle_intensity(index: Index, settings: DataSettings, needs: Needs) -> None:
    """Fill in the scale that a new model learns. Its checkpoints keep that with the other `settings`."""
    if "lidar" in needs.sensors and settings.intensity_scale is None:
        settings.intensity_scale = scale_of(dataset_intensities(index))
