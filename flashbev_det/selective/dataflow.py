"""A dataflow of `primitives`, proved and bound to the functions that do its steps."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from flashbev_det.selective.plan import describe
from flashbev_det.selective.proof import Proof, prove
from flashbev_det.selective.rewrite import Bindings, rewrite
from flashbev_det.selective.trace import trace


class Dataflow:
    """A method of `owner` as two programs (see `rewrite`): `as_written`, and `selective`.

    The method must not depend on its inputs' sizes. Then one proof serves every call, a call checks
    nothing, and `torch.compile` sees only the bound functions.
    """

    def __init__(
        self, owner: nn.Module, method: Callable[..., Any], example: tuple[Tensor, ...], bindings: Bindings
    ) -> None:
        traced = trace(_Method(owner, method), example, {})
        proof = prove(traced)
        self.plan = describe(traced, proof)
        self.as_written, self.selective = [rewrite(traced, each, bindings) for each in (Proof(), proof)]


class _Method(nn.Module):
    """Export takes a module's `forward`. This one has the owner's layers under the same names."""

    def __init__(self, owner: nn.Module, method: Callable[..., Any]) -> None:
        super().__init__()
        for name, child in owner.named_children():
            self.add_module(name, child)
        self.method = method

    def forward(self, *inputs: Tensor) -> Any:
        return self.method(*inputs)
