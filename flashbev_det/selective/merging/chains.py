"""A chain is a run of deferred layers that feed only each other, and that `packed` can evaluate."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from torch.fx import Node

from flashbev_det.selective.graph import arguments, example, operation, shape
from flashbev_det.selective.proof import Proof
from flashbev_det.selective.reads import At, Call, needs, substitute
from flashbev_det.selective.rules import CONVOLUTIONS, is_elementwise

MAX_LAYERS = 24  # A longer run is cut into several chains, because a chain's term nests once for each layer.
MAX_WEIGHTS = 2**18  # Merging copies a layer's weights on every call, which pays only while they are small.
NARROW = 16  # Last layers of up to this many outputs fit one tile of a GPU's product, whatever their widths.

PRODUCTS = ("linear", *CONVOLUTIONS)
BATCH_NORMS = ("batch_norm", "native_batch_norm")


@dataclass(frozen=True)
class Layer:
    """A layer is one deferred operation with a single deferred operand."""

    source: At
    result: At
    step: Call | At  # How the proof computes `result` from `source`.

    @property
    def node(self) -> Node:
        return self.result.node

    @property
    def is_product(self) -> bool:
        return operation(self.node) in PRODUCTS

    @property
    def has_weights(self) -> bool:
        return operation(self.node) in (*PRODUCTS, *BATCH_NORMS, "layer_norm")


@dataclass(frozen=True)
class Chain:
    """A chain is a run of layers that begins and ends with a linear layer or a convolution."""

    layers: tuple[Layer, ...]

    @property
    def channel_axis(self) -> int:
        """The axis of channels is the same in every layer."""
        return _channel_axis(self.layers[0].node)

    @property
    def width(self) -> int:
        """The width is the number of output channels."""
        return int(shape(self.layers[-1].node)[self.channel_axis])

    @property
    def form(self) -> Hashable:
        """All that two chains must have in common to run as one, apart from their inputs."""
        forms = [_form(layer) for layer in self.layers[:-1]]
        return (*forms, _form(self.layers[-1], any_width=self.width <= NARROW))


def find_chains(nodes: list[Node], proof: Proof) -> list[Chain]:
    """Return every chain, in the graph's order. No layer is in two of them."""
    steps = {At(node, read): step for node in nodes for read, step in proof.deferred.get(node, {}).items()}
    users: dict[At | Node, set[At | Node]] = defaultdict(set)
    terms: list[tuple[At | Node, Call | At]] = [*steps.items(), *proof.replaced.items()]
    for user, term in terms:
        for need in needs(term):
            users[need].add(user)
    runs: dict[At, list[Layer]] = {}  # Keyed by each run's last result.
    for at, step in steps.items():
        if (layer := _as_layer(at, step)) is None:
            continue
        run = runs.get(layer.source)
        if run and users[layer.source] == {at} and _continues(run, layer):
            runs[at] = [*runs.pop(layer.source), layer]
        elif layer.is_product:
            runs[at] = [layer]
    for run in runs.values():
        # What follows the last product, such as an `exp` for sizes, usually differs from branch to branch.
        while not run[-1].is_product:
            run.pop()
    return [Chain(tuple(run)) for run in runs.values()]


def _as_layer(at: At, step: Call | At) -> Layer | None:
    """Return the step as a layer, or None if `packed` cannot evaluate it."""
    sources = {need for need in needs(step) if isinstance(need, At)}
    if len(sources) != 1:
        return None
    layer = Layer(sources.pop(), at, step)
    if not all(example(node).is_floating_point() for node in (at.node, layer.source.node)):
        return None
    if layer.is_product:
        given = arguments(at.node)
        sizes = shape(given["weight"])
        bias = given["bias"]
        small = all(isinstance(size, int) for size in sizes) and 0 < math.prod(sizes) <= MAX_WEIGHTS
        fits = small and given.get("groups", 1) == 1 and (bias is None or shape(bias) == sizes[:1])
    elif operation(at.node) == "getitem":
        fits = operation(layer.source.node) == "native_batch_norm"
    else:
        fits = layer.has_weights or (is_elementwise(at.node) and set(needs(step)) == {layer.source})
    return layer if fits else None


def _continues(run: list[Layer], layer: Layer) -> bool:
    """Return whether the layer can follow the run, for which it must take the same axis as its channels."""
    name = operation(layer.node)
    first = run[0].node
    if len(run) >= MAX_LAYERS or (layer.is_product and name != operation(first)):
        return False
    if name == "layer_norm" and len(arguments(layer.node)["normalized_shape"]) != 1:
        return False
    return not layer.has_weights or _channel_axis(layer.node) == _channel_axis(first)


def _channel_axis(node: Node) -> int:
    return len(shape(node)) - 1 if operation(node) in ("linear", "layer_norm") else 1


def _form(layer: Layer, any_width: bool = False) -> Hashable:
    """Describe a layer by its operation, settings and weights' shapes, but not by any values."""
    if not layer.has_weights:
        return substitute(layer.step, layer.source, None)
    form: list[Hashable] = [layer.node.target]
    for name, value in arguments(layer.node).items():
        if isinstance(value, Node) and name in ("weight", "bias", "running_mean", "running_var"):
            sizes = shape(value)[1:] if any_width else shape(value)
            form.append((sizes, example(value).dtype))
        elif name not in ("input", "momentum"):
            form.append(tuple(value) if isinstance(value, list) else value)
    return tuple(form)
