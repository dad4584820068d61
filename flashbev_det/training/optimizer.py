"""AdamW on a one-cycle schedule."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from flashbev_det.errors import require


@dataclass
class OptimizerSettings:
    """configs/train.yaml describes each key."""

    lr: float
    weight_decay: float
    warmup: float

    def __post_init__(self) -> None:
        require(0 < self.lr < math.inf, f"optimizer.lr must be positive, not {self.lr}")
        require(self.weight_decay >= 0, f"optimizer.weight_decay must be at least 0, not {self.weight_decay}")
        require(0 < self.warmup < 1, f"optimizer.warmup must be between 0 and 1, not {self.warmup}")


def build_optimizer(model: nn.Module, settings: OptimizerSettings, steps: int) -> tuple[AdamW, LambdaLR]:
    """The rate rises linearly from a 25th of its peak, then falls along half a cosine."""

    # OneCycleLR would store its length in the checkpoint, and fail if a resumed run is made longer.
    def factor(step: int) -> float:
        progress = min(step / max(steps, 1), 1)
        if progress < settings.warmup:
            return 0.04 + 0.96 * progress / settings.warmup
        return (1 + math.cos(math.pi * (progress - settings.warmup) / (1 - settings.warmup))) / 2

    optimizer = AdamW(
        model.parameters(), settings.lr, (0.9, 0.99), weight_decay=settings.weight_decay, foreach=True
    )
    return optimizer, _Schedule(optimizer, factor)


class _Schedule(LambdaLR):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The stored rate belongs to the old length: at a run's end it is 0."""
        super().load_state_dict(state_dict)
        for group, peak, factor in zip(
            self.optimizer.param_groups, self.base_lrs, self.lr_lambdas, strict=True
        ):
            group["lr"] = peak * factor(self.last_epoch)
