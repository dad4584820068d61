"""This stage tells the BEV network where each cell lies."""

import torch
from torch import Tensor, nn

from flashbev_det.core.errors import require
from flashbev_det.parts.base import Stage
from flashbev_det.settings.arguments import Channels
from flashbev_ops import BEVGrid

_USUAL_RANGE = 30.0  # Metres. It only centres and scales an input.


class BearingStage(Stage):
    """This stage scales and shifts each channel by a learned function of the cell's bearing and range.

    A camera sees an object's heading relative to its ray: the rear of a car ahead looks like the rear of one
    behind, which drives the other way. Without this stage, the decoder has to infer the ray from the map.
    The stage starts as the identity, so a checkpoint without it gives the same results at first.
    """

    places: Tensor

    def __init__(self, grid: BEVGrid, channels: Channels) -> None:
        super().__init__()
        x, y = torch.meshgrid(*grid.centres()[:2], indexing="ij")
        bearing = torch.atan2(y, x)
        distance = torch.hypot(x, y)
        places = torch.stack([bearing.cos(), bearing.sin(), distance / _USUAL_RANGE - 1], -1)
        self.grid = grid
        self.register_buffer("places", places, persistent=False)
        self.scale = nn.Parameter(torch.zeros(3, channels))
        self.shift = nn.Parameter(torch.zeros(3, channels))

    def forward(self, bev: Tensor) -> Tensor:
        """Turn a map (B, C, X, Y) into one of the same shape."""
        require(isinstance(bev, Tensor), "the bearing stage needs dense BEV features")
        scale, shift = [
            (self.places @ each).movedim(-1, 0).to(bev.dtype) for each in (self.scale, self.shift)
        ]
        return bev * (1 + scale) + shift
