"""Sibling chains get new steps here, which evaluate all of them at once with the functions in `packed`.

Nothing here touches a tensor. Like the proof's rules, each function builds a term (see `reads`) that
`rewrite` later turns into calls. For G groups of n chains, the term is

    gather the G inputs -> pack -> one call for each layer of all G * n chains -> unpack

and each chain's last step becomes its own item of the unpacked list.
"""

from collections.abc import Sequence
from dataclasses import replace
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from flashbev_det.selective import points
from flashbev_det.selective.graph import arguments, operation, shape
from flashbev_det.selective.merging import packed
from flashbev_det.selective.merging.chains import BATCH_NORMS, NARROW, Chain, Layer
from flashbev_det.selective.proof import Proof
from flashbev_det.selective.reads import At, Axis, Call, Shared, call, shared, substitute
from flashbev_det.selective.rules import CONVOLUTIONS, grown, on_map, padded

# These compute each point's index from that point's other indices alone.
_POINT_BY_POINT = (points.ravel, points.unravel, torch.full_like)
# These return new memory, which nothing but the next layer reads.
_ALLOCATING = (packed.linear, packed.convolve, packed.convolve_to_cell, packed.batch_norm, packed.layer_norm)


def evaluate_together(groups: list[list[Chain]], proof: Proof) -> dict[At, Call]:
    """Return a new step for each chain's result.

    Args:
        groups: G lists of n chains of one form. Those of a list share their input, and each list's input
            has the same shape and the same number of points.
        proof: It tells which inputs are deferred themselves.
    """
    chains = [chain for group in groups for chain in group]
    one_per_group = [group[0] for group in groups]  # A group's chains are all read at the same points.
    channel_axis = chains[0].channel_axis

    inputs = _gathered_inputs([chain.layers[0] for chain in one_per_group], proof)
    value = call(packed.pack, inputs, len(groups), channel_axis)
    for depth in range(len(chains[0].layers)):
        siblings = [chain.layers[depth] for chain in chains]
        if operation(siblings[0].node) in CONVOLUTIONS:
            sources = [chain.layers[depth].source for chain in one_per_group]
            value = _packed_convolution(value, siblings, sources, is_first=depth == 0)
        else:
            value = _packed_layer(value, siblings)
    results = shared(packed.unpack, value, tuple(chain.width for chain in chains), channel_axis)
    return {chain.layers[-1].result: call(getitem, results, number) for number, chain in enumerate(chains)}


def _gathered_inputs(first_layers: list[Layer], proof: Proof) -> Call | At:
    """Read the G groups' inputs at G * N points. If they come from one full value, that takes one gather."""
    sources = [layer.source for layer in first_layers]
    is_one_value = len({source.node for source in sources}) == 1
    if is_one_value and sources[0].node not in proof.deferred:
        sources = [_at_all_points(sources)]
    reads_windows = operation(first_layers[0].node) in CONVOLUTIONS
    values = [padded(source) if reads_windows else source for source in sources]
    return values[0] if len(values) == 1 else call(torch.cat, tuple(values))


def _packed_layer(value: Call, siblings: list[Layer]) -> Call:
    """Apply one layer of every chain to the packed `value`. The layer is anything but a convolution."""
    layer = siblings[0]
    name = operation(layer.node)
    if name == "linear":
        return call(packed.linear, value, *_weights(siblings))
    if name in BATCH_NORMS:
        state = _weights(siblings, ("weight", "bias", "running_mean", "running_var"))
        return call(packed.batch_norm, value, *state, arguments(layer.node)["eps"])
    if name == "layer_norm":
        return call(packed.layer_norm, value, *_weights(siblings), arguments(layer.node)["eps"])
    if name == "getitem":  # It picks a batch norm's first result, and `packed.batch_norm` has no other.
        return value
    if name in ("relu", "relu_") and value.function in _ALLOCATING and not isinstance(value, Shared):
        return call(torch.relu_, value)  # This spares a second copy of all the branches' hidden values.
    # What is left is elementwise, so one chain's step serves them all. A step such as `x * x` names its
    # operand twice, which must not compute it twice.
    computed_once = Shared(value.function, value.args, value.kwargs)
    return substitute(layer.step, layer.source, computed_once)


def _packed_convolution(value: Call, siblings: list[Layer], sources: list[At], is_first: bool) -> Call:
    """Apply one convolution of every chain to the packed windows `value`.

    Args:
        sources: Where each group's convolutions read their input.
        is_first: Whether `value` comes from `_gathered_inputs`, which has zeroed the cells outside the map.
    """
    layer = siblings[0]
    settings = arguments(layer.node)
    mask = None if is_first else on_map(_at_all_points(sources))
    inside = call(packed.pack, mask, len(sources), 1) if mask else None

    gives_one_cell = all(axis and axis.first == axis.last for axis in layer.result.read[2:])
    is_narrow = shape(layer.node)[1] <= NARROW
    is_dilated = set(settings["dilation"]) != {1}
    if gives_one_cell and is_narrow and not is_first and not is_dilated:
        return call(packed.convolve_to_cell, value, *_weights(siblings), inside)

    windows = call(torch.where, inside, value, 0) if inside else value
    _, padding = grown(layer.node, layer.result.read)
    geometry = tuple(settings["stride"]), tuple(padding), tuple(settings["dilation"])
    return call(packed.convolve, windows, *_weights(siblings), *geometry)


def _weights(
    siblings: list[Layer], names: Sequence[str] = ("weight", "bias")
) -> list[tuple[Node, ...] | None]:
    """Return, for each name, that argument of every layer, or None if the layers go without it."""
    given = [arguments(layer.node) for layer in siblings]
    return [None if given[0][name] is None else tuple(each[name] for each in given) for name in names]


def _at_all_points(values: list[At]) -> At:
    """Read the first value at the points of all of them, group after group."""
    if len(values) == 1:
        return values[0]
    by_axis = zip(*(value.read for value in values), strict=True)
    return At(values[0].node, tuple(map(_joined_axis, by_axis)))


def _joined_axis(axes: Sequence[Axis | None]) -> Axis | None:
    """Join the groups' indices on one axis. An axis that one group reads in full, all do."""
    if axes[0] is None:
        return None
    return replace(axes[0], index=_joined_index([axis.index for axis in axes if axis]))


def _joined_index(terms: Sequence[Any]) -> Any:
    """Turn G terms of one structure, each for N points, into one term for G * N points.

    Concatenating their results would do. But this descends into their arguments, and joins the points as
    early as it can, so that the arithmetic on the indices runs only once.
    """
    first = terms[0]
    if isinstance(first, tuple):
        return tuple(map(_joined_index, zip(*terms, strict=True)))
    if not isinstance(first, Shared):  # It is a constant, such as a size, which all groups share.
        return first
    if first.function is points.indices_on:
        all_points = shared(packed.join_points, tuple(term.args[0] for term in terms))
        return shared(points.indices_on, all_points, *first.args[1:])
    if first.function in _POINT_BY_POINT:
        return Shared(first.function, _joined_index([term.args for term in terms]))
    return shared(torch.cat, tuple(terms))
