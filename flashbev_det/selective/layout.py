"""The rules of operations that only move values, and so change the points' places."""

import math
from collections.abc import Iterator, Sequence
from operator import getitem

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from flashbev_det.selective import points
from flashbev_det.selective.gathers import located
from flashbev_det.selective.nodes import Refusal, Size, example, shape
from flashbev_det.selective.reads import At, Axis, Call, Read, Shared, call, shared

PERMUTATIONS = ("permute", "transpose", "swapaxes", "movedim", "t", "mT", "numpy_T")
RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")


def permute(node: Node, read: Read) -> Call:
    # The operation itself says where each axis goes, on a tensor whose sizes name its axes.
    named = torch.empty(tuple(range(2, len(read) + 2)), device="meta")
    order = [size - 2 for size in node.target(named, *node.args[1:], **node.kwargs).shape]  # type: ignore[operator]
    own = tuple(read[order.index(axis)] for axis in range(len(read)))
    return call(torch.permute, At(node.all_input_nodes[0], own), (0, *[axis + 1 for axis in order]))


def reshape(node: Node, read: Read) -> Call:
    """Axes may be split and merged freely, as long as no indexed axis is merged with a whole one."""
    source = node.all_input_nodes[0]
    before, after = shape(source), shape(node)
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
            flat = _ravel([axis.place for axis in axes], [after[position] for position in new])
            for position, place in zip(
                old, _unravel(flat, [before[position] for position in old]), strict=True
            ):
                own[position] = Axis(place)
    if not any(own) or any(
        axis and axis.is_window and size == 1 for axis, size in zip(read, after, strict=True)
    ):
        raise Refusal("has a single row")
    sizes = tuple(
        axis.last - axis.first + 1 if axis else size for axis, size in zip(read, after, strict=True)
    )
    return call(points.reshape, At(source, tuple(own)), sizes)


def sample(source: Node, index: int, read: Read) -> Call:
    """`source[index]`."""
    any_place = next(axis.place for axis in read if axis)
    fixed = Axis(shared(torch.full_like, any_place, index + shape(source)[0] if index < 0 else index))
    return call(Tensor.squeeze, At(source, (fixed, *read)), 1)


def look_up(node: Node, read: Read) -> At:
    """One gather before another, as in `rows[in_sample][best]`, leads to the places that both leave."""
    source, (where, axes) = node.all_input_nodes[0], located(node)
    outer = read[axes[0]] if len(axes) == 1 and len(read) == len(shape(source)) else None
    if outer is None or outer.is_window:
        raise Refusal("is known before another gather only along the same axis")
    table = shared(points.place_on, where, 0, shape(source)[axes[0]])
    return At(source, (*read[: axes[0]], Axis(shared(getitem, table, outer.place)), *read[axes[0] + 1 :]))


def _matching_runs(before: Sequence[Size], after: Sequence[Size]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements at any size. Axes of size 1 are in none."""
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
        old, new = old[i:], new[j:]


# Each undoes the other, so that a value read through a reshape and past it is computed only once.
def _ravel(places: list[Shared], sizes: list[Size]) -> Shared:
    if places[0].function is points.unravel and places == _unravel(places[0].args[0], sizes):
        return places[0].args[0]
    return shared(points.ravel, tuple(places), tuple(sizes)) if len(places) > 1 else places[0]


def _unravel(flat: Shared, sizes: list[Size]) -> list[Shared]:
    if len(sizes) == 1:
        return [flat]
    if flat.function is points.ravel and flat.args[1] == tuple(sizes):
        return list(flat.args[0])
    return [shared(points.unravel, flat, tuple(sizes), axis) for axis in range(len(sizes))]
