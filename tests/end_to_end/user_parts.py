"""Parts as a user's package would hold them."""

import torch
from torch import nn

from flashbev_det.models import SparseHead
from flashbev_det.parts import Prediction, Stage, Task


class FourTerms(SparseHead):
    def losses(self, bev, *rest):
        return *super().losses(bev, *rest), bev.square().mean()


class NamedTerms(SparseHead):
    def losses(self, bev, *rest):
        foreground, heat, box = super().losses(bev, *rest)
        return {"foreground": foreground, "heat": heat, "box": box, "energy": bev.square().mean()}


class Gate(Stage):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 1)

    def forward(self, bev):
        return bev * self.conv(bev).sigmoid()


class Nearest(Task):
    """Its targets vary in length, and it has a score of its own."""

    def __init__(self, channels, name="nearest"):
        super().__init__()
        self.linear, self.name = nn.Linear(channels, 1), name

    def targets(self, labels):
        return {"ranges": torch.from_numpy(labels.cuboids.centre).norm(dim=1)}

    def forward(self, bev, ops):
        return Prediction(outputs={"nearest": self.linear(bev.mean((2, 3)))[:, 0]})

    def losses(self, bev, targets, ops):
        nearest = targets["ranges"].nan_to_num(99).amin(1)
        return {self.name: (self(bev, ops).outputs["nearest"] - nearest).abs().mean()}

    def measure(self, prediction, targets):
        return {"objects": targets["ranges"].isfinite().sum(1)}

    def score(self, measured):
        return {"objects_seen": measured["objects"].sum()}
