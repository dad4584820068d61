"""This is voxelisation in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_ops.grid import BEVGrid
from flashbev_ops.sparse.sites import marked_indices, site_keys


def voxelize(
    points: Tensor, grid: BEVGrid, shape: tuple[int, ...], members: int, limit: int, capacity: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the voxels' means, their keys, and the count of voxels that the limit dropped.

    With a `capacity`, no shape depends on the points, so this can be exported.
    """
    batch, length, _ = points.shape
    volume = len(points) * math.prod(shape)
    # The published weights need this very float32 division. By a Python number, a GPU would multiply.
    low, cell, size = points.new_tensor([grid.low, grid.cell, grid.shape])
    cells = ((points[..., :3] - low) / cell).floor()
    inside = ((cells >= 0) & (cells < size)).all(-1) & points.isfinite().all(-1)
    samples = torch.arange(batch, device=points.device)[:, None]
    keys = site_keys(samples, cells.where(inside[..., None], 0).long().flip(-1), shape).where(inside, volume)

    # A point of padding comes last, and a row of padding starts at it.
    last = batch * length
    rows = F.pad(points.flatten(0, 1), (0, 0, 0, 1))
    keys, numbers = F.pad(keys.flatten(), (0, 1), value=volume).sort(stable=True)
    opens = (keys < volume) & (keys != F.pad(keys[:-1], (1, 0), value=-1))
    dropped = None
    if length > limit:
        by_point = torch.zeros_like(opens).scatter(0, numbers, opens)[:-1].view(batch, length)
        kept = F.pad(by_point.cumsum(1).flatten(), (0, 1))[numbers] <= limit
        opens, dropped = opens & kept, (opens & ~kept).sum()
    starts = marked_indices(opens, capacity, last)

    places = starts[:capacity, None] + torch.arange(members, device=points.device)
    found = keys[places.clamp(max=last)]
    used = (found == found[:, :1]) & (found < volume)
    sums = rows[numbers[places.where(used, last)]].sum(1)
    return sums / used.sum(1, keepdim=True).clamp(min=1), keys[starts], dropped
