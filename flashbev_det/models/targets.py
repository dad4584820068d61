"""What a head should predict, built on the device."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_ops import BEVGrid

MIN_RADIUS, MAX_RADIUS = 2, 8  # Of a peak, in cells. At 0.5 m, a 20 m trailer's is 5.
_OVERLAP = 0.1


class Targets(NamedTuple):
    heat: Tensor  # (B, R, classes): exactly 1 in the row that a box belongs to
    places: Tensor  # (B, M): that row
    classes: Tensor  # (B, M); -1 for padding, and for a box that is empty or off the grid
    codes: Tensor  # (B, M, 10), as `decode_boxes` reads them; NaN for an unknown velocity


def build_targets(boxes: Tensor, classes: Tensor, grid: BEVGrid, count: int) -> Targets:
    """From flat boxes (B, M, 9) and their classes (B, M), of `count`. Cell (x, y) is row x * Y + y."""
    places, classes, offsets = locate(boxes, classes, grid)
    heat = _heat(places, classes, _radius(boxes, grid).clamp(max=MAX_RADIUS), grid, count)
    return Targets(heat, places, classes, _codes(boxes, offsets))


def nearest_row_targets(
    boxes: Tensor, classes: Tensor, samples: Tensor, cells: Tensor, grid: BEVGrid, count: int
) -> Targets:
    """VoxelNeXt's targets for rows of `samples` (R,) at `cells` (R, 2), as one sample of B * M boxes.

    A box belongs to its sample's nearest row, however far that is. An unknown velocity is taught as 0.
    """
    along = [(boxes[..., axis] - grid.low[axis]) / grid.cell[axis] for axis in (0, 1)]
    centres = torch.stack([along[axis].clamp(0, grid.shape[axis] - 0.5) for axis in (0, 1)], dim=-1)
    to_centre = (cells[:, None] - centres[samples]).square().sum(-1)  # (R, M)

    def least(values: Tensor, without_rows: float) -> Tensor:
        """(B, M) over each sample's rows of (R, M)."""
        owner = samples[:, None].long().expand_as(values)
        return values.new_full(classes.shape, without_rows).scatter_reduce_(0, owner, values, "amin")

    is_nearest = to_centre == least(to_centre, math.inf)[samples]
    places = least(
        torch.arange(len(cells), device=cells.device)[:, None].where(is_nearest, len(cells)), len(cells)
    )
    used = (classes >= 0) & (places < len(cells)) & (boxes[..., 3:6] > 0).all(-1)
    anchors = F.pad(cells, (0, 0, 0, 1))[places]

    # One Gaussian lies about the centre, and one about the row, which so gets its exact 1.
    nearer = to_centre.minimum((cells[:, None] - anchors[samples]).square().sum(-1))
    peaks = _gaussian(nearer, _radius(boxes, grid)[samples]).where(used[samples], 0.0)
    heat = peaks.new_zeros(len(cells), count)
    heat.scatter_reduce_(1, classes.clamp(min=0)[samples], peaks, "amax")
    codes = _codes(boxes.nan_to_num(), centres - anchors)
    per_box = places.where(used, 0), classes.where(used, -1), codes
    return Targets(heat[None], *[field.flatten(0, 1)[None] for field in per_box])


def locate(boxes: Tensor, classes: Tensor, grid: BEVGrid) -> tuple[Tensor, Tensor, Tensor]:
    """`Targets.places`, `Targets.classes`, and each centre's offset (B, M, 2) in its cell."""
    X, Y, _ = grid.shape
    x, y = [(boxes[..., axis] - grid.low[axis]) / grid.cell[axis] for axis in (0, 1)]
    used = (classes >= 0) & (x >= 0) & (x < X) & (y >= 0) & (y < Y) & (boxes[..., 3:6] > 0).all(-1)
    places = torch.where(used, x.long() * Y + y.long(), 0)
    return places, classes.where(used, -1), torch.stack([x.frac(), y.frac()], dim=-1)


def _codes(boxes: Tensor, offsets: Tensor) -> Tensor:
    size, yaw = boxes[..., 3:6], boxes[..., 6:7]
    return torch.cat([offsets, boxes[..., 2:3], size.log(), yaw.cos(), yaw.sin(), boxes[..., 7:]], dim=-1)


def _radius(boxes: Tensor, grid: BEVGrid) -> Tensor:
    """CenterPoint's radius. Of its three candidates, this one is always the least."""
    length, width = boxes[..., 3] / grid.cell[0], boxes[..., 4] / grid.cell[1]
    half_perimeter = _OVERLAP * (length + width)
    radius = (half_perimeter**2 + 4 * length * width * _OVERLAP * (1 - _OVERLAP)).sqrt() - half_perimeter
    return radius.floor().clamp(min=MIN_RADIUS)


def _gaussian(squared_distance: Tensor, radius: Tensor) -> Tensor:
    sigma = (2 * radius + 1) / 6
    return torch.exp(-squared_distance / (2 * sigma**2))


def _heat(places: Tensor, classes: Tensor, radius: Tensor, grid: BEVGrid, count: int) -> Tensor:
    X, Y, _ = grid.shape
    step = torch.arange(-MAX_RADIUS, MAX_RADIUS + 1, device=places.device)
    dx, dy = step[:, None], step
    places, classes, radius = places[..., None, None], classes[..., None, None], radius[..., None, None]
    x, y = places // Y + dx, places % Y + dy
    drawn = (classes >= 0) & (x >= 0) & (x < X) & (y >= 0) & (y < Y) & (dx.abs().maximum(dy.abs()) <= radius)
    value = _gaussian(dx**2 + dy**2, radius).where(drawn, 0.0)
    index = ((x * Y + y) * count + classes).where(drawn, 0)
    heat = value.new_zeros(len(places), X * Y * count)
    return heat.scatter_reduce_(1, index.flatten(1), value.flatten(1), "amax").view(-1, X * Y, count)
