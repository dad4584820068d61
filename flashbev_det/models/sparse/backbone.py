"""VoxelNeXt's sparse network turns points into voxels, and voxels into the active cells of a BEV map."""

import logging
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor, nn

from flashbev_det.models.layers import MaskedBatchNorm
from flashbev_det.models.sparse.layers import SwitchableConv, own_backend
from flashbev_det.settings.arguments import Blocks, TrainingVoxels, VoxelPoints, Voxels, VoxelWidths
from flashbev_ops import BEVGrid, Sites
from flashbev_ops.lowlevel import marked_indices, site_keys, sites_from_keys, voxelize

log = logging.getLogger(__name__)

POINT_FEATURES = 5  # x, y, z, intensity and time lag.
_OUTPUT_STAGE = 3
STRIDE = 2**_OUTPUT_STAGE  # Voxels along the side of an output cell.


class Voxelizer(nn.Module):
    """A voxel's features are the mean of its first points."""

    capacity: int | None = None  # The fixed number of output rows, for a static graph.
    dropped: Tensor | None = None  # How many voxels the last call left out, for the warning.
    _has_warned = False

    def __init__(
        self, grid: BEVGrid, points: VoxelPoints, training_voxels: TrainingVoxels, voxels: Voxels
    ) -> None:
        super().__init__()
        if not all(isinstance(limit, int) and limit >= 1 for limit in (points, training_voxels, voxels)):
            raise ValueError("points, training_voxels and voxels must be whole numbers from 1")
        self.grid = grid
        self.points = points
        self.training_voxels = training_voxels
        self.voxels = voxels

    def forward(self, points: Tensor, backend: str = "fused") -> tuple[Tensor, Sites]:
        """Gather points (B, P, C), with x, y and z first, into voxels (R, C), sorted by (sample, z, y, x).

        A point that is outside the grid or not finite, such as padding, is left out.
        """
        limit = self.training_voxels if self.training else self.voxels
        # VoxelNeXt's map has a spare layer on top, which its strided convolutions turn into cells.
        sizes = self.grid.shape[2] + 1, self.points, limit, self.capacity
        voxels, sites, self.dropped = voxelize(points, self.grid, *sizes, own_backend(backend))
        if self.dropped is not None and not (self.training or sites.padded or self._has_warned):
            self.warn(int(self.dropped))
        return voxels, sites

    def warn(self, dropped: int) -> None:
        """Warn of the first cloud that lost voxels."""
        if dropped and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{dropped:,} voxels were left out, since this model keeps {self.voxels:,} of a cloud "
                "(its model.voxels.voxels). Later clouds may lose some too."
            )


class VoxelBackbone(nn.Module):
    """The backbone has residual stages, each at half the last one's resolution, then height compression.

    The fourth stage and all later ones are added, so their widths are equal.
    """

    def __init__(self, widths: VoxelWidths, blocks: Blocks) -> None:
        super().__init__()
        if len(set(widths[_OUTPUT_STAGE:])) != 1 or min(widths) < 1:
            raise ValueError(f"widths must be positive, at least four, and equal from the fourth: {widths}")
        self.channels = widths[-1]
        self.stem = ConvNorm(3, POINT_FEATURES, widths[0])
        entries = [None, *(ConvNorm(3, finer, width, stride=2) for finer, width in pairwise(widths))]
        self.stages = nn.ModuleList(map(_Stage, entries, widths, [blocks] * len(widths)))
        self.compression = HeightCompression()
        self.out = ConvNorm(2, widths[-1], widths[-1], stride=1)  # Not submanifold: it grows the active set.

    def forward(self, voxels: Tensor, sites: Sites, backend: str) -> tuple[Tensor, Sites]:
        """Turn voxels (R, 5) at (sample, z, y, x) into BEV cells (R', C), sorted by (sample, y, x)."""
        with torch.autocast(voxels.device.type, enabled=False):  # In bfloat16, x would step by 25 cm.
            rows, sites = self.stem(voxels, sites, backend)
        maps = []
        for stage in self.stages:
            rows, sites = stage(rows, sites, backend)
            maps.append((rows, sites))
        rows, sites = self.out(*self.compression(maps[_OUTPUT_STAGE:], backend), backend)
        if backend == own_backend(backend):
            return rows, sites
        # spconv's order is that of its hash table, on which ties must not depend.
        order = site_keys(sites.indices[:, 0], sites.indices[:, 1:], sites.shape).argsort()
        return rows[order], Sites(sites.indices[order], sites.shape, sites.batch)


