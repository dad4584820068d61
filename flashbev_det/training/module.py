"""The Lightning module trains a model, and scores it from what its tasks measure of each sample."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from flashbev_det.checkpoints.files import stamp
from flashbev_det.core.batch import Batch, Frame, Prediction, Tensors, as_array, map_tensors
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing_together, writing
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.loader import Remembering
from flashbev_det.evaluation.detection.protocol import iou_thresholds, protocol_for
from flashbev_det.evaluation.detection.report import (
    SCORES,
    all_scores,
    build_report,
    format_report,
    headlines,
    write_report,
)
from flashbev_det.models.layers import synchronise
from flashbev_det.models.tensor_cores import forget_tables
from flashbev_det.parts import BEVModel, BoxTask
from flashbev_det.parts.base import Report
from flashbev_det.parts.model import merged
from flashbev_det.parts.runner import Predict, Runner, describe_ops
from flashbev_det.settings.ops import Ops
from flashbev_det.settings.scoring import ScoringRules
from flashbev_det.settings.training import RunSettings
from flashbev_det.training.callbacks import StopOnDivergence, data_of
from flashbev_det.training.ema import Averaging
from flashbev_det.training.logs import add_to_hparams_tab, log_settings
from flashbev_det.training.optimizer import build_optimizer
from flashbev_det.training.resume import ExactResume
from flashbev_det.training.schedule import Schedule, plan_schedule
from flashbev_det.training.step import Step, WeightedLosses, regions, suits_graph
from flashbev_det.training.trainer import check_precision
from flashbev_det.viz.curves import write_curves

log = logging.getLogger(__name__)


class BEVModule(LightningModule):
    """The module scores a model on `dataset`, and with the settings of a `run` it also trains it.

    It puts those settings into every checkpoint, and brings the callbacks that they ask for to any trainer.
    Each pass writes `metrics.json` into `output_dir`, if there is one. Without a `run`, a pass also writes
    the submission file and the precision-recall curves.
    """

    def __init__(
        self,
        model: BEVModel,
        ops: Ops,
        dataset: FrameDataset,
        output_dir: Path | None,
        run: RunSettings | None = None,
        scoring: ScoringRules | None = None,
    ) -> None:
        super().__init__()
        self.is_scored = not (dataset.split.is_unlabelled and dataset.needs.annotations)
        require(
            self.is_scored or model.box_head is not None,
            "the split has no annotations, and this model gives no boxes to submit",
        )
        self.model = model
        self.ops = ops
        self.dataset = dataset
        self.output_dir = output_dir
        self.run = run
        self.guards: list[Callback] = []  # The callbacks that the last fit brought.
        self.metrics = Scores(model, dataset, run.scoring if run else scoring)
        self.scores: Report = {}  # Those of the last pass.
        self.validated_step: int | None = None
        self.loaded_step: int | None = None  # That of the checkpoint which a trainer has loaded.
        self.runner: Predict = Runner(model, ops)
        self.variant: str | None = None  # The name of the runner, if it is not the plain one.
        self.notes: list[str] = []  # What every report says of the runner.
        self.seen: int | None = None  # The samples that the loaded checkpoint's run has had.
        self.schedule: Schedule | None = None  # That of the last fit.
        self.step: Step | None = None  # It lasts as long as a fit.

    def switch_runner(self, runner: Predict, name: str, output_dir: Path) -> None:
        """Let the next pass use `runner`, and report by its `name` how it moves the last pass's scores."""
        self.runner = runner
        self.variant = name
        self.output_dir = output_dir

    def forward(self, frame: Frame) -> Prediction:
        return self.runner(frame)

    def on_fit_start(self) -> None:
        log_settings(self.trainer.loggers, self.run)

    def configure_callbacks(self) -> list[Callback]:
        """Put the run's own callbacks in front of the trainer's, since they must precede any that saves."""
        trainer: Any = self.trainer  # Its `callbacks` are public, but not declared.
        if self.run and trainer.state.fn == "fit":
            self.guards = [Averaging(self.run.ema), StopOnDivergence()]
            if data := data_of(trainer):
                self.guards.append(ExactResume(self.run.seed, data, self.model))
        # The trainer may have run another module, or an earlier fit of this one.
        own = Averaging | StopOnDivergence | ExactResume
        trainer.callbacks = [*self.guards, *(each for each in trainer.callbacks if not isinstance(each, own))]
        return []

    def setup(self, stage: str) -> None:
        check_precision(self.trainer)
        self.seen = None  # Any checkpoint is loaded after this.
        data = data_of(self.trainer)
        require(
            data is None or data.val is self.dataset,
            "this module was built for other data: call build_module with the data that the Trainer gets",
        )
        if data:
            data.backend = self.ops.backend("layers")
        require(
            data or self.trainer.world_size == 1,
            "only the data module shares samples among processes: give the Trainer that, not its loaders",
        )
        if stage == "fit" and self.run and self.run.compile:
            require(
                not self._is_synchronised(),
                "compile=true has no effect with trainer.sync_batchnorm=true: set either to false",
            )
        if stage == "fit" and not self.model.training:  # Lightning would train it in evaluation mode.
            self.model.train()
        if self.trainer.is_global_zero and not self.global_step:
            device = self.trainer.strategy.root_device
            log.info("Ops on %s: %s", device.type, describe_ops(self.ops, device))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        run = self.run
        assert run is not None
        schedule = plan_schedule(self.trainer, run.data.batch_size, run.trainer.max_samples, self.seen)
        self.schedule = schedule
        if schedule.steps and self.trainer.is_global_zero:
            rate = run.optimizer.peak_rate(schedule.samples_per_step)
            steps = f"{schedule.steps:,} steps of {schedule.samples_per_step:,}"
            log.info("The schedule has %s samples, and a peak learning rate of %.2g.", steps, rate)
        optimizer, rates = build_optimizer(self.model, run.optimizer, schedule)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rates, "interval": "step"}}

    def on_train_start(self) -> None:
        run = self.run
        assert run is not None
        is_synchronised = self._is_synchronised()
        if is_synchronised:
            synchronise(self.model)
        is_static = self.device.type == "cuda" and not is_synchronised
        if is_static and run.compile:
            for region in regions(self.model):
                region.compile(dynamic=False)
        captures = is_static and run.cuda_graph and not run.compile and suits_graph(self.trainer)
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self.step = Step(WeightedLosses(self.model, self.ops, run.loss_weights or {}), captures, scaler)

    def _is_synchronised(self) -> bool:
        """Tell whether the batch norms take their statistics over several processes."""
        return bool(self.run and self.run.trainer.sync_batchnorm) and self.trainer.world_size > 1

    def training_step(self, batch: Batch) -> dict[str, Tensor]:
        assert self.step is not None
        total, losses, _ = self.step(batch)
        terms = {f"loss/{name}": loss for name, loss in losses.items()}
        self.log_dict({"loss": total.detach(), **terms}, batch_size=len(batch.samples))
        return {**terms, "loss": total}

    def on_train_end(self) -> None:
        self.step = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        assert self.run is not None
        if "callbacks" not in checkpoint:  # Lightning calls none when it saves the weights only.
            for guard in self.guards:
                guard.on_save_checkpoint(self.trainer, self, checkpoint)
        checkpoint.update(stamp(self.run, self.model))
        if self.schedule:
            checkpoint["samples_seen"] = self.schedule.samples_after(self.global_step)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.loaded_step = checkpoint.get("global_step")
        self.seen = checkpoint.get("samples_seen")

    def on_validation_start(self) -> None:
        """Give every process the first one's norm statistics, since those are what checkpoints get."""
        self.remembering = Remembering(self)
        if self.step:
            self.step.release()
        if self.trainer.world_size > 1:
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, src=0)

    def validation_step(self, batch: Batch) -> None:
        with torch.compiler.set_stance("default" if self.variant else "force_eager"):
            self.metrics.update(batch, self.remembering(batch.frame))

    def on_validation_epoch_end(self) -> None:
        del self.remembering  # Training needs its memory.
        forget_tables()
        writes_all = self.trainer.is_global_zero and self.run is None
        scores = self.metrics.compute(self.output_dir if writes_all else None)
        if not self.trainer.sanity_checking:
            self._report(scores)
            self.validated_step = self.global_step

    def _report(self, scores: Report) -> None:
        split = self.dataset.split
        notes = []
        if not self.is_scored:
            scores = {"samples": scores["samples"]}
            notes = ["The split has no annotations to score against."]
        elif self.variant:
            plain = self.scores
            changes = [f"{name} {scores[key] - plain[key]:+.4f}" for key, name in headlines(scores).items()]
            notes = [f"{self.variant} changes the plain scores by: {', '.join(changes)}."]
        logged = {f"val/{name}": value for name, value in all_scores(scores).items()}
        self.log_dict(logged, rank_zero_only=True)
        if self.trainer.is_global_zero and not self.scores:
            add_to_hparams_tab(self.trainer.loggers, logged)
        self.scores = scores
        if self.trainer.is_global_zero:
            notes = [*split.notes, *self.notes, *notes]
            report = build_report(scores, split.name, split.synthetic, len(split.keyframes), notes)
            if self.output_dir:
                self._write(report, self.output_dir)
            self.print(f"\n{format_report(report)}")

    def _write(self, report: Report, output_dir: Path) -> None:
        with writing(output_dir):
            output_dir.mkdir(parents=True, exist_ok=True)
        with replacing_together(output_dir, SCORES) as folder:
            if self.is_scored:
                write_report(folder, report)
            if "precision" in report and self.run is None:
                write_curves(folder, report)


