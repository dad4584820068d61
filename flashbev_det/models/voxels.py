"""From points to voxels, on the points' device."""

import logging

from torch import Tensor, nn

from flashbev_det.models.sparse import own_backend
from flashbev_ops import BEVGrid, Sites
from flashbev_ops.voxels import voxelize

log = logging.getLogger(__name__)


class Voxelizer(nn.Module):
    """A voxel's features are the mean of its first points.

    Args:
        grid: The voxels.
        points: How many points of a voxel are averaged.
        training_voxels: The most voxels of a sample in training. Those that earlier points open are kept.
        voxels: The most voxels of a sample in evaluation. A cloud that has more gets a warning.
    """

    capacity: int | None = None  # As a `SparseConv`'s.
    dropped: Tensor | None = None  # How many voxels the last call left out, for the warning.
    _has_warned = False

    def __init__(self, grid: BEVGrid, points: int, training_voxels: int, voxels: int) -> None:
        super().__init__()
        if not all(isinstance(limit, int) and limit >= 1 for limit in (points, training_voxels, voxels)):
            raise ValueError("points, training_voxels and voxels must be whole numbers from 1")
        self.grid, self.points, self.training_voxels, self.voxels = grid, points, training_voxels, voxels

    def forward(self, points: Tensor, backend: str = "fused") -> tuple[Tensor, Sites]:
        """From points (B, P, C), with x, y and z first, to voxels (R, C), sorted by (sample, z, y, x).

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
        if dropped and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{dropped:,} voxels were left out, since this model keeps {self.voxels:,} of a cloud "
                "(its model.voxels.voxels). Later clouds may lose some too."
            )
