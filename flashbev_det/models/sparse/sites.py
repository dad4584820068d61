"""The active cells, or sites, of a sparse map."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sites:
    indices: Tensor  # (R, 1 + D) int32, distinct: the sample, then the cell along each axis
    shape: tuple[int, ...]  # Cells along each of the D axes.
    batch: int
    # What the submanifold convolutions on these sites share, found by the first of them.
    neighbours: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def from_keys(keys: Tensor, shape: tuple[int, ...], batch: int) -> "Sites":
        columns = []
        for size in reversed(shape):
            columns.append(keys % size)
            keys = keys // size
        return Sites(torch.stack([keys, *reversed(columns)], dim=1).int(), shape, batch)

    def keys(self) -> Tensor:
        return site_keys(self.indices[:, 0], self.indices[:, 1:], self.shape)


def site_keys(sample: Tensor, cells: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Row-major int64 numbers for cells (..., D) of samples (...)."""
    keys = sample.long()
    for cell, size in zip(cells.unbind(-1), shape, strict=True):
        keys = keys * size + cell
    return keys
