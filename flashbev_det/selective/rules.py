"""Each rule computes an operation's result at some points from its operands at points (see `reads`).

A rule raises `Refusal` if it cannot. The proof and the rewrite use the same rules, so they cannot disagree.
"""

import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node

from flashbev_det.selective import layout, points
from flashbev_det.selective.graph import Refusal, arguments, example, is_tensor, operands, operation, shape
from flashbev_det.selective.reads import At, Call, Read, call, shared

MAX_WINDOW = 9  # Four 3 x 3 layers. A few hundred wider windows would cost more than a typical full map.

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
REDUCTIONS = {"sum", "mean", "amax", "amin", "var", "std", "logsumexp", "linalg_vector_norm", "norm"}
_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
# These operators are pointwise, although PyTorch does not tag them as such.
_UNTAGGED = {"hardswish", "log_sigmoid", "floor_divide", "masked_fill", "where", "rsub", "softshrink"}
_UNTAGGED |= {"leaky_relu", "elu", "selu", "celu", "gelu", "mish", "softplus", "hardtanh", "hardsigmoid"}
_UNTAGGED |= {"relu6", "square"}

Rule = Callable[[Node, Read], Call | At]


def rule_for(node: Node) -> Rule | None:
    """Return the node's rule, or None if it has none. An in-place operation uses its out-of-place rule."""
    name = operation(node)
    target = _out_of_place(node)
    if rule := _RULES.get(name.removesuffix("_") if name.removesuffix("_") in _DROPOUTS else name):
        return rule
    if target is None or target.namespace != "aten" or not isinstance(node.meta.get("val"), Tensor):
        return None
    if torch.Tag.nondeterministic_seeded in target.tags or target._schema.is_mutable:
        return None
    return _pointwise if torch.Tag.pointwise in target.tags or target._opname in _UNTAGGED else None


def is_elementwise(node: Node) -> bool:
    """Return whether the node's rule treats every element alike, whatever the layout of its operands."""
    return rule_for(node) in (_pointwise, _same, _dropout, _cast)


def _out_of_place(node: Node) -> OpOverload | None:
    if not isinstance(target := node.target, OpOverload):
        return None
    if target.namespace == "aten" and target._opname.endswith("_") and target._schema.is_mutable:
        return getattr(getattr(torch.ops.aten, target._opname[:-1], None), target._overloadname, None)
    return target


def _again(node: Node, **changes: Any) -> Call:
    """Build a call to the node's operation, with some arguments replaced."""
    target = _out_of_place(node)
    given = arguments(node) | changes
    assert target is not None
    schema = target._schema.arguments
    keywords = {argument.name for argument in schema if argument.kwarg_only}
    return Call(
        target,
        tuple(value for name, value in given.items() if name not in keywords),
        tuple((name, value) for name, value in given.items() if name in keywords),
    )


def _whole(read: Read, axes: Sequence[int], how: str = "mixes the rows") -> None:
    """Refuse, with the message `how`, unless each of `axes` is read in full."""
    if any(read[axis] for axis in axes):
        raise Refusal(how)


def _first(node: Node) -> tuple[str, Node]:
    """Return the name and value of the first argument, which is the one that carries the rows."""
    return next(iter(arguments(node).items()))


def _pointwise(node: Node, read: Read) -> Call:
    changes = {}
    for name, value in arguments(node).items():
        if is_tensor(value) and any(own := _broadcast(shape(value), shape(node), read)):
            at = At(value, own)
            changes[name] = at if len(own) == len(read) else call(points.with_rank, at, len(read))
    result = _again(node, **changes)
    # An in-place operation keeps its first operand's dtype, whereas the out-of-place form promotes it.
    return result if _out_of_place(node) is node.target else call(Tensor.to, result, example(node).dtype)


def _broadcast(own: Sequence[object], sizes: Sequence[object], read: Read) -> Read:
    start = len(read) - len(own)
    return tuple(None if size == 1 != sizes[axis] else read[axis] for axis, size in enumerate(own, start))


def _same(node: Node, read: Read) -> At:
    return At(_first(node)[1], read)


def _dropout(node: Node, read: Read) -> At:
    if arguments(node)["train"] and arguments(node)["p"]:
        raise Refusal("is active, and draws a random number for every row")
    return _same(node, read)


