"""CenterPoint's dense head looks at every cell of a map."""

import torch
from torch import Tensor, nn

from flashbev_det.core.batch import Detections
from flashbev_det.core.classes import NUSCENES, Classes
from flashbev_det.models.heads.center import CenterHead
from flashbev_det.models.heads.objective import IoUObjective
from flashbev_det.models.layers import BatchNorm
from flashbev_det.settings.arguments import (
    EqualShares,
    HeadChannels,
    InChannels,
    MinDistance,
    NmsThreshold,
    PeakWindow,
    ScoreThreshold,
    VelocityBeta,
    VelocityWeight,
)
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid
from flashbev_ops.lowlevel import Candidates


class DenseHead(CenterHead):
    """This head has a shared 3 x 3 convolution, then branches of two more. It looks at every cell.

    It takes and gives what `SparseHead` does.
    """

    cells: Tensor

    def __init__(
        self,
        grid: BEVGrid,
        in_channels: InChannels,
        channels: HeadChannels,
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
        self.shared = nn.Sequential(
            nn.Conv2d(in_channels, channels, 3, padding=1, bias=False),
            BatchNorm(channels),
            nn.ReLU(inplace=True),
        )
        cells = torch.cartesian_prod(torch.arange(grid.shape[0]), torch.arange(grid.shape[1]))
        self.register_buffer("cells", cells, persistent=False)
        self.add_branches(channels, windows=True)

    def forward(self, bev: Tensor, ops: Ops) -> tuple[Detections, Tensor]:
        detections = self.detect(self.shared(bev), self.cells.expand(len(bev), -1, -1), ops)
        return detections, torch.ones_like(bev[:, 0], dtype=torch.bool)

    def select(self, logits: Tensor, counts: Tensor | None, ops: Ops) -> Candidates:
        if self.searched is not None:
            logits = logits.where(self.searched[:, None], -torch.inf)
        return super().select(logits, counts, ops)

    def heat_map(self, bev: Tensor, ops: Ops) -> Tensor:
        return self.best_scores(self.shared(bev), ops).unflatten(1, bev.shape[2:])

    def losses(
        self, bev: Tensor, boxes: Tensor, classes: Tensor, ops: Ops, labelled: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        heat, box = self.branch_losses(self.shared(bev), self.dense_targets(boxes, classes, labelled))
        return torch.zeros_like(heat), heat, box
