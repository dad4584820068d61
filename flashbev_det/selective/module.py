"""`optimize` wraps a user's module in one that runs its deferred branches on the selected rows only."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._pytree import tree_flatten, tree_unflatten

from flashbev_det.selective.graph import Refusal, Trace, trace
from flashbev_det.selective.merging import merge
from flashbev_det.selective.plan import Plan, describe
from flashbev_det.selective.proof import prove
from flashbev_det.selective.rewrite import rewrite

MAX_PROOFS = 8  # A module that needs more is being retraced for every size, which costs more than it saves.


def optimize(module: nn.Module, example_inputs: Tensor | tuple[Any, ...]) -> "Selective":
    """Wrap `module` so that each branch whose output is read only at selected rows runs on those rows alone.

    Args:
        module: A module in evaluation mode. The result shares its weights and does not change it.
        example_inputs: Positional arguments for it. Later calls may have other sizes.

    Returns:
        A module with the same results, up to rounding and without gradients. Its `plan` says what
        was deferred, and why the rest was not. Anything not proved safe to defer runs unchanged.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    if not isinstance(example_inputs, Tensor | tuple | list):
        raise TypeError(f"example_inputs must be a tuple of arguments, not {type(example_inputs).__name__}")
    inputs = (example_inputs,) if isinstance(example_inputs, Tensor) else tuple(example_inputs)
    return Selective(module, inputs)


@dataclass(frozen=True)
class _Variant:
    """A variant is the proof's outcome for one kind of call. Without a `program`, the original runs."""

    kind: object
    plan: Plan
    trace: Trace | None = None
    program: GraphModule | None = None


class Selective(nn.Module):
    """`optimize` returns this. A call that no earlier proof covers, such as a single row, gets a new one."""

    def __init__(self, module: nn.Module, example_inputs: tuple[Any, ...]) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self._variants: list[_Variant] = []
        self.plan = self._prove(example_inputs, {}).plan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.module.training and torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        leaves, kind = self._flatten(args, kwargs)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        fitting = (
            v for v in self._variants if v.kind == kind and (v.trace is None or v.trace.admits(tensors))
        )
        variant = next(fitting, None)
        if variant is None and len(self._variants) < MAX_PROOFS:
            variant = self._prove(args, kwargs)
        with torch.no_grad():
            if variant is None or variant.trace is None or variant.program is None:
                return self.module(*args, **kwargs)
            return tree_unflatten(variant.program(self.module, None, *leaves), variant.trace.outputs)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the traced graphs. A copy repeats the proof when it is first called."""
        return {**super().__getstate__(), "_variants": []}

    def _prove(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Variant:
        kind = self._flatten(args, kwargs)[1]
        try:
            traced = trace(self.module, args, kwargs)
            proof = prove(traced)
            plan = describe(traced, proof)
            program = None
            if plan.deferred:
                merged, order = merge(traced.nodes, proof)
                program = rewrite(traced, merged, {}, order)
            variant = _Variant(kind, plan, traced, program)
        except Refusal as refusal:
            variant = _Variant(kind, Plan(refused={"the whole module": str(refusal)}))
        self._variants.append(variant)
        return variant

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], object]:
        """Return the flattened arguments, and a key of all that tracing treats as constant, except sizes."""
        leaves, structure = tree_flatten((args, kwargs))
        modes = [module.training for module in self.module.modules()]
        return leaves, (structure, list(map(_kind, leaves)), modes)


def _kind(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        device = leaf.device.type
        casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        return leaf.ndim, leaf.dtype, leaf.device, casts
    return type(leaf), leaf if isinstance(leaf, int | float | str) else None
