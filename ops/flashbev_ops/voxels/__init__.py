"""This op turns points into voxels, on the points' device."""

from torch import Tensor

from flashbev_ops.backend import HAS_TRITON, Backend, uses_kernels
from flashbev_ops.grid import BEVGrid
from flashbev_ops.sparse import Sites, sites_from_keys
from flashbev_ops.voxels import tensorized

if HAS_TRITON:
    from flashbev_ops.voxels import fused


def voxelize(
    points: Tensor,
    grid: BEVGrid,
    depth: int,
    members: int,
    limit: int,
    capacity: int | None,
    backend: Backend,
) -> tuple[Tensor, Sites, Tensor | None]:
    """Average the first points of each voxel. A point that is outside the grid or not finite is left out.

    Args:
        points: (B, P, C) float32, with x, y and z first.
        grid: The voxels.
        depth: The size of the sites' maps along z. It may exceed the grid's.
        members: How many of a voxel's points are averaged.
        limit: The most voxels of a sample. Those that earlier points open are kept.
        capacity: As in `sparse_conv`. An overflow shows only in the sites.

    Returns:
        The means (R, C); their sites (sample, z, y, x), sorted; and how many voxels the limit dropped,
        as a tensor on the device, or None if that is known to be none.
    """
    shape = depth, grid.shape[1], grid.shape[0]
    form = fused if uses_kernels(backend, points.device) else tensorized
    means, keys, dropped = form.voxelize(points.detach().float(), grid, shape, members, limit, capacity)
    return means, sites_from_keys(keys, shape, len(points), capacity, backend), dropped
