"""From points to voxels, on the points' device."""

import torch
from torch import Tensor, nn

from flashbev_det.models.sparse.sites import Sites, site_keys
from flashbev_ops import BEVGrid


class Voxelizer(nn.Module):
    """A voxel's features are the mean of its first points.

    Args:
        grid: The voxels.
        points: How many points of a voxel are averaged.
        training_voxels: The most voxels of a sample in training. Those that earlier points open are kept.
        voxels: The most voxels of a sample in evaluation.
    """

    def __init__(self, grid: BEVGrid, points: int, training_voxels: int, voxels: int) -> None:
        super().__init__()
        if not all(isinstance(limit, int) and limit >= 1 for limit in (points, training_voxels, voxels)):
            raise ValueError("points, training_voxels and voxels must be whole numbers from 1")
        self.grid, self.points, self.training_voxels, self.voxels = grid, points, training_voxels, voxels

    def forward(self, points: Tensor) -> tuple[Tensor, Sites]:
        """From points (B, P, C), with x, y and z first, to voxels (R, C), sorted by (sample, z, y, x).

        A point that is outside the grid or not finite, such as padding, is left out.
        """
        grid, (batch, length, _) = self.grid, points.shape
        # The published weights need this very float32 division. By a Python number, a GPU would multiply.
        low, cell, size = points.new_tensor([grid.low, grid.cell, grid.shape])
        cells = ((points[..., :3] - low) / cell).floor().flatten(0, 1)
        inside = ((cells >= 0) & (cells < size)).all(-1) & points.isfinite().all(-1).flatten()
        numbers = inside.nonzero()[:, 0]

        # VoxelNeXt's map has a spare layer on top, which its strided convolutions turn into cells.
        shape = (grid.shape[2] + 1, grid.shape[1], grid.shape[0])
        keys, order = site_keys(numbers // length, cells[numbers].long().flip(-1), shape).sort(stable=True)
        numbers = numbers[order]
        keys, counts = keys.unique_consecutive(return_counts=True)
        starts = counts.cumsum(0) - counts

        limit = self.training_voxels if self.training else self.voxels
        if len(keys) > limit:
            opens = torch.zeros_like(inside).index_fill_(0, numbers[starts], True)
            kept = opens.view(batch, length).cumsum(1).flatten()[numbers[starts]] <= limit
            keys, counts, starts = keys[kept], counts[kept], starts[kept]

        slots = torch.arange(self.points, device=points.device)
        used = slots < counts[:, None]
        members = points.flatten(0, 1)[numbers[starts[:, None] + slots * used]]
        means = (members * used[..., None]).sum(1) / used.sum(1, keepdim=True)
        return means, Sites.from_keys(keys, shape, batch)
