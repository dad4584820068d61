"""VoxelNeXt's head runs here as published, on the cells that a sparse backbone leaves active."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashbev_det.core.batch import Detections
from flashbev_det.core.classes import NUSCENES, Classes
from flashbev_det.models.heads.center import CenterHead
from flashbev_det.models.heads.targets import nearest_cell_targets
from flashbev_det.models.layers import MaskedBatchNorm
from flashbev_det.models.sparse import Sites, SwitchableConv
from flashbev_det.models.sparse.backbone import STRIDE
from flashbev_det.settings.arguments import (
    HeadChannels,
    InChannels,
    MinDistance,
    NmsThreshold,
    PeakWindow,
    ScoreThreshold,
)
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid
from flashbev_ops.lowlevel import is_site


class VoxelHead(CenterHead):
    """This head has a submanifold convolution, then pointwise branches. Samples differ in their cell count.

    Args:
        grid: The voxels. A cell of the head is eight of them wide.
    """

    overhang = 7.2
    logit_limit = math.log(1 / 1e-4 - 1)
    code_weights = (1.0,) * 6 + (0.2, 0.2, 1.0, 1.0)  # As published: the 0.2 falls on cos and sin.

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
    ) -> None:
        if grid.shape[0] % STRIDE or grid.shape[1] % STRIDE:
            raise ValueError(f"the grid's voxels along x and y must be multiples of {STRIDE}")
        x, y = [(low, high, voxels // STRIDE) for low, high, voxels in (grid.x, grid.y)]
        super().__init__(
            BEVGrid(x, y, (*grid.z[:2], 1)),
            score_threshold,
            nms_threshold,
            classes,
            peak_window,
            min_distance,
        )
        self.voxel_grid = grid
        self.conv = SwitchableConv(2, in_channels, channels)
        self.norm = MaskedBatchNorm(channels)
        self.add_branches(channels, windows=False)
        nn.init.constant_(self.heat.bias, -2.19)
        for weight in (self.box.hidden, self.box.output):
            nn.init.normal_(weight, std=(2 / channels) ** 0.5)

    def forward(self, rows: Tensor, sites: Sites, ops: Ops) -> Detections:
        """Detect boxes from the features (R, C) of sites (sample, y, x), which are sorted by sample."""
        features, cells, counts = by_sample(self.mix(rows, sites, ops), sites)
        return self.detect(features, cells, ops, counts)

    def losses(
        self,
        rows: Tensor,
        sites: Sites,
        boxes: Tensor,
        classes: Tensor,
        ops: Ops,
        labelled: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Compute the heat-map and box losses for flat boxes (B, M, 9) of `classes` (B, M)."""
        sample, y, x = sites.indices.long().unbind(1)
        known = real = None
        if sites.padded:  # The padding counts as one more sample, which has no boxes and is not labelled.
            known = real = is_site(sites)
            boxes = F.pad(boxes, (0, 0, 0, 0, 0, 1))
            classes = F.pad(classes, (0, 0, 0, 1), value=-1)
        if labelled is not None:
            known = F.pad(labelled, (0, 0, 0, 0, 0, 1))[sample, x, y]
        # All samples go as one, so that they need no padding to an equal number of cells.
        targets = nearest_cell_targets(
            boxes, classes, sample, _cells(sites), self.grid, sum(self.group_sizes)
        )
        targets = targets._replace(labelled=None if known is None else known[None, :, None])
        return self.branch_losses(self.mix(rows, sites, ops)[None], targets, real)

    def heat_map(self, rows: Tensor, sites: Sites, ops: Ops) -> Tensor:
        """Lay out `best_scores` as a map (B, X, Y), with 0 in inactive cells."""
        scores = self.best_scores(self.mix(rows, sites, ops)[None], ops)[0]
        return scores.new_zeros(sites.batch, *sites.shape).index_put(tuple(sites.indices.T), scores).mT

    def mix(self, rows: Tensor, sites: Sites, ops: Ops) -> Tensor:
        return self.conv(rows, sites, norm=self.norm, relu=True, backend=ops.sparse_conv)[0]


def by_sample(rows: Tensor, sites: Sites) -> tuple[Tensor, Tensor, Tensor]:
    """Split a batch into padded features (B, R, C), their cells (B, R, 2), and each sample's count (B,)."""
    if not len(rows):
        rows = rows.new_zeros(1, rows.shape[1])
        cells = sites.indices.new_zeros(1, 2, dtype=torch.int64)
    else:
        cells = _cells(sites)
    samples = torch.arange(sites.batch + 1, device=rows.device, dtype=torch.int32)
    starts = torch.searchsorted(sites.indices[:, 0].contiguous(), samples, out_int32=True)
    counts = starts.diff()
    if sites.batch == 1:
        return rows[None], cells[None], counts
    # Nothing may be read from the device for padded sites, so a sample gets the most rows there can be.
    longest = min(len(rows), math.prod(sites.shape)) if sites.padded else max(int(counts.max()), 1)
    source = (starts[:-1, None] + torch.arange(longest, device=rows.device)).clamp(max=len(rows) - 1)
    return rows[source], cells[source], counts


def _cells(sites: Sites) -> Tensor:
    """Return the sites' coordinates (R, 2) along x and y."""
    return sites.indices[:, 1:].flip(-1).long()
