"""These tasks segment objects in the bird's-eye view."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from flashbev_det.core.batch import Prediction, Tensors
from flashbev_det.core.classes import NUSCENES
from flashbev_det.core.errors import require
from flashbev_det.core.result import Result
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.masks import instance_maps, labelled_cells, object_masks
from flashbev_det.data.sample import Sample
from flashbev_det.data.tables.labels import covers
from flashbev_det.data.tables.root import Index
from flashbev_det.evaluation.analysis.slices import distance_bands
from flashbev_det.models.layers import map_head
from flashbev_det.models.losses import centre_loss, check_weights, mask_loss, offset_loss
from flashbev_det.parts.base import Arrays, Report, Task
from flashbev_det.settings.arguments import Channels, MaskClasses, Weight
from flashbev_det.settings.ops import Ops
from flashbev_det.settings.scoring import ScoringRules
from flashbev_det.viz.frames import raster
from flashbev_det.viz.scene import Scene
from flashbev_ops import BEVGrid

log = logging.getLogger(__name__)

_LABEL_RULE = (
    "SimpleBEV's: a roof's corners are truncated to cells, and filled with their outline. "
    "Cells under an object that is under 40% visible count only in the IoU that ends in _all."
)


class MaskTask(Task):
    """This task predicts the cells that each class's objects cover, with a loss and an IoU for each class."""

    def __init__(self, grid: BEVGrid, channels: Channels, classes: MaskClasses, weight: Weight) -> None:
        super().__init__()
        check_weights(weight=weight)
        names = list(classes) if isinstance(classes, list | tuple) else []
        usable = [name for name in names if isinstance(name, str) and re.fullmatch(r"[\w. -]+", name)]
        if not 1 <= len(set(usable)) == len(names):  # A name becomes part of a file's name.
            raise ValueError(f"classes must list distinct names, as in [vehicle,pedestrian], not {classes}")
        self.grid = grid
        self.classes = names
        self.weight = weight
        self.bands, self.edges = distance_bands(float(np.abs([grid.x[:2], grid.y[:2]]).max()))
        self.head: nn.Module = map_head(channels, len(names))
        nn.init.constant_(self.head.get_parameter("1.bias"), -3.0)  # Few cells hold an object.

    def targets(self, sample: Sample) -> dict[str, np.ndarray]:
        """Give the masks (K, X, Y), and for each the `valid` cells: `labelled`, under no hidden object."""
        by_class = [sample.of_class(name) for name in self.classes]
        masks, valid = np.stack([object_masks(own.cuboids, own.is_hidden, self.grid) for own in by_class], 1)
        labelled = labelled_cells(sample, self.grid)
        return {"masks": masks, "valid": valid & labelled, "labelled": labelled}

    def forward(self, bev: Tensor, ops: Ops) -> Prediction:
        return Prediction(masks=dict(zip(self.classes, self.head(bev).unbind(1), strict=True)))

    def losses(self, bev: Tensor, targets: Tensors, ops: Ops) -> Tensors:
        return {
            name: self.weight * mask_loss(logits, targets["masks"][:, n], targets["valid"][:, n])
            for n, (name, logits) in enumerate(zip(self.classes, self.head(bev).unbind(1), strict=True))
        }

    def measure(self, prediction: Prediction, targets: Tensors) -> Tensors:
        """Count (B, K, 2, 2) the intersection and the union, over the valid and the labelled cells.

        The valid ones are also counted (B, K, 2, R) in each band of range.
        """
        found = torch.stack([prediction.masks[name] > 0 for name in self.classes], 1)
        cells = torch.stack([found & targets["masks"], found | targets["masks"]], 2)
        if "labelled" in targets:  # A subclass's own targets may lack it.
            cells &= targets["labelled"][:, None, None]
        valid = cells & targets["valid"][:, :, None]
        counts = torch.stack([valid, cells], 2).sum((4, 5))
        return {"cells": counts, "cells_by_range": self._count_by_range(valid)}

    def _count_by_range(self, cells: Tensor) -> Tensor:
        """Count the marked cells (..., X, Y) in each band of range, as (..., R)."""
        x, y, _ = self.grid.centres(cells.device)
        bands = torch.bucketize(x[:, None].hypot(y), x.new_tensor(self.edges), right=True)
        return torch.stack([(cells & (bands == n)).sum((-2, -1)) for n in range(len(self.bands))], -1)

    def score(self, measured: Arrays) -> dict[str, float]:
        """Intersection and union are each summed over the split. An empty union gives NaN."""
        return {
            f"{name}_iou{suffix}": both / either if either else np.nan
            for name, counts in zip(self.classes, measured["cells"].sum(0).tolist(), strict=True)
            for suffix, (both, either) in zip(("", "_all"), counts, strict=True)
        }

    def report_split(
        self,
        measured: Arrays,
        samples: np.ndarray,
        dataset: FrameDataset,
        rules: ScoringRules,
        folder: Path | None,
    ) -> Report:
        """An IoU compares only with one on the same cells and labels, so those are named beside it."""
        scores: Report = self.score(measured)
        scores |= self._ious_by_range(measured)
        grid = {"frame": dataset.needs.frame, "x": list(self.grid.x), "y": list(self.grid.y)}
        rule = {"grid": grid, "labels": _LABEL_RULE, "threshold": 0.5}
        return scores | {f"{name}_iou_rule": rule for name in self.classes if f"{name}_iou" in scores}

    def _ious_by_range(self, measured: Arrays) -> Report:
        by_range = measured["cells_by_range"].sum(0).tolist() if "cells_by_range" in measured else []
        return {
            f"{name}_iou_by_range": {
                band: both / either if either else np.nan
                for band, both, either in zip(self.bands, *counts, strict=True)
            }
            for name, counts in zip(self.classes, by_range, strict=False)
        }

    def draw(self, scene: Scene, result: Result, sample: Sample | None) -> Scene:
        if sample is None or not scene.labelled:
            return scene
        masks = MaskTask.targets(self, sample)["masks"]  # A subclass's own may need files that are not there.
        labelled = {name: raster(mask, result) for name, mask in zip(self.classes, masks, strict=True)}
        return replace(scene, labelled_masks=scene.labelled_masks | labelled)

    def check_dataset(self, index: Index) -> None:
        categories = index.categories.tolist()
        for name in self.classes:
            if any(covers(name, each) for each in categories):
                continue
            fault = f"the mask class {name} is none of the dataset's categories: {', '.join(categories)}"
            require(name in ("vehicle", *NUSCENES.names), fault)  # The usual ones may come from a default.
            log.warning(
                "A mask will be empty, since %s. Name other classes as model.tasks.masks.classes.",
                fault,
            )


