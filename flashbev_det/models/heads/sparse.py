"""VoxelNeXt's sparse head, on the most promising cells of a dense map."""

import math

import torch
from torch import Tensor, nn

from flashbev_det.classes import NUSCENES, Classes
from flashbev_det.geometry.batch import Detections
from flashbev_det.models.heads.center import PRIOR, CenterHead
from flashbev_det.models.losses import focal_loss
from flashbev_det.models.ops import Ops
from flashbev_det.models.sparse import SubmanifoldConv
from flashbev_det.models.targets import Targets, build_targets
from flashbev_ops import BEVGrid


class SparseHead(CenterHead):
    """Picks a fixed number of active cells, mixes them by a submanifold convolution, and finds boxes.

    Args:
        in_channels: The map's width.
        channels: The width of the rows and of each branch's hidden layer.
        rows: Active cells in a sample.
    """

    def __init__(
        self,
        grid: BEVGrid,
        in_channels: int,
        channels: int,
        rows: int,
        score_threshold: float,
        nms_threshold: float,
        classes: Classes = NUSCENES,
    ) -> None:
        super().__init__(grid, score_threshold, nms_threshold, classes)
        if rows < 2:
            raise ValueError(f"rows must be at least 2, not {rows}")
        self.rows = min(rows, grid.shape[0] * grid.shape[1])
        self.foreground = nn.Conv2d(in_channels, 1, 3, padding=1)
        nn.init.constant_(self.foreground.get_parameter("bias"), PRIOR)
        self.conv = SubmanifoldConv(in_channels, channels)
        self.norm = nn.BatchNorm1d(channels)
        self.add_branches(channels, windows=False)

    def forward(self, bev: Tensor, ops: Ops) -> tuple[Detections, Tensor]:
        """(B, C, X, Y) to detections, and which cells were active (B, X, Y)."""
        rows, cells, active = self.active_rows(bev, ops)
        return self.detect(rows, cells, ops), active

    def active_rows(self, bev: Tensor, ops: Ops) -> tuple[Tensor, Tensor, Tensor]:
        """The rows (B, R, C), their cells (B, R, 2), and those as a mask (B, X, Y)."""
        foreground = self.foreground(bev)[:, 0]
        places = self._activate(foreground.flatten(1))
        active = torch.zeros_like(foreground, dtype=torch.bool).flatten(1).scatter(1, places, True)
        return *self._rows(bev, places, ops), active.view_as(foreground)

    def heat_map(self, bev: Tensor, ops: Ops) -> Tensor:
        """(B, X, Y) of `best_scores`; 0 in inactive cells."""
        rows, _, active = self.active_rows(bev, ops)
        return active.float().masked_scatter(active, self.best_scores(rows, ops))

    def losses(self, bev: Tensor, boxes: Tensor, classes: Tensor, ops: Ops) -> tuple[Tensor, Tensor, Tensor]:
        """The foreground, heat-map and box losses for flat boxes (B, M, 9) of `classes` (B, M)."""
        targets = build_targets(boxes, classes, self.grid, sum(self.group_sizes))
        foreground, any_heat = self.foreground(bev).flatten(1), targets.heat.amax(-1)
        places = self._activate(foreground.detach().masked_fill(any_heat == 1, math.inf))
        box_rows = torch.searchsorted(places, targets.places).clamp(max=self.rows - 1)
        has_row = places.gather(1, box_rows) == targets.places  # Fails only with more boxes than rows.
        on_rows = Targets(
            _take(targets.heat, places), box_rows, targets.classes.where(has_row, -1), targets.codes
        )
        return focal_loss(foreground, any_heat), *self.branch_losses(self._rows(bev, places, ops)[0], on_rows)

    def _activate(self, foreground: Tensor) -> Tensor:
        """The best cells of (B, X * Y), in their own order, so that near-ties cannot reorder the rows."""
        return foreground.topk(self.rows, sorted=False).indices.sort().values

    def _rows(self, bev: Tensor, places: Tensor, ops: Ops) -> tuple[Tensor, Tensor]:
        X, Y, _ = self.grid.shape
        cells = torch.stack([places // Y, places % Y], dim=-1)
        rows = self.conv(_take(bev.flatten(2).mT, places), cells, (X, Y), ops.backend("sparse_conv"))
        return self.norm(rows.flatten(0, 1)).relu().view_as(rows), cells


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """Rows (B, K) of (B, R, C)."""
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[-1]))