class HeightCompression(nn.Module):
    """This layer adds all voxels that lie in one column of the first map. Each later map is half as fine."""

    capacity: int | None = None  # The fixed number of output rows, for a static graph.

    def forward(self, maps: list[tuple[Tensor, Sites]], backend: str) -> tuple[Tensor, Sites]:
        _, height, width = maps[0][1].shape
        batch = maps[0][1].batch
        volume = batch * height * width
        device = maps[0][0].device
        steps = _key_steps(height, width, len(maps), device)
        keys = torch.cat([sites.indices * step for (_, sites), step in zip(maps, steps, strict=True)]).sum(1)
        # On so coarse a map, a flag for each cell costs less than a sort. The last flag is padding's.
        is_used = keys.new_zeros(volume + 1, dtype=torch.bool).index_fill_(0, keys, True)
        columns = marked_indices(is_used[:-1], self.capacity, volume)
        kept = columns[: self.capacity]
        rows = torch.cat([rows for rows, _ in maps]).float()
        # One more row takes the voxels that an overflow leaves without a column.
        sums = rows.new_zeros(len(kept) + 1, rows.shape[1])
        column = torch.searchsorted(kept, keys)
        if self.capacity is not None:  # Padding is all zeros. It is spread out, or its atomics would queue.
            column = column.where(keys < volume, torch.arange(len(rows), device=device) % len(sums))
        sums.index_add_(0, column, rows)
        return sums[:-1], sites_from_keys(
            columns, (height, width), batch, self.capacity, own_backend(backend)
        )


class ConvNorm(nn.Module):
    """This layer runs a convolution and its batch norm, adds any residual, and ends with a ReLU."""

    def __init__(self, axes: int, in_channels: int, out_channels: int, stride: int | None = None) -> None:
        super().__init__()
        self.conv = SwitchableConv(axes, in_channels, out_channels, stride)
        self.norm = MaskedBatchNorm(out_channels, eps=1e-3, momentum=0.01)

    def forward(
        self, rows: Tensor, sites: Sites, backend: str, residual: Tensor | None = None
    ) -> tuple[Tensor, Sites]:
        return self.conv(rows, sites, norm=self.norm, residual=residual, relu=True, backend=backend)


class _Stage(nn.Module):
    def __init__(self, entry: ConvNorm | None, width: int, blocks: int) -> None:
        super().__init__()
        self.entry = entry
        self.blocks = nn.ModuleList(_Block(width) for _ in range(blocks))

    def forward(self, rows: Tensor, sites: Sites, backend: str) -> tuple[Tensor, Sites]:
        if self.entry is not None:
            rows, sites = self.entry(rows, sites, backend)
        for block in self.blocks:
            rows = block(rows, sites, backend)
        return rows, sites


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = ConvNorm(3, width, width)
        self.second = ConvNorm(3, width, width)

    def forward(self, rows: Tensor, sites: Sites, backend: str) -> Tensor:
        hidden, _ = self.first(rows, sites, backend)
        return self.second(hidden, sites, backend, rows)[0]


@cache
def _key_steps(height: int, width: int, levels: int, device: torch.device) -> tuple[Tensor, ...]:
    """List, for each level, what a site's sample, z, y and x each add to the key of its column."""
    steps = [[height * width, 0, width * 2**level, 2**level] for level in range(levels)]
    return torch.tensor(steps, device=device).unbind()
