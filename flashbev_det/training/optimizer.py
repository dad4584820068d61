"""AdamW or Muon follows a one-cycle schedule, with parts of the model frozen or at rates of their own."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LRScheduler

from flashbev_det.core.errors import require
from flashbev_det.parts import BEVModel
from flashbev_det.settings.training import OptimizerSettings
from flashbev_det.training.schedule import Schedule

log = logging.getLogger(__name__)

_NARROWEST = 16  # A layer with fewer inputs or outputs, such as a network's last, is left to AdamW.
_MOMENTUM = 0.95
_ADAM_SIZE = 0.2  # The root mean square of a usual step of AdamW, over its learning rate.
_QUINTIC = 3.4445, -4.7750, 2.0315  # Five rounds of this polynomial take every singular value to about 1.

_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda share: share,
    "cosine": lambda share: (1 - math.cos(math.pi * share)) / 2,
}


def parts_called(model: nn.Module, name: str, key: str) -> list[str]:
    """Find the paths that end in `name`, as "branches.camera.encoder" ends in "encoder".

    The name may begin with "model.". An error names the setting `key`.
    """
    paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    found = [path for path in paths if f".{path}".endswith(f".{name.removeprefix('model.')}")]
    listed = [path for path in paths if path.count(".") == 1 + path.startswith("branches")]
    require(
        found, f"{key}: the model has no part called {name}; it has {', '.join(listed)}, and their layers"
    )
    return found


def freeze(model: BEVModel, names: Sequence[str], new: Sequence[str] = ()) -> None:
    """Fix the named parts' weights and norm statistics. `new` lists the tensors that were not loaded."""
    paths = [path for name in names for path in parts_called(model, name, "freeze")]
    model.frozen = paths
    for path in paths:
        model.get_submodule(path).requires_grad_(False).eval()
        if any(name.startswith(f"{path}.") for name in new):
            log.warning("%s is frozen, though not all its weights were loaded.", path)
    if paths:
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        require(trained, "freeze leaves no weight to train")
        total = sum(weight.numel() for weight in model.parameters())
        log.info("Frozen: %s. %s of %s weights are trained.", ", ".join(paths), f"{trained:,}", f"{total:,}")


class Muon(AdamW):
    """This optimizer takes Muon's steps for the convolutions, and AdamW's for all other weights.

    Its steps are scaled to the size of AdamW's (Liu et al., 2025), so both share a rate and a weight decay.
    PyTorch's own Muon takes only matrices, and only one at a time.
    """

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        gradients: dict[Tensor, Tensor] = {}
        for group in self.param_groups:
            kernels = [weight for weight in group["params"] if weight.grad is not None and _is_kernel(weight)]
            if kernels:
                self._step_kernels(kernels, group["lr"], group["weight_decay"])
                gradients |= {weight: weight.grad for weight in kernels}
        for weight in gradients:  # AdamW passes over a weight without a gradient.
            weight.grad = None
        super().step()
        for weight, gradient in gradients.items():
            weight.grad = gradient
        return loss

    @torch.no_grad()
    def _step_kernels(self, kernels: list[Any], rate: float, decay: float) -> None:
        for weight in kernels:
            if not self.state[weight]:  # Loading AdamW's state asks every weight for its step.
                self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        gradients = [weight.grad for weight in kernels]
        momenta = [self.state[weight]["momentum"] for weight in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        steps = list(torch._foreach_lerp(gradients, momenta, _MOMENTUM))
        _orthogonalise(steps)
        torch._foreach_mul_(steps, [_ADAM_SIZE * max(len(step), _inputs(step)) ** 0.5 for step in steps])
        torch._foreach_add_(steps, kernels, alpha=decay)
        torch._foreach_mul_(steps, rate)
        torch._foreach_sub_(kernels, steps)


def _orthogonalise(kernels: list[Tensor]) -> None:
    """Bring the singular values of each kernel, as a matrix of outputs by inputs, to about 1, in place.

    Launching a product takes longer than computing it, so kernels with equally many outputs share each one.
    Their rows are padded with zeros, which stay zeros.
    """
    by_outputs = defaultdict(list)
    for kernel in kernels:
        by_outputs[len(kernel)].append(kernel)
    linear, cubic, quintic = _QUINTIC
    for outputs, own in by_outputs.items():
        width = 8 * -(-max(map(_inputs, own)) // 8)  # The tensor cores want aligned rows.
        stack = own[0].new_zeros(len(own), outputs, width)
        slots = [
            rows[:, : _inputs(kernel)].view(kernel.shape) for rows, kernel in zip(stack, own, strict=True)
        ]
        torch._foreach_copy_(slots, own)
        matrices = stack / torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp(min=1e-12)
        # The Newton-Schulz iteration stays in float32. In bfloat16, on a Hopper GPU that was shared, one of
        # cuBLAS 13's kernels for these shapes ended runs with an illegal instruction.
        for _ in range(5):
            gram = matrices @ matrices.mT
            polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
            matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
        stack.copy_(matrices)
        torch._foreach_copy_(own, slots)


def _inputs(kernel: Tensor) -> int:
    return kernel.numel() // len(kernel)


def _is_kernel(weight: Tensor) -> bool:
    return weight.ndim >= 4 and min(len(weight), _inputs(weight)) >= _NARROWEST


def build_optimizer(
    model: nn.Module, settings: OptimizerSettings, schedule: Schedule
) -> tuple[AdamW, LRScheduler]:
    """Build the optimizer and its learning rates, for a model that is already on its device."""
    groups = _groups(model, settings.lr_factors or {})
    fused = all(weight.is_cuda for weight in model.parameters())
    optimizer = {"adamw": AdamW, "muon": Muon}[settings.method](
        groups, weight_decay=settings.weight_decay, foreach=not fused, fused=fused
    )
    # A fused optimizer offers to unscale the gradients itself, and Lightning would then refuse to clip them.
    optimizer._step_supports_amp_scaling = False
    return optimizer, _OneCycle(optimizer, settings, schedule)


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
    """This schedule stores only its step. OneCycleLR stores its length, so its run cannot be made longer."""

    def __init__(self, optimizer: AdamW, settings: OptimizerSettings, schedule: Schedule) -> None:
        self.settings = settings
        self.schedule = schedule
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        """Give each group's rate, and set its betas, as OneCycleLR does."""
        settings = self.settings
        progress = min((self.last_epoch + self.schedule.lead) / max(self.schedule.steps, 1), 1)
        if progress < settings.warmup:
            low = settings.start
            height = _CURVES[settings.rise](progress / settings.warmup)
        else:
            low = settings.end
            height = _CURVES[settings.fall]((1 - progress) / (1 - settings.warmup))
        groups = self.optimizer.param_groups
        outer, inner = settings.beta1
        for group in groups:
            group["betas"] = outer + (inner - outer) * height, settings.beta2
        peak = settings.peak_rate(self.schedule.samples_per_step)
        return [peak * (low + (1 - low) * height) * group.get("factor", 1) for group in groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The optimizer's stored rate belongs to the old length: at a run's end it is 0."""
        self.last_epoch = state_dict["last_epoch"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate
