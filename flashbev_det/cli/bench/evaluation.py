"""The evaluation loop's steady speed, and its wait for data, are measured on JPEGs of 1600 x 900."""

import io
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.utils.data import Subset

from flashbev_det.cli.bench.tables import table
from flashbev_det.core.errors import UserError
from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.synthetic.world import generate_world
from flashbev_det.data.tables.root import open_data
from flashbev_det.parts.build import build_model
from flashbev_det.settings.training import EvalTrainer, RunSettings
from flashbev_det.settings.verbs import Generate
from flashbev_det.training.module import BEVModule
from flashbev_det.training.trainer import build_trainer

_PRECISIONS = ("32-true", "bf16-mixed")
_QUEUED = 2  # The batches that a loader asks of each worker in advance.


@dataclass(frozen=True)
class Pace:
    samples_per_second: float
    data_wait: float  # The share of the time between batches, with their copies to the device.


@dataclass(frozen=True)
class EvaluationResult:
    setting: str
    runs: dict[str, Pace]  # By `trainer.precision`.


def run_evaluation(
    run: RunSettings, root: str | None, device: torch.device, batches: int
) -> EvaluationResult:
    """Evaluate the repeated samples of `root`, or else generated ones."""
    with tempfile.TemporaryDirectory() as scratch:
        if root is None:
            generate_world(Path(scratch), Generate(0, 1, 2, frames=1, image_width=1600, workers=0))
        run = replace(run, data=replace(run.data, root=root or scratch))
        runs = {precision: _pace(run, precision, device, batches, Path(scratch)) for precision in _PRECISIONS}
    images = "generated images" if root is None else "the dataset's images"
    setting = f"{images}, batches of {run.data.batch_size}, {run.data.num_workers} workers"
    return EvaluationResult(setting, runs)


def format_evaluation(evaluation: EvaluationResult) -> list[str]:
    rows = [
        [name, f"{run.samples_per_second:.1f}", f"{run.data_wait:.1%}"]
        for name, run in evaluation.runs.items()
    ]
    headers = "Precision", "Samples/s", "Data wait"
    return [f"Evaluating plain_r50: {evaluation.setting}.", table(rows, headers)]


class _Marks(Callback):
    """This marks each batch's start and end on the device's own clock, so that the host never waits."""

    def __init__(self) -> None:
        self.marks: list[Any] = []

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object
    ) -> None:
        if pl_module.device.type == "cuda":
            self.marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        else:
            self.marks.append(perf_counter())

    on_validation_batch_end = on_validation_batch_start

    def seconds(self, first: int, last: int) -> float:
        """Return the time between two marks."""
        start = self.marks[first]
        end = self.marks[last]
        if isinstance(end, float):
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000


def _pace(run: RunSettings, precision: str, device: torch.device, batches: int, scratch: Path) -> Pace:
    model = build_model(run.model, pretrained=False)
    try:
        data = NuScenesData(open_data(run.data), run.data, model.needs())
    except UserError as error:  # Its advice is of keys that bench does not have.
        raise UserError(f"root must be a dataset with a validation split. That says: {error}") from None
    # Workers deliver in rounds, so whole rounds are timed. Those that were queued during the first batch's
    # tuning are left out, and the split goes on after the last, so that the workers stay busy.
    workers = max(run.data.num_workers, 1)
    warm_up = (_QUEUED + 1) * workers
    timed = -(-batches // workers) * workers
    samples = (warm_up + timed + _QUEUED * workers) * run.data.batch_size
    loader = data.loader(Subset(data.val, [n % len(data.val) for n in range(samples)]), training=False)
    settings = EvalTrainer(
        accelerator=device.type,
        devices=1,
        precision=precision,
        limit_val_batches=warm_up + timed,
        enable_progress_bar=False,
    )
    marks = _Marks()
    trainer = build_trainer(settings, tf32=False, callbacks=[marks], logger=False, enable_checkpointing=False)
    with redirect_stdout(io.StringIO()):  # The scores of random weights are of no interest.
        trainer.validate(BEVModule(model, run.ops, data.val, scratch), loader, verbose=False)

    ends = range(2 * warm_up - 1, 2 * (warm_up + timed), 2)
    seconds = marks.seconds(ends[0], ends[-1])
    waiting = sum(marks.seconds(end, end + 1) for end in ends[:-1])
    return Pace(timed * run.data.batch_size / seconds, waiting / seconds)
