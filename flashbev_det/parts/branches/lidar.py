"""VoxelNeXt's sparse backbone is a branch, alone or with a dense map that can be joined with others."""

import math

import torch
from torch import Tensor

from flashbev_det.core.batch import Frame
from flashbev_det.models import VoxelBackbone, Voxelizer
from flashbev_det.models.cells import Warp
from flashbev_det.models.layers import zero_init_block
from flashbev_det.models.sparse import Sites
from flashbev_det.models.sparse.backbone import STRIDE
from flashbev_det.parts.base import Branch
from flashbev_det.settings.arguments import Channels, Mount
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid


class LidarBranch(Branch):
    """This is VoxelNeXt's way from points to the features (R, C) of the active BEV cells, and their sites.

    Args:
        voxels: What turns points into voxels.
        backbone: The sparse network on those voxels.
    """

    sensors = ("lidar",)

    def __init__(self, voxels: Voxelizer, backbone: VoxelBackbone) -> None:
        super().__init__()
        self.voxels = voxels
        self.backbone = backbone
        self.grid = voxels.grid

    def forward(self, frame: Frame, ops: Ops) -> tuple[Tensor, Sites]:
        return self.backbone(*self.voxels(frame.lidar, ops.sparse_conv), ops.sparse_conv)


class DenseLidarBranch(Branch):
    """This branch runs VoxelNeXt's backbone in the LiDAR's own frame, and resamples it onto the grid.

    So the backbone sees what it saw in a LiDAR model, and can start from that one's weights. The map starts
    as zeros, so a camera checkpoint gives the same results at first.

    Args:
        grid: The map's cells.
        voxels: What turns points into voxels. Its grid is in the frame of `mount`.
        backbone: The sparse network on those voxels.
    """

    sensors = ("lidar",)
    cell_from_grid: Tensor

    def __init__(
        self, grid: BEVGrid, channels: Channels, voxels: Voxelizer, backbone: VoxelBackbone, mount: Mount
    ) -> None:
        super().__init__()
        numbers = mount if isinstance(mount, list | tuple) else ()
        if len(numbers) != 4 or not all(type(each) in (int, float) and abs(each) <= 360 for each in numbers):
            raise ValueError(f"mount must be [x, y, z, yaw] in metres and degrees, not {mount}")
        self.grid = grid
        self.voxels = voxels
        self.backbone = backbone
        self.origin = tuple(mount[:3])
        self.cos = math.cos(math.radians(mount[3]))
        self.sin = math.sin(math.radians(mount[3]))
        self.mix = zero_init_block(backbone.channels, channels)
        self.warp = Warp(grid, margin=1.0)
        self.register_buffer("cell_from_grid", self._cell_from_grid(), persistent=False)
        width, height = [math.ceil(cells / STRIDE) for cells in voxels.grid.shape[:2]]
        if not self.warp.covered(torch.empty(1, 0, height, width), self.cell_from_grid).any():
            raise ValueError("the voxels' grid must overlap the model's")

    def forward(self, frame: Frame, ops: Ops) -> Tensor:
        assert frame.lidar is not None
        x, y, z, *others = frame.lidar.unbind(-1)
        x, y = self._turned(x - self.origin[0], y - self.origin[1])
        points = torch.stack([x, y, z - self.origin[2], *others], -1)
        rows, sites = self.backbone(*self.voxels(points, ops.sparse_conv), ops.sparse_conv)
        return self.mix(self.resampled(rows, sites, ops))

    def resampled(self, rows: Tensor, sites: Sites, ops: Ops) -> Tensor:
        """Spread the features (R, C) of sites (sample, y, x) over a map (B, C, X, Y) of zeros."""
        height, width = sites.shape
        sample, y, x = sites.indices.long().unbind(1)
        dense = rows.new_zeros(sites.volume + 1, rows.shape[1])
        dense[(sample * height + y) * width + x] = rows  # All padding has the key of the one spare row.
        maps = dense[:-1].unflatten(0, (sites.batch, height, width)).movedim(-1, 1)
        return self.warp(maps, self.cell_from_grid.expand(sites.batch, 3, 4), ops)

    def _turned(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Turn the grid's axes into the mount's, without a matrix product, which autocast would round."""
        return self.cos * x + self.sin * y, self.cos * y - self.sin * x

    def _cell_from_grid(self) -> Tensor:
        """Build the matrix (1, 3, 4) from the grid's metres to the backbone's columns and rows."""
        voxels = self.voxels.grid
        x, y, _, one = torch.eye(4, dtype=torch.float64)
        metres = self._turned(x - self.origin[0] * one, y - self.origin[1] * one)
        # A strided convolution centres its cell i on the voxel STRIDE * i.
        cells = [((metres[n] - voxels.low[n] * one) / voxels.cell[n] - 0.5 * one) / STRIDE for n in (0, 1)]
        return torch.stack([*cells, one]).float()[None]
