"""Merging runs deferred branches of one shape together, because on a GPU their launches cost the most.

`chains` finds the runs of layers that can be merged, and `stages` orders the graph so that independent class
groups are ready at the same time. This module picks the siblings, `steps` builds their new steps, and those
call the tensor functions in `packed`. Top-k selections of one shape are merged too.

Ranking branches are never merged. A merged product may round differently, and the slightest change of a score
can select other rows, or the same rows in another order.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from operator import getitem
from typing import TypeVar

import torch
from torch.fx import Node

from flashbev_det.selective.graph import arguments, example, is_tensor, operands, operation, shape
from flashbev_det.selective.merging import packed
from flashbev_det.selective.merging.chains import PRODUCTS, Chain, find_chains
from flashbev_det.selective.merging.stages import stages
from flashbev_det.selective.merging.steps import evaluate_together
from flashbev_det.selective.proof import Proof
from flashbev_det.selective.reads import At, Axis, Call, call, shared

MIN_CHAINS = 4  # Joining the weights of three chains takes as many launches as merging them saves.

Item = TypeVar("Item")


def merge(nodes: list[Node], proof: Proof) -> tuple[Proof, list[Node]]:
    """Return a proof whose steps evaluate siblings together, and the order of the nodes that it needs."""
    if not _can_join(nodes):
        return proof, nodes
    rankings = [node for node in nodes if operation(node) == "topk" and arguments(node)["sorted"]]
    stage = stages(nodes, {*rankings, *proof.replaced})
    order = sorted(nodes, key=stage.__getitem__)
    steps = _merge_chains(order, proof, stage)
    merged_rankings = _merge_rankings(rankings, stage)
    if not steps and not merged_rankings:
        return proof, nodes
    deferred = {
        node: {read: steps.get(At(node, read), step) for read, step in own.items()}
        for node, own in proof.deferred.items()
    }
    return replace(proof, deferred=deferred, replaced=proof.replaced | merged_rankings), order


def _can_join(nodes: list[Node]) -> bool:
    """Check that weights can be concatenated. Autocast on a CPU refuses the other half precision."""
    if not torch.is_autocast_enabled("cpu"):
        return True
    foreign = {torch.float16, torch.bfloat16} - {torch.get_autocast_dtype("cpu")}
    return not any(example(node).dtype in foreign for node in nodes if is_tensor(node))


def _merge_chains(order: list[Node], proof: Proof, stage: dict[Node, int]) -> dict[At, Call]:
    """Return new steps for the results of all chains that have enough siblings."""
    due: dict[At, int] = {}  # The stage that first needs each deferred value.
    depth: dict[Node, int] = {}  # The most deferred products on any path to each node.
    for node in order:
        if node in proof.replaced:
            due |= dict.fromkeys(proof.values_in(proof.replaced[node], known=due), stage[node])
        is_product = node in proof.deferred and operation(node) in PRODUCTS
        depth[node] = max((depth[each] for each in operands(node)), default=0) + is_product

    def kind(chain: Chain) -> Hashable:
        # Chains of one depth cannot feed each other, and those of one stage have their indices in time.
        first = chain.layers[0]
        last = chain.layers[-1]
        return depth[first.node], due[last.result], chain.form, _outline(first.source)

    steps: dict[At, Call] = {}
    chains = [chain for chain in find_chains(order, proof) if chain.layers[-1].result in due]
    for alike in _grouped(chains, kind):
        by_input = _grouped(alike, lambda chain: chain.layers[0].source)
        for groups in _grouped(by_input, len):  # Only groups of equally many chains can be packed.
            if sum(map(len, groups)) >= MIN_CHAINS:
                steps |= evaluate_together(groups, proof)
    return steps


def _merge_rankings(rankings: list[Node], stage: dict[Node, int]) -> dict[Node, Call]:
    """Replace like top-k calls by one. It only compares, so a stack gives the same as each tensor."""

    def settings(node: Node) -> tuple[object, int, bool]:
        given = arguments(node)
        rank = len(shape(node))
        return given["k"], given["dim"] % rank - rank, given["largest"]

    def kind(node: Node) -> Hashable:
        return stage[node], _tensor_outline(arguments(node)["self"]), settings(node)

    replaced: dict[Node, Call] = {}
    for alike in _grouped(filter(shape, rankings), kind):
        if len(alike) > 1:
            values = tuple(arguments(node)["self"] for node in alike)
            results = shared(packed.topk, values, *settings(alike[0]))
            replaced |= {node: call(getitem, results, i) for i, node in enumerate(alike)}
    return replaced


def _outline(term: object) -> Hashable:
    """Strip a term of its values. Two values at points with the same outline have the same shape."""
    if isinstance(term, At):
        return _tensor_outline(term.node), _outline(term.read)
    if isinstance(term, Axis):
        return _outline(term.index), term.first, term.last
    if isinstance(term, Call):
        return term.function, _outline(term.args)
    if isinstance(term, Node):
        # A mask's number of points depends on its values, so it matches only itself.
        return term if example(term).dtype in (torch.bool, torch.uint8) else _tensor_outline(term)
    return tuple(map(_outline, term)) if isinstance(term, tuple) else term


def _tensor_outline(node: Node) -> Hashable:
    return shape(node), example(node).dtype, example(node).device


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Partition the items by `key`, keeping their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
