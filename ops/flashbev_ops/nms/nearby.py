"""The pairs of boxes that may overlap are found without looking at every pair.

A box's level is the least power of two above its diagonal. Each level has a grid with cells of that size, so
a box can meet one of the same or a higher level only within the 3 x 3 cells around it on that level's grid.
One grid for all would not do, because a single huge box would put every box into the same cell.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Circles(NamedTuple):
    """These are the circles around N boxes. Only those of the same set are paired."""

    x: Tensor
    y: Tensor
    diameter: Tensor
    level: Tensor
    set: Tensor

    @staticmethod
    def around(boxes: Tensor) -> "Circles":
        """Take boxes (S, K, 5), and number them in row-major order."""
        x, y, length, width, _ = boxes.flatten(0, 1).T.contiguous()
        diameter = length.hypot(width)
        sets = torch.arange(len(boxes)).repeat_interleave(boxes.shape[1])
        return Circles(x, y, diameter, diameter.frexp().exponent, sets)

    def meet(self, a: Tensor, b: Tensor) -> Tensor:
        distance = (self.x[a] - self.x[b]).hypot(self.y[a] - self.y[b])
        return distance < (self.diameter[a] + self.diameter[b]) / 2


class Search:
    """The candidates of each box in `seekers`: those of `others` that are close by, and of no lower level.

    Both hold indices of finite circles, and neither is empty. The candidates are kept as runs of a sorted
    list, so they are counted before any pair is held in memory.
    """

    def __init__(self, circles: Circles, seekers: Tensor, others: Tensor) -> None:
        self.circles = circles
        runs = []
        lists = []
        offset = 0
        seekers_levels = circles.level[seekers]
        others_levels = circles.level[others]
        for level in others_levels.unique().tolist():
            asking = seekers[seekers_levels <= level]
            listed = others[others_levels == level]
            keys, stride = _cell_keys(circles, torch.cat([asking, listed]), 2.0**level)
            listed_keys, order = keys[len(asking) :].sort()
            # Three cells that are adjacent along y have consecutive keys, and so are one run.
            middles = (keys[: len(asking), None] + torch.tensor([-stride, 0, stride])).flatten()
            starts = torch.searchsorted(listed_keys, middles - 1)
            counts = torch.searchsorted(listed_keys, middles + 2) - starts
            runs.append(torch.stack([asking.repeat_interleave(3), starts + offset, counts])[:, counts > 0])
            lists.append(listed[order])
            offset += len(listed)
        self.runs = torch.cat(runs, 1)
        self.listed = torch.cat(lists)
        self.candidates = int(self.runs[2].sum())

    def pairs(self, block: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the lower and higher indices of the circles that meet, for about `block` candidates at once.

        Two boxes of one level are each other's candidates. Only the seeker with the lower index reports them.
        """
        level = self.circles.level
        blocks = self.runs[2].cumsum(0) // block
        for seekers, starts, counts in self.runs.split(blocks.bincount(minlength=1).tolist(), dim=1):
            run = torch.repeat_interleave(counts)
            a, b = (
                seekers[run],
                self.listed[(starts + counts - counts.cumsum(0))[run] + torch.arange(len(run))],
            )
            near = ((a < b) | (level[a] < level[b])) & self.circles.meet(a, b)
            a, b = a[near], b[near]
            yield a.minimum(b), a.maximum(b)


def _cell_keys(circles: Circles, index: Tensor, size: float) -> tuple[Tensor, int]:
    """Return the keys of the circles' cells, and their stride along x. The stride along y is 1."""
    x, y = [_close_gaps((axis[index].double() / size).floor()) for axis in (circles.x, circles.y)]
    stride = 2 * len(index) + 1
    return (circles.set[index] * stride + x) * stride + y, stride


def _close_gaps(cells: Tensor) -> Tensor:
    """Shorten each stretch of empty cells to one cell, so that any coordinate fits into an integer key."""
    occupied, position = cells.unique(return_inverse=True)
    return occupied.diff(prepend=occupied[:1]).clamp(max=2).long().cumsum(0)[position]
