"""These tasks detect 3D boxes, whose attributes follow a rule or are learned."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flashbev_det.core.batch import Detections, Prediction, Tensors
from flashbev_det.core.classes import ATTRIBUTES, USUAL_ATTRIBUTES
from flashbev_det.core.errors import require
from flashbev_det.core.geometry.boxes import WorldBoxes
from flashbev_det.core.geometry.mirror import Mirrored, mean_map
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.masks import labelled_cells
from flashbev_det.data.sample import Sample
from flashbev_det.data.tables.labels import is_detectable
from flashbev_det.data.tables.root import Index
from flashbev_det.evaluation.detection.range_notes import beyond_grid
from flashbev_det.evaluation.detection.scoring import score_detections
from flashbev_det.evaluation.submission import Submission, submission_meta, to_world, write_submission
from flashbev_det.models.cells import read_at
from flashbev_det.models.heads import CenterHead
from flashbev_det.models.heads.center import best_boxes
from flashbev_det.models.heads.fusion import fuse_boxes
from flashbev_det.models.heads.targets import locate
from flashbev_det.models.layers import map_head
from flashbev_det.models.losses import check_weights
from flashbev_det.parts.base import Arrays, Features, Report, Task
from flashbev_det.settings.arguments import AttributeWeight, BoxWeight, Channels, LidarLabels
from flashbev_det.settings.ops import Ops
from flashbev_det.settings.scoring import ScoringRules
from flashbev_ops import BEVGrid

_ATTRIBUTES = ATTRIBUTES[1:]  # The first stands for none.


class BoxTask(Task):
    """This task trains a detection head on the boxes of `data.classes`, and scores it as nuScenes does.

    Args:
        head: The network that finds boxes in the BEV features, with its losses.
    """

    def __init__(self, head: Any, box_weight: BoxWeight, lidar_labels: LidarLabels = False) -> None:
        super().__init__()
        check_weights(box_weight=box_weight)
        self.head = head
        self.box_weight = box_weight
        self.lidar_labels = lidar_labels
        self.grid: BEVGrid = getattr(head, "voxel_grid", head.grid)
        self.takes_region = "labelled" in inspect.signature(head.losses).parameters

    def targets(self, sample: Sample) -> dict[str, np.ndarray]:
        """Give the boxes (M, 9), their classes (M,), and the head's cells (X, Y) that are labelled.

        The head builds its heat maps on the device.
        """
        used = self._is_target(sample)
        labelled = labelled_cells(sample, self.head.grid)
        return {"boxes": sample.cuboids[used].flat(), "classes": sample.classes[used], "labelled": labelled}

    def _is_target(self, sample: Sample) -> np.ndarray:
        used = is_detectable(sample)
        if self.lidar_labels:
            low, high, _ = np.transpose([self.grid.x, self.grid.y, self.grid.z])
            centre = sample.cuboids.centre
            used &= (sample.lidar_points != 0) & ((centre >= low) & (centre <= high)).all(1)
        return used

    def forward(self, bev: Features, ops: Ops) -> Prediction:
        found = self.head(*self._inputs(bev), ops)
        return Prediction(found) if isinstance(found, Detections) else Prediction(found[0], active=found[1])

    def losses(self, bev: Features, targets: Tensors, ops: Ops) -> Tensors:
        """A head gives a dictionary of terms, or a tuple of ([foreground,] heat, box, any others)."""
        boxes = targets["boxes"].where(targets["classes"][..., None] >= 0, 0.0)
        region = {"labelled": targets.get("labelled")} if self.takes_region else {}
        terms = self.head.losses(*self._inputs(bev), boxes, targets["classes"], ops, **region)
        if not isinstance(terms, Mapping):
            usual = ["foreground", "heat", "box", *(f"term_{n}" for n in range(4, len(terms) + 1))]
            terms = dict(zip(getattr(terms, "_fields", usual[-len(terms) :]), terms, strict=True))
        return {name: self.box_weight * term if name == "box" else term for name, term in terms.items()}

    def heat_map(self, bev: Features, ops: Ops) -> Tensor | None:
        return self.head.heat_map(*self._inputs(bev), ops) if hasattr(self.head, "heat_map") else None

    def merge(self, mirrored: Mirrored, ops: Ops) -> Prediction:
        """Fuse the boxes, and thin them as the head thins its own."""
        reflected = [
            found._replace(boxes=mirror.boxes(found.boxes))
            for mirror, prediction in mirrored
            if (found := prediction.detections) is not None
        ]
        passes = Detections(*(torch.stack(field, 1) for field in zip(*reflected, strict=True)))
        searched = self._searched(passes.boxes, mirrored)
        # A region that is only nearly symmetric has a reflection that juts out of it.
        juts_out = searched.diagonal(dim1=1, dim2=3).mT & ~searched[..., 0]
        passes = passes._replace(classes=passes.classes.masked_fill(juts_out, -1))
        if isinstance(self.head, CenterHead):
            return Prediction(self.head.thinned(fuse_boxes(passes, searched, self.head.score_threshold), ops))
        return Prediction(best_boxes(fuse_boxes(passes, searched, 0), passes.scores.shape[2]))

    def _searched(self, boxes: Tensor, mirrored: Mirrored) -> Tensor:
        """Tell (B, V, K, V) whether the head searched, in each mirror, where each box (B, V, K, 9) lies."""
        shape = *boxes.shape[:3], len(mirrored)
        if not isinstance(self.head, CenterHead) or self.head.searched is None:
            return boxes.new_ones(shape, dtype=torch.bool)
        region = self.head.searched.view(self.head.grid.shape[:2])
        regions = torch.stack([mirror.cells(region) for mirror, _ in mirrored])
        return read_at(regions[None], boxes[..., :2].reshape(1, -1, 2), self.head.grid)[0].view(shape)

    def measure(self, prediction: Prediction, targets: Tensors) -> Tensors:
        assert prediction.detections is not None
        measured = prediction.detections._asdict()
        if prediction.active is not None:  # Counts the objects whose centre cell was active, and all objects.
            indices, classes, _ = locate(targets["boxes"], targets["classes"], self.grid)
            counts = classes >= 0
            if "labelled" in targets:  # A subclass's own targets may lack it.
                counts &= targets["labelled"].flatten(1).gather(1, indices)
            active = prediction.active.flatten(1).gather(1, indices) & counts
            measured["centres"] = torch.stack([active, counts], 1).sum(2)
        return measured

    def _inputs(self, bev: Features) -> tuple[Features, ...]:
        """A sparse head takes the features and their sites as two arguments."""
        return bev if isinstance(bev, tuple) else (bev,)

    def check_dataset(self, index: Index) -> None:
        require(
            (index.annotations.boxes.label >= 0).any(),
            f"no annotation is of the classes {', '.join(index.classes.names)}: "
            f"set data.classes to names from {index.root / index.version / 'category.json'}",
        )

    def _world_boxes(self, measured: Arrays, samples: np.ndarray, dataset: FrameDataset) -> WorldBoxes:
        used = measured["classes"] >= 0
        flat, score, label = [measured[name][used] for name in Detections._fields]
        sample = samples[used.nonzero()[0]]
        return to_world(sample, flat, score, label, dataset.global_from_grid, dataset.split.classes)

    def report_split(
        self,
        measured: Arrays,
        samples: np.ndarray,
        dataset: FrameDataset,
        rules: ScoringRules,
        folder: Path | None,
    ) -> Report:
        split = dataset.split
        boxes = self._world_boxes(measured, samples, dataset)
        submission = Submission(samples, boxes, submission_meta(dataset.needs.working))
        if folder:
            write_submission(folder / "results_nusc.json", submission, split.keyframes.token, split.classes)
        if split.is_unlabelled:
            return {}
        truth = split.ground_truth()
        scores: dict[str, Any] = {**score_detections(boxes, truth, samples, rules), "meta": submission.meta}
        ranges = scores["cfg"]["class_range"]
        scores["detection_notes"] += beyond_grid(truth, samples, ranges, self.grid, dataset.grid_from_global)
        if "centres" in measured:
            active, objects = measured["centres"].sum(0).tolist()
            scores["active_centres"] = active / objects if objects else np.nan
        return scores


class AttributeBoxTask(BoxTask):
    """This task also predicts a map of nuScenes' eight attributes, which is read at each box's centre."""

    def __init__(
        self, head: Any, box_weight: BoxWeight, channels: Channels, attribute_weight: AttributeWeight
    ) -> None:
        super().__init__(head, box_weight)
        check_weights(attribute_weight=attribute_weight)
        self.attributes = map_head(channels, len(_ATTRIBUTES))
        self.attribute_weight = attribute_weight

    def targets(self, sample: Sample) -> dict[str, np.ndarray]:
        """Add the `attributes` (M,), as channels of the map. They are negative where a box has none."""
        return super().targets(sample) | {"attributes": sample.attributes[self._is_target(sample)] - 1}

    def forward(self, bev: Tensor, ops: Ops) -> Prediction:
        return super().forward(bev, ops)._replace(outputs={"attribute_logits": self._logits(bev)})

    def losses(self, bev: Tensor, targets: Tensors, ops: Ops) -> Tensors:
        logits, on_grid = read_at(self._logits(bev), targets["boxes"][..., :2], self.grid)
        truth = targets["attributes"].long().where(on_grid, -1)
        total = F.cross_entropy(logits.flatten(0, 1), truth.flatten(), ignore_index=-1, reduction="sum")
        mean = total / (truth >= 0).sum().clamp(min=1)
        return super().losses(bev, targets, ops) | {"attribute": self.attribute_weight * mean}

    def merge(self, mirrored: Mirrored, ops: Ops) -> Prediction:
        logits = mean_map(mirrored, "attribute_logits")
        return super().merge(mirrored, ops)._replace(outputs={"attribute_logits": logits})

    def describe_outputs(self) -> dict[str, Report]:
        return {"attribute_logits": {"layout": "batch, class, x, y", "classes": _ATTRIBUTES}}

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
    """Tell which of the map's attributes a box of this class can have."""
    kind = USUAL_ATTRIBUTES.get(name, ("",))[0].partition(".")[0]
    return [attribute.partition(".")[0] == kind for attribute in _ATTRIBUTES]
