"""The nuScenes recipes are trained as `flashbev train` trains them, on JPEGs of 1600 x 900."""

import gc
import math
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from tqdm import tqdm

from flashbev_det.cli.bench.tables import table
from flashbev_det.cli.experiment import experiment
from flashbev_det.core.errors import UserError, require
from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.synthetic.world import generate_world
from flashbev_det.data.tables.root import open_data
from flashbev_det.parts.build import build_model
from flashbev_det.settings.training import RunSettings
from flashbev_det.settings.verbs import Generate
from flashbev_det.training.callbacks import StopOnDivergence
from flashbev_det.training.module import BEVModule
from flashbev_det.training.speed import Speed
from flashbev_det.training.trainer import build_trainer

RECIPES = (
    "flashbev_r50",
    "flashbev_r50 ops=tensorized cuda_graph=false data.gpu_decode=false",
    "flashbev_r50_temporal",
    "flashbev_r101",
    "flashbev_radar",
    "flashbev_fusion",
    "flashbev_map",
    "flashbev_occupancy",
    "plain_r50",
    "plain_r101",
    "voxelnext",
    "flashbev_paper",
    "simplebev",
    "simplebev_radar",
    "simplebev_radar_binary",
    "simplebev_lidar",
)

_WORLD = Generate(0, 4, 1, 8, 1600, workers=0, sweeps=9, radar_sweeps=6, roads="town", occupancy=True)
_EPOCH = 28_130  # The samples of nuScenes' training split.
_BALANCED_EPOCH = 123_580  # The same with data.balance=true.
_WARM_UP = 30  # Batches. By then the step is captured, and the workers' head start is used up.


@dataclass(frozen=True)
class Throughput:
    samples_per_second: float
    hours: float  # Projected for the whole schedule on nuScenes, without validations.
    data_wait: float  # A share of the time.
    peak_gib: float  # Reserved, since a graph's memory counts as free.
    start_seconds: float  # Of the warm-up, with any compilation.


@dataclass(frozen=True)
class TrainingResult:
    setting: str
    runs: dict[str, Throughput]
    failures: dict[str, str]  # The reason, for each recipe that the dataset or the GPU does not suit.


def read_recipes(names: Sequence[str] | None) -> dict[str, RunSettings]:
    """Give the settings of each experiment's name and its keys, as `flashbev train` would take them."""
    recipes = {}
    for name in names or RECIPES:
        require(
            name.split() and "data.root" not in name,
            f"recipes: {name!r} must name an experiment, and no dataset",
        )
        recipes[name] = experiment(*name.split()).stored()
    return recipes


def run_training(recipes: Mapping[str, RunSettings], root: str | None, batches: int) -> TrainingResult:
    """Train on the repeated samples of `root`, or else on generated ones."""
    with tempfile.TemporaryDirectory() as scratch:
        if root is None:
            generate_world(Path(scratch), _WORLD)
        runs = {}
        failures = {}
        for name, recipe in tqdm(recipes.items(), "training", leave=False, disable=None):
            run = replace(recipe, data=replace(recipe.data, root=root or scratch))
            try:
                runs[name] = _throughput(run, batches, Path(scratch))
            except (UserError, torch.OutOfMemoryError) as error:
                failures[name] = str(error).splitlines()[-1]  # A worker's traceback comes before that.
    # The reasons advise keys of flashbev train, which bench does not have.
    require(runs, f"no recipe could be timed. flashbev train would say: {next(iter(failures.values()), '')}")
    return TrainingResult("generated samples" if root is None else "the dataset's samples", runs, failures)


def format_training(training: TrainingResult) -> list[str]:
    rows = [
        [
            name,
            f"{run.samples_per_second:.1f}",
            f"{run.hours:.1f}",
            f"{run.data_wait:.1%}",
            f"{run.peak_gib:.1f}",
            f"{run.start_seconds:.0f}",
        ]
        for name, run in training.runs.items()
    ]
    headers = "Recipe", "Samples/s", "Hours", "Data wait", "Peak GiB", "Warm-up s"
    hours = "The hours are projected for each recipe's schedule on nuScenes, without validations."
    failures = [f"{name} was not timed: {reason}" for name, reason in training.failures.items()]
    return [f"Training on {training.setting}. {hours}", table(rows, headers), *failures]


def samples_on_nuscenes(run: RunSettings) -> float:
    """Count the samples of the run's whole schedule on one GPU."""
    trainer = run.trainer
    epoch = _BALANCED_EPOCH if run.data.balance else _EPOCH
    step = trainer.accumulate_grad_batches * run.data.batch_size
    lengths = (trainer.max_steps or 0) * step, (trainer.max_epochs or 0) * epoch
    return min((length for length in lengths if length > 0), default=trainer.max_samples or math.inf)


class _AfterWarmUp(Callback):
    def __init__(self, speed: Speed) -> None:
        self.speed = speed
        self.began = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object
    ) -> None:
        if trainer.fit_loop.total_batch_idx + 1 == _WARM_UP:
            self.seconds = time.perf_counter() - self.began
            self.speed.take()


def _throughput(run: RunSettings, batches: int, scratch: Path) -> Throughput:
    gc.collect()  # The previous run's tensors.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model = build_model(run.model, pretrained=False)
    data = NuScenesData(open_data(run.data), run.data, model.needs(), seed=0)
    accumulated = run.trainer.accumulate_grad_batches
    steps = -(-(_WARM_UP + batches) // accumulated)
    # An epoch twice as long as the run keeps the workers as busy at its end as a real one does.
    data.epochs.samples = np.resize(data.epochs.samples, 2 * steps * accumulated * run.data.batch_size)
    quiet = replace(
        run.trainer,
        max_steps=steps,
        max_samples=None,
        max_epochs=None,
        benchmark=True,  # As in a run of full length.
        limit_val_batches=0,
        log_every_n_steps=0,
        enable_progress_bar=False,
    )
    speed = Speed()
    warm_up = _AfterWarmUp(speed)
    callbacks = [StopOnDivergence(), speed, warm_up]
    trainer = build_trainer(
        quiet, tf32=run.tf32, callbacks=callbacks, logger=False, enable_checkpointing=False
    )
    trainer.fit(BEVModule(model, run.ops, data.val, scratch, replace(run, trainer=quiet)), data)
    rate, wait = speed.take()
    hours = samples_on_nuscenes(run) / rate / 3600
    return Throughput(rate, hours, wait, torch.cuda.max_memory_reserved() / 2**30, warm_up.seconds)
