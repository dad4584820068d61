"""These branches turn a LiDAR's or a radar's points into a dense map, by pillars as in PointPillars."""

from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor, nn

from flashbev_det.core.batch import Frame
from flashbev_det.core.geometry.radar import AGE, GROUND_VELOCITY, RCS
from flashbev_det.models.cells import as_map, cell_numbers, cell_places
from flashbev_det.models.layers import BatchNorm
from flashbev_det.parts.base import Branch
from flashbev_det.parts.branches.radar import USUAL_AGE, USUAL_SPEED, present_positions
from flashbev_det.settings.arguments import Channels, Intensity, PillarChannels, Pillars
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

_SHARED_FEATURES = 8
_WALKING_SPEED = 0.7  # A static point's velocity is noise, well below this.
_CLIP = 4.0  # A scaled height or strength is clipped here, so that a stray point cannot swamp its pillar.


class PillarBranch(Branch):
    """This branch encodes each point, keeps each pillar's maximum, and convolves the pillars into cells.

    Every shape is static and no point is dropped, however many there are.

    Args:
        grid: The map's cells. Heights are measured against its range along z.
    """

    own_features = 0

    def __init__(
        self,
        grid: BEVGrid,
        channels: Channels,
        point_channels: PillarChannels,
        pillars: Pillars,
        intensity: Intensity,
    ) -> None:
        super().__init__()
        numbers = intensity if isinstance(intensity, list | tuple) else ()
        if len(numbers) != 2 or any(type(each) not in (int, float) for each in numbers) or not numbers[1] > 0:
            raise ValueError(f"intensity must be [usual value, positive spread], not {intensity}")
        self.grid = grid
        self.intensity = tuple(intensity)
        x, y = [(low, high, cells * pillars) for low, high, cells in (grid.x, grid.y)]
        self.pillar_grid = replace(grid, x=x, y=y)
        self.points = nn.Sequential(
            nn.Linear(_SHARED_FEATURES + self.own_features, point_channels),
            nn.ReLU(inplace=True),
            nn.Linear(point_channels, point_channels - 1),
            nn.ReLU(inplace=True),
        )
        self.spread = nn.Sequential(
            nn.Conv2d(point_channels, channels, pillars + 2, stride=pillars, padding=1, bias=False),
            BatchNorm(channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            BatchNorm(channels),
            nn.ReLU(inplace=True),
        )

    @abstractmethod
    def columns(self, frame: Frame) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
        """Return the positions (B, P, 3), intensities and ages (B, P, 1), and the sensor's own features."""

    def forward(self, frame: Frame, ops: Ops) -> Tensor:
        return self.spread(self.pillars(frame))

    def pillars(self, frame: Frame) -> Tensor:
        """Build a map (B, C, X', Y') of each pillar's maximum over its encoded points, and its log count."""
        position, intensity, age, own = self.columns(frame)
        grid = self.pillar_grid
        low, high, _ = self.grid.z
        count = grid.shape[0] * grid.shape[1]
        places = cell_places(position[..., :2], grid)
        numbers = cell_numbers(places, grid)[..., None]
        distance = position[..., :2].norm(dim=-1, keepdim=True)
        features = [
            2 * places.frac() - 1,
            ((position[..., 2:] - (low + high) / 2) * (4 / (high - low))).clamp(-_CLIP, _CLIP),
            position[..., :2] / distance.clamp(min=1),  # The ray tells which of an object's sides are seen.
            distance / max(map(abs, (*grid.x[:2], *grid.y[:2]))),
            ((intensity - self.intensity[0]) / self.intensity[1]).clamp(-_CLIP, _CLIP),
            age / USUAL_AGE,
            *own,
        ]
        # Padding and points off the grid become zeros, which change no maximum. They are spread over all
        # pillars, or their atomic operations would queue at one.
        inside = numbers < count
        rows = self.points(torch.cat(features, -1).where(inside, 0.0)) * inside
        numbers = numbers.where(inside, torch.arange(numbers.shape[1], device=rows.device)[:, None] % count)
        highest = rows.new_zeros(len(rows), count, rows.shape[-1])
        highest = highest.scatter_reduce(1, numbers.expand_as(rows), rows, "amax")
        counts = distance.new_zeros(len(rows), count, 1).scatter_add(1, numbers, inside.to(distance.dtype))
        return as_map(torch.cat([highest, counts.log1p().to(highest.dtype)], -1), grid)


class LidarPillars(PillarBranch):
    """This branch makes pillars of the LiDAR's points."""

    sensors = ("lidar",)

    def columns(self, frame: Frame) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
        assert frame.lidar is not None
        return frame.lidar[..., :3], frame.lidar[..., 3:4], frame.lidar[..., 4:5], []


class RadarPillars(PillarBranch):
    """This branch makes pillars of the radars' points, each first moved on to the present by its velocity."""

    sensors = ("radar",)
    own_features = 3

    def columns(self, frame: Frame) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
        assert frame.radar is not None
        points = frame.radar
        velocity = points[..., GROUND_VELOCITY]
        age = points[..., AGE, None]
        position = torch.cat([present_positions(points), points[..., 2:3]], -1)
        is_moving = (velocity.norm(dim=-1, keepdim=True) / _WALKING_SPEED).tanh()
        return position, points[..., RCS, None], age, [velocity / USUAL_SPEED, 2 * is_moving]
