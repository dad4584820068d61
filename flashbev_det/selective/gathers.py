"""Gathers: the operations that read a tensor at an index. Every deferred computation ends in one."""

from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from flashbev_det.selective import points
from flashbev_det.selective.nodes import arguments, example, operation, shape
from flashbev_det.selective.primitives import TAKE_SELECTED
from flashbev_det.selective.reads import At, Axis, Call, Shared, call, shared

GATHERS = ("index", "index_select", "gather", "take_along_dim", TAKE_SELECTED)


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
    name, given = operation(node), arguments(node)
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
    axes, axis = list[int](), 0
    for index in given["indices"]:
        spans = len(shape(index)) if index is not None and _is_mask(index) else 1
        axes += range(axis, axis + spans) if index is not None else []
        axis += spans
    return shared(points.locate_index, *[_earliest(i) for i in given["indices"] if i is not None]), axes


def _indexed(node: Node) -> Call:
    source, (where, axes) = node.all_input_nodes[0], located(node)
    # As in NumPy, the index's axes replace the indexed axes if those are adjacent, and otherwise come first.
    start = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    count = len(shape(node)) - len(shape(source)) + len(axes)
    result_axes = tuple(range(start, start + count))
    return call(points.arrange, _at(source, where, axes), where, tuple(axes), result_axes)


def _gathered_along(node: Node, index: Node, dim: int) -> Call:
    source, index = node.all_input_nodes[0], _earliest(_unrepeated(index))
    sizes, along = shape(source), dim % len(shape(source))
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
