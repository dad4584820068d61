"""The speed and the memory of training are measured on JPEGs of 1600 x 900."""

import gc
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.utils.data import Subset

from flashbev_det.cli.bench.tables import table
from flashbev_det.core.errors import UserError
from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.synthetic.world import generate_world
from flashbev_det.data.tables.root import open_data
from flashbev_det.parts import BEVModel
from flashbev_det.parts.build import build_model
from flashbev_det.settings.ops import TENSORIZED, Ops
from flashbev_det.settings.training import RunSettings
from flashbev_det.settings.verbs import Generate
from flashbev_det.training.callbacks import Speed, StopOnDivergence
from flashbev_det.training.module import BEVModule
from flashbev_det.training.trainer import build_trainer

_WARM_UP = 3  # Optimizer steps of five batches each, by when a graph is captured.


@dataclass(frozen=True)
class Throughput:
    samples_per_second: float
    data_wait: float  # A share of the time.
    peak_gib: float
    start_seconds: float  # Of the warm-up, with any compilation.


@dataclass(frozen=True)
class TrainingResult:
    setting: str
    runs: dict[str, Throughput]


def run_training(run: RunSettings, root: str | None, batches: int) -> TrainingResult:
    """Train on the repeated samples of `root`, or else on generated ones."""
    with tempfile.TemporaryDirectory() as scratch:
        if root is None:
            generate_world(Path(scratch), Generate(0, 7, 1, frames=1, image_width=1600, workers=0))
        run = replace(run, data=replace(run.data, root=root or scratch))
        modes = {
            "": replace(run, cuda_graph=False),
            ", graph": replace(run, cuda_graph=True),
            ", compiled": replace(run, compile=True),
        }
        runs = {
            name + mode: _throughput(replace(settings, ops=ops), batches, Path(scratch))
            for mode, settings in modes.items()
            for name, ops in (("tensorized", TENSORIZED), ("fused", Ops()))
        }
    images = "generated images" if root is None else "the dataset's images"
    setting = f"{images}, batches of {run.data.batch_size}, {run.data.num_workers} workers"
    return TrainingResult(setting, runs)


def format_training(training: TrainingResult) -> list[str]:
    rows = [
        [
            name,
            f"{run.samples_per_second:.1f}",
            f"{run.data_wait:.1%}",
            f"{run.peak_gib:.1f}",
            f"{run.start_seconds:.0f}",
        ]
        for name, run in training.runs.items()
    ]
    headers = "Ops", "Samples/s", "Data wait", "Peak GiB", "Warm-up s"
    return [f"Training plain_r101: {training.setting}.", table(rows, headers)]


class _AfterWarmUp(Callback):
    def __init__(self, speed: Speed) -> None:
        self.speed = speed
        self.began = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object
    ) -> None:
        if trainer.fit_loop.total_batch_idx + 1 == _WARM_UP * trainer.accumulate_grad_batches:
            self.seconds = time.perf_counter() - self.began
            self.speed.take()
            torch.cuda.reset_peak_memory_stats()


def _throughput(run: RunSettings, batches: int, scratch: Path) -> Throughput:
    model, data = _model_and_data(run)
    accumulated = run.trainer.accumulate_grad_batches
    samples = len(data.train)
    steps = _WARM_UP + -(-batches // accumulated)
    # Twice as long as the run, so that the workers are as busy at its end as in a real epoch.
    epoch = Subset(
        data.train, [n % samples for n in range(2 * steps * accumulated * data.settings.batch_size)]
    )
    quiet = replace(
        run.trainer, max_steps=steps, limit_val_batches=0, log_every_n_steps=0, enable_progress_bar=False
    )
    speed = Speed()
    warm_up = _AfterWarmUp(speed)
    callbacks = [StopOnDivergence(), speed, warm_up]
    trainer = build_trainer(
        quiet, tf32=run.tf32, callbacks=callbacks, logger=False, enable_checkpointing=False
    )
    trainer.fit(BEVModule(model, run.ops, data.val, scratch, run), data.loader(epoch, training=True))
    return Throughput(*speed.take(), torch.cuda.max_memory_allocated() / 2**30, warm_up.seconds)


def _model_and_data(run: RunSettings) -> tuple[BEVModel, NuScenesData]:
    gc.collect()  # The previous run's tensors.
    model = build_model(run.model, pretrained=False)
    try:
        return model, NuScenesData(open_data(run.data), run.data, model.needs(), seed=0)
    except UserError as error:  # Its advice is of keys that bench does not have.
        raise UserError(
            f"root must be a dataset that flashbev train takes as it is. That says: {error}"
        ) from None
