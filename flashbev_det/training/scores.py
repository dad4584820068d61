"""A model's scores on a split, from what its tasks measure of each sample."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_map_only

from flashbev_det.data.dataset import FrameDataset
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Batch, Prediction, as_array, map_tensors
from flashbev_det.metrics.protocol import iou_thresholds, protocol_for
from flashbev_det.parts import BEVModel, BoxTask
from flashbev_det.parts.model import merged
from flashbev_det.settings.scoring import ScoringRules


class Scores:
    """Keeps the measurements by sample, so that a sample which a distributed sampler repeats counts once."""

    def __init__(self, model: BEVModel, dataset: FrameDataset, scoring: ScoringRules | None = None) -> None:
        self.tasks, self.dataset, self.scoring = dict(model.tasks.items()), dataset, scoring or ScoringRules()
        for name in self.scoring.given():  # A mistake must show now, and not after the training.
            has_boxes = any(isinstance(task, BoxTask) for task in self.tasks.values())
            require(has_boxes, f"scoring.{name} has no effect on a model without boxes")
            protocol_for(dataset.split.classes.names, self.scoring)
            iou_thresholds(dataset.split.classes.names, self.scoring, dataset.split.imported)
        self.batches: list[tuple[torch.Tensor, dict[str, Any]]] = []

    def update(self, batch: Batch, prediction: Prediction) -> None:
        measured = {name: task.measure(prediction, batch.targets[name]) for name, task in self.tasks.items()}
        for task, values in measured.items():
            for name, value in values.items():
                by_sample = value.shape[:1] == batch.samples.shape
                require(by_sample, f"the task {task} must measure {name} for each sample, as (B, ...)")
        # A tensor from a loader's worker holds a file descriptor for as long as it lives. A copy does not.
        self.batches.append(map_tensors(torch.Tensor.clone, (batch.samples, measured)))

    def compute(self, folder: Path | None = None) -> dict[str, Any]:
        """The scores since the last call, in every process. With a `folder`, tasks write their files."""
        batches, self.batches = tree_map_only(torch.Tensor, as_array, self.batches), []
        if torch.distributed.is_initialized():
            gathered: list[Any] = [None] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(gathered, batches)
            batches = [batch for of_process in gathered for batch in of_process]
        samples, measured = tree_map(lambda *arrays: np.concatenate(arrays), *batches)
        samples, first = np.unique(samples, return_index=True)
        measured = tree_map(lambda values: values[first], measured)
        reports = [
            task.report_split(measured[n], samples, self.dataset, self.scoring, folder)
            for n, task in self.tasks.items()
        ]
        scores = merged([*reports, {"samples": len(samples)}])
        return tree_map_only(np.generic, np.generic.item, scores)  # JSON has no NumPy numbers.
