"""The LiDAR's sparse backbone as a branch that can be joined with others."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flashbev_det.geometry.batch import Frame
from flashbev_det.models import VoxelBackbone, Voxelizer
from flashbev_det.models.backbone import STRIDE
from flashbev_det.models.cells import as_map
from flashbev_det.models.layers import silent_start
from flashbev_det.models.sparse import Sites
from flashbev_det.parts.base import Branch
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid


class DenseLidarBranch(Branch):
    """Runs VoxelNeXt's backbone in the LiDAR's own frame, and resamples its cells onto the model's grid.

    So the backbone sees what it saw in a LiDAR model, and can start from that one's weights. The map starts
    as zeros, so a camera checkpoint gives the same results at first.

    Args:
        grid: The map's cells.
        channels: The map's width.
        voxels: What turns points into voxels. Its grid is in the frame of `mount`.
        backbone: The sparse network on those voxels.
        mount: The LiDAR's usual x, y, z and yaw in degrees, in the grid's frame. It need not be exact.
    """

    sensors = ("lidar",)
    taps: Tensor
    shares: Tensor

    def __init__(
        self, grid: BEVGrid, channels: int, voxels: Voxelizer, backbone: VoxelBackbone, mount: Sequence[float]
    ) -> None:
        super().__init__()
        numbers = mount if isinstance(mount, list | tuple) else ()
        if len(numbers) != 4 or not all(type(each) in (int, float) and abs(each) <= 360 for each in numbers):
            raise ValueError(f"mount must be [x, y, z, yaw] in metres and degrees, not {mount}")
        self.grid, self.voxels, self.backbone, self.origin = grid, voxels, backbone, tuple(mount[:3])
        self.cos, self.sin = math.cos(math.radians(mount[3])), math.sin(math.radians(mount[3]))
        self.mix = silent_start(backbone.channels, channels)
        for name, table in zip(("taps", "shares"), self._bilinear_taps(), strict=True):
            self.register_buffer(name, table, persistent=False)
        if not self.shares.any():
            raise ValueError("the voxels' grid must overlap the model's")

    def forward(self, frame: Frame, ops: Ops) -> Tensor:
        assert frame.lidar is not None
        x, y, z, *others = frame.lidar.unbind(-1)
        points = torch.stack([*self._from_mount(x, y), z - self.origin[2], *others], -1)
        return self.mix(
            self.resampled(*self.backbone(*self.voxels(points, ops.sparse_conv), ops.sparse_conv))
        )

    def resampled(self, rows: Tensor, sites: Sites) -> Tensor:
        """From the features (R, C) of sites (sample, y, x) to a map (B, C, X, Y); 0 away from all sites."""
        (height, width), (sample, y, x) = sites.shape, sites.indices.long().unbind(1)
        # All padding has the key of the one spare row.
        dense = rows.new_zeros(sites.volume + 1, rows.shape[1]).index_put(
            ((sample * height + y) * width + x,), rows
        )
        dense = dense[:-1].unflatten(0, (sites.batch, height * width))
        # Unlike that of `grid_sample`, this gradient has a deterministic form on a GPU.
        terms = [
            dense.index_select(1, self.taps[n]) * self.shares[n, :, None].to(rows.dtype) for n in range(4)
        ]
        return as_map(terms[0] + terms[1] + terms[2] + terms[3], self.grid)

    def _from_mount(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """It avoids a matrix product, which autocast would round."""
        x, y = x - self.origin[0], y - self.origin[1]
        return self.cos * x + self.sin * y, self.cos * y - self.sin * x

    def _bilinear_taps(self) -> tuple[Tensor, Tensor]:
        """For each of the map's cells, the four nearest of the backbone's and their weights: (4, X * Y)."""
        voxels, centres = self.voxels.grid, self.grid.centres(dtype=torch.float64)
        metres = self._from_mount(*torch.cartesian_prod(*centres[:2]).T)
        # A strided convolution centres its cell i on the voxel STRIDE * i.
        x, y = [((metres[n] - voxels.low[n]) / voxels.cell[n] - 0.5) / STRIDE for n in (0, 1)]
        width, height = [math.ceil(cells / STRIDE) for cells in voxels.shape[:2]]
        taps, shares = [], []
        for column, row in itertools.product((x.floor(), x.floor() + 1), (y.floor(), y.floor() + 1)):
            inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
            taps.append((row * width + column).where(inside, 0).long())
            shares.append((1 - (x - column).abs()) * (1 - (y - row).abs()) * inside)
        return torch.stack(taps), torch.stack(shares).float()
