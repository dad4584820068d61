"""The Lightning data module."""

import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from flashbev_det.data.dataset import CameraDataset, collate
from flashbev_det.data.index import Index
from flashbev_det.data.settings import DataSettings
from flashbev_det.data.splits import VERSIONS, Split, select_split
from flashbev_det.errors import require
from flashbev_det.geometry.batch import CameraBatch
from flashbev_ops import BEVGrid


class CameraData(LightningDataModule):
    """Checks its splits when it is built, so that a missing image stops a run before it starts."""

    def __init__(self, index: Index, settings: DataSettings, grid: BEVGrid, *, training: bool) -> None:
        super().__init__()
        self.settings, self.grid = settings, grid
        if training:
            require(len(index.annotations), f"{index.root / index.version} has no annotations to train on")
            self.train_split = select_split(
                index, settings.train_split or VERSIONS[index.version][0], images=True
            )
        self.val_split = select_split(index, settings.split, images=True)

    def train_dataloader(self) -> DataLoader[CameraBatch]:
        return self._loader(self.train_split, training=True)

    def val_dataloader(self) -> DataLoader[CameraBatch]:
        return self._loader(self.val_split, training=False)

    def _loader(self, split: Split, *, training: bool) -> DataLoader[CameraBatch]:
        settings = self.settings
        return DataLoader(
            CameraDataset(split, settings, self.grid, augment=training and settings.augment),
            batch_size=settings.batch_size,
            shuffle=training,
            num_workers=settings.num_workers,
            persistent_workers=training and settings.num_workers > 0,
            collate_fn=collate,
            pin_memory=torch.cuda.is_available(),
        )
