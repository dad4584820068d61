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
from flashbev_det.core.batch import map_tensors
from flashbev_det.core.errors import UserError
from flashbev_det.core.result import Result
from flashbev_det.viz.frames import predicted_scene
from flashbev_det.viz.picture import draw_scene

_REMEDY = "The last checkpoint is left as it was; a lower optimizer.lr may help."


class StopOnDivergence(Callback):
    """Lightning runs its checkpoint callback after this one."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        fault = None
        if not outputs["loss"].isfinite():
            tokens = trainer.datamodule.train.split.keyframes.token[batch.samples.tolist()]  # type: ignore[attr-defined]
            terms = {name: value for name, value in outputs.items() if name != "loss"}
            fault = (
                f"{first_not_finite(terms) or 'loss'} is not finite at step {trainer.global_step}, "
                f"on the samples {', '.join(tokens)}."
            )
        _stop_together(trainer, fault)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A gradient can overflow while its loss does not."""
        broken = first_not_finite(checkpoint["state_dict"])
        _stop_together(trainer, broken and f"{broken} is not finite at step {trainer.global_step}.")


def _stop_together(trainer: Trainer, fault: str | None) -> None:
    """Every process stops, with the same message, if any has a `fault`."""
    if trainer.strategy.reduce_boolean_decision(fault is not None, all=False):
        faults = [fault] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(faults, fault)
        raise UserError(f"{next(filter(None, faults))} {_REMEDY}")


class SaveOnSigterm(Callback):
    """Ends the run after the current batch, in every process, whichever of them got the signal."""

    def __init__(self, path: Path) -> None:
        self.path, self.signalled = path, False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))

    # Lightning puts in a handler that saves nothing as each loop begins, and ours again when it ends.
    on_train_start = on_validation_start = on_fit_start

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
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
    """Logs `speed/samples_per_second` and `speed/data_wait`, a share of the time, over each logging interval.

    It must follow `StopOnDivergence`, which waits for the device. Then the device is idle between batches.
    """

    def __init__(self) -> None:
        self.samples, self.waiting, self.working = 0, 0.0, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.mark = time.perf_counter()

    on_validation_end = on_train_start

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.waiting += self._lap()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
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
        """Both figures since the last call."""
        seconds = self.waiting + self.working
        figures = self.samples / seconds, self.waiting / seconds
        self.samples, self.waiting, self.working = 0, 0.0, 0.0
        return figures

    def _lap(self) -> float:
        previous, self.mark = self.mark, time.perf_counter()
        return self.mark - previous


_THRESHOLD = 0.2


class LogSample(Callback):
    """Always of the split's first sample, so that the pictures show the run's progress."""

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        if batch_idx or not trainer.is_global_zero or not boards:
            return
        model, dataset, sample = pl_module.model, pl_module.dataset, int(batch.samples[0])
        frame = map_tensors(lambda tensor: tensor[:1], batch.frame)
        with torch.compiler.set_stance("force_eager"), trainer.precision_plugin.forward_context():
            prediction, heat = pl_module(frame), model.heat_map(frame, pl_module.ops)
        result = Result.of(prediction, dataset.split.classes, model.grid, dataset.ego_from_grid(sample))
        threshold = None if prediction.detections is None else _THRESHOLD
        picture = draw_scene(predicted_scene(dataset, sample, result, heat, threshold))
        for board in boards:
            board.experiment.add_image(
                "val/sample", np.asarray(picture), trainer.global_step, dataformats="HWC"
            )
