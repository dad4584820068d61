"""The built-in heads, which are written with the operators in `primitives`, prove their plans here."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from flashbev_det.selective.graph import trace
from flashbev_det.selective.plan import describe
from flashbev_det.selective.proof import Proof, prove
from flashbev_det.selective.rewrite import Bindings, rewrite


class Dataflow:
    """A dataflow compiles a method of `owner` twice: `as_written`, and `selective`, which defers branches.

    `rewrite` gives their signature. The method's graph must not depend on its inputs' sizes, so that one
    proof serves every call, calls need no guards, and `torch.compile` sees only the functions in `bindings`.
    """

    def __init__(
        self, owner: nn.Module, method: Callable[..., Any], example: tuple[Tensor, ...], bindings: Bindings
    ) -> None:
        traced = trace(_Method(owner, method), example, {})
        proof = prove(traced)
        self.plan = describe(traced, proof)
        self.as_written = rewrite(traced, Proof(), bindings)
        self.selective = rewrite(traced, proof, bindings)


class _Method(nn.Module):
    """This module has a method as its `forward`, for export to trace. The owner's layers keep their names."""

    def __init__(self, owner: nn.Module, method: Callable[..., Any]) -> None:
        super().__init__()
        for name, child in owner.named_children():
            self.add_module(name, child)
        self.method = method

    def forward(self, *inputs: Tensor) -> Any:
        return self.method(*inputs)
