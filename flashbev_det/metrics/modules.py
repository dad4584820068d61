"""The metrics as torchmetrics classes.

States keep a row for each sample, so that one which a distributed sampler repeats counts once.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from flashbev_det.geometry.batch import Detections
from flashbev_det.geometry.boxes import GroundTruth
from flashbev_det.metrics.scoring import score_detections
from flashbev_det.metrics.submission import Submission, submission_meta, to_world


class _BySample(Metric):
    full_state_update = False

    def __init__(self, *states: str) -> None:
        super().__init__()
        for state in ("samples", *states):
            self.add_state(state, [], dist_reduce_fx="cat")

    def _append(self, **rows: Tensor) -> None:
        for state, value in rows.items():
            getattr(self, state).append(value)

    def _rows(self, *states: str) -> list[np.ndarray]:
        """The distinct samples in order, and each state's rows for them."""
        samples, *rest = [dim_zero_cat(getattr(self, state)).cpu().numpy() for state in ("samples", *states)]
        samples, first = np.unique(samples, return_index=True)
        return [samples, *(rows[first] for rows in rest)]


class VehicleIoU(_BySample):
    """Intersection and union, each summed over the split. It is NaN without any vehicle cell."""

    higher_is_better = True

    def __init__(self) -> None:
        super().__init__("cells")

    def update(self, samples: Tensor, logits: Tensor, vehicle: Tensor, valid: Tensor) -> None:
        """All but `samples` (B,) are (B, X, Y)."""
        both, either = (logits > 0) & vehicle, (logits > 0) | vehicle
        self._append(
            samples=samples, cells=torch.stack([both & valid, either & valid, both, either], 1).sum((2, 3))
        )

    def compute(self) -> dict[str, float]:
        samples, cells = self._rows("cells")
        both_valid, either_valid, both, either = cells.sum(0).tolist()
        return {
            "samples": len(samples),
            "vehicle_iou": both_valid / either_valid if either_valid else np.nan,
            "vehicle_iou_all": both / either if either else np.nan,
        }


class ActiveCentres(_BySample):
    """The share of the objects whose centre cell the head looked at."""

    def __init__(self) -> None:
        super().__init__("objects")

    def update(self, samples: Tensor, active: Tensor, used: Tensor) -> None:
        """For boxes (B, M), of which the `used` count."""
        self._append(samples=samples, objects=torch.stack([active & used, used], 1).sum(2))

    def compute(self) -> dict[str, float]:
        active, objects = self._rows("objects")[1].sum(0).tolist()
        return {"active_centres": active / objects if objects else np.nan}


class DetectionScore(_BySample):
    """mAP, NDS and the five errors, over the samples that it has seen.

    Each sample's detections are in the frame `global_from_grid` (S, 4, 4), and were found with `sensor`.
    """

    higher_is_better = True

    def __init__(self, truth: GroundTruth, global_from_grid: np.ndarray, sensor: str) -> None:
        super().__init__(*Detections._fields)
        self.truth, self.global_from_grid, self.sensor = truth, global_from_grid, sensor

    def update(self, samples: Tensor, detections: Detections) -> None:
        self._append(samples=samples, **detections._asdict())

    def compute(self) -> dict[str, Any]:
        submission = self._submission()
        summary = score_detections(submission.boxes, self.truth, submission.samples)
        return {**summary, "meta": submission.meta, "samples": len(submission.samples)}

    def submission(self) -> Submission:
        """Every process must call this, as with `compute`."""
        with self.sync_context():
            return self._submission()

    def _submission(self) -> Submission:
        samples, boxes, scores, classes = self._rows(*Detections._fields)
        used = classes >= 0
        owner = samples[used.nonzero()[0]]
        world = to_world(
            owner, boxes[used], scores[used], classes[used], self.global_from_grid, self.truth.classes
        )
        return Submission(samples, world, submission_meta(self.sensor))
