"""The centre-based heads share their branches, their losses, and the post-processing to final boxes.

Each class group has six small branches: one for its classes' scores, and five for its boxes. They read one
feature vector for each of R cells. Post-processing selects the best cells, decodes their boxes, and runs NMS.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from flashbev_det.core.batch import Detections
from flashbev_det.core.classes import Classes
from flashbev_det.core.errors import require
from flashbev_det.models.heads import peaks
from flashbev_det.models.heads.branches import Branches
from flashbev_det.models.heads.objective import EXTRA_WIDTHS, IoUObjective
from flashbev_det.models.heads.targets import Targets, around_centres, build_targets
from flashbev_det.models.losses import CODE_WEIGHTS, box_loss, check_weights, focal_loss
from flashbev_det.selective import Plan, primitives
from flashbev_det.selective.dataflow import Dataflow
from flashbev_det.selective.rewrite import Bindings
from flashbev_det.settings.arguments import MinDistance, NmsThreshold, PeakWindow, ScoreThreshold
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid
from flashbev_ops.lowlevel import (
    BranchWeights,
    Candidates,
    decode_boxes,
    infer_branches,
    keep_best,
    select_candidates,
    take_selected,
)

BOX_WIDTHS = (2, 1, 3, 2, 2)  # A group's box branches: centre, z, size, rotation and velocity.

CANDIDATES = 500  # The most boxes of a group before NMS.
MAX_BOXES = 500  # The most boxes of a sample that nuScenes allows.
PRIOR = -math.log(99)  # The logit of an untrained score, which is 0.01.
_SECTOR_MARGIN = 2.0  # Metres. An object on the edge of the labelled region is still found.
_HEIGHT_LIMIT = 10.0  # A box is dropped this many metres above or below the origin.


class CenterHead(nn.Module):
    """This head finds each box at the cell of its centre. A subclass ends its setup with `add_branches`.

    Args:
        grid: The map's cells.
        classes: What it finds. They come from data.classes.
        objective: How boxes are learned and ranked; without one, as in CenterPoint.
    """

    overhang = 10.0  # A box is dropped this many metres beyond the grid.
    logit_limit = math.inf  # A score's logit is not trained beyond this.
    code_weights: tuple[float, ...] = CODE_WEIGHTS
    velocity_beta = 0.0
    equal_shares = True  # As in CenterPoint, a class group may fill only its own share of a sample's boxes.
    _proved: Dataflow | None = None
    distances: Tensor | None
    group_of: Tensor
    searched: Tensor | None

    def __init__(
        self,
        grid: BEVGrid,
        score_threshold: ScoreThreshold,
        nms_threshold: NmsThreshold,
        classes: Classes,
        peak_window: PeakWindow = 1,
        min_distance: MinDistance = None,
        objective: IoUObjective | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(objective, IoUObjective | None):
            raise ValueError("objective must be null, or have the _target_ flashbev_det.models.IoUObjective")
        if not (0 <= score_threshold < 1 and 0 <= nms_threshold <= 1):
            raise ValueError("score_threshold and nms_threshold must be from 0 to 1")
        self.grid = grid
        self.score_threshold = score_threshold
        self.nms_threshold = nms_threshold
        x, y = [max(-low, high) + self.overhang for low, high, _ in (grid.x, grid.y)]
        self._decoding = grid.low[:2], grid.cell[:2], (x, y, _HEIGHT_LIMIT)  # As `decode_boxes` takes them.
        self.group_sizes = classes.sizes
        self.class_names = classes.names
        self.register_buffer("distances", None, persistent=False)
        self.register_buffer("searched", None, persistent=False)
        self.peak_window = peak_window
        self.min_distance = min_distance
        self.objective = objective
        groups = [group for group, size in enumerate(classes.sizes) for _ in range(size)]
        self.register_buffer("group_of", torch.tensor(groups), persistent=False)

    @property
    def peak_window(self) -> int:
        return self._peak_window

    @peak_window.setter
    def peak_window(self, cells: int) -> None:
        is_odd = type(cells) is int and cells > 0 and cells % 2
        require(is_odd, f"peak_window must be an odd number of cells, not {cells}")
        self._peak_window = cells

    @property
    def min_distance(self) -> MinDistance:
        return self._min_distance

    @min_distance.setter
    def min_distance(self, metres: MinDistance) -> None:
        self._min_distance = metres
        self.distances = None if metres is None else peaks.distances_by_label(metres, self.class_names)

    def search_only(self, sectors: Sequence[Sequence[float]]) -> None:
        """Look for boxes only in and beside these sectors of [from degrees, to degrees, metres].

        Where a dataset has no labels, nothing teaches a head to keep quiet. Its scores there mean nothing,
        and would take the place of real objects among the active cells, the candidates and the boxes.
        """
        axes = [
            self.grid.low[n] + (torch.arange(self.grid.shape[n]) + 0.5) * self.grid.cell[n] for n in (0, 1)
        ]
        x, y = torch.cartesian_prod(*axes).unbind(1)
        distance = x.hypot(y)
        bearing = y.atan2(x).rad2deg()
        margin = (_SECTOR_MARGIN / distance).clamp(max=1).asin().rad2deg()
        searched = distance < _SECTOR_MARGIN
        for first, last, max_range in sectors:
            is_between = (bearing - first + margin) % 360 <= last - first + 2 * margin
            searched |= is_between & (distance <= max_range + _SECTOR_MARGIN)
        require(searched.sum() >= 2, f"data.sectors leaves out the whole of model.grid: {sectors}")
        self.searched = searched.to(self.group_of.device)

    def set_velocity_loss(self, weight: float, beta: float) -> None:
        check_weights(velocity_weight=weight, velocity_beta=beta)
        self.code_weights = (*self.code_weights[:-2], weight, weight)
        self.velocity_beta = beta

    def add_branches(self, channels: int, windows: bool) -> None:
        """Add branches that are pointwise on (B, R, C), or with `windows` 3 x 3 on a map (B, C, X, Y)."""
        self.heat = Branches(channels, 1, self.group_sizes, PRIOR, windows)
        widths = BOX_WIDTHS + (EXTRA_WIDTHS if self.objective else ())
        self.box = Branches(channels, len(self.group_sizes), widths, 0.0, windows)
        self._example = (2, channels, 3, 5) if windows else (2, 3, channels)

    @property
    def plan(self) -> Plan:
        """The plan says which branches must run on every cell, and which wait for the selection."""
        return self.prove().plan

    def prove(self) -> Dataflow:
        """Trace `dataflow` and prove its plan, at first use. Call this before you compile the head."""
        if self._proved is None:
            features = self.heat.bias.new_empty(self._example)
            counts = features.new_empty(len(features), dtype=torch.int32)
            with torch.autocast(features.device.type, enabled=False):
                self._proved = Dataflow(self, self.dataflow, (features, counts), _BINDINGS)
        return self._proved

    def dataflow(self, features: Tensor, counts: Tensor) -> tuple[Candidates, Tensor]:
        """Give the candidates and their box codes (B, G, K, 10), with every branch on every cell.

        This method is only traced. The proof finds out which branches can wait for the selection.
        """
        logits = self.heat.traced(features).squeeze(1)
        codes = self.box.traced(features)
        candidates = Candidates(*primitives.select(logits, counts, [len(self.group_sizes), CANDIDATES]))
        return candidates, primitives.take_selected(codes, candidates.rows)

    def candidates(self, features: Tensor, counts: Tensor | None, ops: Ops) -> tuple[Candidates, Tensor]:
        """Run `dataflow`, as it is written or as its plan allows."""
        program = self.prove().selective if ops.row_selective else self.prove().as_written
        rows, labels, scores, codes = program.forward(self, ops, features, counts)
        return Candidates(rows, labels, scores), codes

    def detect(self, features: Tensor, cells: Tensor, ops: Ops, counts: Tensor | None = None) -> Detections:
        """Find the final boxes from the features of `cells` (B, R, 2). Those past `counts` are padding."""
        candidates, codes = self.candidates(features, counts, ops)
        if self.objective:
            candidates, codes = self.objective.ranked(candidates, codes)
        boxes, valid = self.decode(codes, candidates, cells, ops)
        if self.objective:
            valid = valid & (candidates.scores > self.score_threshold)
        if self.searched is not None and cells.shape[1]:
            is_searched = self.searched[cells[..., 0] * self.grid.shape[1] + cells[..., 1]]
            rows = candidates.rows.long().clamp(min=0).flatten(1)
            valid = valid & is_searched.gather(1, rows).view_as(valid)
        if self.peak_window > 1:
            near = peaks.in_one_window(candidates, cells, self.peak_window)
            valid = peaks.unbeaten(candidates, valid, near)
        return self.suppress(boxes, self._apart(boxes, valid, candidates), candidates, ops)

    def thinned(self, found: Detections, ops: Ops) -> Detections:
        """Apply the head's least distances and NMS to finished boxes, which may come in any order."""
        groups = torch.arange(len(self.group_sizes), device=found.classes.device)[:, None]
        is_own = self.group_of[found.classes].where(found.classes >= 0, -1)[:, None] == groups
        ranked = found.scores[:, None].where(is_own, -1).sort(descending=True, stable=True)
        scores, rows = [each[..., :CANDIDATES].contiguous() for each in ranked]
        boxes = found.boxes[:, None].take_along_dim(rows[..., None], 2)
        candidates = Candidates(rows, found.classes[:, None].take_along_dim(rows, 2), scores)
        return self.suppress(boxes, self._apart(boxes, scores >= 0, candidates), candidates, ops)

    def _apart(self, boxes: Tensor, valid: Tensor, candidates: Candidates) -> Tensor:
        """Mark the valid boxes that keep `min_distance` from all better ones."""
        if self.distances is None:
            return valid
        return peaks.unbeaten(candidates, valid, peaks.too_close(candidates, boxes, self.distances))

    def select(self, logits: Tensor, counts: Tensor | None, ops: Ops) -> Candidates:
        """Pick each class group's best cells."""
        return select_candidates(
            logits, counts, self.group_sizes, CANDIDATES, self.score_threshold, ops.backend("decode")
        )

    def decode(self, codes: Tensor, candidates: Candidates, cells: Tensor, ops: Ops) -> tuple[Tensor, Tensor]:
        """Turn the candidates' codes into boxes (B, G, K, 9), and say which of them are valid."""
        return decode_boxes(codes, candidates.rows, cells, *self._decoding, ops.backend("decode"))

    def suppress(self, boxes: Tensor, valid: Tensor, candidates: Candidates, ops: Ops) -> Detections:
        """Run NMS in each class group, and keep each sample's best boxes."""
        _, labels, scores = candidates
        limit = MAX_BOXES // len(self.group_sizes) if self.equal_shares else min(MAX_BOXES, valid.shape[-1])
        kept = Detections(
            *keep_best(boxes, valid, scores, labels, self.nms_threshold, limit, ops.backend("nms"))
        )
        return kept if kept.scores.shape[1] <= MAX_BOXES else best_boxes(kept, MAX_BOXES)

    def best_scores(self, features: Tensor, ops: Ops) -> Tensor:
        """Return each cell's highest score (B, R), for pictures."""
        return self.heat.infer(features, None, ops.backend("branches"))[:, 0].amax(-1).sigmoid()

    def dense_targets(self, boxes: Tensor, classes: Tensor, labelled: Tensor | None) -> Targets:
        """Build the targets on all cells of the grid, as the head's objective takes them."""
        targets = build_targets(boxes, classes, self.grid, len(self.group_of), labelled)
        if self.objective is None:
            return targets
        return around_centres(targets, self.group_of[classes.clamp(min=0)], self.grid)

    def branch_losses(
        self, features: Tensor, targets: Targets, real: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Compute the heat-map loss and the box loss, each summed over the class groups.

        If some cells are padding, `real` (B * R,) marks the others, and only those may be `targets.labelled`.
        """
        logits = self.heat(features, real)[:, 0].clamp(-self.logit_limit, self.logit_limit)
        codes = self.box.at(features, targets.indices, real)
        if self.objective:
            velocity = self.code_weights[-1], self.velocity_beta
            return self.objective.losses(logits, codes, targets, self.group_of, self.grid, velocity)
        by_group = zip(
            logits.split(self.group_sizes, -1), targets.heat.split(self.group_sizes, -1), strict=True
        )
        heat_loss = torch.stack([focal_loss(own, heat, targets.labelled) for own, heat in by_group]).sum()
        bounds = pairwise(accumulate(self.group_sizes, initial=0))
        members = [(targets.classes >= first) & (targets.classes < stop) for first, stop in bounds]
        box_losses = [
            box_loss(group_codes, targets.codes, used, self.code_weights, self.velocity_beta)
            for group_codes, used in zip(codes.unbind(1), members, strict=True)
        ]
        return heat_loss, torch.stack(box_losses).sum()

    def __getstate__(self) -> dict[str, object]:
        """A traced graph cannot be pickled, so a copy of the head proves its own plan when it needs one."""
        return {**self.__dict__, "_proved": None}


def best_boxes(found: Detections, count: int) -> Detections:
    """Keep the `count` slots of each sample that have the highest scores."""
    scores, best = found.scores.topk(count)
    return Detections(found.boxes.take_along_dim(best[..., None], 1), scores, found.classes.gather(1, best))


def _branches(
    head: CenterHead,
    ops: Ops,
    features: Tensor,
    weights: list[Tensor],
    widths: list[int],
    selected: Tensor | None,
) -> Tensor:
    return infer_branches(features, BranchWeights(*weights), widths, selected, ops.backend("branches"))


def _select(head: CenterHead, ops: Ops, logits: Tensor, counts: Tensor | None, size: list[int]) -> Candidates:
    return head.select(logits, counts, ops)


def _take_selected(head: CenterHead, ops: Ops, values: Tensor, selected: Tensor) -> Tensor:
    return take_selected(values, selected)


# What really runs for each step of the traced `dataflow`.
_BINDINGS: Bindings = {
    primitives.branches: _branches,
    primitives.select: _select,
    primitives.take_selected: _take_selected,
}
