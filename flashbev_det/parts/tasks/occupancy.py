"""This task predicts each voxel's class from a plane of features, as FlashOcc does, on Occ3D's labels."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from flashbev_det.core.batch import Prediction, Tensors
from flashbev_det.core.errors import UserError, require
from flashbev_det.core.geometry.frames import from_indices
from flashbev_det.core.geometry.mirror import Mirrored, mean_map
from flashbev_det.core.result import Result
from flashbev_det.data import occupancy
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.occupancy import CLASSES, FREE, UNKNOWN
from flashbev_det.data.sample import Sample
from flashbev_det.models.layers import conv_block
from flashbev_det.models.losses import check_weights
from flashbev_det.models.segmentation import voxel_loss
from flashbev_det.parts.base import Arrays, Report, Task
from flashbev_det.settings.arguments import (
    Balance,
    Channels,
    DiceWeight,
    Heights,
    OccupancyHidden,
    VisibleOnly,
    Weight,
)
from flashbev_det.settings.ops import Ops
from flashbev_det.settings.scoring import ScoringRules
from flashbev_det.viz.frames import ego_from_voxel
from flashbev_det.viz.scene import ClassMap, Scene
from flashbev_ops import BEVGrid

LOGITS = "occupancy_logits"  # In `Prediction.outputs`: (B, Z, 18, X, Y).
OUTPUT = "occupancy"  # In `Result.outputs`: (X, Y, Z) uint8, like Occ3D's `semantics`.

# fmt: off
_COLOURS = (
    (150, 150, 150), (60, 225, 200), (190, 240, 90), (255, 235, 70), (64, 190, 255), (205, 125, 70),
    (255, 110, 220), (70, 255, 130), (255, 85, 75), (175, 130, 255), (255, 170, 40), (88, 104, 132),
    (130, 110, 120), (170, 160, 150), (105, 115, 70), (225, 215, 200), (45, 150, 70),
)
# fmt: on


class OccupancyTask(Task):
    """This task's head turns each cell's channels into the classes of the voxels above it."""

    needs_annotations = False

    def __init__(
        self,
        grid: BEVGrid,
        channels: Channels,
        hidden: OccupancyHidden,
        heights: Heights,
        weight: Weight,
        balance: Balance = 0.0,
        dice_weight: DiceWeight = 0.0,
        visible_only: VisibleOnly = True,
    ) -> None:
        super().__init__()
        check_weights(weight=weight, balance=balance, dice_weight=dice_weight)
        self.grid = grid
        self.voxels = replace(grid, z=heights)
        self.weight = weight
        self.balance = balance
        self.dice_weight = dice_weight
        self.visible_only = visible_only
        layers = self.voxels.shape[2]
        if layers > 256:
            raise ValueError(f"heights may have at most 256 cells, not {layers}")
        self.head = nn.Sequential(
            conv_block(channels, channels),
            nn.Conv2d(channels, hidden, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(hidden, layers * len(CLASSES), 1),
        )
        nn.init.constant_(self.head.get_parameter("3.bias")[FREE :: len(CLASSES)], 5.0)  # Most voxels are.

    def targets(self, sample: Sample) -> dict[str, np.ndarray]:
        """Give each voxel's class (X, Y, Z) or `UNKNOWN`, and whether a camera sees it."""
        file = occupancy.labels_file(sample.root, sample.settings.occupancy, sample.scene, sample.token)
        pose = np.linalg.inv(sample.grid_from_ego) @ from_indices(self.voxels.low, self.voxels.cell)
        classes, visible = occupancy.resampled(*occupancy.read_labels(file), pose, self.voxels.shape)
        return {"classes": classes, "visible": visible}

    def forward(self, bev: Tensor, ops: Ops) -> Prediction:
        return Prediction(outputs={LOGITS: self.head(bev).unflatten(1, (-1, len(CLASSES)))})

    def losses(self, bev: Tensor, targets: Tensors, ops: Ops) -> Tensors:
        counted = targets["visible"] if self.visible_only else targets["classes"] != UNKNOWN
        logits = _by_voxel(self(bev, ops).outputs)
        loss = voxel_loss(logits, targets["classes"], counted, self.balance, self.dice_weight)
        return {"occupancy": self.weight * loss}

    def merge(self, mirrored: Mirrored, ops: Ops) -> Prediction:
        return Prediction(outputs={LOGITS: mean_map(mirrored, LOGITS)})

    def decode(self, outputs: Tensors) -> Tensors:
        """Give each voxel's likeliest class in place of the logits, which are 72 times as large."""
        others = {name: values for name, values in outputs.items() if name != LOGITS}
        return others | {OUTPUT: _by_voxel(outputs).argmax(-1).to(torch.uint8)}

    def describe_outputs(self) -> dict[str, Report]:
        return {LOGITS: {"layout": "batch, z, class, x, y", "classes": CLASSES, "grid": asdict(self.voxels)}}

    def measure(self, prediction: Prediction, targets: Tensors) -> Tensors:
        """Count the visible voxels (B, 18, 18) by their labelled and their predicted class."""
        pairs = targets["classes"].long() * len(CLASSES) + _by_voxel(prediction.outputs).argmax(-1)
        by_sample = zip(pairs, targets["visible"], strict=True)
        counts = [own[visible].bincount(minlength=len(CLASSES) ** 2) for own, visible in by_sample]
        return {"confusion": torch.stack(counts).unflatten(1, (len(CLASSES), -1))}

    def score(self, measured: Arrays) -> Report:
        """As in Occ3D, a class that is neither labelled nor predicted is left out of the mean."""
        counts = measured["confusion"].sum(0)
        unions = (counts.sum(0) + counts.sum(1) - counts.diagonal())[:FREE]
        ious = counts.diagonal()[:FREE] / np.where(unions, unions, np.nan)
        occupied = counts.sum() - counts[FREE, FREE]
        return {
            "occupancy_iou": dict(zip(CLASSES[:FREE], ious.tolist(), strict=True)),
            "occupancy_miou": float(np.nanmean(ious)) if occupied else np.nan,
            "occupied_iou": float(counts[:FREE, :FREE].sum() / occupied) if occupied else np.nan,
        }

    def report_split(
        self,
        measured: Arrays,
        samples: np.ndarray,
        dataset: FrameDataset,
        rules: ScoringRules,
        folder: Path | None,
    ) -> Report:
        rule = {"grid": asdict(self.voxels), "voxels": "mask_camera"}
        return self.score(measured) | {"occupancy_rule": rule}

    def check_labels(self, dataset: FrameDataset) -> None:
        require(
            dataset.needs.frame == "ego", "occupancy is labelled in the vehicle's frame: set model.frame=ego"
        )
        for name in ("mix", "paste") if dataset.augment else ():
            require(
                not getattr(dataset.settings.augmentation, name),
                f"occupancy labels lack the objects of other frames: set data.augmentation.{name}=0",
            )
        for sample in range(len(dataset)):
            own, scene, token = dataset.split.origin_of(sample)
            occupancy.require_labels(
                occupancy.labels_file(own.root, dataset.settings.occupancy, scene, token)
            )

    def draw(self, scene: Scene, result: Result, sample: Sample | None) -> Scene:
        """Show the voxels, and beside them the labels if the sample has any."""
        volumes = {"predicted": result.outputs[OUTPUT]}
        if sample is not None:
            with suppress(UserError):
                volumes["labelled"] = self.targets(sample)["classes"]
        key = dict(zip(CLASSES[:FREE], _COLOURS, strict=True))
        pose = ego_from_voxel(result, self.voxels)
        maps = [ClassMap("occupancy", kind, classes, key, pose) for kind, classes in volumes.items()]
        return replace(scene, class_maps=[*scene.class_maps, *maps])


def _by_voxel(outputs: Tensors) -> Tensor:
    """View the logits as (B, X, Y, Z, 18), which is their order in memory."""
    return outputs[LOGITS].permute(0, 3, 4, 1, 2)
