"""AdamW or Muon, on a one-cycle schedule."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LRScheduler

from flashbev_det.settings.training import OptimizerSettings
from flashbev_det.training.choosing import parts_called
from flashbev_det.training.muon import Muon

_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda share: share,
    "cosine": lambda share: (1 - math.cos(math.pi * share)) / 2,
}


def build_optimizer(
    model: nn.Module, settings: OptimizerSettings, steps: int, lead: int = 0
) -> tuple[AdamW, LRScheduler]:
    """The schedule has `steps`, and is `lead` steps ahead of the optimizer."""
    groups = _groups(model, settings.lr_factors or {})
    optimizer = {"adamw": AdamW, "muon": Muon}[settings.method](
        groups, settings.lr, weight_decay=settings.weight_decay, foreach=True
    )
    return optimizer, _OneCycle(optimizer, settings, steps, lead)


def _groups(model: nn.Module, factors: dict[str, float]) -> list[dict[str, Any]]:
    """A weight takes the factor of the innermost named part. Frozen weights keep their place."""
    if not factors:
        return [{"params": list(model.parameters())}]
    named = [(path, name) for name in factors for path in parts_called(model, name, "optimizer.lr_factors")]
    name_of = {
        weight: name
        for path, name in sorted(named, key=lambda pair: len(pair[0]))
        for weight in model.get_submodule(path).parameters()
    }
    members: dict[str, list[nn.Parameter]] = {}
    for weight in model.parameters():
        members.setdefault(name_of.get(weight, "others"), []).append(weight)
    return [{"params": own, "name": name, "factor": factors.get(name, 1.0)} for name, own in members.items()]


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
        groups, (outer, inner) = self.optimizer.param_groups, settings.beta1
        for group in groups:
            group["betas"] = outer + (inner - outer) * height, settings.beta2
        return [settings.lr * (low + (1 - low) * height) * group.get("factor", 1) for group in groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The optimizer's stored rate belongs to the old length: at a run's end it is 0."""
        self.last_epoch = state_dict["last_epoch"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate
