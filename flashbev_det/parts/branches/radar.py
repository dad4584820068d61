"""Our own branch for radar."""

import torch
from torch import Tensor, nn

from flashbev_det.core.batch import Frame
from flashbev_det.core.geometry.radar import AGE, GROUND_VELOCITY, RCS
from flashbev_det.models.cells import as_map, cell_numbers, cell_places
from flashbev_det.models.layers import BatchNorm, silent_start
from flashbev_det.parts.base import Branch
from flashbev_det.settings.arguments import Channels, PointChannels
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

_FEATURES = 10
_USUAL_SPEED, _USUAL_RCS, _USUAL_RANGE, _USUAL_AGE = 5.0, 10.0, 50.0, 0.2  # These scale a feature to about 1.


class RadarBranch(Branch):
    """Encodes each radar point, averages those of a cell, and spreads the cells by two convolutions.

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
            silent_start(point_channels, channels),
        )

    def forward(self, frame: Frame, ops: Ops) -> Tensor:
        assert frame.radar is not None
        return self.spread(self.cells(frame.radar))

    def cells(self, points: Tensor) -> Tensor:
        """From points (B, P, 19) to (B, C + 1, X, Y): each cell's mean features, and its log count."""
        (X, Y, _), velocity, age = self.grid.shape, points[..., GROUND_VELOCITY], points[..., AGE, None]
        position = points[..., :2] + age * velocity
        places = cell_places(position, self.grid)
        numbers = cell_numbers(places, self.grid)[..., None]
        speed, distance = [each.norm(dim=-1, keepdim=True) for each in (velocity, position)]
        features = [
            2 * places.frac() - 1,
            velocity / _USUAL_SPEED,
            speed / _USUAL_SPEED,
            position / distance.clamp(min=1),  # Roughly the ray, along which alone the velocity is known.
            distance / _USUAL_RANGE,
            points[..., RCS, None] / _USUAL_RCS,
            age / _USUAL_AGE,
        ]
        # Padding goes to a spare cell. Its NaN would still reach the weights' gradient, so it is replaced.
        rows = self.points(torch.cat(features, -1).where(numbers < X * Y, 0.0)).float()
        rows = torch.cat([rows, torch.ones_like(age)], -1)
        sums = rows.new_zeros(len(rows), X * Y + 1, rows.shape[-1]).scatter_add(
            1, numbers.expand_as(rows), rows
        )
        sums, counts = sums[:, :-1, :-1], sums[:, :-1, -1:].detach()
        return as_map(torch.cat([sums / counts.clamp(min=1), counts.log1p()], -1), self.grid)
