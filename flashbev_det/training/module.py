"""The Lightning modules of the camera model."""

import logging
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torchmetrics import MeanMetric

from flashbev_det.data.splits import Split
from flashbev_det.deploy.checkpoint import stamp
from flashbev_det.deploy.frame import FrameGraph, static_ops
from flashbev_det.geometry.batch import CameraBatch, Prediction
from flashbev_det.metrics.modules import DetectionScore, VehicleIoU
from flashbev_det.metrics.report import build_report, format_report, subset_notes, write_report
from flashbev_det.metrics.submission import write_submission
from flashbev_det.models import CameraDetector
from flashbev_det.models.ops import Ops
from flashbev_det.models.targets import locate
from flashbev_det.training.optimizer import OptimizerSettings, build_optimizer

log = logging.getLogger(__name__)


class CameraEvaluation(LightningModule):
    """One validation pass gives every metric, `metrics.json` and the submission file."""

    writes_submission = True

    def __init__(self, model: CameraDetector, ops: Ops, split: Split, output_dir: Path) -> None:
        super().__init__()
        self.model, self.ops, self.split, self.output_dir = model, ops, split, output_dir
        self.vehicle_iou = VehicleIoU()
        self.detection = DetectionScore(split.ground_truth())
        self.active_centres = MeanMetric()
        self.validated_step: int | None = None
        self.scores: dict[str, Any] = {}

    def setup(self, stage: str) -> None:
        if self.trainer.is_global_zero and not self.global_step:
            device = self.trainer.strategy.root_device
            log.info("Ops on %s: %s", device.type, self.ops.describe(device))

    def forward(self, images: Tensor, image_from_ego: Tensor) -> Prediction:
        return self.model(images, image_from_ego, self.ops)

    def validation_step(self, batch: CameraBatch) -> None:
        prediction, labels = self(batch.images, batch.image_from_ego), batch.labels
        self.detection.update(batch.samples, prediction.detections)
        self.vehicle_iou.update(batch.samples, prediction.vehicle_logits, labels.vehicle, labels.valid)
        places, classes, _ = locate(labels.boxes, labels.classes, self.model.grid)
        self.active_centres.update(prediction.active.flatten(1).gather(1, places)[classes >= 0].float())

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            self._report()
            self.validated_step = self.global_step
        for metric in (self.detection, self.vehicle_iou, self.active_centres):
            metric.reset()

    def notes(self) -> list[str]:
        return list(self.split.notes)

    def _report(self) -> None:
        split, submission = self.split, self.detection.submission()
        if self.trainer.is_global_zero and self.writes_submission:
            write_submission(self.output_dir / "results_nusc.json", submission, split.keyframes.token)
        if split.name == "test":
            self._report_unscored(len(submission.samples))
            return
        scores = self.detection.compute() | self.vehicle_iou.compute()
        scores["active_centres"] = self.active_centres.compute().item()
        self.scores = scores
        for name in ("mean_ap", "nd_score", "vehicle_iou", "vehicle_iou_all", "active_centres"):
            self.log(f"val/{name}", float(scores[name]), rank_zero_only=True)
        if self.trainer.is_global_zero:
            report = build_report(
                scores,
                split=split.name,
                synthetic=split.synthetic,
                split_samples=len(split.keyframes),
                boxes=len(submission.boxes),
                notes=self.notes(),
            )
            write_report(self.output_dir, report)
            share = 100 * scores["active_centres"]
            self.print(f"\n{format_report(report)}\nObjects whose centre cell was active: {share:.1f}%")

    def _report_unscored(self, samples: int) -> None:
        (self.output_dir / "metrics.json").unlink(missing_ok=True)  # It was of the submission just replaced.
        self.print("The test split has no public annotations, so there is nothing to score.")
        for note in [*self.split.notes, *subset_notes(samples, len(self.split.keyframes), self.split.name)]:
            self.print(f"Note: {note}")


class TunedEvaluation(CameraEvaluation):
    """The same pass in the tuned mode. Its report says how the scores moved from `plain`'s."""

    def __init__(self, plain: CameraEvaluation, output_dir: Path) -> None:
        super().__init__(plain.model, static_ops(plain.ops), plain.split, output_dir)
        self.graph, self.plain_scores = FrameGraph(plain.model, plain.ops), plain.scores

    def forward(self, images: Tensor, image_from_ego: Tensor) -> Prediction:
        return self.graph(images, image_from_ego)

    def notes(self) -> list[str]:
        changes = [
            f"{name} {self.scores[key] - self.plain_scores[key]:+.4f}"
            for name, key in (("mAP", "mean_ap"), ("NDS", "nd_score"), ("vehicle IoU", "vehicle_iou"))
        ]
        return [*super().notes(), f"The tuned mode changes the plain scores by: {', '.join(changes)}."]


class CameraTraining(CameraEvaluation):
    """Adds the losses and the optimizer, and puts the run's `config` into every checkpoint."""

    writes_submission = False

    def __init__(
        self,
        model: CameraDetector,
        ops: Ops,
        split: Split,
        output_dir: Path,
        optimizer: OptimizerSettings,
        config: dict[str, Any],
    ) -> None:
        super().__init__(model, ops, split, output_dir)
        self.optimizer_settings, self.config = optimizer, config

    def training_step(self, batch: CameraBatch) -> dict[str, Tensor]:
        losses = self.model.losses(batch, self.ops)
        total = torch.stack(losses).sum()
        terms = {f"loss/{name}": loss.detach() for name, loss in losses._asdict().items()}
        self.log("loss", total, prog_bar=True, batch_size=len(batch.samples))
        self.log_dict(terms, batch_size=len(batch.samples))
        return {**terms, "loss": total}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        steps = int(self.trainer.estimated_stepping_batches)
        # Only steps end the run, because Lightning counts an epoch that was cut short as a whole one.
        self.trainer.fit_loop.max_epochs, self.trainer.fit_loop.epoch_loop.max_steps = -1, steps
        optimizer, schedule = build_optimizer(self.model, self.optimizer_settings, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(stamp(self.config, self.model))
