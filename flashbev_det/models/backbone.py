"""VoxelNeXt's sparse backbone: from voxels to the active cells of a bird's-eye view."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from flashbev_det.models.norms import MaskedBatchNorm
from flashbev_det.models.sparse import Sites, SparseConv
from flashbev_det.models.sparse.sites import site_keys
from flashbev_ops.backend import Backend

POINT_FEATURES = 5  # x, y, z, intensity and time lag.
_OUTPUT_STAGE = 3
STRIDE = 2**_OUTPUT_STAGE  # Voxels along the side of an output cell.


class VoxelBackbone(nn.Module):
    """Residual stages, each at half the resolution of the one before, then height compression.

    Args:
        widths: Each stage's width. The fourth stage and all later ones are added, so theirs are equal.
        blocks: Residual blocks in a stage.
    """

    def __init__(self, widths: Sequence[int], blocks: int) -> None:
        super().__init__()
        if len(set(widths[_OUTPUT_STAGE:])) != 1 or min(widths) < 1:
            raise ValueError(f"widths must be positive, at least four, and equal from the fourth: {widths}")
        self.stem = ConvNorm(3, POINT_FEATURES, widths[0])
        entries = [None, *(ConvNorm(3, finer, width, stride=2) for finer, width in pairwise(widths))]
        self.stages = nn.ModuleList(map(_Stage, entries, widths, [blocks] * len(widths)))
        self.out = ConvNorm(2, widths[-1], widths[-1], stride=1)  # Not submanifold: it grows the active set.

    def forward(self, voxels: Tensor, sites: Sites, backend: Backend) -> tuple[Tensor, Sites]:
        """From voxels (R, 5) at (sample, z, y, x) to BEV cells (R', C), sorted by (sample, y, x)."""
        with torch.autocast(voxels.device.type, enabled=False):  # In bfloat16, x would step by 25 cm.
            rows, sites = self.stem(voxels, sites, backend)
        rows, maps = rows.relu(), []
        for stage in self.stages:
            rows, sites = stage(rows, sites, backend)
            maps.append((rows, sites))
        rows, sites = self.out(*compress_height(maps[_OUTPUT_STAGE:]), backend)
        order = sites.keys().argsort()  # Ties must not depend on spconv's hash table.
        return rows.relu()[order], Sites(sites.indices[order], sites.shape, sites.batch)


def compress_height(maps: list[tuple[Tensor, Sites]]) -> tuple[Tensor, Sites]:
    """Adds all voxels that lie in one column of the first map. Each later map is half as fine."""
    shape, batch = maps[0][1].shape[1:], maps[0][1].batch
    keys = [
        site_keys(sites.indices[:, 0], sites.indices[:, 2:] * 2**level, shape)
        for level, (_, sites) in enumerate(maps)
    ]
    columns, column_of = torch.cat(keys).unique(return_inverse=True)
    rows = torch.cat([rows for rows, _ in maps]).float()
    sums = rows.new_zeros(len(columns), rows.shape[1]).index_add(0, column_of, rows)
    return sums, Sites.from_keys(columns, shape, batch)


class ConvNorm(nn.Module):
    def __init__(self, axes: int, in_channels: int, out_channels: int, stride: int | None = None) -> None:
        super().__init__()
        self.conv = SparseConv(axes, in_channels, out_channels, stride)
        self.norm = MaskedBatchNorm(out_channels, eps=1e-3, momentum=0.01)

    def forward(self, rows: Tensor, sites: Sites, backend: Backend) -> tuple[Tensor, Sites]:
        rows, sites = self.conv(rows, sites, backend)
        return self.norm(rows), sites


class _Stage(nn.Module):
    def __init__(self, entry: ConvNorm | None, width: int, blocks: int) -> None:
        super().__init__()
        self.entry, self.blocks = entry, nn.ModuleList(_Block(width) for _ in range(blocks))

    def forward(self, rows: Tensor, sites: Sites, backend: Backend) -> tuple[Tensor, Sites]:
        if self.entry is not None:
            rows, sites = self.entry(rows, sites, backend)
            rows = rows.relu()
        for block in self.blocks:
            rows = block(rows, sites, backend)
        return rows, sites


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = ConvNorm(3, width, width), ConvNorm(3, width, width)

    def forward(self, rows: Tensor, sites: Sites, backend: Backend) -> Tensor:
        hidden = self.first(rows, sites, backend)[0].relu()
        return (self.second(hidden, sites, backend)[0] + rows).relu()
