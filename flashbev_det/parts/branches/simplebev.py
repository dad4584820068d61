"""SimpleBEV adds radar or LiDAR to its cameras as a volume of points.

The published model appends the points' volume to the cameras', and compresses both by one convolution. That
equals the sum of one convolution for each volume, which spares a copy of both. `SimpleBEVJoin` adds them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashbev_det.core.batch import Frame
from flashbev_det.core.geometry.radar import COLUMNS
from flashbev_det.models.cells import as_map, cell_numbers, cell_places
from flashbev_det.parts.base import Branch
from flashbev_det.settings.arguments import Channels, PointKind
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

_TOO_NEAR = 0.1  # Cells from the grid's origin.


class SimpleBEVPoints(Branch):
    """This branch puts each point into its voxel, and convolves that volume."""

    def __init__(self, grid: BEVGrid, channels: Channels, kind: PointKind) -> None:
        super().__init__()
        widths = {"radar": (len(COLUMNS) - 3) * grid.shape[2], "radar_binary": 1, "lidar": grid.shape[2]}
        if kind not in list(widths):
            raise ValueError(f"kind must be radar, radar_binary or lidar, not {kind}")
        self.grid = grid
        self.kind = kind
        self.sensors = (kind.removesuffix("_binary"),)
        self.compressor = nn.Conv2d(widths[kind], channels, 3, padding=1, bias=False)
        # A new convolution's weights shrink with its inputs, and the published one has the cameras' too.
        bound = (9 * (channels * grid.shape[2] + widths[kind])) ** -0.5
        nn.init.uniform_(self.compressor.weight, -bound, bound)

    def forward(self, frame: Frame, ops: Ops) -> Tensor:
        return self.compressor(self.volume(getattr(frame, self.sensors[0])))

    def volume(self, points: Tensor) -> Tensor:
        """Scatter points (B, P, 3+) into the input (B, C * Z, X, Y), whose channel is c * Z + z."""
        X, Y, Z = self.grid.shape
        batch, count, _ = points.shape
        places = cell_places(points[..., :3], self.grid)
        is_far = (places - cell_places(points.new_zeros(3), self.grid)).norm(dim=-1) >= _TOO_NEAR
        numbers = cell_numbers(places, self.grid)
        # The published code sends unwanted points to the first voxel, and then clears that.
        numbers = numbers.where(is_far & (numbers > 0), X * Y * Z)
        order = torch.arange(1, count + 1, device=points.device).expand(batch, count)
        last = numbers.new_zeros(batch, X * Y * Z + 1).scatter_reduce(1, numbers, order, "amax")[:, :-1]
        if self.kind != "radar":
            occupied = (last > 0).unflatten(1, (X * Y, Z))
            return as_map((occupied if self.kind == "lidar" else occupied.any(-1, True)).float(), self.grid)
        values = F.pad(points[..., 3:], (0, 0, 1, 0))  # An empty voxel reads this first row.
        voxels = values.gather(1, last[..., None].expand(-1, -1, values.shape[-1]))
        return as_map(voxels.unflatten(1, (X * Y, Z)).mT.flatten(2), self.grid)
