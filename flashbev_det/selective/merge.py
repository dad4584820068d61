"""Decides which deferred branches, and which top-k selections, run together to save launches.

Ranking branches are never merged. A merged product may round differently, and the slightest change of a score
can select other rows, or the same rows in another order.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from operator import getitem
from typing import Any, TypeVar

import torch
from torch.fx import Node

from flashbev_det.selective import packed
from flashbev_det.selective.chains import PRODUCTS, Chain, find_chains
from flashbev_det.selective.graph import arguments, example, is_tensor, operands, operation, shape
from flashbev_det.selective.proof import Proof
from flashbev_det.selective.reads import At, Axis, Call, call, shared
from flashbev_det.selective.siblings import evaluate_together
from flashbev_det.selective.stages import stages

MIN_CHAINS = 4  # Joining the weights of three chains takes as many launches as merging them saves.

Item = TypeVar("Item")


def merge(nodes: list[Node], proof: Proof) -> tuple[Proof, list[Node]]:
    """Return a proof whose steps evaluate siblings together, and the order of the nodes that it needs."""
    if not _can_join(nodes):
        return proof, nodes
    rankings = [node for node in nodes if operation(node) == "topk" and arguments(node)["sorted"]]
    stage = stages(nodes, {*rankings, *proof.replaced})
    order = sorted(nodes, key=stage.__getitem__)
    steps, merged_rankings = _merge_chains(order, proof, stage), _merge_rankings(rankings, stage)
    if not steps and not merged_rankings:
        return proof, nodes
    deferred = {
        node: {read: steps.get(At(node, read), step) for read, step in own.items()}
        for node, own in proof.deferred.items()
    }
    return replace(proof, deferred=deferred, replaced=proof.replaced | merged_rankings), order


def _can_join(nodes: list[Node]) -> bool:
    """Autocast on a CPU refuses to concatenate tensors of the half precision that it does not use itself."""
    if not torch.is_autocast_enabled("cpu"):
        return True
    foreign = {torch.float16, torch.bfloat16} - {torch.get_autocast_dtype("cpu")}
    return not any(example(node).dtype in foreign for node in nodes if is_tensor(node))


def _merge_chains(order: list[Node], proof: Proof, stage: dict[Node, int]) -> dict[At, Call]:
    due: dict[At, int] = {}  # The stage that first needs each deferred value.
    depth: dict[Node, int] = {}  # The most deferred products on any path to each node.
    for node in order:
        if node in proof.replaced:
            due |= dict.fromkeys(proof.values_in(proof.replaced[node], known=due), stage[node])
        is_product = node in proof.deferred and operation(node) in PRODUCTS
        depth[node] = max((depth[each] for each in operands(node)), default=0) + is_product

    def kind(chain: Chain) -> Hashable:
        # Chains of one depth cannot feed each other, and those of one stage have their indices in time.
        first, last = chain.layers[0], chain.layers[-1]
        return depth[first.node], due[last.result], chain.form, _outline(first.source)

    steps: dict[At, Call] = {}
    chains = [chain for chain in find_chains(order, proof) if chain.layers[-1].result in due]
    for alike in _grouped(chains, kind):
        for groups in _grouped(_grouped(alike, lambda chain: chain.layers[0].source), len):
            if sum(map(len, groups)) >= MIN_CHAINS:
                steps |= evaluate_together(groups, proof)
    return steps


def _merge_rankings(rankings: list[Node], stage: dict[Node, int]) -> dict[Node, Call]:
    """A top-k only compares, so it finds the same in a stack of tensors as in each of them."""

    def settings(node: Node) -> tuple[Any, ...]:
        given, rank = arguments(node), len(shape(node))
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


def _outline(term: Any) -> Hashable:
    """A term without its values. Two values at points with the same outline have the same shape."""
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
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
