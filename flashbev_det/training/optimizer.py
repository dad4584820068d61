"""AdamW on a one-cycle schedule."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LRScheduler

from flashbev_det.settings.training import OptimizerSettings

_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda share: share,
    "cosine": lambda share: (1 - math.cos(math.pi * share)) / 2,
}


def build_optimizer(
    model: nn.Module, settings: OptimizerSettings, steps: int, lead: int = 0
) -> tuple[AdamW, LRScheduler]:
    """The schedule has `steps`, and is `lead` steps ahead of the optimizer."""
    optimizer = AdamW(model.parameters(), settings.lr, weight_decay=settings.weight_decay, foreach=True)
    return optimizer, _OneCycle(optimizer, settings, steps, lead)


class _OneCycle(LRScheduler):
    """Stores only its step. OneCycleLR also stores its length, and fails if a resumed run is made longer."""

    def __init__(self, optimizer: AdamW, settings: OptimizerSettings, steps: int, lead: int) -> None:
        self.settings, self.steps, self.lead = settings, max(steps, 1), lead
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        """Also sets the betas, as OneCycleLR does."""
        settings, progress = self.settings, min((self.last_epoch + self.lead) / self.steps, 1)
        if progress < settings.warmup:
            low, height = settings.start, _CURVES[settings.rise](progress / settings.warmup)
        else:
            low, height = settings.end, _CURVES[settings.fall]((1 - progress) / (1 - settings.warmup))
        [group], (outer, inner) = self.optimizer.param_groups, settings.beta1
        group["betas"] = outer + (inner - outer) * height, settings.beta2
        return [settings.lr * (low + (1 - low) * height)]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The optimizer's stored rate belongs to the old length: at a run's end it is 0."""
        self.last_epoch = state_dict["last_epoch"]
        [self.optimizer.param_groups[0]["lr"]] = self.get_lr()
