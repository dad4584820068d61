"""These callbacks keep a run's checkpoint when it goes wrong, time it, and draw its samples."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import TensorBoardLogger

from flashbev_det.checkpoints.files import first_not_finite
from flashbev_det.core.batch import Batch, map_tensors
from flashbev_det.core.errors import UserError
from flashbev_det.core.result import Result
from flashbev_det.data.loader import NuScenesData
from flashbev_det.viz.frames import predicted_scene
from flashbev_det.viz.picture import draw_scene

_REMEDY = "The last checkpoint is left as it was; a lower optimizer.lr may help."
_THRESHOLD = 0.2  # A picture shows the boxes that score at least this.


def data_of(trainer: Trainer) -> NuScenesData | None:
    """Give the trainer's data module, or None if it was given loaders or a data module of another kind."""
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, NuScenesData) else None


class StopOnDivergence(Callback):
    """This callback ends a run whose loss or weights are not finite, before a checkpoint gets them."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        fault = None
        if not outputs["loss"].isfinite():
            terms = {name: value for name, value in outputs.items() if name != "loss"}
            fault = f"{first_not_finite(terms) or 'loss'} is not finite at step {trainer.global_step}"
            if data := data_of(trainer):
                tokens = data.train.split.keyframes.token[batch.samples.tolist()]
                fault += f", on the samples {', '.join(tokens)}"
        _stop_together(trainer, fault)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Check the weights, since a gradient can overflow while its loss does not."""
        broken = first_not_finite(checkpoint["state_dict"])
        _stop_together(trainer, broken and f"{broken} is not finite at step {trainer.global_step}")


def _stop_together(trainer: Trainer, fault: str | None) -> None:
    """Every process stops, with the same message, if any has a `fault`."""
    if trainer.strategy.reduce_boolean_decision(fault is not None, all=False):
        faults = [fault] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(faults, fault)
        raise UserError(f"{next(filter(None, faults))}. {_REMEDY}")


class SaveOnSigterm(Callback):
    """This callback saves and ends the run after the current batch, whichever process got the signal."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.signalled = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))

    # Lightning puts in a handler that saves nothing as each loop begins, and ours again when it ends.
    on_train_start = on_validation_start = on_fit_start

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        if trainer.strategy.reduce_boolean_decision(self.signalled, all=False):
            trainer.save_checkpoint(self.path)
            path = trainer.strategy.broadcast(self.path)
            raise UserError(f"stopped by SIGTERM at step {trainer.global_step}; continue with resume={path}")

    on_validation_batch_end = on_train_batch_end


@contextmanager
def restoring_sigterm() -> Iterator[None]:
    """`SaveOnSigterm` leaves its handler in place, so that it covers the save after the last step too."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


class Speed(Callback):
    """This callback logs `speed/samples_per_second`, and `speed/data_wait` as a share of the time.

    It must follow `StopOnDivergence`, which waits for the device. Then the device is idle between batches.
    """

    def __init__(self) -> None:
        self._reset()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.mark = time.perf_counter()

    on_validation_end = on_train_start

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        self.waiting += self._lap()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Batch, batch_idx: int
    ) -> None:
        self.working += self._lap()
        self.samples += len(batch.samples) * trainer.world_size
        interval = trainer.log_every_n_steps * trainer.accumulate_grad_batches  # type: ignore[attr-defined]
        if interval and (trainer.fit_loop.total_batch_idx + 1) % interval == 0:
            rate, wait = self.take()
            for logger in trainer.loggers:
                logger.log_metrics(
                    {"speed/samples_per_second": rate, "speed/data_wait": wait}, trainer.global_step
                )
            trainer.progress_bar_metrics.update({"samples/s": rate, "data_wait": wait})

    def take(self) -> tuple[float, float]:
        """Give both figures for the time since the last call."""
        seconds = self.waiting + self.working
        figures = self.samples / seconds, self.waiting / seconds
        self._reset()
        return figures

    def _reset(self) -> None:
        self.samples = 0
        self.waiting = 0.0  # Seconds, as is the next.
        self.working = 0.0

    def _lap(self) -> float:
        previous = self.mark
        self.mark = time.perf_counter()
        return self.mark - previous


class LogSample(Callback):
    """This callback draws the split's first sample after each validation, to show the run's progress."""

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: object, batch: Batch, batch_idx: int, *_: object
    ) -> None:
        boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        if batch_idx or not trainer.is_global_zero or not boards:
            return
        model = pl_module.model
        dataset = pl_module.dataset
        sample = int(batch.samples[0])
        frame = map_tensors(lambda tensor: tensor[:1], batch.frame)
        with torch.compiler.set_stance("force_eager"), trainer.precision_plugin.forward_context():
            prediction = pl_module(frame)
            heat = model.heat_map(frame, pl_module.ops)
        result = Result.of(prediction, dataset.split.classes, model.grid, dataset.ego_from_grid(sample))
        threshold = None if prediction.detections is None else _THRESHOLD
        picture = draw_scene(predicted_scene(dataset, sample, result, heat, threshold))
        for board in boards:
            board.experiment.add_image(
                "val/sample", np.asarray(picture), trainer.global_step, dataformats="HWC"
            )