def _cast(node: Node, read: Read) -> Call:
    if example(node).device != example(_first(node)[1]).device:
        raise Refusal("moves every row to another device")
    return call(Tensor.to, _same(node, read), example(node).dtype)


def _on_last_axes(node: Node, read: Read) -> Call:
    name, source = _first(node)
    given = arguments(node)
    weight = given.get("weight") or given.get("other") or given.get("mat2", source)
    count = len(given.get("normalized_shape", [0]))
    if "normalized_shape" not in given and len(shape(weight)) != 2:
        raise Refusal("is known only as a product with one matrix")
    _whole(read, range(-count, 0), "is read along the axis that it mixes, which is no axis of rows")
    if operation(node) == "mm":
        return call(torch.matmul, At(source, read), weight)
    return _again(node, **{name: At(source, read)})


def _einsum(node: Node, read: Read) -> Call:
    equation = arguments(node)["equation"].replace(" ", "")
    left, arrow, right = equation.partition("->")
    if not arrow or "." in equation:
        raise Refusal("is known only with all of its axes and its result spelt out")
    point = next(letter for letter in string.ascii_letters if letter not in equation)
    terms = []
    values = []
    for term, value in zip(left.split(","), arguments(node)["tensors"], strict=True):
        own = tuple(
            read[right.index(letter)] if letter in right and size != 1 else None
            for letter, size in zip(term, shape(value), strict=True)
        )
        terms.append(point + term if any(own) else term)
        values.append(At(value, own) if any(own) else value)
    if terms == left.split(","):
        raise Refusal("has a single row")
    return call(torch.einsum, f"{','.join(terms)}->{point}{right}", *values)


def _channel_norm(node: Node, read: Read) -> Call:
    if arguments(node).get("training"):
        raise Refusal("takes its statistics from all rows of the batch")
    if len(read) < 2:
        raise Refusal("has no axis of channels")
    _whole(read, [1], "is read along its channels, which are no rows")
    if operation(node) == "group_norm":
        _whole(read, range(2, len(read)), "takes its statistics from all rows of a sample")
    at = _same(node, read)
    normed = _again(node, **{_first(node)[0]: call(points.fold, at)})
    is_list = operation(node) == "native_batch_norm"  # Its other two results are empty in evaluation.
    result = call(points.unfold, call(getitem, normed, 0) if is_list else normed, at)
    return call(tuple, (result,)) if is_list else result


def _convolution(node: Node, read: Read) -> Call:
    """Grow the window by the kernel's receptive field, and convolve it without padding."""
    source, padding = grown(node, read)
    windows = padded(source)
    convolve = _again(node, input=call(points.fold, windows), padding=padding)
    overload = getattr(torch.ops.aten, operation(node)).default  # The "same" overload rejects numbers.
    return call(points.unfold, replace(convolve, function=overload), windows)


