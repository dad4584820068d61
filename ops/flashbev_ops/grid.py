"""A bird's-eye view lies on a metric grid."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

Axis = tuple[float, float, int]


@dataclass(frozen=True)
class BEVGrid:
    """A grid is a box of voxels. Each axis is (low, high, cells) in metres, sampled at the cells' centres."""

    x: Axis
    y: Axis
    z: Axis

    def __post_init__(self) -> None:
        for name in "xyz":
            axis = getattr(self, name)
            try:
                low, high, cells = axis
                valid = -math.inf < low < high < math.inf and 1 <= cells == int(cells)
            except (TypeError, ValueError, OverflowError):
                valid = False
            if not valid:
                raise ValueError(
                    f"grid axis {name} must be (low, high, cells) with low < high and a whole, "
                    f"positive number of cells, not {axis}"
                )
            object.__setattr__(self, name, (float(low), float(high), int(cells)))

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape counts the cells along x, y and z."""
        return self.x[2], self.y[2], self.z[2]

    @property
    def low(self) -> tuple[float, float, float]:
        """This is the grid's lowest corner."""
        return self.x[0], self.y[0], self.z[0]

    @property
    def cell(self) -> tuple[float, float, float]:
        """This is a cell's size along x, y and z."""
        x, y, z = [(high - low) / cells for low, high, cells in (self.x, self.y, self.z)]
        return x, y, z

    def centres(
        self, device: torch.device | None = None, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Cell centres along each axis: (X,), (Y,) and (Z,)."""
        x, y, z = [
            low + (torch.arange(cells, device=device, dtype=dtype) + 0.5) * cell
            for low, cell, cells in zip(self.low, self.cell, self.shape, strict=True)
        ]
        return x, y, z