class SimpleBEVTask(MaskTask):
    """This task trains the vehicle mask as SimpleBEV does, with two more maps and learned loss weights."""

    def __init__(self, grid: BEVGrid, channels: Channels) -> None:
        super().__init__(grid, channels, ["vehicle"], weight=10)
        self.centre = map_head(channels, 1)
        self.offset = map_head(channels, 2)
        # The published model has this head, and no loss for it. It is kept so that an import is whole.
        self.embedding = map_head(channels, channels).requires_grad_(False)
        self.learned = nn.ParameterDict({"log_variances": torch.zeros(3)})  # One for each loss.

    def targets(self, sample: Sample) -> dict[str, np.ndarray]:
        centre, offset = instance_maps(sample.of_class("vehicle").cuboids, self.grid)
        masks = super().targets(sample)
        centre[~masks["labelled"]] = 0.5  # Its loss counts only the cells above and below this.
        return {**masks, "centre": centre, "offset": offset}

    def losses(self, bev: Tensor, targets: Tensors, ops: Ops) -> Tensors:
        terms = super().losses(bev, targets, ops)
        log_variances = self.learned["log_variances"]
        terms["centre"] = centre_loss(self.centre(bev)[:, 0], targets["centre"]) / 2
        visible = (targets["masks"] & targets["valid"])[:, 0]
        terms["offset"] = offset_loss(self.offset(bev), targets["offset"], visible) / 2
        weighted = torch.stack(list(terms.values())) * (-log_variances).exp()
        # The last term keeps the learned weights from vanishing.
        return dict(zip(terms, weighted, strict=True), uncertainty=log_variances.sum() / 2)

    def heat_map(self, bev: Tensor, ops: Ops) -> Tensor:
        return self.centre(bev)[:, 0].sigmoid()
