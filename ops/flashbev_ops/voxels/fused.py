"""The fused voxelisation runs Triton kernels around one sort."""

import math

import torch
from torch import Tensor

from flashbev_ops.backend import blocks, power_of_two
from flashbev_ops.grid import BEVGrid
from flashbev_ops.launch import wrap_triton
from flashbev_ops.operators import operator
from flashbev_ops.sparse.sites import key_dtype, marked_indices
from flashbev_ops.voxels.kernels import point_keys_kernel, voxel_means_kernel, voxel_starts_kernel

_BLOCK = 256


def voxelize(
    points: Tensor, grid: BEVGrid, shape: tuple[int, ...], members: int, limit: int, capacity: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the voxels' means, their keys, and the count of voxels that the limit dropped."""
    points = points.contiguous()
    length = points.shape[1]
    volume = len(points) * math.prod(shape)
    keys, numbers = point_keys(points, shape[0], list(grid.shape), [*grid.low, *grid.cell]).sort(stable=True)
    opened = None
    if length > limit and (capacity is None or capacity >= limit):  # Else an overflow would come first.
        opened = voxel_starts(keys, numbers, None, length, volume, limit, True).cumsum(0, dtype=torch.int32)
    starts = marked_indices(voxel_starts(keys, numbers, opened, length, volume, limit, False), capacity)
    means, keys = voxel_means(points, keys, numbers, starts, volume, members)
    if opened is None or len(starts) < limit:
        return means[:capacity], keys, None
    return means[:capacity], keys, opened[-1] - (starts >= 0).sum()


@operator("point_keys")
def point_keys(points: Tensor, depth: int, sizes: list[int], lows_and_cells: list[float]) -> Tensor:
    batch, length, channels = points.shape
    out = points.new_empty(batch * length, dtype=key_dtype(batch * depth * sizes[0] * sizes[1]))
    launch = wrap_triton(point_keys_kernel, out)[(blocks(batch * length, _BLOCK),)]
    launch(points, out, batch * length, length, int(channels), depth, *sizes, *lows_and_cells, _BLOCK)
    return out


@operator("voxel_starts")
def voxel_starts(
    keys: Tensor, numbers: Tensor, opened: Tensor | None, length: int, volume: int, limit: int, by_point: bool
) -> Tensor:
    count = keys.shape[0]
    out = keys.new_zeros(count, dtype=torch.int32 if by_point else torch.int8)
    launch = wrap_triton(voxel_starts_kernel, out)[(blocks(count, _BLOCK),)]
    launch(keys, numbers, opened, out, count, length, volume, limit, by_point, _BLOCK)
    return out


@operator("voxel_means")
def voxel_means(
    points: Tensor, keys: Tensor, numbers: Tensor, starts: Tensor, volume: int, members: int
) -> tuple[Tensor, Tensor]:
    count = starts.shape[0]
    channels = int(points.shape[2])
    means = points.new_empty(count, channels)
    voxel_keys = torch.empty_like(starts)
    sizes = count, keys.shape[0], volume, channels, members, power_of_two(channels), 32
    launch = wrap_triton(voxel_means_kernel, means)[(blocks(count, 32),)]
    launch(points, keys, numbers, starts, means, voxel_keys, *sizes, num_warps=1)
    return means, voxel_keys
