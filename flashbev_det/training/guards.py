"""Callbacks that keep a run's checkpoint when the run goes wrong or is stopped."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from flashbev_det.checkpoints.files import first_not_finite
from flashbev_det.errors import UserError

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
