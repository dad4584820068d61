"""Detection with attributes that are learned, in place of the rule that goes by speed."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from flashbev_det.classes import ATTRIBUTES, USUAL_ATTRIBUTES
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.labels import Labels
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Prediction, Tensors
from flashbev_det.geometry.boxes import WorldBoxes
from flashbev_det.models.cells import read_at
from flashbev_det.models.layers import map_head
from flashbev_det.models.losses import check_weights
from flashbev_det.parts.base import Arrays
from flashbev_det.parts.boxes import BoxTask
from flashbev_det.settings.ops import Ops

_NAMES = ATTRIBUTES[1:]  # The first stands for none.


class AttributeBoxTask(BoxTask):
    """Also predicts a map of nuScenes' eight attributes, which is read at each box's centre.

    Args:
        channels: The BEV map's width.
        attribute_weight: The weight of the attributes' loss against the heat maps' loss.
    """

    def __init__(self, head: Any, box_weight: float, channels: int, attribute_weight: float) -> None:
        super().__init__(head, box_weight)
        check_weights(attribute_weight=attribute_weight)
        self.attributes, self.attribute_weight = map_head(channels, len(_NAMES)), attribute_weight

    def targets(self, labels: Labels) -> dict[str, np.ndarray]:
        """`attributes` (M,) are positions in the map's channels, and negative where a box has none."""
        return super().targets(labels) | {"attributes": labels.attributes[self._is_target(labels)] - 1}

    def forward(self, bev: Tensor, ops: Ops) -> Prediction:
        return super().forward(bev, ops)._replace(outputs={"attribute_logits": self._logits(bev)})

    def losses(self, bev: Tensor, targets: Tensors, ops: Ops) -> Tensors:
        logits, on_grid = read_at(self._logits(bev), targets["boxes"][..., :2], self.grid)
        truth = targets["attributes"].long().where(on_grid, -1)
        total = F.cross_entropy(logits.flatten(0, 1), truth.flatten(), ignore_index=-1, reduction="sum")
        mean = total / (truth >= 0).sum().clamp(min=1)
        return super().losses(bev, targets, ops) | {"attribute": self.attribute_weight * mean}

    def measure(self, prediction: Prediction, targets: Tensors) -> Tensors:
        assert prediction.detections is not None
        centres = prediction.detections.boxes[..., :2]
        logits, _ = read_at(prediction.outputs["attribute_logits"], centres, self.grid)
        return super().measure(prediction, targets) | {"attribute_logits": logits}

    def _world_boxes(self, measured: Arrays, samples: np.ndarray, dataset: FrameDataset) -> WorldBoxes:
        """Each box gets the likeliest attribute of its own kind: a vehicle's, a cycle's or a pedestrian's."""
        boxes = super()._world_boxes(measured, samples, dataset)
        allowed = np.array([_possible(name) for name in dataset.split.classes.names])[boxes.label]
        logits = np.where(allowed, measured["attribute_logits"][measured["classes"] >= 0], -np.inf)
        return replace(boxes, attribute=np.where(allowed.any(1), 1 + logits.argmax(1), 0))

    def _logits(self, bev: Tensor) -> Tensor:
        require(isinstance(bev, Tensor), "learned attributes need dense BEV features")
        return self.attributes(bev).float()


def _possible(name: str) -> list[bool]:
    """Which of the map's attributes a box of this class can have."""
    kind = USUAL_ATTRIBUTES.get(name, ("",))[0].partition(".")[0]
    return [attribute.partition(".")[0] == kind for attribute in _NAMES]
