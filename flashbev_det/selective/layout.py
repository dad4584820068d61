"""Permutations, reshapes and indexing only move values, so their rules change the points' indices."""

import math
from collections.abc import Iterator, Sequence
from operator import getitem

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from flashbev_det.selective import points
from flashbev_det.selective.gathers import located
from flashbev_det.selective.graph import Refusal, Size, example, shape
from flashbev_det.selective.reads import At, Axis, Call, Read, Shared, call, shared

PERMUTATIONS = ("permute", "transpose", "swapaxes", "movedim", "t", "mT", "numpy_T")
RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")


def permute(node: Node, read: Read) -> Call:
    # To learn where each axis goes, run the operation on a meta tensor whose axes all have different sizes.
    named = torch.empty(tuple(range(2, len(read) + 2)), device="meta")
    order = [size - 2 for size in node.target(named, *node.args[1:], **node.kwargs).shape]  # type: ignore[operator]
    own = tuple(read[order.index(axis)] for axis in range(len(read)))
    return call(torch.permute, At(node.all_input_nodes[0], own), (0, *[axis + 1 for axis in order]))


def reshape(node: Node, read: Read) -> Call:
    """Axes may be split and merged freely, unless an indexed axis is merged with one that is read in full."""
    source = node.all_input_nodes[0]
    before = shape(source)
    after = shape(node)
    if example(source).dtype != example(node).dtype:
        raise Refusal("reinterprets the values' bits")
    own: list[Axis | None] = [None] * len(before)
    for old, new in _matching_runs(before, after):
        axes = [axis for position in new if (axis := read[position])]
        if len(old) == len(new) == 1:
            own[old[0]] = read[new[0]]
        elif axes:
            if len(axes) < len(new) or any(axis.is_window for axis in axes):
                raise Refusal("mixes the rows with another axis")
            flat = _ravel([axis.index for axis in axes], [after[position] for position in new])
            indices = _unravel(flat, [before[position] for position in old])
            for position, index in zip(old, indices, strict=True):
                own[position] = Axis(index)
    read_sizes = list(zip(read, after, strict=True))
    if not any(own) or any(axis and axis.is_window and size == 1 for axis, size in read_sizes):
        raise Refusal("has a single row")
    sizes = tuple(axis.last - axis.first + 1 if axis else size for axis, size in read_sizes)
    return call(points.reshape, At(source, tuple(own)), sizes)


def sample(source: Node, index: int, read: Read) -> Call:
    """Defer `source[index]`, which takes one sample from a batch: every point gets that index."""
    any_index = next(axis.index for axis in read if axis)
    fixed = Axis(shared(torch.full_like, any_index, index + shape(source)[0] if index < 0 else index))
    return call(Tensor.squeeze, At(source, (fixed, *read)), 1)


def look_up(node: Node, read: Read) -> At:
    """Defer chained gathers, such as `rows[in_sample][best]`, by composing their two indices."""
    source = node.all_input_nodes[0]
    where, axes = located(node)
    outer = read[axes[0]] if len(axes) == 1 and len(read) == len(shape(source)) else None
    if outer is None or outer.is_window:
        raise Refusal("is known before another gather only along the same axis")
    table = shared(points.indices_on, where, 0, shape(source)[axes[0]])
    return At(source, (*read[: axes[0]], Axis(shared(getitem, table, outer.index)), *read[axes[0] + 1 :]))


def _matching_runs(before: Sequence[Size], after: Sequence[Size]) -> Iterator[tuple[list[int], list[int]]]:
    """Pair the shortest groups of axes that hold the same elements at any input size, skipping size 1."""
    old, new = ([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (before, after))
    while old or new:
        counts = ((i, j) for i in range(1, len(old) + 1) for j in range(1, len(new) + 1))
        for i, j in counts:
            excess = math.prod(before[a] for a in old[:i]) - math.prod(after[a] for a in new[:j])
            if sympy.expand(excess) == 0:
                break
        else:
            raise Refusal("has sizes that cannot be matched for every row count")
        yield old[:i], new[:j]
        old = old[i:]
        new = new[j:]


# These two cancel each other, so a value that is read both directly and through a reshape is computed once.
def _ravel(indices: list[Shared], sizes: list[Size]) -> Shared:
    if indices[0].function is points.unravel and indices == _unravel(indices[0].args[0], sizes):
        return indices[0].args[0]
    return shared(points.ravel, tuple(indices), tuple(sizes)) if len(indices) > 1 else indices[0]


def _unravel(flat: Shared, sizes: list[Size]) -> list[Shared]:
    if len(sizes) == 1:
        return [flat]
    if flat.function is points.ravel and flat.args[1] == tuple(sizes):
        return list(flat.args[0])
    return [shared(points.unravel, flat, tuple(sizes), axis) for axis in range(len(sizes))]
