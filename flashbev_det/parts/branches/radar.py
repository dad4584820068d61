"""The radar branch averages the encoded points of each cell."""

import torch
from torch import Tensor, nn

from flashbev_det.core.batch import Frame
from flashbev_det.core.geometry.radar import AGE, GROUND_VELOCITY, RCS
from flashbev_det.models.cells import as_map, cell_numbers, cell_places
from flashbev_det.models.layers import BatchNorm, zero_init_block
from flashbev_det.parts.base import Branch
from flashbev_det.settings.arguments import Channels, PointChannels
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

_FEATURES = 10
# Each of these scales a feature to about 1.
USUAL_SPEED = 5.0  # m/s
USUAL_AGE = 0.2  # s
_USUAL_RCS = 10.0  # dBsm
_USUAL_RANGE = 50.0  # m


def present_positions(points: Tensor) -> Tensor:
    """Move radar points (..., 19) on by their own velocity for their age, and return x and y (..., 2)."""
    return points[..., :2] + points[..., AGE, None] * points[..., GROUND_VELOCITY]


class RadarBranch(Branch):
    """This branch encodes each radar point, averages those of a cell, and spreads them by two convolutions.

    An earlier sweep's point is first moved on by its own radial velocity. Heights are ignored, since these
    radars measure none. The map starts as zeros, so a camera checkpoint gives the same results at first.
    """

    sensors = ("radar",)

    def __init__(self, grid: BEVGrid, channels: Channels, point_channels: PointChannels) -> None:
        super().__init__()
        self.grid = grid
        self.points = nn.Sequential(
            nn.Linear(_FEATURES, point_channels), nn.ReLU(), nn.Linear(point_channels, point_channels)
        )
        self.spread = nn.Sequential(
            nn.Conv2d(point_channels + 1, point_channels, 3, padding=1, bias=False),
            BatchNorm(point_channels),
            nn.ReLU(inplace=True),
            zero_init_block(point_channels, channels),
        )

    def forward(self, frame: Frame, ops: Ops) -> Tensor:
        assert frame.radar is not None
        return self.spread(self.cells(frame.radar))

    def cells(self, points: Tensor) -> Tensor:
        """Turn points (B, P, 19) into a map (B, C + 1, X, Y) of each cell's mean features and log count."""
        X, Y, _ = self.grid.shape
        velocity = points[..., GROUND_VELOCITY]
        age = points[..., AGE, None]
        position = present_positions(points)
        places = cell_places(position, self.grid)
        numbers = cell_numbers(places, self.grid)[..., None]
        speed, distance = [each.norm(dim=-1, keepdim=True) for each in (velocity, position)]
        features = [
            2 * places.frac() - 1,
            velocity / USUAL_SPEED,
            speed / USUAL_SPEED,
            position / distance.clamp(min=1),  # Roughly the ray, along which alone the velocity is known.
            distance / _USUAL_RANGE,
            points[..., RCS, None] / _USUAL_RCS,
            age / USUAL_AGE,
        ]
        # Padding goes to a spare cell. Its NaN would still reach the weights' gradient, so it is replaced.
        rows = self.points(torch.cat(features, -1).where(numbers < X * Y, 0.0)).float()
        rows = torch.cat([rows, torch.ones_like(age)], -1)
        sums = rows.new_zeros(len(rows), X * Y + 1, rows.shape[-1]).scatter_add(
            1, numbers.expand_as(rows), rows
        )
        counts = sums[:, :-1, -1:].detach()
        means = sums[:, :-1, :-1] / counts.clamp(min=1)
        return as_map(torch.cat([means, counts.log1p()], -1), self.grid)
