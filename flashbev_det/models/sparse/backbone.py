"""VoxelNeXt's sparse network turns points into voxels, and voxels into the active cells of a BEV map."""

import logging
from functools import cache, partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from flashbev_det.models.layers import MaskedBatchNorm
from flashbev_det.models.sparse.layers import SwitchableConv, own_backend
from flashbev_det.settings.arguments import Blocks, TrainingVoxels, VoxelPoints, Voxels, VoxelWidths
from flashbev_ops import Backend, BEVGrid, Sites
from flashbev_ops.lowlevel import (
    beside_products,
    marked_indices,
    site_keys,
    sites_from_keys,
    sum_rows,
    voxelize,
)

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
        form = own_backend(backend)
        levels = [sites for _, sites in maps]
        find = partial(self._columns, levels, form)
        sites, members = (
            beside_products(find, levels[-1], True, maps[0][0].dtype) if backend == "fused" else find()
        )
        assert sites is not None
        return sum_rows(torch.cat([rows for rows, _ in maps]), members, form), sites

    def _columns(self, levels: list[Sites], backend: Backend) -> tuple[Sites, Tensor]:
        """Find the columns that have a voxel, and their members as `sum_rows` takes them."""
        _, height, width = levels[0].shape
        batch = levels[0].batch
        volume = batch * height * width
        device = levels[0].indices.device
        depths = tuple(sites.shape[0] for sites in levels)
        layout = zip(levels, _place_terms(depths, height, width, device), strict=True)
        places = torch.cat([first.addcmul(sites.indices, steps) for sites, (first, steps) in layout]).sum(1)
        # On so coarse a map, a place for each voxel costs less than a sort. The last column is padding's.
        count = len(places)
        members = torch.full((volume + 1, sum(depths)), count, dtype=torch.int32, device=device)
        members.view(-1)[places] = torch.arange(count, dtype=torch.int32, device=device)
        members[-1] = count
        columns = marked_indices(members[:-1].amin(1) < count, self.capacity, volume)
        sites = sites_from_keys(columns, (height, width), batch, self.capacity, backend)
        return sites, members[columns[: self.capacity]]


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
def _place_terms(depths: tuple[int, ...], height: int, width: int, device: torch.device) -> list[Tensor]:
    """Give each level's terms (2, 4) for a site's place: a constant, and the steps of sample, z, y and x.

    A column has one place for each height of each level, and the columns follow one another.
    """
    column = sum(depths)
    terms = [
        [[first, 0, 0, 0], [height * width * column, 1, 2**level * width * column, 2**level * column]]
        for level, first in enumerate(accumulate(depths[:-1], initial=0))
    ]
    return list(torch.tensor(terms, device=device))
