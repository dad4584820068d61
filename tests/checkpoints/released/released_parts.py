"""An encoder and a head in a user's own package, written as the manual of release 0.1.0 described."""

import torch
from torch import nn

from flashbev_det.core.classes import NUSCENES
from flashbev_det.models.heads.center import CenterHead
from flashbev_det.models.heads.targets import build_targets
from flashbev_det.models.layers import map_head
from flashbev_det.parts import UNetDecoder


class PatchEncoder(nn.Module):
    def __init__(self, backbone, pretrained, neck_channels, channels, pyramid):
        super().__init__()
        self.patches = nn.Conv2d(3, channels, 8, stride=8)

    def forward(self, images):
        return [self.patches(images.flatten(0, 1) / 128 - 1).unflatten(0, images.shape[:2])]


class PlainHead(CenterHead):
    def __init__(self, grid, in_channels, channels, score_threshold, nms_threshold, classes=NUSCENES):
        super().__init__(grid, score_threshold, nms_threshold, classes)
        self.shared = nn.Conv2d(in_channels, channels, 1)
        cells = torch.cartesian_prod(torch.arange(grid.shape[0]), torch.arange(grid.shape[1]))
        self.register_buffer("cells", cells, persistent=False)
        self.add_branches(channels, windows=True)

    def forward(self, bev, ops):
        detections = self.detect(self.shared(bev), self.cells.expand(len(bev), -1, -1), ops)
        return detections, torch.ones_like(bev[:, 0], dtype=torch.bool)

    def losses(self, bev, boxes, classes, ops):
        targets = build_targets(boxes, classes, self.grid, sum(self.group_sizes))
        heat, box = self.branch_losses(self.shared(bev), targets)
        return torch.zeros_like(heat), heat, box


class PlainDecoder(nn.Module):
    def __init__(self, channels, widths, blocks):
        super().__init__()
        self.mix, self.vehicle = nn.Conv2d(channels, channels, 3, padding=1), nn.Conv2d(channels, 1, 1)

    def forward(self, bev):
        features = self.mix(bev).relu()
        return features, self.vehicle(features)[:, 0]


class SplitDecoder(UNetDecoder):
    """A decoder for a model without boxes, which called `features` and `vehicle` apart."""

    features = UNetDecoder.forward

    def __init__(self, channels, widths, blocks):
        super().__init__(channels, widths, blocks)
        self.vehicle = map_head(channels, 1)

    def forward(self, bev):
        features = self.features(bev)
        return features, self.vehicle(features)[:, 0]
