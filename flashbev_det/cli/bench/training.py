"""Training `plain_r101` from JPEGs of 1600 x 900: speed, memory, and the largest batch."""

import gc
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.utils.data import Subset

from flashbev_det.core.batch import map_tensors
from flashbev_det.core.errors import UserError
from flashbev_det.data.dataset import collate
from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.synthetic.world import generate_world
from flashbev_det.data.tables.root import open_data
from flashbev_det.models.ops import TENSORIZED, Ops
from flashbev_det.parts.build import build_model
from flashbev_det.settings.training import RunSettings
from flashbev_det.settings.verbs import Generate
from flashbev_det.training.callbacks import Speed, StopOnDivergence
from flashbev_det.training.module import BEVModule
from flashbev_det.training.trainer import build_trainer

_WARM_UP = 2  # Optimizer steps, of several batches each.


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
    largest_batch: dict[str, int]  # Eager.


def run_training(run: RunSettings, root: str | None, batches: int) -> TrainingResult:
    """Without a `root`, images are generated. Samples are repeated."""
    with tempfile.TemporaryDirectory() as scratch:
        if root is None:
            generate_world(Path(scratch), Generate(0, 7, 1, frames=1, image_width=1600, workers=0))
        run = replace(run, data=replace(run.data, root=root or scratch))
        variants = {
            "tensorized": (TENSORIZED, False),
            "fused": (Ops(), False),
            "tensorized, compiled": (TENSORIZED, True),
            "fused, compiled": (Ops(), True),
        }
        runs = {
            name: _throughput(replace(run, ops=ops, compile=compiled), batches, Path(scratch))
            for name, (ops, compiled) in variants.items()
        }
        largest = {name: _largest_batch(run, variants[name][0]) for name in ("tensorized", "fused")}
    images = "generated images" if root is None else "the dataset's images"
    setting = f"{images}, batches of {run.data.batch_size}, {run.data.num_workers} workers"
    return TrainingResult(setting, runs, largest)


class _AfterWarmUp(Callback):
    def __init__(self, speed: Speed) -> None:
        self.speed, self.began = speed, time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if trainer.fit_loop.total_batch_idx + 1 == _WARM_UP * trainer.accumulate_grad_batches:
            self.seconds = time.perf_counter() - self.began
            self.speed.take()
            torch.cuda.reset_peak_memory_stats()


def _throughput(run: RunSettings, batches: int, scratch: Path) -> Throughput:
    model, data = _model_and_data(run)
    accumulated, samples = run.trainer.accumulate_grad_batches, len(data.train)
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


def _largest_batch(run: RunSettings, ops: Ops) -> int:
    """The largest that gets through a step beside the optimizer's state, searched from an estimate."""
    model, data = _model_and_data(run)
    optimizer, sample = torch.optim.AdamW(model.cuda().parameters()), data.train[0]

    def peak(size: int) -> int | None:
        batch = map_tensors(torch.Tensor.cuda, collate([sample] * size))
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            with torch.autocast("cuda", torch.bfloat16):
                losses = model.losses(batch, ops)
            torch.stack(list(losses.values())).sum().backward()
            optimizer.step()
        except torch.OutOfMemoryError:
            return None
        return torch.cuda.max_memory_allocated()

    _, small, large = peak(1), peak(1), peak(2)
    if small is None or large is None:
        return int(small is not None)
    size = 1 + (torch.cuda.mem_get_info()[1] - small) // (large - small)
    if peak(size) is None:
        return next(smaller for smaller in range(size - 1, 0, -1) if peak(smaller))
    while peak(size + 1):
        size += 1
    return size


def _model_and_data(run: RunSettings) -> tuple[Any, NuScenesData]:
    gc.collect()  # The previous run's tensors.
    model = build_model(run.model, pretrained=False)
    try:
        return model, NuScenesData(open_data(run.data), run.data, model.needs(), seed=0)
    except UserError as error:  # Its advice is of keys that bench does not have.
        raise UserError(
            f"root must be a dataset that flashbev train takes as it is. That says: {error}"
        ) from None
