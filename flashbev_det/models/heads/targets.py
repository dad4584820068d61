"""A centre-based head is trained on a heat map for each class, and a code for each box.

They are built on the device, for a whole batch at once. A head sees R cells of each sample: all cells of a
dense map, where cell (x, y) has the index x * Y + y, or the active cells of a sparse one.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_ops import BEVGrid

MIN_RADIUS = 2  # The radius of a peak, in cells. With 0.5 m cells a 20 m trailer gets 5.
MAX_RADIUS = 8
_OVERLAP = 0.1  # The IoU that a box must keep when it is moved by the radius.


class Targets(NamedTuple):
    heat: Tensor  # (B, R, classes): Gaussians, which are exactly 1 in the cell that a box is assigned to
    indices: Tensor  # (B, M): that cell's index among the R
    classes: Tensor  # (B, M); -1 for padding, and for a box that is empty or off the grid
    codes: Tensor  # (B, M, 10): offset in the cell, z, log size, cos, sin and velocity (NaN if unknown)
    labelled: Tensor | None = None  # (B, R, 1): the cells in which every object has a label; None for all
    shares: Tensor | None = None  # (B, M): an entry's share of its box, if a box has several entries


def build_targets(
    boxes: Tensor, classes: Tensor, grid: BEVGrid, count: int, labelled: Tensor | None = None
) -> Targets:
    """Build the targets on a dense map, for boxes (B, M, 9) and their `classes` (B, M), of `count` in all.

    `labelled` (B, X, Y) marks the cells in which every object has a label.
    """
    indices, classes, offsets = locate(boxes, classes, grid)
    heat = _heat(indices, classes, _radius(boxes, grid).clamp(max=MAX_RADIUS), grid, count)
    known = None if labelled is None else labelled.flatten(1)[..., None]
    return Targets(heat, indices, classes, _codes(boxes, offsets), known)


def around_centres(targets: Targets, groups: Tensor, grid: BEVGrid) -> Targets:
    """Teach each box in the 3 x 3 cells around its centre, since a peak is often found one cell off.

    A box's entries share it by their nearness to its centre. A cell beside two boxes of one class group goes
    to the nearer. `groups` (B, M) are the boxes' groups.
    """
    X, Y, _ = grid.shape
    step = torch.arange(-1, 2, device=groups.device)
    steps = torch.cartesian_prod(step, step)
    used = targets.classes >= 0
    offsets = targets.codes[..., :2]
    own_cells = torch.stack([targets.indices // Y, targets.indices % Y], -1)
    cells = own_cells[:, :, None] + steps  # (B, M, 9, 2)
    squared = (cells[:, :, :, None] + 0.5 - (own_cells + offsets)[:, None, None]).square().sum(-1)
    own = squared.diagonal(dim1=1, dim2=3).mT
    is_rival = (groups[:, :, None] == groups[:, None]) & used[:, None]
    is_lost = (is_rival[:, :, None] & (squared < own[..., None])).any(-1) & steps.any(-1)
    x, y = cells.unbind(-1)
    taught = used[..., None] & ~is_lost & (x >= 0) & (x < X) & (y >= 0) & (y < Y)
    shares = F.normalize(torch.exp(-own / 2).where(taught, 0.0), p=1, dim=-1)
    codes = targets.codes[:, :, None] - F.pad(steps, (0, 8))
    return targets._replace(
        indices=(x * Y + y).where(taught, 0).flatten(1),
        classes=targets.classes[..., None].where(taught, -1).flatten(1),
        codes=codes.flatten(1, 2),
        shares=shares.flatten(1),
    )


def nearest_cell_targets(
    boxes: Tensor, classes: Tensor, samples: Tensor, cells: Tensor, grid: BEVGrid, count: int
) -> Targets:
    """Build VoxelNeXt's targets for the active `cells` (R, 2), each of which is of one of `samples` (R,).

    A box is assigned to its sample's nearest active cell, however far that is, and an unknown velocity is
    taught as 0. The result treats the whole batch as one sample with B * M boxes.
    """
    along = [(boxes[..., axis] - grid.low[axis]) / grid.cell[axis] for axis in (0, 1)]
    centres = torch.stack([along[axis].clamp(0, grid.shape[axis] - 0.5) for axis in (0, 1)], dim=-1)
    to_centre = (cells[:, None] - centres[samples]).square().sum(-1)  # (R, M) squared distances

    def least(values: Tensor, if_empty: float) -> Tensor:
        """Reduce (R, M) to the minimum (B, M) over each sample's cells."""
        owner = samples[:, None].long().expand_as(values)
        return values.new_full(classes.shape, if_empty).scatter_reduce_(0, owner, values, "amin")

    is_nearest = to_centre == least(to_centre, math.inf)[samples]
    none = len(cells)
    indices = least(torch.arange(none, device=cells.device)[:, None].where(is_nearest, none), none)
    used = (classes >= 0) & (indices < none) & (boxes[..., 3:6] > 0).all(-1)
    assigned = F.pad(cells, (0, 0, 0, 1))[indices]

    # One Gaussian lies about the box's centre. A second lies about its cell, so that the cell gets exactly 1.
    nearer = to_centre.minimum((cells[:, None] - assigned[samples]).square().sum(-1))
    peaks = _gaussian(nearer, _radius(boxes, grid)[samples]).where(used[samples], 0.0)
    heat = peaks.new_zeros(len(cells), count)
    heat.scatter_reduce_(1, classes.clamp(min=0)[samples], peaks, "amax")
    codes = _codes(boxes.nan_to_num(), centres - assigned)
    per_box = indices.where(used, 0), classes.where(used, -1), codes
    return Targets(heat[None], *[field.flatten(0, 1)[None] for field in per_box])


