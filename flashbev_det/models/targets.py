"""What a head should predict, built on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from flashbev_det.classes import CLASSES
from flashbev_ops import BEVGrid

MIN_RADIUS, MAX_RADIUS = 2, 8  # Of a peak, in cells. At 0.5 m, a 20 m trailer's is 5.
_OVERLAP = 0.1


class Targets(NamedTuple):
    heat: Tensor  # (B, X * Y, classes): exactly 1 in the cell that contains a box's centre
    places: Tensor  # (B, M): that cell as x * Y + y
    classes: Tensor  # (B, M); -1 for padding, and for a box that is empty or off the grid
    codes: Tensor  # (B, M, 10), as `decode_boxes` reads them; NaN for an unknown velocity


def build_targets(boxes: Tensor, classes: Tensor, grid: BEVGrid) -> Targets:
    """From flat boxes (B, M, 9) and their classes (B, M)."""
    places, classes, offsets = locate(boxes, classes, grid)
    size, yaw = boxes[..., 3:6], boxes[..., 6:7]
    codes = torch.cat([offsets, boxes[..., 2:3], size.log(), yaw.cos(), yaw.sin(), boxes[..., 7:]], dim=-1)
    radius = _radius(size[..., 0] / grid.cell[0], size[..., 1] / grid.cell[1])
    return Targets(_heat(places, classes, radius, grid), places, classes, codes)


def locate(boxes: Tensor, classes: Tensor, grid: BEVGrid) -> tuple[Tensor, Tensor, Tensor]:
    """`Targets.places`, `Targets.classes`, and each centre's offset (B, M, 2) in its cell."""
    X, Y, _ = grid.shape
    x, y = [(boxes[..., axis] - grid.low[axis]) / grid.cell[axis] for axis in (0, 1)]
    used = (classes >= 0) & (x >= 0) & (x < X) & (y >= 0) & (y < Y) & (boxes[..., 3:6] > 0).all(-1)
    places = torch.where(used, x.long() * Y + y.long(), 0)
    return places, classes.where(used, -1), torch.stack([x.frac(), y.frac()], dim=-1)


def _radius(length: Tensor, width: Tensor) -> Tensor:
    """CenterPoint's radius. Of its three candidates, this one is always the least."""
    half_perimeter = _OVERLAP * (length + width)
    radius = (half_perimeter**2 + 4 * length * width * _OVERLAP * (1 - _OVERLAP)).sqrt() - half_perimeter
    return radius.floor().clamp(MIN_RADIUS, MAX_RADIUS)


def _heat(places: Tensor, classes: Tensor, radius: Tensor, grid: BEVGrid) -> Tensor:
    X, Y, _ = grid.shape
    step = torch.arange(-MAX_RADIUS, MAX_RADIUS + 1, device=places.device)
    dx, dy = step[:, None], step
    places, classes, radius = places[..., None, None], classes[..., None, None], radius[..., None, None]
    x, y = places // Y + dx, places % Y + dy
    drawn = (classes >= 0) & (x >= 0) & (x < X) & (y >= 0) & (y < Y) & (dx.abs().maximum(dy.abs()) <= radius)
    sigma = (2 * radius + 1) / 6
    value = torch.exp(-(dx**2 + dy**2) / (2 * sigma**2)).where(drawn, 0.0)
    index = ((x * Y + y) * len(CLASSES) + classes).where(drawn, 0)
    heat = value.new_zeros(len(places), X * Y * len(CLASSES))
    return heat.scatter_reduce_(1, index.flatten(1), value.flatten(1), "amax").view(-1, X * Y, len(CLASSES))