class Scores:
    """This keeps the tasks' measurements by sample, so one that a sampler repeats counts once."""

    def __init__(self, model: BEVModel, dataset: FrameDataset, scoring: ScoringRules | None = None) -> None:
        self.tasks = dict(model.tasks.items())
        self.dataset = dataset
        self.scoring = scoring or ScoringRules()
        for name in self.scoring.given():  # A mistake must show now, and not after the training.
            has_boxes = any(isinstance(task, BoxTask) for task in self.tasks.values())
            require(has_boxes, f"scoring.{name} has no effect on a model without boxes")
            protocol_for(dataset.split.classes.names, self.scoring)
            iou_thresholds(dataset.split.classes.names, self.scoring, dataset.split.imported)
        self.batches: list[tuple[Tensor, dict[str, Tensors]]] = []

    def update(self, batch: Batch, prediction: Prediction) -> None:
        measured = {name: task.measure(prediction, batch.targets[name]) for name, task in self.tasks.items()}
        for task, values in measured.items():
            for name, value in values.items():
                by_sample = value.shape[:1] == batch.samples.shape
                require(by_sample, f"the task {task} must measure {name} for each sample, as (B, ...)")
        # A tensor from a loader's worker holds a file descriptor for as long as it lives. A copy does not.
        self.batches.append(map_tensors(torch.Tensor.clone, (batch.samples, measured)))

    def compute(self, folder: Path | None = None) -> Report:
        """Score the batches since the last call, in every process. With a `folder`, tasks write files."""
        batches = tree_map_only(Tensor, as_array, self.batches)
        self.batches = []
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
