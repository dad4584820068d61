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


def as_map(rows: Tensor, grid: BEVGrid) -> Tensor:
    """From (B, X * Y, C) to a channels-last map (B, C, X, Y)."""
    return rows.unflatten(1, grid.shape[:2]).permute(0, 3, 1, 2)
