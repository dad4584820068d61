"""AdamW on a one-cycle schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LRScheduler

from flashbev_det.errors import require

_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda share: share,
    "cosine": lambda share: (1 - math.cos(math.pi * share)) / 2,
}


@dataclass
class OptimizerSettings:
    """configs/train.yaml describes each key. A default is what checkpoints without that key mean."""

    lr: float
    weight_decay: float
    warmup: float
    start: float = 0.04
    end: float = 0.0
    rise: str = "linear"
    fall: str = "cosine"
    beta1: list[float] = field(default_factory=lambda: [0.9, 0.9])
    beta2: float = 0.99

    def __post_init__(self) -> None:
        require(0 < self.lr < math.inf, f"optimizer.lr must be positive, not {self.lr}")
        require(self.weight_decay >= 0, f"optimizer.weight_decay must be at least 0, not {self.weight_decay}")
        require(0 < self.warmup < 1, f"optimizer.warmup must be between 0 and 1, not {self.warmup}")
        require(0 <= self.start <= 1 and 0 <= self.end <= 1, "optimizer.start and end must be from 0 to 1")
        require({self.rise, self.fall} <= set(_CURVES), "optimizer.rise and fall must be linear or cosine")
        require(
            len(self.beta1) == 2 and all(0 <= beta < 1 for beta in (*self.beta1, self.beta2)),
            "optimizer.beta1 must be two numbers and beta2 one, each from 0 to below 1",
        )


def build_optimizer(model: nn.Module, settings: OptimizerSettings, steps: int) -> tuple[AdamW, LRScheduler]:
    optimizer = AdamW(model.parameters(), settings.lr, weight_decay=settings.weight_decay, foreach=True)
    return optimizer, _OneCycle(optimizer, settings, steps)


class _OneCycle(LRScheduler):
    """Stores only its step. OneCycleLR also stores its length, and fails if a resumed run is made longer."""

    def __init__(self, optimizer: AdamW, settings: OptimizerSettings, steps: int) -> None:
        self.settings, self.steps = settings, max(steps, 1)
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        """Also sets the betas, as OneCycleLR does."""
        settings, progress = self.settings, min(self.last_epoch / self.steps, 1)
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
