"""The Lightning modules that evaluate a model."""

import logging
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from flashbev_det.data.datasets import SplitDataset
from flashbev_det.deploy.frame import FrameGraph, static_ops
from flashbev_det.geometry.batch import Prediction
from flashbev_det.metrics.report import HEADLINES, build_report, format_report, subset_notes, write_report
from flashbev_det.metrics.submission import write_submission
from flashbev_det.models import Model
from flashbev_det.models.ops import Ops
from flashbev_det.training.scores import Scores
from flashbev_det.viz.curves import write_curves

log = logging.getLogger(__name__)


class Evaluation(LightningModule):
    """One validation pass gives every metric, `metrics.json` and the submission file."""

    writes_submission = True

    def __init__(self, model: Model, ops: Ops, dataset: SplitDataset, output_dir: Path) -> None:
        super().__init__()
        self.model, self.ops, self.dataset, self.output_dir = model, ops, dataset, output_dir
        self.metrics = Scores(dataset)
        self.validated_step: int | None = None
        self.scores: dict[str, Any] = {}

    def setup(self, stage: str) -> None:
        if self.trainer.is_global_zero and not self.global_step:
            device = self.trainer.strategy.root_device
            log.info("Ops on %s: %s", device.type, self.ops.describe(device))

    def forward(self, *inputs: Tensor) -> Prediction:
        return self.model(*inputs, self.ops)

    def on_validation_start(self) -> None:
        """Each process has its own norm statistics. Scores must be of those that checkpoints get."""
        if self.trainer.world_size > 1:
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, src=0)

    def validation_step(self, batch: Any) -> None:
        self.metrics.update(batch, self(*batch.inputs))

    def on_validation_epoch_end(self) -> None:
        if not self.trainer.sanity_checking:
            self._report()
            self.validated_step = self.global_step
        self.metrics.reset()

    def notes(self) -> list[str]:
        return list(self.dataset.split.notes)

    def _report(self) -> None:
        split = self.dataset.split
        submission = self.metrics.detection.submission() if self.dataset.has_boxes else None
        if submission and self.trainer.is_global_zero and self.writes_submission:
            write_submission(
                self.output_dir / "results_nusc.json", submission, split.keyframes.token, split.classes
            )
        if submission and split.is_unlabelled:
            self._report_unscored(len(submission.samples))
            return
        self.scores = self.metrics.compute()
        for name in (*HEADLINES, "vehicle_iou_all", "active_centres"):
            if name in self.scores:
                self.log(f"val/{name}", float(self.scores[name]), rank_zero_only=True)
        if self.trainer.is_global_zero:
            report = build_report(
                self.scores,
                split=split.name,
                synthetic=split.synthetic,
                split_samples=len(split.keyframes),
                boxes=len(submission.boxes) if submission else None,
                notes=self.notes(),
            )
            write_report(self.output_dir, report)
            if submission and self.writes_submission:
                write_curves(self.output_dir, report)
            self.print(f"\n{format_report(report)}")

    def _report_unscored(self, samples: int) -> None:
        split = self.dataset.split
        if self.trainer.is_global_zero:  # Those scores were of the submission just replaced.
            (self.output_dir / "metrics.json").unlink(missing_ok=True)
        self.print("The split has no annotations, so there is nothing to score.")
        for note in [*split.notes, *subset_notes(samples, len(split.keyframes), split.name)]:
            self.print(f"Note: {note}")


class TunedEvaluation(Evaluation):
    """The same pass in the tuned mode. Its report says how the scores moved from `plain`'s."""

    def __init__(self, plain: Evaluation, output_dir: Path) -> None:
        super().__init__(plain.model, static_ops(plain.ops), plain.dataset, output_dir)
        self.graph, self.plain_scores = FrameGraph(plain.model, plain.ops), plain.scores

    def forward(self, *inputs: Tensor) -> Prediction:
        return self.graph(*inputs)

    def notes(self) -> list[str]:
        changes = [
            f"{name} {self.scores[key] - self.plain_scores[key]:+.4f}"
            for key, name in HEADLINES.items()
            if key in self.scores
        ]
        return [*super().notes(), f"The tuned mode changes the plain scores by: {', '.join(changes)}."]
