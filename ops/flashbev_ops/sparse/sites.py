"""The active cells of a sparse map are its sites.

A site's key is its linear index in the dense map (batch, *shape). Keys are int64, and padding has the key
`volume`, so it sorts last. Sites that an op makes are in the order of their keys, and their padding has the
indices (batch, 0, ...).
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MAX_SITES = 2**31 - 2**16  # Rows are numbered in 32 bits, with room for a kernel's last block.


class Sites:
    """Sites say where a feature matrix's rows lie, and keep the neighbour tables that convolutions share.

    Args:
        indices: (R, 1 + D) integers: each site's sample, then its cell along each of 2 or 3 axes. The sites
            are distinct, in any order. Do not change the tensor afterwards.
        shape: The number of cells along each axis.
        batch: The number of samples.
        padded: Whether a row outside the batch or the shape is padding. Otherwise such a row, or a
            repeated one, is an error; finding that out reads one flag from the device.

    Attributes:
        overflow: For the result of a convolution with a `capacity`, a boolean on the device that says
            whether there were more sites than that. Otherwise None.
        tables: The neighbour tables that convolutions on these sites have made, and share.
    """

    def __init__(self, indices: Tensor, shape: Sequence[int], batch: int, padded: bool = False) -> None:
        self.shape = tuple(map(int, shape))
        self.batch = batch
        self.padded = padded
        self.volume = batch * math.prod(self.shape)
        if len(self.shape) not in (2, 3) or min(self.shape) < 1 or max(self.shape) > 2**30:
            raise ValueError(f"shape must be 2 or 3 sizes from 1 to 2**30, not {self.shape}")
        if not 0 <= self.volume < 2**62:
            raise ValueError(f"a batch of {batch} maps of {self.shape} must have from 0 to 2**62 cells")
        if indices.shape[1:] != (1 + len(self.shape),) or indices.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"indices must be (R, {1 + len(self.shape)}) int32 or int64, "
                f"not {tuple(indices.shape)} {indices.dtype}"
            )
        if indices.shape[0] > MAX_SITES:
            raise ValueError(f"there may be {MAX_SITES:,} sites, not {len(indices):,}")
        # Clamped first, so that an index beyond 32 bits cannot wrap around into the map.
        wide = indices.dtype == torch.int64
        self.indices = (indices.clamp(-1, 2**31 - 1).int() if wide else indices).contiguous()
        self.overflow: Tensor | None = None
        self._sorted: tuple[Tensor, Tensor | None] | None = None
        self.tables: dict[Any, Any] = {}
        self._stream: int | None = None  # The handle of a second CUDA stream on which these sites are ready.

    def __len__(self) -> int:
        return self.indices.shape[0]


def sorted_keys(sites: Sites) -> tuple[Tensor, Tensor | None]:
    """Return the keys in ascending order, and the row of each; or None if the rows are in that order."""
    if sites._sorted is None:
        keys = site_keys(sites.indices[:, 0], sites.indices[:, 1:], sites.shape)
        keys, rows = keys.where(is_site(sites), sites.volume).sort()
        if not (sites.padded or torch.compiler.is_compiling()):
            # With `volume` after the last key, a row that is outside shows as a repeat too.
            repeats = keys.diff(append=keys.new_full((1,), sites.volume)) == 0
            if repeats.any():
                first = int(repeats.nonzero()[0])
                fault = "is outside" if keys[first] == sites.volume else "is given twice in"
                site = sites.indices[rows[first]].tolist()
                raise ValueError(f"the site {site} {fault} a batch of {sites.batch} maps of {sites.shape}")
        sites._sorted = keys, rows
    return sites._sorted


def is_site(sites: Sites) -> Tensor:
    """Mark the rows (R,) that are not padding."""
    return inside(sites.indices, (sites.batch, *sites.shape))


def inside(cells: Tensor, shape: Sequence[int]) -> Tensor:
    """Return whether cells (..., D) are on a map of `shape`."""
    found = cells.amin(-1) >= 0
    for cell, size in zip(cells.unbind(-1), shape, strict=True):
        found = found & (cell < size)
    return found


def site_keys(sample: Tensor, cells: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the row-major index into a batch of maps of each cell (..., D) of a sample (...)."""
    keys = sample.long()
    for cell, size in zip(cells.unbind(-1), shape, strict=True):
        keys = torch.add(cell, keys, alpha=size)
    return keys


def key_dtype(volume: int) -> torch.dtype:
    """Choose the type for keys that are to be sorted: a radix sort takes half as long on 32 bits."""
    return torch.int32 if volume < 2**31 else torch.int64


def marked_indices(marks: Tensor, capacity: int | None, fill: int = -1) -> Tensor:
    """Find where `marks` (N,) is true. The count is read from the device, unless there is a `capacity`.

    With one, the result is cut or filled up to `capacity + 1` entries: a real last entry means an overflow.
    """
    if capacity is None:
        return marks.nonzero(as_tuple=True)[0]
    return torch.nonzero_static(marks, size=capacity + 1, fill_value=fill).view(-1)


def distinct(keys: Tensor, capacity: int | None) -> Tensor:
    """Return the distinct keys in order, sized as by `marked_indices`. `keys` must include some padding."""
    keys = keys.sort().values
    return keys[marked_indices(keys[:-1] != keys[1:], capacity)].long()
