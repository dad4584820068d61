"""A model's first stage joins the maps of its branches into one."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_det.core.errors import UserError
from flashbev_det.models.layers import InstanceNorm
from flashbev_det.parts.base import Stage
from flashbev_det.settings.arguments import Channels


class AddMaps(Stage):
    """This stage adds the branches' maps. A lone branch's features pass through as they are."""

    def forward(self, *maps: Tensor) -> Tensor:
        shapes = [tuple(each.shape) if isinstance(each, Tensor) else None for each in maps]
        if any(shape is None or shape != shapes[0] for shape in shapes[1:]):
            raise UserError(f"the branches must give dense maps of one shape to be added, not {shapes}")
        return reduce(torch.add, maps)


class SimpleBEVJoin(AddMaps):
    """This stage adds the branches' convolutions, and ends SimpleBEV's compressor with its norm and GELU."""

    def __init__(self, channels: Channels) -> None:
        super().__init__()
        self.norm = InstanceNorm(channels)

    def forward(self, *maps: Tensor) -> Tensor:
        return F.gelu(self.norm(super().forward(*maps)))
