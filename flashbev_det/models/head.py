"""VoxelNeXt's sparse head, on the most promising cells of a dense map."""

import math
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from flashbev_det.classes import GROUPS
from flashbev_det.geometry.batch import Detections
from flashbev_det.models.branches import Branches
from flashbev_det.models.losses import box_loss, focal_loss
from flashbev_det.models.ops import Ops
from flashbev_det.models.sparse import SubmanifoldConv
from flashbev_det.models.targets import build_targets
from flashbev_ops import BEVGrid
from flashbev_ops.branches.tensorized import take_listed
from flashbev_ops.decode import decode_boxes
from flashbev_ops.nms import keep_best
from flashbev_ops.selection import Candidates, select_candidates

GROUP_SIZES = tuple(len(group) for group in GROUPS)
_GROUP_BOUNDS = tuple(pairwise(accumulate(GROUP_SIZES, initial=0)))
BOX_WIDTHS = (2, 1, 3, 2, 2)  # A group's box branches: centre, z, size, rotation and velocity.

CANDIDATES = 500  # In each group, before suppression.
SURVIVORS = 83  # In each group: six times this stays within the 500 boxes that nuScenes allows.
_OVERHANG = 10.0  # Metres beyond the grid, and above or below the ground, at which a box is dropped.
_PRIOR = -math.log(99)  # Logit of an untrained score.


class SparseHead(nn.Module):
    """Picks a fixed number of active cells, mixes them by a submanifold convolution, and finds boxes.

    Args:
        grid: The map's cells.
        in_channels: The map's width.
        channels: The width of the rows and of each branch's hidden layer.
        rows: Active cells in a sample.
        score_threshold: What a box's score must exceed.
        nms_threshold: The IoU above which a box removes a weaker one of its group.
    """

    def __init__(
        self,
        grid: BEVGrid,
        in_channels: int,
        channels: int,
        rows: int,
        score_threshold: float,
        nms_threshold: float,
    ) -> None:
        super().__init__()
        if rows < 2:
            raise ValueError(f"rows must be at least 2, not {rows}")
        if not (0 <= score_threshold < 1 and 0 <= nms_threshold <= 1):
            raise ValueError("score_threshold and nms_threshold must be from 0 to 1")
        self.grid, self.rows = grid, min(rows, grid.shape[0] * grid.shape[1])
        self.score_threshold, self.nms_threshold = score_threshold, nms_threshold
        self.foreground = nn.Conv2d(in_channels, 1, 3, padding=1)
        nn.init.constant_(self.foreground.get_parameter("bias"), _PRIOR)
        self.conv = SubmanifoldConv(in_channels, channels)
        self.norm = nn.BatchNorm1d(channels)
        self.heat = Branches(channels, 1, GROUP_SIZES, _PRIOR)
        self.box = Branches(channels, len(GROUPS), BOX_WIDTHS)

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

    def detect(self, rows: Tensor, cells: Tensor, ops: Ops, counts: Tensor | None = None) -> Detections:
        """The detection tail, from rows to final boxes. Only a sample's first `counts` (B,) rows count."""
        candidates = self.select(self.heat.infer(rows, None, ops.backend("branches"))[:, 0], counts, ops)
        boxes, valid = self.decode(self.regress(rows, candidates, ops), candidates, cells, ops)
        return self.suppress(boxes, valid, candidates, ops)

    def select(self, logits: Tensor, counts: Tensor | None, ops: Ops) -> Candidates:
        return select_candidates(
            logits, counts, GROUP_SIZES, CANDIDATES, self.score_threshold, ops.backend("decode")
        )

    def regress(self, rows: Tensor, candidates: Candidates, ops: Ops) -> Tensor:
        """The candidates' codes (B, G, K, 10)."""
        if ops.row_selective:
            return self.box.infer(rows, candidates.rows, ops.backend("branches"))
        return take_listed(self.box.infer(rows, None, ops.backend("branches")), candidates.rows)

    def decode(self, codes: Tensor, candidates: Candidates, cells: Tensor, ops: Ops) -> tuple[Tensor, Tensor]:
        grid = self.grid
        reach = max(-grid.x[0], grid.x[1]) + _OVERHANG, max(-grid.y[0], grid.y[1]) + _OVERHANG, _OVERHANG
        return decode_boxes(
            codes, candidates.rows, cells, grid.low[:2], grid.cell[:2], reach, ops.backend("decode")
        )

    def suppress(self, boxes: Tensor, valid: Tensor, candidates: Candidates, ops: Ops) -> Detections:
        boxes, valid, scores, labels = [
            t.flatten(0, 1) for t in (boxes, valid, candidates.scores, candidates.labels)
        ]
        kept = keep_best(boxes, valid, scores, labels, self.nms_threshold, SURVIVORS, ops.backend("nms"))
        return Detections(*[field.unflatten(0, candidates.rows.shape[:2]).flatten(1, 2) for field in kept])

    def losses(self, bev: Tensor, boxes: Tensor, classes: Tensor, ops: Ops) -> tuple[Tensor, Tensor, Tensor]:
        """The foreground, heat-map and box losses for flat boxes (B, M, 9) of `classes` (B, M)."""
        targets = build_targets(boxes, classes, self.grid)
        foreground, any_heat = self.foreground(bev).flatten(1), targets.heat.amax(-1)
        places = self._activate(foreground.detach().masked_fill(any_heat == 1, math.inf))
        rows, _ = self._rows(bev, places, ops)
        logits, heats = [
            t.split(GROUP_SIZES, dim=-1) for t in (self.heat(rows)[:, 0], _take(targets.heat, places))
        ]
        heat_loss = torch.stack(list(map(focal_loss, logits, heats))).sum()

        box_rows = torch.searchsorted(places, targets.places).clamp(max=self.rows - 1)
        has_row = places.gather(1, box_rows) == targets.places  # Fails only with more boxes than rows.
        # On all rows, so that batch norm has steady statistics however few boxes there are.
        codes = take_listed(self.box(rows), box_rows[:, None].expand(-1, len(GROUPS), -1))
        box_losses = [
            box_loss(
                group_codes, targets.codes, has_row & (targets.classes >= first) & (targets.classes < stop)
            )
            for group_codes, (first, stop) in zip(codes.unbind(1), _GROUP_BOUNDS, strict=True)
        ]
        return focal_loss(foreground, any_heat), heat_loss, torch.stack(box_losses).sum()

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
