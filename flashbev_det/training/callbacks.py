"""These callbacks keep a run's checkpoint when it goes wrong, tune its convolutions, and draw its samples."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import TensorBoardLogger
from torch import Tensor

from flashbev_det.checkpoints.files import first_not_finite
from flashbev_det.core.batch import Batch, Tensors, map_tensors
from flashbev_det.core.errors import UserError
from flashbev_det.data.loader import NuScenesData
from flashbev_det.parts.runner import result_of
from flashbev_det.training.flags import Flag
from flashbev_det.viz.frames import predicted_scene
from flashbev_det.viz.picture import draw_scene

_REMEDY = "The last checkpoint is left as it was; a lower optimizer.lr may help."
_THRESHOLD = 0.2  # A picture shows the boxes that score at least this.
_LONG_RUN = 10_000  # Steps.


def data_of(trainer: Trainer) -> NuScenesData | None:
    """Give the trainer's data module, or None if it was given loaders or a data module of another kind."""
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, NuScenesData) else None


def _vote(value: Tensor, trainer: Trainer) -> Flag:
    """Find out whether `value` is true in any process."""
    return Flag(value.device).send(trainer.strategy.reduce(value.int(), reduce_op="sum") > 0)


def _reads_late(trainer: Trainer) -> bool:
    """A GPU's vote is read one batch late, so that the device always has a step to work on."""
    return trainer.strategy.root_device.type == "cuda"


class _Outcome(NamedTuple):
    step: int
    losses: Tensors
    samples: Tensor
    total: Tensor  # The loss, on its way to the host.
    has_diverged: Flag


class StopOnDivergence(Callback):
    """This callback ends a run whose loss or weights are not finite, before a checkpoint gets them.

    It also shows the loss in the progress bar, for which Lightning would wait for the device.
    """

    def __init__(self) -> None:
        self.unread: _Outcome | None = None

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        self._read(trainer)
        loss = outputs["loss"]
        total = loss.to("cpu", non_blocking=loss.is_cuda)
        vote = _vote(~loss.isfinite(), trainer)
        self.unread = _Outcome(trainer.global_step, outputs, batch.samples, total, vote)
        if not _reads_late(trainer):
            self._read(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._read(trainer)

    on_train_end = on_validation_start

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Check the weights too, since a gradient can overflow while its loss does not."""
        self._read(trainer)
        broken = first_not_finite(checkpoint["state_dict"])
        if trainer.strategy.reduce_boolean_decision(broken is not None, all=False):
            _stop_together(trainer, broken and f"{broken} is not finite at step {trainer.global_step}")

    def _read(self, trainer: Trainer) -> None:
        outcome = self.unread
        self.unread = None
        if outcome is None:
            return
        if outcome.has_diverged:
            _stop_together(trainer, None if outcome.total.isfinite() else _describe(outcome, trainer))
        trainer.progress_bar_metrics["loss"] = outcome.total.item()


def _describe(outcome: _Outcome, trainer: Trainer) -> str:
    terms = {name: value for name, value in outcome.losses.items() if name != "loss"}
    fault = f"{first_not_finite(terms) or 'loss'} is not finite at step {outcome.step}"
    if data := data_of(trainer):
        fault += f", on the samples {', '.join(data.train.split.keyframes.token[outcome.samples.tolist()])}"
    return fault


def _stop_together(trainer: Trainer, fault: str | None) -> None:
    """Every process stops, with the message of the first one that has a `fault`."""
    faults = [fault] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(faults, fault)
    raise UserError(f"{next(filter(None, faults))}. {_REMEDY}")


class SaveOnSigterm(Callback):
    """This callback saves and ends the run after the current batch, whichever process got the signal."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.signalled = False
        self.unread: Flag | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))

    # Lightning puts in a handler that saves nothing as each loop begins, and ours again when it ends.
    on_train_start = on_validation_start = on_fit_start

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        if self._is_signalled(trainer):
            trainer.save_checkpoint(self.path)
            path = trainer.strategy.broadcast(self.path)
            raise UserError(f"stopped by SIGTERM at step {trainer.global_step}; continue with resume={path}")

    on_validation_batch_end = on_train_batch_end

    def _is_signalled(self, trainer: Trainer) -> bool:
        if trainer.world_size == 1:
            return self.signalled
        earlier = self.unread
        self.unread = _vote(torch.full((), self.signalled, device=trainer.strategy.root_device), trainer)
        return bool(earlier if _reads_late(trainer) else self.unread)


@contextmanager
def restoring_sigterm() -> Iterator[None]:
    """`SaveOnSigterm` leaves its handler in place, so that it covers the save after the last step too."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


class TuneConvolutions(Callback):
    """In a long run, cuDNN first times its algorithms. That takes some 15 s, and saves 5% of each step."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_long = trainer.max_steps >= _LONG_RUN
        torch.backends.cudnn.benchmark = is_long and not torch.are_deterministic_algorithms_enabled()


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
        result = result_of(model, prediction, dataset.split.classes, dataset.ego_from_grid(sample))
        threshold = None if prediction.detections is None else _THRESHOLD
        picture = draw_scene(predicted_scene(dataset, sample, result, heat, threshold, model.tasks.values()))
        for board in boards:
            board.experiment.add_image(
                "val/sample", np.asarray(picture), trainer.global_step, dataformats="HWC"
            )
