"""Finds the indices and masks that come from a selection, such as a top-k, a sort or a threshold."""

import torch
from torch.fx import Node

from flashbev_det.selective.gathers import GATHERS
from flashbev_det.selective.nodes import arguments, example, is_tensor, operands, operation
from flashbev_det.selective.primitives import SELECT

_RANKINGS = {"argsort", "argmax", "argmin", "nonzero", "nonzero_numpy", "argwhere", "nonzero_static"}
_INDEX_RESULT = {"topk": 1, "sort": 1, "max": 1, "min": 1, "kthvalue": 1, SELECT: 0}
_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}
_LOGIC = {"__and__", "__iand__", "__or__", "__ior__", "bitwise_and", "bitwise_or", "bitwise_not"}
_LOGIC |= {"logical_and", "logical_or", "logical_not", "any", "all"}
_MOVES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as", "repeat"}
_MOVES |= {"permute", "transpose", "t", "mT", "slice", "narrow", "select", "unbind", "split", "getitem"}
_MOVES |= {"view_as", "cat", "stack", "clone", "contiguous", "detach", "alias", "to", "type_as", "_to_copy"}
# Arithmetic that splits a flat index into coordinates, joins them again, or keeps padding indices in range.
_ARITHMETIC = {"floor_divide", "div", "floor", "trunc", "remainder", "fmod", "mul", "add", "sub"}
_ARITHMETIC |= {"clamp", "clamp_min", "clamp_max", "where", "masked_fill"}


class Selections:
    """Follows each selection's indices, and each threshold's mask, forward through the graph."""

    def __init__(self, nodes: list[Node], inputs: list[Node]) -> None:
        self.origin: dict[Node, Node] = {}  # Maps an index to the selection that it comes from.
        self._broken: dict[Node, Node] = {}  # Maps an altered index to the operation that altered it.
        self._varying = set(inputs)  # The nodes that depend on the inputs' values.
        for node in nodes:
            sources = operands(node)
            if self._varying.intersection(sources):
                self._varying.add(node)
            if not is_tensor(node):
                continue
            proved = [source for source in sources if source in self.origin]
            if node in self._varying and _selects(node):
                self.origin[node] = sources[0] if operation(node) == "getitem" else node
            elif proved and self._carries(node):
                self.origin[node] = self.origin[proved[0]]
            elif broken := [self._broken[source] for source in sources if source in self._broken]:
                self._broken[node] = broken[0]
            elif proved:
                self._broken[node] = node

    def fault(self, indices: list[Node]) -> str | None:
        """Explain why a gather's indices do not come from a selection, or return None if they do.

        Some of them may be independent of the inputs' values, as a batch index from `arange` is.
        """
        unproved = [index for index in indices if index not in self.origin]
        for index in unproved:
            if index in self._broken:
                return f"reads it at an index that `{operation(self._broken[index])}` has changed"
        if unproved == indices or self._varying.intersection(unproved):
            return "reads it at an index that no proved selection produces"
        return None

    def _carries(self, node: Node) -> bool:
        """Whether the node's result still counts as a selection's index, given that an operand does."""
        name, sources = operation(node), operands(node)
        if name in GATHERS:
            return sources[0] in self.origin
        if name in _LOGIC:
            return example(node).dtype == torch.bool
        if name in ("add", "sub") and isinstance(node.args[1], int | float) and node.args[1]:
            return False  # Adding a constant gives a neighbour of the selected row.
        condition = arguments(node).get("condition") or arguments(node).get("mask")
        sources = [source for source in sources if source is not condition]
        return (
            name in _MOVES | _ARITHMETIC
            and any(source in self.origin for source in sources)
            and all(source in self.origin or source not in self._varying for source in sources)
        )


def _selects(node: Node) -> bool:
    name = operation(node)
    if name == "getitem":
        return _INDEX_RESULT.get(operation(node.all_input_nodes[0])) == node.args[1]
    if name in _COMPARISONS:
        return any(example(source).is_floating_point() for source in operands(node))
    return name in _RANKINGS or (name == "where" and len(node.args) == 1)
