"""Moves a BEV map onto another grid."""

from dataclasses import replace

import torch
from torch import Tensor

from flashbev_det.models.ops import Ops
from flashbev_ops import BEVGrid, view_transform
from flashbev_ops.view.tensorized import project


class Warp:
    """Samples maps bilinearly at the cells of `grid`. That is the view transform of one camera from above.

    Args:
        margin: How far past its outermost cells' centres a map reaches, in cells. It fades to zero at 1.
    """

    def __init__(self, grid: BEVGrid, margin: float) -> None:
        self.ground, self.margin = replace(grid, z=(-1, 1, 1)), margin

    def __call__(self, maps: Tensor, cell_from_grid: Tensor, ops: Ops) -> Tensor:
        """From (B, C, H, W) to (B, C, X, Y). `cell_from_grid` (B, 3, 4) gives a map's (column, row, 1)."""
        backend = ops.backend("view_transform")
        return view_transform(
            maps[:, None], cell_from_grid[:, None], self.ground, "sum", self.margin, backend
        )

    def covered(self, maps: Tensor, cell_from_grid: Tensor) -> Tensor:
        """(B, X, Y): the cells that each map reaches. A matrix of zeros reaches none."""
        height, width = maps.shape[2:]
        return project(cell_from_grid, self.ground, height, width, self.margin)[2][:, 0]


def cells_of(map_from_grid: Tensor, grid: BEVGrid) -> Tensor:
    """The `cell_from_grid` (..., 3, 4) of maps (C, X, Y) on `grid`, from their poses (..., 4, 4)."""
    x, y, _, one = map_from_grid.unbind(-2)
    row, column = [(metres - grid.low[n] * one) / grid.cell[n] - 0.5 * one for n, metres in enumerate((x, y))]
    return torch.stack([column, row, one], -2)
