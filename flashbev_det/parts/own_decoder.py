"""The model of a checkpoint whose decoder is a user's class with the vehicle head inside.

That was every decoder's form in checkpoint format 1. We cannot split a user's class into a stage and a
task, so such a checkpoint is converted to name this model.
"""

from collections.abc import Mapping

from torch import Tensor, nn

from flashbev_det.parts.base import Branch, Task
from flashbev_det.parts.model import BEVModel
from flashbev_det.parts.tasks.boxes import BoxTask
from flashbev_det.parts.tasks.masks import MaskTask
from flashbev_det.settings.arguments import GridFrame
from flashbev_ops import BEVGrid


class OwnDecoderModel(BEVModel):
    """With boxes, the decoder gives (features, vehicle logits). Without, its two halves are called apart."""

    def __init__(
        self,
        frame: GridFrame,
        grid: BEVGrid,
        branches: Mapping[str, Branch | None],
        stages: Mapping[str, nn.Module | None],
        tasks: Mapping[str, Task | None],
    ) -> None:
        super().__init__(frame, grid, branches, stages, tasks)
        decoder = self.stages["decoder"]
        masks: MaskTask = self.tasks["masks"]
        if "boxes" in self.tasks:
            masks.head = _GivenLogits()
            self.tasks["boxes"] = _BoxesOfFeatures(self.box_head, self.tasks["boxes"].box_weight)
        elif hasattr(decoder, "vehicle") and hasattr(decoder, "features"):
            masks.head = decoder.vehicle
            decoder.forward = decoder.features
            del decoder.vehicle


class _GivenLogits(nn.Module):
    def forward(self, decoded: tuple[Tensor, Tensor]) -> Tensor:
        return decoded[1][:, None]


class _BoxesOfFeatures(BoxTask):
    def _inputs(self, bev: tuple[Tensor, Tensor]) -> tuple[Tensor]:
        return bev[:1]
