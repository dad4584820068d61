"""The operations that read a value at an index: where the deferred computation ends."""

from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from flashbev_det.selective import points
from flashbev_det.selective.nodes import arguments, example, operation, shape
from flashbev_det.selective.primitives import TAKE_LISTED
from flashbev_det.selective.reads import At, Axis, Call, Shared, call, shared

GATHERS = ("index", "index_select", "gather", "take_along_dim", TAKE_LISTED)


@dataclass(frozen=True)
class Gather:
    source: Node
    indices: list[Node]
    plain: list[Node]  # The same without their repetition along channels, which the points are taken from.


def as_gather(node: Node) -> Gather | None:
    if operation(node) not in GATHERS:
        return None
    given = arguments(node)
    index = given.get("index") or given.get("indices") or given["listed"]
    indices = [index] if isinstance(index, Node) else [each for each in index if each is not None]
    repeats = operation(node) in ("gather", "take_along_dim")
    plain = [_earliest(_unrepeated(each) if repeats else each) for each in indices]
    return Gather(node.all_input_nodes[0], indices, plain)


def gathered(node: Node) -> Call | None:
    """The gather's result from its source at points, or None for a form that has no points."""
    name, given = operation(node), arguments(node)
    if name == TAKE_LISTED or not shape(node) or not shape(given["self"]):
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
    """The points of `value[indices]` or an `index_select`, and the axes that they lie on."""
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
    # NumPy's rule: the points take the indexed axes' place if those are adjacent, and else come first.
    start = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    count = len(shape(node)) - len(shape(source)) + len(axes)
    return call(
        points.arrange, _at(source, where, axes), where, tuple(axes), tuple(range(start, start + count))
    )


def _gathered_along(node: Node, index: Node, dim: int) -> Call:
    source, index = node.all_input_nodes[0], _earliest(_unrepeated(index))
    sizes, along = shape(source), dim % len(shape(source))
    axes = tuple(axis for axis, size in enumerate(shape(index)) if size != 1 or axis == along)
    where = shared(points.locate_gather, index, along, axes, tuple(sizes[axis] for axis in axes))
    return call(
        points.fit, call(points.arrange, _at(source, where, list(axes)), where, axes, axes), shape(node)
    )


def _at(source: Node, where: Shared, axes: list[int]) -> At:
    return At(
        source,
        tuple(
            Axis(shared(points.place_on, where, axes.index(axis), size)) if axis in axes else None
            for axis, size in enumerate(shape(source))
        ),
    )


def _is_mask(index: Node) -> bool:
    return example(index).dtype in (torch.bool, torch.uint8)


def _unrepeated(index: Node) -> Node:
    """The index before it was repeated along the channels. That shows that it reads whole rows."""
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
    """The first node with the same value, so that branches which each reshape one index share its points."""
    if operation(index) not in ("unsqueeze", "view", "reshape", "select", "slice"):
        return index
    source = _earliest(index.all_input_nodes[0])
    for node in index.graph.nodes:
        same_call = (node.target, node.args[1:], node.kwargs) == (index.target, index.args[1:], index.kwargs)
        if same_call and _earliest(node.all_input_nodes[0]) is source:
            return node
    return index
