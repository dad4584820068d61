"""Every metric that a dataset's model has."""

from typing import Any

from torch import nn

from flashbev_det.data.datasets import SplitDataset
from flashbev_det.geometry.batch import Prediction
from flashbev_det.metrics.modules import ActiveCentres, DetectionScore, VehicleIoU
from flashbev_det.models.targets import locate


class Scores(nn.Module):
    def __init__(self, dataset: SplitDataset) -> None:
        super().__init__()
        self.grid, self.vehicle_iou, self.active_centres = dataset.grid, VehicleIoU(), ActiveCentres()
        self.detection = DetectionScore(
            dataset.split.ground_truth(), dataset.global_from_grid, dataset.sensor
        )

    def update(self, batch: Any, prediction: Prediction) -> None:
        labels = batch.labels
        if prediction.detections is not None:
            self.detection.update(batch.samples, prediction.detections)
        if prediction.vehicle_logits is not None:
            self.vehicle_iou.update(batch.samples, prediction.vehicle_logits, labels.vehicle, labels.valid)
        if prediction.active is not None:
            places, classes, _ = locate(labels.boxes, labels.classes, self.grid)
            self.active_centres.update(
                batch.samples, prediction.active.flatten(1).gather(1, places), classes >= 0
            )

    def compute(self) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        for metric in (self.detection, self.vehicle_iou, self.active_centres):
            if metric.update_called:
                scores |= metric.compute()
        return scores

    def reset(self) -> None:
        for metric in (self.detection, self.vehicle_iou, self.active_centres):
            metric.reset()
