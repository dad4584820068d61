"""VoxelNeXt's sparse head runs here on the most promising cells of a dense map."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashbev_det.core.batch import Detections
from flashbev_det.core.classes import NUSCENES, Classes
from flashbev_det.models.heads.center import PRIOR, CenterHead
from flashbev_det.models.heads.objective import IoUObjective
from flashbev_det.models.losses import focal_loss
from flashbev_det.models.sparse import SubmanifoldConv
from flashbev_det.settings.arguments import (
    EqualShares,
    HeadChannels,
    InChannels,
    MinDistance,
    NmsThreshold,
    PeakWindow,
    Rows,
    ScoreThreshold,
    VelocityBeta,
    VelocityWeight,
)
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid


class SparseHead(CenterHead):
    """This head picks a fixed number of cells, mixes them by a submanifold convolution, and finds boxes."""

    def __init__(
        self,
        grid: BEVGrid,
        in_channels: InChannels,
        channels: HeadChannels,
        rows: Rows,
        score_threshold: ScoreThreshold,
        nms_threshold: NmsThreshold,
        classes: Classes = NUSCENES,
        peak_window: PeakWindow = 1,
        min_distance: MinDistance = None,
        velocity_weight: VelocityWeight = 0.2,
        velocity_beta: VelocityBeta = 0.0,
        objective: IoUObjective | None = None,
        equal_shares: EqualShares = False,
    ) -> None:
        super().__init__(grid, score_threshold, nms_threshold, classes, peak_window, min_distance, objective)
        self.equal_shares = equal_shares
        self.set_velocity_loss(velocity_weight, velocity_beta)
        if rows < 2:
            raise ValueError(f"rows must be at least 2, not {rows}")
        self.rows = min(rows, grid.shape[0] * grid.shape[1])
        self.foreground = nn.Conv2d(in_channels, 1, 3, padding=1)
        nn.init.constant_(self.foreground.get_parameter("bias"), PRIOR)
        self.conv = SubmanifoldConv(in_channels, channels)
        self.norm = nn.BatchNorm1d(channels)
        self.add_branches(channels, windows=False)

    def forward(self, bev: Tensor, ops: Ops) -> tuple[Detections, Tensor]:
        """Detect boxes in a map (B, C, X, Y), and return them with the mask (B, X, Y) of active cells."""
        rows, cells, active = self.active_cells(bev, ops)
        return self.detect(rows, cells, ops), active

    def active_cells(self, bev: Tensor, ops: Ops) -> tuple[Tensor, Tensor, Tensor]:
        """Return the active cells' features (B, R, C), coordinates (B, R, 2) and mask (B, X, Y)."""
        foreground = self.foreground(bev)[:, 0]
        scores = foreground.flatten(1)
        indices = self._activate(scores if self.searched is None else scores.where(self.searched, -math.inf))
        active = torch.zeros_like(foreground, dtype=torch.bool).flatten(1).scatter(1, indices, True)
        return *self._mix(bev, indices, ops), active.view_as(foreground)

    def heat_map(self, bev: Tensor, ops: Ops) -> Tensor:
        """Lay out `best_scores` as a map (B, X, Y), with 0 in inactive cells."""
        rows, _, active = self.active_cells(bev, ops)
        return active.float().masked_scatter(active, self.best_scores(rows, ops))

    def losses(
        self, bev: Tensor, boxes: Tensor, classes: Tensor, ops: Ops, labelled: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the foreground, heat-map and box losses for flat boxes (B, M, 9) of `classes` (B, M).

        `labelled` (B, X, Y) marks the cells in which every object has a label. No other is background.
        """
        targets = self.dense_targets(boxes, classes, labelled)
        foreground = self.foreground(bev).flatten(1)
        any_heat = targets.heat.amax(-1)
        promise = foreground.detach()
        if labelled is not None:  # No loss keeps the others' scores down, so they would take all the rows.
            promise = promise.where(_widened(labelled).flatten(1), -math.inf)
        indices = self._activate(promise.masked_fill(any_heat == 1, math.inf))
        assigned = torch.searchsorted(indices, targets.indices).clamp(max=self.rows - 1)
        is_active = indices.gather(1, assigned) == targets.indices  # A centre is, unless there are too many.
        on_active = targets._replace(
            heat=_take(targets.heat, indices),
            indices=assigned,
            classes=targets.classes.where(is_active, -1),
            labelled=None if targets.labelled is None else _take(targets.labelled, indices),
        )
        features, _ = self._mix(bev, indices, ops)
        foreground_loss = focal_loss(foreground[..., None], any_heat[..., None], targets.labelled)
        return foreground_loss, *self.branch_losses(features, on_active)

    def _activate(self, foreground: Tensor) -> Tensor:
        """Index the best cells of (B, X * Y), in ascending order, so that near-ties cannot reorder them."""
        return foreground.topk(self.rows, sorted=False).indices.sort().values

    def _mix(self, bev: Tensor, indices: Tensor, ops: Ops) -> tuple[Tensor, Tensor]:
        X, Y, _ = self.grid.shape
        cells = torch.stack([indices // Y, indices % Y], dim=-1)
        rows = _take(bev.flatten(2).mT, indices)
        return self.conv.on_cells(rows, indices, (X, Y), self.norm, ops.sparse_conv), cells


def _widened(cells: Tensor) -> Tensor:
    """Add a border of two cells to the masks (B, X, Y), for the objects on their edge."""
    return F.max_pool2d(cells[:, None].float(), 5, stride=1, padding=2)[:, 0] > 0


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """Gather (B, K, C) from (B, R, C), at the indices (B, K)."""
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[-1]))
