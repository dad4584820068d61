"""VoxelNeXt's sparse head, on the most promising cells of a dense map."""

import math

import torch
from torch import Tensor, nn

from flashbev_det.classes import GROUPS
from flashbev_det.geometry.batch import Detections
from flashbev_det.models.losses import box_loss, focal_loss
from flashbev_det.models.ops import Ops
from flashbev_det.models.sparse import SubmanifoldConv
from flashbev_det.models.targets import build_targets
from flashbev_ops import BEVGrid
from flashbev_ops.decode import decode_boxes, select_candidates
from flashbev_ops.nms import suppress

GROUP_SIZES = tuple(len(group) for group in GROUPS)
BOX_BRANCHES = {"center": 2, "center_z": 1, "dim": 3, "rot": 2, "vel": 2}  # In the order of a box's code.

CANDIDATES = 500  # In each group, before suppression.
SURVIVORS = 83  # In each group: six times this stays within the 500 boxes that nuScenes allows.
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
        self.heat = nn.ModuleList(_branch(channels, classes, _PRIOR) for classes in GROUP_SIZES)
        self.box = nn.ModuleList(_BoxBranches(channels) for _ in GROUPS)

    def forward(self, bev: Tensor, ops: Ops) -> tuple[Detections, Tensor]:
        """(B, C, X, Y) to detections, and which cells were active (B, X, Y)."""
        foreground = self.foreground(bev)[:, 0]
        places = self._activate(foreground.flatten(1))
        rows, cells = self._rows(bev, places, ops)
        logits = torch.cat([_on_rows(branch, rows) for branch in self.heat], dim=-1)
        selected, classes, scores = select_candidates(logits, GROUP_SIZES, CANDIDATES, self.score_threshold)
        codes = []
        for branches, wanted in zip(self.box, selected.clamp(min=0).unbind(1), strict=True):
            if ops.row_selective:
                codes.append(_on_rows(branches, _take(rows, wanted)))
            else:
                codes.append(_take(_on_rows(branches, rows), wanted))
        detections = self.finish(torch.stack(codes, dim=1).float(), selected, classes, scores, cells, ops)
        active = torch.zeros_like(foreground, dtype=torch.bool).flatten(1).scatter(1, places, True)
        return detections, active.view_as(foreground)

    def finish(
        self, codes: Tensor, selected: Tensor, classes: Tensor, scores: Tensor, cells: Tensor, ops: Ops
    ) -> Detections:
        """Decode and suppress each group's ranked candidates (B, G, K)."""
        grid = self.grid
        reach = max(map(abs, grid.x[:2])) + 10, max(map(abs, grid.y[:2])) + 10, 10.0
        boxes, valid = decode_boxes(
            codes, selected, cells, grid.low[:2], grid.cell[:2], reach, ops.backend("decode")
        )
        footprints = torch.cat([boxes[..., :2], boxes[..., 3:5], boxes[..., 6:7]], dim=-1).flatten(0, 1)
        kept = suppress(footprints, valid.flatten(0, 1), self.nms_threshold, SURVIVORS, ops.backend("nms"))
        kept = kept.unflatten(0, valid.shape[:2])
        used, place = kept >= 0, kept.clamp(min=0).long()
        return Detections(
            boxes.take_along_dim(place[..., None], 2).where(used[..., None], 0.0).flatten(1, 2),
            scores.gather(2, place).where(used, 0.0).flatten(1),
            classes.gather(2, place).where(used, -1).flatten(1),
        )

    def losses(self, bev: Tensor, boxes: Tensor, classes: Tensor, ops: Ops) -> tuple[Tensor, Tensor, Tensor]:
        """The foreground, heat-map and box losses for flat boxes (B, M, 9) of `classes` (B, M)."""
        targets = build_targets(boxes, classes, self.grid)
        foreground, any_heat = self.foreground(bev).flatten(1), targets.heat.amax(-1)
        places = self._activate(foreground.detach().masked_fill(any_heat == 1, math.inf))
        rows, _ = self._rows(bev, places, ops)
        heats = _take(targets.heat, places).split(GROUP_SIZES, dim=-1)
        box_rows = torch.searchsorted(places, targets.places).clamp(max=self.rows - 1)
        has_row = places.gather(1, box_rows) == targets.places  # Fails only with more boxes than rows.

        heat_losses, box_losses, first = [], [], 0
        for heat_branch, box_branches, heat in zip(self.heat, self.box, heats, strict=True):
            heat_losses.append(focal_loss(_on_rows(heat_branch, rows), heat))
            own = has_row & (targets.classes >= first) & (targets.classes < first + heat.shape[-1])
            # All rows, so that batch norm has steady statistics however few boxes there are.
            box_losses.append(box_loss(_take(_on_rows(box_branches, rows), box_rows), targets.codes, own))
            first += heat.shape[-1]
        return focal_loss(foreground, any_heat), torch.stack(heat_losses).sum(), torch.stack(box_losses).sum()

    def _activate(self, foreground: Tensor) -> Tensor:
        """The best cells of (B, X * Y), in their own order, so that near-ties cannot reorder the rows."""
        return foreground.topk(self.rows, sorted=False).indices.sort().values

    def _rows(self, bev: Tensor, places: Tensor, ops: Ops) -> tuple[Tensor, Tensor]:
        X, Y, _ = self.grid.shape
        cells = torch.stack([places // Y, places % Y], dim=-1)
        rows = self.conv(_take(bev.flatten(2).mT, places), cells, (X, Y), ops.backend("sparse_conv"))
        return _on_rows(self.norm, rows).relu(), cells


class _BoxBranches(nn.ModuleDict):
    def __init__(self, channels: int) -> None:
        super().__init__({name: _branch(channels, width, 0.0) for name, width in BOX_BRANCHES.items()})

    def forward(self, rows: Tensor) -> Tensor:
        return torch.cat([branch(rows) for branch in self.values()], dim=-1)


def _branch(channels: int, outputs: int, bias: float) -> nn.Sequential:
    last = nn.Linear(channels, outputs)
    nn.init.constant_(last.bias, bias)
    return nn.Sequential(nn.Linear(channels, channels), nn.BatchNorm1d(channels), nn.ReLU(inplace=True), last)


def _on_rows(module: nn.Module, rows: Tensor) -> Tensor:
    """Apply a module of (rows, C) to (B, R, C)."""
    return module(rows.flatten(0, 1)).unflatten(0, rows.shape[:2])


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """Rows (B, K) of (B, R, C)."""
    return rows.gather(1, index.long()[..., None].expand(-1, -1, rows.shape[-1]))
