"""Builds the term that evaluates chains of one form together, with the functions in `packed`."""

from collections.abc import Sequence
from dataclasses import replace
from operator import getitem
from typing import Any

import torch

from flashbev_det.selective import packed, points
from flashbev_det.selective.chains import BATCH_NORMS, NARROW, Chain, Layer
from flashbev_det.selective.graph import arguments, operation, shape
from flashbev_det.selective.proof import Proof
from flashbev_det.selective.reads import At, Axis, Call, Read, Shared, call, shared, substitute
from flashbev_det.selective.rules import CONVOLUTIONS, grown, on_map, padded

# These compute each point's index from that point's other indices alone.
_POINT_BY_POINT = (points.ravel, points.unravel, torch.full_like)
# These return new memory, which nothing but the next layer reads.
_FRESH = (packed.linear, packed.convolve, packed.convolve_to_cell, packed.batch_norm, packed.layer_norm)


def evaluate_together(groups: list[list[Chain]], proof: Proof) -> dict[At, Call]:
    """Return a new step for each chain's result.

    Args:
        groups: G lists of n chains of one form. Those of a list share their input, and each list's input
            has the same shape and the same number of points.
    """
    chains = [chain for group in groups for chain in group]
    leaders, channels = [group[0] for group in groups], chains[0].channels
    value = call(packed.pack, _input([chain.layers[0] for chain in leaders], proof), len(groups), channels)
    for depth in range(len(chains[0].layers)):
        layers = [chain.layers[depth] for chain in chains]
        if operation(layers[0].node) in CONVOLUTIONS:
            sources = [chain.layers[depth].source for chain in leaders]
            value = _convolution(value, layers, sources, is_first=depth == 0)
        else:
            value = _layer(value, layers)
    results = shared(packed.unpack, value, tuple(chain.width for chain in chains), channels)
    return {chain.layers[-1].result: call(getitem, results, i) for i, chain in enumerate(chains)}


def _input(firsts: list[Layer], proof: Proof) -> Call | At:
    """The groups' inputs at G * N points. If they come from one full value, that takes one gather."""
    sources = [layer.source for layer in firsts]
    if len({at.node for at in sources}) == 1 and sources[0].node not in proof.deferred:
        sources = [_joined(sources)]
    values = [padded(at) if operation(firsts[0].node) in CONVOLUTIONS else at for at in sources]
    return values[0] if len(values) == 1 else call(torch.cat, tuple(values))


def _layer(value: Call, layers: list[Layer]) -> Call:
    first, name = layers[0], operation(layers[0].node)
    if name == "linear":
        return call(packed.linear, value, *_weights(layers))
    if name in BATCH_NORMS:
        state = _weights(layers, ("weight", "bias", "running_mean", "running_var"))
        return call(packed.batch_norm, value, *state, arguments(first.node)["eps"])
    if name == "layer_norm":
        return call(packed.layer_norm, value, *_weights(layers), arguments(first.node)["eps"])
    if name == "getitem":  # It picks a batch norm's first result, and `packed.batch_norm` has no other.
        return value
    if name in ("relu", "relu_") and value.function in _FRESH and not isinstance(value, Shared):
        return call(torch.relu_, value)  # This spares a second copy of all the branches' hidden values.
    # A step such as `x * x` names its operand twice, which must not compute it twice.
    return substitute(first.step, first.source, Shared(value.function, value.args, value.kwargs))


def _convolution(value: Call, layers: list[Layer], sources: list[At], is_first: bool) -> Call:
    first, given = layers[0], arguments(layers[0].node)
    # `_input` has already zeroed the first layer's cells outside the map.
    mask = None if is_first else on_map(_joined(sources))
    inside = call(packed.pack, mask, len(sources), 1) if mask else None
    to_cell = all(axis and axis.first == axis.last for axis in first.result.read[2:])
    if to_cell and not is_first and shape(first.node)[1] <= NARROW and set(given["dilation"]) == {1}:
        return call(packed.convolve_to_cell, value, *_weights(layers), inside)
    value = call(torch.where, inside, value, 0) if inside else value
    settings = given["stride"], grown(first.node, first.result.read)[1], given["dilation"]
    return call(packed.convolve, value, *_weights(layers), *map(tuple, settings))


def _weights(layers: list[Layer], names: Sequence[str] = ("weight", "bias")) -> list[Any]:
    """For each name, that argument of every layer, or None if the layers go without it."""
    given = [arguments(layer.node) for layer in layers]
    return [given[0][name] and tuple(each[name] for each in given) for name in names]


def _joined(values: list[At]) -> At:
    """The first value, at the points of all of them, group after group."""
    if len(values) == 1:
        return values[0]
    read: Read = tuple(map(_joined_axis, zip(*(at.read for at in values), strict=True)))
    return At(values[0].node, read)


def _joined_axis(axes: Sequence[Axis | None]) -> Axis | None:
    return axes[0] and replace(axes[0], index=_joined_index([axis.index for axis in axes if axis]))


def _joined_index(terms: Sequence[Any]) -> Any:
    """Join the points as early as possible, so that the arithmetic on their indices runs only once."""
    first = terms[0]
    if isinstance(first, tuple):
        return tuple(map(_joined_index, zip(*terms, strict=True)))
    if not isinstance(first, Shared):
        return first
    if first.function is points.indices_on:
        together = shared(packed.join_points, tuple(term.args[0] for term in terms))
        return shared(points.indices_on, together, *first.args[1:])
    if first.function in _POINT_BY_POINT:
        return Shared(first.function, _joined_index([term.args for term in terms]))
    return shared(torch.cat, tuple(terms))
