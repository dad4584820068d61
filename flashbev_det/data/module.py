"""The Lightning data module."""

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, Subset

from flashbev_det.data.balance import balanced_samples
from flashbev_det.data.datasets import DATASETS, SplitDataset, collate
from flashbev_det.data.root import Index
from flashbev_det.data.settings import DataSettings, LidarSettings
from flashbev_det.data.splits import select_split
from flashbev_det.data.workers import start_worker
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Batch
from flashbev_ops import BEVGrid


def build_dataset(
    index: Index,
    settings: DataSettings,
    grid: BEVGrid,
    choice: str | list[str] | None,
    *,
    augment: bool = False,
) -> SplitDataset:
    sweeps = settings.sweeps if isinstance(settings, LidarSettings) else 0
    split = select_split(index, choice, images=not sweeps, sweeps=sweeps)
    return DATASETS[settings.pipeline](split, settings, grid, augment=augment)


class NuScenesData(LightningDataModule):
    """Checks its splits when it is built, so that a missing file stops a run before it starts.

    Only a training run gives a `seed`, from which the class-balanced epoch is drawn.
    """

    def __init__(self, index: Index, settings: DataSettings, grid: BEVGrid, seed: int | None = None) -> None:
        super().__init__()
        self.settings, self.seed = settings, seed
        self.val = build_dataset(index, settings, grid, settings.split)
        require(
            self.val.has_boxes or not self.val.split.is_unlabelled,
            "the split has no annotations, and this model gives no boxes to submit",
        )
        if seed is not None:
            require(len(index.annotations), f"{index.root / index.version} has no annotations to train on")
            choice = settings.train_split or index.default_splits[0]
            self.train = build_dataset(index, settings, grid, choice, augment=settings.augment)
            require(
                (index.annotations.boxes.label >= 0).any() or not self.train.has_boxes,
                f"no annotation is of the classes {', '.join(index.classes.names)}: "
                f"set data.classes to names from {index.root / index.version / 'category.json'}",
            )

    def train_dataloader(self) -> DataLoader[Batch]:
        epoch: Dataset[Batch] = self.train
        if self.settings.balance:
            split = self.train.split
            samples = balanced_samples(
                split.annotations.boxes, len(split.classes.names), np.random.default_rng(self.seed)
            )
            epoch = Subset(self.train, samples.tolist())
        return self.loader(epoch, training=True)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self.loader(self.val, training=False)

    def loader(self, dataset: Dataset[Batch], *, training: bool) -> DataLoader[Batch]:
        settings = self.settings
        return DataLoader(
            dataset,
            batch_size=settings.batch_size,
            shuffle=training,
            num_workers=settings.num_workers,
            persistent_workers=training and settings.num_workers > 0,
            collate_fn=collate,
            worker_init_fn=start_worker,
            pin_memory=torch.cuda.is_available(),
        )