def grown(node: Node, read: Read) -> tuple[At, list[int]]:
    """Return where a convolution reads its input, and the padding that is left to it on each axis."""
    given = arguments(node)
    source = given["input"]
    kernel = shape(given["weight"])[2:]
    if len(read) != len(kernel) + 2:
        raise Refusal("is known only with an axis of samples")
    _whole(read, [1], "is read along its channels, which are no rows")
    own = list(read)
    padding = []
    for axis, width in enumerate(kernel):
        stride, dilation, pad = (_on_axis(given[name], axis) for name in ("stride", "dilation", "padding"))
        span = dilation * (width - 1)
        window = read[axis + 2]
        before = {"same": span // 2, "valid": 0}.get(pad, pad)
        if not all(isinstance(number, int) for number in (stride, span, before)):
            raise Refusal("has a kernel that changes with the input")
        if window is None and pad == "same" and span % 2:
            raise Refusal("pads one side more than the other")
        if window is not None:
            if stride != 1:
                raise Refusal("has a stride")
            first = window.first - before
            last = window.last + span - before
            own[axis + 2] = replace(window, first=first, last=last)
            if last - first >= MAX_WINDOW:
                raise Refusal(f"would need windows more than {MAX_WINDOW} cells wide")
        padding.append(0 if window else before)
    return At(source, tuple(own)), padding


def padded(at: At) -> Call | At:
    """Zero a window's cells outside the map, where the original convolution reads its own zero padding."""
    mask = on_map(at)
    return shared(torch.where, mask, at, 0) if mask else at


def on_map(at: At) -> Call | None:
    """Return the mask of the windows' cells that lie on the map, or None if there are no windows."""
    windows = tuple(axis if axis and axis.is_window else None for axis in at.read)
    sizes = tuple(size if axis else None for axis, size in zip(windows, shape(at.node), strict=True))
    return shared(points.inside, windows, sizes) if any(windows) else None


def _on_axis(setting: Any, axis: int) -> Any:
    return setting if isinstance(setting, str | int) else setting[axis % len(setting)]


def _along_axis(node: Node, read: Read) -> Call:
    """Defer an operation along `dim`. A negative `dim` stays valid with the point axis in front."""
    name, source = _first(node)
    dim = arguments(node)["dim"] % len(read) - len(read)
    _whole(read, [dim], "works along the rows")
    at = [At(each, read) for each in source] if isinstance(source, list) else At(source, read)
    if any(len(shape(each)) != len(read) for each in (source if isinstance(source, list) else [source])):
        raise Refusal("joins tensors of different ranks")
    return _again(node, **{name: at}, dim=dim)


def _slice(node: Node, read: Read) -> Call | At:
    whole = shape(node) == shape(_first(node)[1])
    return _same(node, read) if whole else _along_axis(node, read)


def _stack(node: Node, read: Read) -> Call:
    dim = arguments(node)["dim"] % len(read)
    _whole(read, [dim], "works along the rows")
    own = read[:dim] + read[dim + 1 :]
    return _again(node, tensors=[At(each, own) for each in arguments(node)["tensors"]], dim=dim - len(read))


def _drop_axes(node: Node, read: Read) -> Call:
    """Defer a reduction, or an operation that picks from an axis and removes it."""
    name, source = _first(node)
    given = arguments(node)
    rank = len(shape(source))
    dims = given.get("dim")
    axes = sorted(dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank)))
    own = list(read)
    if len(read) == rank:
        _whole(read, axes)
    else:
        for axis in axes:
            own.insert(axis, None)
    from_end = [axis - rank for axis in axes]
    new_dim = from_end[0] if isinstance(dims, int) else from_end
    return _again(node, **{name: At(source, tuple(own))}, dim=new_dim)


def _select(node: Node, read: Read) -> Call:
    """Treat taking one sample from a batch as an index, so that the other samples are not computed too."""
    source = _first(node)[1]
    given = arguments(node)
    from_batch = given["dim"] == 0 and len(read) >= 2 and operation(source) != "stack"
    if from_batch and isinstance(given["index"], int):
        return layout.sample(source, given["index"], read)
    return _drop_axes(node, read)


def _part(node: Node, read: Read) -> Call:
    if operation(operands(node)[0]) == "native_batch_norm" and node.args[1]:
        raise Refusal("takes a norm's statistics")
    return call(getitem, At(operands(node)[0], read), node.args[1])


_RULES: dict[str, Rule] = {
    **dict.fromkeys(["contiguous", "clone", "detach", "alias"], _same),
    **dict.fromkeys(_DROPOUTS, _dropout),
    **dict.fromkeys(["to", "_to_copy", "type_as"], _cast),
    **dict.fromkeys(["linear", "matmul", "mm", "layer_norm", "rms_norm"], _on_last_axes),
    **dict.fromkeys(["batch_norm", "native_batch_norm", "group_norm", "prelu"], _channel_norm),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(["softmax", "log_softmax", "cumsum", "glu", "cat", "concat", "narrow"], _along_axis),
    **dict.fromkeys(["split", "split_with_sizes", "chunk"], _along_axis),
    **dict.fromkeys([*REDUCTIONS, "unbind"], _drop_axes),
    **dict.fromkeys(layout.PERMUTATIONS, layout.permute),
    **dict.fromkeys(layout.RESHAPES, layout.reshape),
    **dict.fromkeys(["index", "index_select"], layout.look_up),
    "einsum": _einsum,
    "slice": _slice,
    "stack": _stack,
    "select": _select,
    "getitem": _part,
}
