"""Every deferred computation ends in a gather whose index comes from a selection, such as a top-k."""

from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from flashbev_det.selective import points
from flashbev_det.selective.graph import arguments, example, is_tensor, operands, operation, shape
from flashbev_det.selective.primitives import SELECT, TAKE_SELECTED
from flashbev_det.selective.reads import At, Axis, Call, Shared, call, shared

GATHERS = ("index", "index_select", "gather", "take_along_dim", TAKE_SELECTED)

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


@dataclass(frozen=True)
class Gather:
    source: Node
    indices: list[Node]
    plain: list[Node]  # The indices before they were repeated along the channels. These define the points.


def as_gather(node: Node) -> Gather | None:
    if operation(node) not in GATHERS:
        return None
    given = arguments(node)
    index = given.get("index") or given.get("indices") or given["selected"]
    indices = [index] if isinstance(index, Node) else [each for each in index if each is not None]
    repeats = operation(node) in ("gather", "take_along_dim")
    plain = [_earliest(_unrepeated(each) if repeats else each) for each in indices]
    return Gather(node.all_input_nodes[0], indices, plain)


def gathered(node: Node) -> Call | None:
    """Express the gather's result through its source's values at points, or return None if that fails."""
    name = operation(node)
    given = arguments(node)
    if name == TAKE_SELECTED or not shape(node) or not shape(given["self"]):
        return None
    if name in ("index", "index_select"):
        result = _indexed(node)
    elif given["dim"] is None:
        return None
    else:
        result = _gathered_along(node, given.get("index") or given["indices"], given["dim"])
    strides = example(node).stride()
    rank = [sum(statically_known_true(other > stride) for other in strides) for stride in strides]
    return call(points.own_copy, result, tuple(sorted(range(len(rank)), key=rank.__getitem__)))


def located(node: Node) -> tuple[Shared, list[int]]:
    """Return the points that `value[indices]` or an `index_select` reads, and the axes that they index."""
    given = arguments(node)
    if operation(node) == "index_select":
        index = _earliest(given["index"])
        index_1d = index if shape(index) else shared(torch.atleast_1d, index)
        return shared(points.locate_index, index_1d), [given["dim"] % len(shape(given["self"]))]
    axes: list[int] = []
    axis = 0
    for index in given["indices"]:
        spans = len(shape(index)) if index is not None and _is_mask(index) else 1
        axes += range(axis, axis + spans) if index is not None else []
        axis += spans
    return shared(points.locate_index, *[_earliest(i) for i in given["indices"] if i is not None]), axes


def _indexed(node: Node) -> Call:
    source = node.all_input_nodes[0]
    where, axes = located(node)
    # As in NumPy, the index's axes replace the indexed axes if those are adjacent, and otherwise come first.
    start = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    count = len(shape(node)) - len(shape(source)) + len(axes)
    result_axes = tuple(range(start, start + count))
    return call(points.arrange, _at(source, where, axes), where, tuple(axes), result_axes)


def _gathered_along(node: Node, index: Node, dim: int) -> Call:
    source = node.all_input_nodes[0]
    index = _earliest(_unrepeated(index))
    sizes = shape(source)
    along = dim % len(shape(source))
    axes = tuple(axis for axis, size in enumerate(shape(index)) if size != 1 or axis == along)
    where = shared(points.locate_gather, index, along, axes, tuple(sizes[axis] for axis in axes))
    arranged = call(points.arrange, _at(source, where, list(axes)), where, axes, axes)
    return call(points.fit, arranged, shape(node))


def _at(source: Node, where: Shared, axes: list[int]) -> At:
    read = tuple(
        Axis(shared(points.indices_on, where, axes.index(axis), size)) if axis in axes else None
        for axis, size in enumerate(shape(source))
    )
    return At(source, read)


def _is_mask(index: Node) -> bool:
    return example(index).dtype in (torch.bool, torch.uint8)


def _unrepeated(index: Node) -> Node:
    """Undo an index's repetition along the channels, which reveals that the gather reads whole rows."""
    while operation(index) in ("expand", "expand_as", "repeat", "contiguous", "clone", "to"):
        before = index.all_input_nodes[0]
        if example(before).is_floating_point() or example(before).itemsize > example(index).itemsize:
            break
        if len(shape(before)) != len(shape(index)) or example(before).device != example(index).device:
            break
        if any(old not in (1, new) for old, new in zip(shape(before), shape(index), strict=True)):
            break
        index = before
    return index


def _earliest(index: Node) -> Node:
    """Find the first node with the same value, so that branches which reshape one index share its points."""
    if operation(index) not in ("unsqueeze", "view", "reshape", "select", "slice"):
        return index
    source = _earliest(index.all_input_nodes[0])
    for node in index.graph.nodes:
        same_call = (node.target, node.args[1:], node.kwargs) == (index.target, index.args[1:], index.kwargs)
        if same_call and _earliest(node.all_input_nodes[0]) is source:
            return node
    return index


class Selections:
    """This pass follows each selection's indices, and each threshold's mask, forward through the graph."""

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
        """Return whether the node's result still counts as a selection's index, if an operand does."""
        name = operation(node)
        sources = operands(node)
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
