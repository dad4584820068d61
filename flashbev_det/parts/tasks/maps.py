"""This task segments the map around the vehicle, and is scored as BEVFusion scores it."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flashbev_det.core.batch import Prediction, Tensors
from flashbev_det.core.errors import UserError
from flashbev_det.core.result import Result
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.maps import MASKS, open_maps
from flashbev_det.data.sample import Sample
from flashbev_det.data.tables.root import Index
from flashbev_det.models.losses import check_weights
from flashbev_det.models.segmentation import layer_losses
from flashbev_det.parts.base import Arrays, Report
from flashbev_det.parts.tasks.masks import MaskTask
from flashbev_det.settings.arguments import Channels, DiceWeight, MapMasks, Weight
from flashbev_det.settings.ops import Ops
from flashbev_det.settings.scoring import ScoringRules
from flashbev_det.viz.frames import ego_from_voxel
from flashbev_det.viz.scene import ClassMap, Scene
from flashbev_ops import BEVGrid

log = logging.getLogger(__name__)

THRESHOLDS = (0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65)

_COLOURS = {  # In a picture, a later mask covers an earlier one.
    "drivable_area": (88, 104, 132),
    "road_segment": (70, 120, 170),
    "road_block": (110, 140, 110),
    "lane": (120, 150, 190),
    "walkway": (70, 170, 120),
    "carpark_area": (160, 115, 220),
    "ped_crossing": (245, 245, 235),
    "stop_line": (255, 95, 85),
    "divider": (255, 215, 80),
    "road_divider": (255, 170, 40),
    "lane_divider": (150, 225, 255),
}


class MapTask(MaskTask):
    """This task predicts the cells of each layer of the dataset's vector maps. The masks may overlap."""

    needs_annotations = False

    def __init__(
        self,
        grid: BEVGrid,
        channels: Channels,
        classes: MapMasks,
        weight: Weight,
        dice_weight: DiceWeight = 0.0,
    ) -> None:
        super().__init__(grid, channels, classes, weight)
        check_weights(dice_weight=dice_weight)
        if unknown := [name for name in self.classes if name not in MASKS]:
            raise ValueError(f"classes must be some of {', '.join(MASKS)}, and not {', '.join(unknown)}")
        self.dice_weight = dice_weight

    def targets(self, sample: Sample) -> dict[str, np.ndarray]:
        maps = open_maps(sample.root, sample.version)
        return {"masks": maps.draw(sample.scene, sample.grid_from_global, self.grid, self.classes)}

    def losses(self, bev: Tensor, targets: Tensors, ops: Ops) -> Tensors:
        terms = self.weight * layer_losses(self.head(bev), targets["masks"], self.dice_weight)
        return dict(zip(self.classes, terms.unbind(), strict=True))

    def measure(self, prediction: Prediction, targets: Tensors) -> Tensors:
        """Count each mask's labelled cells (B, K), and by threshold (B, K, T) the found and the right.

        At a threshold of 0.5, the intersection and the union are also counted (B, K, 2, R) by range.
        """
        chances = torch.stack([prediction.masks[name] for name in self.classes], 1).float().sigmoid()
        found = torch.stack([chances >= threshold for threshold in THRESHOLDS], 2)
        right = found & targets["masks"][:, :, None]
        cells = {"labelled": targets["masks"], "found": found, "right": right}
        half = THRESHOLDS.index(0.5)
        overlap = torch.stack([right[:, :, half], found[:, :, half] | targets["masks"]], 2)
        by_range = self._count_by_range(overlap)
        return {name: each.sum((-2, -1)) for name, each in cells.items()} | {"cells_by_range": by_range}

    def score(self, measured: Arrays) -> Report:
        """Counts are summed over the split. A mask without labels gets NaN, and is left out of the means."""
        labelled, found, right = [measured[name].sum(0) for name in ("labelled", "found", "right")]
        ious = right / np.where(labelled[:, None], labelled[:, None] + found - right, np.nan)
        scores: Report = {}
        for suffix, own in (("", ious.max(1)), ("_50", ious[:, THRESHOLDS.index(0.5)])):
            scores[f"map_iou{suffix}"] = dict(zip(self.classes, own.tolist(), strict=True))
            scores[f"map_miou{suffix}"] = float(np.nanmean(own)) if labelled.any() else np.nan
        return scores

    def report_split(
        self,
        measured: Arrays,
        samples: np.ndarray,
        dataset: FrameDataset,
        rules: ScoringRules,
        folder: Path | None,
    ) -> Report:
        grid = {"frame": dataset.needs.frame, "x": list(self.grid.x), "y": list(self.grid.y)}
        rule = {"grid": grid, "thresholds": list(THRESHOLDS)}
        return self.score(measured) | self._ious_by_range(measured) | {"map_rule": rule}

    def check_dataset(self, index: Index) -> None:
        for dataset in [own for _, own in index.members] or [index]:
            maps = open_maps(dataset.root, dataset.version)
            if lacking := [name for name in self.classes if not maps.has(name)]:
                log.warning(
                    "The maps in %s have no %s, so those masks are learned as empty. "
                    "model.tasks.map.classes names the masks.",
                    maps.folder,
                    ", ".join(lacking),
                )

    def check_labels(self, dataset: FrameDataset) -> None:
        for sample in np.unique(dataset.split.keyframes.scene, return_index=True)[1].tolist():
            own, scene, _ = dataset.split.origin_of(sample)
            open_maps(own.root, own.version).number_of(scene)

    def draw(self, scene: Scene, result: Result, sample: Sample | None) -> Scene:
        """Show all the masks as one map, and beside it that of the labels if the sample has one."""
        masks = {"predicted": np.stack([result.masks[name] >= 0.5 for name in self.classes])}
        if sample is not None:
            with suppress(UserError):
                masks["labelled"] = self.targets(sample)["masks"]
        key = {name: colour for name, colour in _COLOURS.items() if name in self.classes}
        pose = ego_from_voxel(result, replace(self.grid, z=(0, 1, 1)))
        maps = []
        for kind, own in masks.items():
            classes = np.full(own.shape[1:], len(key), np.uint8)
            for number, name in enumerate(key):
                classes[own[self.classes.index(name)]] = number
            maps.append(ClassMap("map", kind, classes[..., None], key, pose))
        others = {name: mask for name, mask in scene.predicted_masks.items() if name not in self.classes}
        return replace(scene, predicted_masks=others, class_maps=[*scene.class_maps, *maps])
