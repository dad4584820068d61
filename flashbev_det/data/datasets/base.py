"""What the datasets share."""

import math
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, default_collate

from flashbev_det.data.index import Annotations
from flashbev_det.data.settings import DataSettings
from flashbev_det.data.splits import Split
from flashbev_det.geometry.batch import Batch
from flashbev_ops import BEVGrid

Settings = TypeVar("Settings", bound=DataSettings)

_PADDING = {"boxes": 0, "classes": -1, "points": math.nan}  # Of the fields whose length varies.


class SplitDataset(Dataset[Batch], Generic[Settings]):
    sensor = "camera"
    has_boxes = True

    def __init__(self, split: Split, settings: Settings, grid: BEVGrid, *, augment: bool) -> None:
        self.split, self.settings, self.grid, self.augment = split, settings, grid, augment
        self.first_box = np.searchsorted(split.annotations.boxes.sample, np.arange(len(self) + 1))

    def __len__(self) -> int:
        return len(self.split.keyframes)

    @cached_property
    def global_from_grid(self) -> np.ndarray:
        """(S, 4, 4): the frame of each sample's grid, without augmentation."""
        return self.split.keyframes.global_from_ego

    def ego_from_grid(self, sample: int) -> np.ndarray:
        return np.linalg.inv(self.split.keyframes.global_from_ego[sample]) @ self.global_from_grid[sample]

    def annotations(self, sample: int) -> Annotations:
        return self.split.annotations[self.first_box[sample] : self.first_box[sample + 1]]


def item_rng() -> np.random.Generator:
    return np.random.default_rng(int(torch.randint(2**62, ())))  # The loader seeds torch in each worker.


def collate(items: list[Any]) -> Any:
    """Named tuples of tensors, or of such tuples, to one of the same type."""
    fields = {}
    for name, values in zip(items[0]._fields, map(list, zip(*items, strict=True)), strict=True):
        if name in _PADDING:
            fields[name] = pad_sequence(values, batch_first=True, padding_value=_PADDING[name])
        else:
            fields[name] = collate(values) if isinstance(values[0], tuple) else default_collate(values)
    return type(items[0])(**fields)
