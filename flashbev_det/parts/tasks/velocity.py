"""This auxiliary task teaches the BEV features how objects move."""

from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_det.core.batch import Tensors
from flashbev_det.core.errors import require
from flashbev_det.data.sample import Sample
from flashbev_det.data.tables.labels import is_detectable
from flashbev_det.models.cells import read_at
from flashbev_det.models.layers import map_head
from flashbev_det.models.losses import check_weights
from flashbev_det.parts.base import Task
from flashbev_det.settings.arguments import Channels, Weight
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

_OFFSETS = np.array([*product(range(-2, 3), repeat=2)])  # Metres from an object's centre.
_USUAL_SPEED = 4.0  # In m/s. It is the map's unit, and the error below which the loss is quadratic.


class VelocityTask(Task):
    """This task trains one map of all classes' velocities on the cells around objects, and predicts nothing.

    A box head learns velocity from one cell of each object, and separately for each class group. That signal
    is too weak for a short run, unless it is weighted so heavily that detection suffers.
    """

    def __init__(self, grid: BEVGrid, channels: Channels, weight: Weight) -> None:
        super().__init__()
        check_weights(weight=weight)
        self.grid = grid
        self.weight = weight
        self.head = map_head(channels, 2)

    def targets(self, sample: Sample) -> dict[str, np.ndarray]:
        """Give `points` (P, 2), a metre apart and within half a length of an object, and its `velocity`."""
        boxes = sample.cuboids[is_detectable(sample)]
        radius = np.clip(boxes.size[:, :1] / 2, 1, None)
        is_known = np.isfinite(boxes.velocity[:, :1])
        box, offset = np.nonzero(is_known & (np.hypot(*_OFFSETS.T) <= radius))
        return {"points": boxes.centre[box, :2] + _OFFSETS[offset], "velocity": boxes.velocity[box, :2]}

    def losses(self, bev: Tensor, targets: Tensors, ops: Ops) -> Tensors:
        require(isinstance(bev, Tensor), "the velocity map needs dense BEV features")
        found, on_grid = read_at(self.head(bev), targets["points"], self.grid)
        errors = (_USUAL_SPEED * found.float() - targets["velocity"].nan_to_num()) * on_grid[..., None]
        total = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum", beta=_USUAL_SPEED)
        return {"velocity": self.weight * total / on_grid.sum().clamp(min=1)}
