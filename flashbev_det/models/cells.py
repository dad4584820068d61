"""Between points and the cells of a dense map. Every shape is static, so all of this compiles."""

import torch
from torch import Tensor

from flashbev_ops import BEVGrid


def cell_places(points: Tensor, grid: BEVGrid) -> Tensor:
    """Positions (..., D) along the grid's first D axes, in cells: cell i spans i to i + 1."""
    axes = zip(points.unbind(-1), grid.low, grid.cell, strict=False)
    return torch.stack([(metres - low) / size for metres, low, size in axes], -1)


def cell_numbers(places: Tensor, grid: BEVGrid) -> Tensor:
    """The linear index (...) of each of `cell_places`. One that is outside, or NaN, gets the cells' count."""
    numbers, inside, count = torch.zeros_like(places[..., 0], dtype=torch.long), places.isfinite().all(-1), 1
    for place, cells in zip(places.unbind(-1), grid.shape, strict=False):
        inside = inside & (place >= 0) & (place < cells)
        numbers, count = numbers * cells + place.where(inside, 0).long(), count * cells
    return numbers.where(inside, count)


def read_at(maps: Tensor, points: Tensor, grid: BEVGrid) -> tuple[Tensor, Tensor]:
    """Maps (B, C, X, Y) in the cell nearest to each point (B, M, 2), and whether it is on the grid (B, M)."""
    (x, y), (X, Y) = cell_places(points, grid).unbind(-1), maps.shape[2:]
    on_grid = (x >= 0) & (x < X) & (y >= 0) & (y < Y)
    cells = x.nan_to_num().clamp(0, X - 1).long() * Y + y.nan_to_num().clamp(0, Y - 1).long()
    return torch.take_along_dim(maps.flatten(2).mT, cells[..., None], 1), on_grid


def as_map(rows: Tensor, grid: BEVGrid) -> Tensor:
    """From (B, X * Y, C) to a channels-last map (B, C, X, Y)."""
    return rows.unflatten(1, grid.shape[:2]).permute(0, 3, 1, 2)
