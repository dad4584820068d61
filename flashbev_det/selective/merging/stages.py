"""A graph is sorted into stages, so that like steps of independent class groups can run side by side.

A module that loops over its groups ranks and gathers for one before it starts the next. In the order of the
stages, all groups are scored, then all are ranked, and then all are gathered.
"""

from collections.abc import Collection

import sympy
import torch
from torch._ops import OpOverload
from torch.fx import Node

from flashbev_det.selective.graph import (
    Writes,
    arguments,
    example,
    is_tensor,
    operation,
    shape,
    size,
    written,
)


def stages(nodes: list[Node], openers: Collection[Node]) -> dict[Node, int]:
    """Number each node's stage. A stable sort by these numbers gives an order with the same results.

    Each of `openers` depends on earlier stages only, so those of one stage can all run at once.
    """
    writes = Writes(nodes)
    stage: dict[Node, int] = {}
    known: dict[sympy.Symbol, int] = {}  # The stage in which each symbolic size first appears.
    floor = 0  # No later node may move before this stage.
    last = 0  # The highest stage so far.
    for node in nodes:
        symbols = _symbols(node)
        if _keeps_its_place(node, writes):
            stage[node] = last + 1
            floor = last + 2
        else:
            ready = max([floor, *(stage[each] for each in node.all_input_nodes)]) + (node in openers)
            stage[node] = max([ready, *(known.get(symbol, 0) for symbol in symbols)])
        for symbol in symbols:
            known.setdefault(symbol, stage[node])
        last = max(last, stage[node])
    return stage


def _keeps_its_place(node: Node, writes: Writes) -> bool:
    """Return whether the node may have an effect that the edges do not show, so that nothing may pass it."""
    if node.op != "call_function":
        return node.op == "output"
    if written(node):
        return not writes.is_private(node)
    if not isinstance(node.target, OpOverload):
        on_sizes = isinstance(example(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)
        return not on_sizes and operation(node) != "getitem"
    draws = torch.Tag.nondeterministic_seeded in node.target.tags and arguments(node).get("train", True)
    return bool(draws) or node.target.namespace != "aten" or operation(node) == "_print"


def _symbols(node: Node) -> set[sympy.Symbol]:
    value = example(node)
    sizes = shape(node) if is_tensor(node) else (size(value),) if isinstance(value, torch.SymInt) else ()
    return {symbol for each in sizes if not isinstance(each, int) for symbol in each.free_symbols}
