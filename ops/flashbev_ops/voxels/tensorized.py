"""Voxelisation in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_ops.grid import BEVGrid
from flashbev_ops.sparse.sites import site_keys


def voxelize(
    points: Tensor, grid: BEVGrid, shape: tuple[int, ...], members: int, limit: int, capacity: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The voxels' means, their keys, and the count of voxels that the limit dropped."""
    batch, length, _ = points.shape
    # The published weights need this very float32 division. By a Python number, a GPU would multiply.
    low, cell, size = points.new_tensor([grid.low, grid.cell, grid.shape])
    cells = ((points[..., :3] - low) / cell).floor().flatten(0, 1)
    inside = ((cells >= 0) & (cells < size)).all(-1) & points.isfinite().all(-1).flatten()
    numbers = inside.nonzero()[:, 0]

    keys, order = site_keys(numbers // length, cells[numbers].long().flip(-1), shape).sort(stable=True)
    numbers = numbers[order]
    keys, counts = keys.unique_consecutive(return_counts=True)
    starts, dropped = counts.cumsum(0) - counts, None
    if len(keys) > limit:
        opens = torch.zeros_like(inside).index_fill_(0, numbers[starts], True)
        kept = opens.view(batch, length).cumsum(1).flatten()[numbers[starts]] <= limit
        keys, counts, starts, dropped = keys[kept], counts[kept], starts[kept], (~kept).sum()

    slots = torch.arange(members, device=points.device)
    used = slots < counts[:, None]
    gathered = points.flatten(0, 1)[numbers[starts[:, None] + slots * used]]
    means = (gathered * used[..., None]).sum(1) / used.sum(1, keepdim=True)
    if capacity is not None:
        means = F.pad(means, (0, 0, 0, capacity - len(keys)))
        keys = F.pad(keys, (0, capacity + 1 - len(keys)), value=batch * math.prod(shape))
    return means, keys, dropped