def locate(boxes: Tensor, classes: Tensor, grid: BEVGrid) -> tuple[Tensor, Tensor, Tensor]:
    """Return the index (B, M) of each centre's cell, `Targets.classes`, and the offset (B, M, 2) in it."""
    X, Y, _ = grid.shape
    x, y = [(boxes[..., axis] - grid.low[axis]) / grid.cell[axis] for axis in (0, 1)]
    used = (classes >= 0) & (x >= 0) & (x < X) & (y >= 0) & (y < Y) & (boxes[..., 3:6] > 0).all(-1)
    indices = torch.where(used, x.long() * Y + y.long(), 0)
    return indices, classes.where(used, -1), torch.stack([x.frac(), y.frac()], dim=-1)


def _codes(boxes: Tensor, offsets: Tensor) -> Tensor:
    size = boxes[..., 3:6]
    yaw = boxes[..., 6:7]
    return torch.cat([offsets, boxes[..., 2:3], size.log(), yaw.cos(), yaw.sin(), boxes[..., 7:]], dim=-1)


def _radius(boxes: Tensor, grid: BEVGrid) -> Tensor:
    """Compute each peak's radius in cells. Of CenterPoint's three candidates, this is always the least."""
    length, width = boxes[..., 3] / grid.cell[0], boxes[..., 4] / grid.cell[1]
    half_perimeter = _OVERLAP * (length + width)
    radius = (half_perimeter**2 + 4 * length * width * _OVERLAP * (1 - _OVERLAP)).sqrt() - half_perimeter
    return radius.floor().clamp(min=MIN_RADIUS)


def _gaussian(squared_distance: Tensor, radius: Tensor) -> Tensor:
    sigma = (2 * radius + 1) / 6
    return torch.exp(-squared_distance / (2 * sigma**2))


def _heat(indices: Tensor, classes: Tensor, radius: Tensor, grid: BEVGrid, count: int) -> Tensor:
    """Draw a window of the largest radius for every box, and keep each cell's highest value."""
    X, Y, _ = grid.shape
    step = torch.arange(-MAX_RADIUS, MAX_RADIUS + 1, device=indices.device)
    dx, dy = step[:, None], step
    indices = indices[..., None, None]
    classes = classes[..., None, None]
    radius = radius[..., None, None]
    x, y = indices // Y + dx, indices % Y + dy
    drawn = (classes >= 0) & (x >= 0) & (x < X) & (y >= 0) & (y < Y) & (dx.abs().maximum(dy.abs()) <= radius)
    value = _gaussian(dx**2 + dy**2, radius).where(drawn, 0.0)
    index = ((x * Y + y) * count + classes).where(drawn, 0)
    heat = value.new_zeros(len(indices), X * Y * count)
    return heat.scatter_reduce_(1, index.flatten(1), value.flatten(1), "amax").view(-1, X * Y, count)
