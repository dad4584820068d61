"""Functions are registered as PyTorch operators for compilers, and eager calls skip the dispatcher.

The way through the dispatcher and its autograd wrapper costs the host more than most kernels cost the GPU.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _get_tracing_state,
    _len_torch_dispatch_stack,
)
from torch.library import CustomOpDef

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN = Tensor, nn.Parameter


class Gradient(NamedTuple):
    """This describes an operator's backward pass.

    Attributes:
        learned: The positions of the arguments that get a gradient. Each is a tensor or a list of them.
        save: Takes `(ctx, inputs, output)`, and keeps in `ctx` what `backward` needs.
        backward: Takes `(ctx, grad, wanted)` with a flag for each learned tensor; returns their gradients.
    """

    learned: tuple[int, ...]
    save: Callable[[Any, Sequence[Any], Tensor], None]
    backward: Callable[[Any, Tensor, Sequence[bool]], Sequence[Tensor | None]]


def operator(name: str, gradient: Gradient | None = None) -> Callable[[Function], Function]:
    """Register a function that launches Triton kernels as `torch.ops.flashbev.NAME`.

    Its first argument must be a tensor or a list of them, and all arguments are given by position.
    """

    def register(function: Function) -> Function:
        registered = torch.library.triton_op(f"flashbev::{name}", function, mutates_args=())
        if gradient:
            register_gradient(cast(CustomOpDef, registered), gradient)

        @wraps(function)
        def call(*inputs: Any) -> Any:
            if is_traced(inputs[0]):
                return registered(*inputs)
            if not (torch.is_grad_enabled() and _any_requires_grad(*inputs)):
                return function(*inputs)
            if gradient is None:  # The operator's result refuses to be differentiated.
                return registered(*inputs)
            return _Eager.apply((function, gradient, inputs), *_flat(inputs, gradient.learned))

        return cast(Function, call)

    return register


def register_gradient(op: CustomOpDef, gradient: Gradient) -> None:
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad
        grads = iter(gradient.backward(ctx, grad, _flat(needs, gradient.learned)))

        def take(position: int) -> Tensor | None:
            return next(grads) if position in gradient.learned else None

        return tuple(
            [take(position) for _ in need] if isinstance(need, list) else take(position)
            for position, need in enumerate(needs)
        )

    op.register_autograd(backward, setup_context=gradient.save)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, Gradient, Sequence[Any]], *learned: Tensor) -> Tensor:
        function, ctx.gradient, inputs = call
        output = function(*inputs)
        ctx.gradient.save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradient.backward(ctx, grad, ctx.needs_input_grad[1:])


def is_traced(first: Tensor | list[Tensor]) -> bool:
    """Return whether a compiler, subclass, dispatch mode, `torch.func` or tracer must see each operator."""
    return bool(
        torch.compiler.is_compiling()
        or type(first[0] if type(first) is list else first) not in _PLAIN
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _get_tracing_state()
    )


def _flat(values: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    flat: list[Any] = []
    for position in positions:
        flat += values[position] if isinstance(values[position], list) else [values[position]]
    return flat
