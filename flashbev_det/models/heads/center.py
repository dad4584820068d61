"""What the centre-based heads share: class groups of six branches, the tail to boxes, and the losses."""

import math
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from flashbev_det.classes import Classes
from flashbev_det.geometry.batch import Detections
from flashbev_det.models.heads.branches import Branches, infer
from flashbev_det.models.losses import CODE_WEIGHTS, box_loss, focal_loss
from flashbev_det.models.ops import Ops
from flashbev_det.models.targets import Targets
from flashbev_det.selective import Plan, primitives
from flashbev_det.selective.dataflow import Dataflow
from flashbev_det.selective.rewrite import Bindings
from flashbev_ops import BEVGrid
from flashbev_ops.branches import BranchWeights
from flashbev_ops.branches.tensorized import take_listed
from flashbev_ops.decode import decode_boxes
from flashbev_ops.nms import keep_best
from flashbev_ops.selection import Candidates, select_candidates

BOX_WIDTHS = (2, 1, 3, 2, 2)  # A group's box branches: centre, z, size, rotation and velocity.

CANDIDATES = 500  # In each group, before suppression.
MAX_BOXES = 500  # Of a sample, as nuScenes allows. The groups share them evenly: 83 each for six.
PRIOR = -math.log(99)  # Logit of an untrained score.
_HEIGHT_LIMIT = 10.0  # Metres above or below the origin at which a box is dropped.


class CenterHead(nn.Module):
    """A head that finds each box at the cell of its centre. A subclass ends its setup with `add_branches`.

    Args:
        grid: The map's cells.
        score_threshold: What a box's score must exceed.
        nms_threshold: The IoU above which a box removes a weaker one of its group.
        classes: What it finds.
    """

    overhang = 10.0  # Metres beyond the grid at which a box is dropped.
    logit_limit = math.inf  # Beyond it, a score's logit is not trained.
    code_weights = CODE_WEIGHTS

    def __init__(self, grid: BEVGrid, score_threshold: float, nms_threshold: float, classes: Classes) -> None:
        super().__init__()
        if not (0 <= score_threshold < 1 and 0 <= nms_threshold <= 1):
            raise ValueError("score_threshold and nms_threshold must be from 0 to 1")
        self.grid, self.score_threshold, self.nms_threshold = grid, score_threshold, nms_threshold
        self.group_sizes = classes.sizes

    def add_branches(self, channels: int, windows: bool) -> None:
        self.heat = Branches(channels, 1, self.group_sizes, PRIOR, windows)
        self.box = Branches(channels, len(self.group_sizes), BOX_WIDTHS, 0.0, windows)
        self._example = (2, channels, 3, 5) if windows else (2, 3, channels)
        self._prove()

    @property
    def plan(self) -> Plan:
        return self._dataflow.plan

    def dataflow(self, features: Tensor, counts: Tensor) -> tuple[Candidates, Tensor]:
        """The candidates and their codes (B, G, K, 10), with every branch on every row.

        This is only traced. Which branches really run on every row is for the proof to find.
        """
        logits, codes = self.heat.traced(features).squeeze(1), self.box.traced(features)
        candidates = Candidates(*primitives.select(logits, counts, [len(self.group_sizes), CANDIDATES]))
        return candidates, primitives.take_listed(codes, candidates.rows)

    def candidates(self, features: Tensor, counts: Tensor | None, ops: Ops) -> tuple[Candidates, Tensor]:
        """Runs `dataflow`."""
        program = self._dataflow.selective if ops.row_selective else self._dataflow.as_written
        rows, labels, scores, codes = program.forward(self, ops, features, counts)
        return Candidates(rows, labels, scores), codes

    def detect(self, features: Tensor, cells: Tensor, ops: Ops, counts: Tensor | None = None) -> Detections:
        """The detection tail, from rows at `cells` (B, R, 2) to final boxes.

        Only a sample's first `counts` (B,) rows count.
        """
        candidates, codes = self.candidates(features, counts, ops)
        return self.suppress(*self.decode(codes, candidates, cells, ops), candidates, ops)

    def select(self, logits: Tensor, counts: Tensor | None, ops: Ops) -> Candidates:
        return select_candidates(
            logits, counts, self.group_sizes, CANDIDATES, self.score_threshold, ops.backend("decode")
        )

    def decode(self, codes: Tensor, candidates: Candidates, cells: Tensor, ops: Ops) -> tuple[Tensor, Tensor]:
        grid, overhang = self.grid, self.overhang
        reach = max(-grid.x[0], grid.x[1]) + overhang, max(-grid.y[0], grid.y[1]) + overhang, _HEIGHT_LIMIT
        return decode_boxes(
            codes, candidates.rows, cells, grid.low[:2], grid.cell[:2], reach, ops.backend("decode")
        )

    def suppress(self, boxes: Tensor, valid: Tensor, candidates: Candidates, ops: Ops) -> Detections:
        boxes, valid, scores, labels = [
            t.flatten(0, 1) for t in (boxes, valid, candidates.scores, candidates.labels)
        ]
        limit = MAX_BOXES // len(self.group_sizes)
        kept = keep_best(boxes, valid, scores, labels, self.nms_threshold, limit, ops.backend("nms"))
        return Detections(*[field.unflatten(0, candidates.rows.shape[:2]).flatten(1, 2) for field in kept])

    def best_scores(self, features: Tensor, ops: Ops) -> Tensor:
        """(B, R): each row's highest score, for pictures."""
        return self.heat.infer(features, None, ops.backend("branches"))[:, 0].amax(-1).sigmoid()

    def branch_losses(self, features: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """The heat-map and box losses, for targets whose cells are the rows of `features`."""
        logits = self.heat(features)[:, 0].clamp(-self.logit_limit, self.logit_limit)
        by_group = [t.split(self.group_sizes, dim=-1) for t in (logits, targets.heat)]
        heat_loss = torch.stack(list(map(focal_loss, *by_group))).sum()
        # On all rows, so that batch norm has steady statistics however few boxes there are.
        codes = take_listed(self.box(features), targets.places[:, None].expand(-1, len(self.group_sizes), -1))
        bounds = pairwise(accumulate(self.group_sizes, initial=0))
        members = [(targets.classes >= first) & (targets.classes < stop) for first, stop in bounds]
        box_losses = [
            box_loss(group_codes, targets.codes, used, self.code_weights)
            for group_codes, used in zip(codes.unbind(1), members, strict=True)
        ]
        return heat_loss, torch.stack(box_losses).sum()

    def _prove(self) -> None:
        features = self.heat.bias.new_empty(self._example)
        counts = features.new_empty(len(features), dtype=torch.int32)
        self._dataflow = Dataflow(self, self.dataflow, (features, counts), _BINDINGS)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_dataflow": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy, or a head sent to another process, proves its own plan."""
        super().__setstate__(state)
        self._prove()


def _branches(
    head: CenterHead,
    ops: Ops,
    features: Tensor,
    weights: list[Tensor],
    widths: list[int],
    listed: Tensor | None,
) -> Tensor:
    return infer(features, BranchWeights(*weights), widths, listed, ops.backend("branches"))


def _select(head: CenterHead, ops: Ops, logits: Tensor, counts: Tensor | None, size: list[int]) -> Candidates:
    return head.select(logits, counts, ops)


def _take_listed(head: CenterHead, ops: Ops, values: Tensor, listed: Tensor) -> Tensor:
    return take_listed(values, listed)


_BINDINGS: Bindings = {
    primitives.branches: _branches,
    primitives.select: _select,
    primitives.take_listed: _take_listed,
}
