"""Points are put into the cells of a dense map, and maps are moved between grids.

Every shape is static, so all of this compiles.
"""

from dataclasses import replace

import torch
from torch import Tensor

from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid, view_transform
from flashbev_ops.lowlevel import visible_voxels


def cell_places(points: Tensor, grid: BEVGrid) -> Tensor:
    """Convert positions (..., D) along the grid's first D axes into cells. Cell i spans i to i + 1."""
    axes = zip(points.unbind(-1), grid.low, grid.cell, strict=False)
    return torch.stack([(metres - low) / size for metres, low, size in axes], -1)


def cell_numbers(places: Tensor, grid: BEVGrid) -> Tensor:
    """Return the linear index (...) of each of `cell_places`, or the cells' count if it is outside or NaN."""
    numbers = torch.zeros_like(places[..., 0], dtype=torch.long)
    inside = places.isfinite().all(-1)
    count = 1
    for place, cells in zip(places.unbind(-1), grid.shape, strict=False):
        inside = inside & (place >= 0) & (place < cells)
        numbers = numbers * cells + place.where(inside, 0).long()
        count *= cells
    return numbers.where(inside, count)


def read_at(maps: Tensor, points: Tensor, grid: BEVGrid) -> tuple[Tensor, Tensor]:
    """Read maps (B, C, X, Y) in the cell nearest to each point (B, M, 2), and say which are on the grid."""
    x, y = cell_places(points, grid).unbind(-1)
    X, Y = maps.shape[2:]
    on_grid = (x >= 0) & (x < X) & (y >= 0) & (y < Y)
    cells = x.nan_to_num().clamp(0, X - 1).long() * Y + y.nan_to_num().clamp(0, Y - 1).long()
    return torch.take_along_dim(maps.flatten(2).mT, cells[..., None], 1), on_grid


def as_map(rows: Tensor, grid: BEVGrid) -> Tensor:
    """View rows (B, X * Y, C) as a channels-last map (B, C, X, Y)."""
    return rows.unflatten(1, grid.shape[:2]).permute(0, 3, 1, 2)


def cells_of(map_from_grid: Tensor, grid: BEVGrid) -> Tensor:
    """Build the `cell_from_grid` (..., 3, 4) of maps (C, X, Y) on `grid`, from their poses (..., 4, 4)."""
    x, y, _, one = map_from_grid.unbind(-2)
    row, column = [(metres - grid.low[n] * one) / grid.cell[n] - 0.5 * one for n, metres in enumerate((x, y))]
    return torch.stack([column, row, one], -2)


class Warp:
    """A warp samples maps bilinearly at the cells of `grid`, as the view transform of a camera from above.

    Args:
        margin: How far past its outermost cells' centres a map extends, in cells. It fades to zero at 1.
    """

    def __init__(self, grid: BEVGrid, margin: float) -> None:
        self.ground = replace(grid, z=(-1, 1, 1))
        self.margin = margin

    def __call__(self, maps: Tensor, cell_from_grid: Tensor, ops: Ops) -> Tensor:
        """Warp (B, C, H, W) into (B, C, X, Y). `cell_from_grid` (B, 3, 4) gives a map's (column, row, 1)."""
        backend = ops.backend("view_transform")
        return view_transform(
            maps[:, None], cell_from_grid[:, None], self.ground, "sum", self.margin, backend
        )

    def covered(self, maps: Tensor, cell_from_grid: Tensor) -> Tensor:
        """Mark the cells (B, X, Y) that each map covers. A matrix of zeros covers none."""
        height, width = maps.shape[2:]
        return visible_voxels(cell_from_grid, self.ground, height, width, self.margin)[:, 0]
