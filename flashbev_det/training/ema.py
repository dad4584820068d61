"""A run may keep an exponential moving average (EMA) of its weights."""

from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from flashbev_det.core.batch import Tensors


class Averaging(Callback):
    """Validations use the average, and so does every reader of a checkpoint: it is stored as `state_dict`.

    The weights under training are stored beside it, for `resume=`. Without a `decay` it only loads those.
    Norm statistics are averaged too, and when a fit ends the model keeps the average. This callback must
    precede those that save or load.

    Lightning's own callback would copy the whole module with its dataset, and has no warm-up.
    """

    def __init__(self, decay: float | None) -> None:
        self.decay = decay
        self.step = 0
        self.spare: Tensors = {}  # The average, or if `is_swapped` the weights under training.
        self.own: list[torch.Tensor] = []  # The module's, in the same order.
        self.is_swapped = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.decay:
            own = _tensors(pl_module)
            self.spare = {name: each.clone().copy_(self.spare.get(name, each)) for name, each in own.items()}
            self.own = list(own.values())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object
    ) -> None:
        if self.decay and trainer.global_step > self.step:
            self.step = trainer.global_step
            # Without this warm-up, the average of a short run would consist mostly of its first weights.
            decay = min(self.decay, (1 + self.step) / (10 + self.step))
            torch._foreach_lerp_(list(self.spare.values()), self.own, 1 - decay)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._swap(pl_module)

    on_validation_end = on_validation_start

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap(pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.decay:
            state = checkpoint["state_dict"]
            own = {name: state[name] for name in self.spare}
            average, trained = (own, self.spare) if self.is_swapped else (self.spare, own)
            state.update(average)
            if "optimizer_states" in checkpoint:
                checkpoint["trained_weights"] = trained

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit":  # A validation is of the stored average.
            return
        self.step = checkpoint["global_step"]
        self.spare = checkpoint["state_dict"] if self.decay else {}
        pl_module.load_state_dict(checkpoint.get("trained_weights", {}), strict=False)

    def _swap(self, module: LightningModule) -> None:
        if self.decay:
            self.is_swapped = not self.is_swapped
            for name, own in _tensors(module).items():
                held = own.clone()
                own.copy_(self.spare[name])
                self.spare[name].copy_(held)


def _tensors(module: LightningModule) -> Tensors:
    """List the tensors that are averaged, which leaves out counters. They share the module's memory."""
    return {name: each for name, each in module.state_dict().items() if each.is_floating_point()}
