"""Muon (Jordan et al., 2024): each convolution steps along its momentum, made orthogonal."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

_NARROWEST = 16  # A layer with fewer inputs or outputs, such as a network's last, is left to AdamW.
_MOMENTUM = 0.95
_ADAM_SIZE = 0.2  # The root mean square of a usual step of AdamW, over its learning rate.
_QUINTIC = 3.4445, -4.7750, 2.0315  # Five rounds of this polynomial take every singular value to about 1.


class Muon(AdamW):
    """Muon for the convolutions, and AdamW for all other weights.

    Its steps are scaled to the size of AdamW's (Liu et al., 2025), so both share a rate and a weight decay.
    PyTorch's own Muon takes only matrices, and only one at a time.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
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
        matrices = matrices.bfloat16() if matrices.is_cuda else matrices
        for _ in range(5):  # This is the Newton-Schulz iteration.
            gram = matrices @ matrices.mT
            polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
            matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
        stack.copy_(matrices)
        torch._foreach_copy_(own, slots)


def _inputs(kernel: Tensor) -> int:
    return kernel.numel() // len(kernel)


def _is_kernel(weight: Tensor) -> bool:
    return weight.ndim >= 4 and min(len(weight), _inputs(weight)) >= _NARROWEST
