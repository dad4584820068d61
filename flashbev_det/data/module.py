"""The Lightning data module."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler, Subset

from flashbev_det.data.balance import balanced_samples
from flashbev_det.data.dataset import FrameDataset, Needs, collate
from flashbev_det.data.defaults import MOTION
from flashbev_det.data.failures import leave_out
from flashbev_det.data.intensity import dataset_intensities, intensity_gain, scale_of
from flashbev_det.data.order import Positions, ShuffledEpochs
from flashbev_det.data.reach import check_labels, check_level, check_points
from flashbev_det.data.root import Index
from flashbev_det.data.splits import select_split
from flashbev_det.data.streaming import InBatches, SceneBatches
from flashbev_det.data.workers import start_worker
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Batch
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
    """The dataset of the split `choice`, after a check that its files are there, and that it suits the model.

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
    require(len(index.annotations), f"{index.root / index.version} has no annotations to train on")
    _settle_intensity(index, settings, needs)
    choice = settings.train_split or index.default_splits[0]
    dataset = build_dataset(index, settings, needs, choice, augment=settings.augment, key="data.train_split")
    check_level(dataset)
    check_labels(dataset)
    return dataset


def _settle_intensity(index: Index, settings: DataSettings, needs: Needs) -> None:
    """Fill in the scale that a new model learns. Its checkpoints keep that with the other `settings`."""
    if "lidar" in needs.sensors and settings.intensity_scale is None:
        settings.intensity_scale = scale_of(dataset_intensities(index))


def training_epochs(dataset: FrameDataset, seed: int) -> ShuffledEpochs:
    samples, split = np.arange(len(dataset)), dataset.split
    if dataset.settings.balance:
        rng = np.random.default_rng(seed)
        samples = balanced_samples(split.annotations.boxes, len(split.classes.names), rng)
    return ShuffledEpochs(dataset, samples, seed)


class NuScenesData(LightningDataModule):
    """Checks its splits when it is built, so that a missing file stops a run before it starts.

    Only a training run gives a `seed`, from which its samples, their order and augmentation are drawn.
    """

    def __init__(
        self,
        index: Index,
        settings: DataSettings,
        needs: Needs,
        seed: int | None = None,
        without: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.settings, self.seed = settings, seed
        self.start = 0, 0  # A resumed run's epoch, and the samples of it that each process has had.
        if seed is not None:
            _settle_intensity(index, settings, needs)
        self.val = build_dataset(index, settings, needs.streamed(), settings.split, without=without)
        if seed is not None:
            self.train = training_dataset(index, settings, needs)

    @cached_property
    def epochs(self) -> ShuffledEpochs:
        assert self.seed is not None
        return training_epochs(self.train, self.seed)

    @property
    def shard(self) -> tuple[int, int]:
        """How many processes share the data, and which this one is. Lightning would assume equal nodes."""
        if self.trainer is None or not self.trainer._accelerator_connector.use_distributed_sampler:
            return 1, 0
        return self.trainer.world_size, self.trainer.global_rank

    @property
    def samples_per_batch(self) -> int:
        """Over all processes."""
        return self.settings.batch_size * self.shard[0]

    def train_dataloader(self) -> DataLoader[Batch]:
        return self.loader(
            self.epochs, training=True, sampler=Positions(self.epochs, *self.shard, self.start)
        )

    def val_dataloader(self) -> DataLoader[Batch]:
        return self.first_of_val(len(self.val))

    def first_of_val(self, count: int) -> DataLoader[Batch]:
        """A temporal model needs `Remembering` for these batches."""
        first = Subset(self.val, range(count))
        if self.val.needs.past is None:
            return self.loader(first, training=False, sampler=DistributedSampler(first, *self.shard, False))
        batches = SceneBatches(self.val.split.keyframes.scene[:count], self.settings.batch_size, *self.shard)
        return self.loader(InBatches(first), training=False, sampler=batches)

    def loader(
        self, dataset: Dataset[Any], *, training: bool, sampler: Sampler[Any] | None = None
    ) -> DataLoader[Batch]:
        settings = self.settings
        return DataLoader(
            dataset,
            batch_size=None if isinstance(dataset, InBatches) else settings.batch_size,
            shuffle=training and sampler is None,
            sampler=sampler,
            num_workers=settings.num_workers,
            persistent_workers=training and settings.num_workers > 0,
            collate_fn=collate,
            worker_init_fn=start_worker,
            pin_memory=torch.cuda.is_available(),
        )
