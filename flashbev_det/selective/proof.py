"""The proof finds the values that can be deferred, that is, computed only at the points that are read.

The graph is walked backwards from its outputs. A gather whose index comes from a selection, such as a top-k,
needs its source only at some points (see `reads`). A value is deferred if all of its users need it only at
points and its operation has a rule in `rules`. The rule says at which points the operands are needed in turn.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from flashbev_det.selective.gathers import Gather, Selections, as_gather, gathered
from flashbev_det.selective.graph import (
    Refusal,
    Trace,
    Writes,
    arguments,
    example,
    is_tensor,
    operands,
    operation,
    reads_shape_only,
    written,
)
from flashbev_det.selective.primitives import BRANCHES, TAKE_SELECTED
from flashbev_det.selective.reads import At, Call, Read, needs
from flashbev_det.selective.rules import REDUCTIONS, rule_for

_OUTPUT = "it is an output of the module"


@dataclass
class Proof:
    # For each deferred value, how to compute it at each set of points where it is read.
    deferred: dict[Node, dict[Read, Call | At]] = field(default_factory=dict)
    # What runs instead of a node, such as a gather of a deferred value.
    replaced: dict[Node, Call] = field(default_factory=dict)
    refusals: dict[Node, str] = field(default_factory=dict)  # Why each other value is computed in full.
    ranks: dict[Node, Node] = field(default_factory=dict)  # The selection that depends on each value.
    selected: set[Node] = field(default_factory=set)  # Values that already come from selected rows only.

    def values_in(self, term: Call, known: Container[At]) -> list[At]:
        """List the deferred values that `term` needs beyond the `known` ones, each after those it needs."""
        found: dict[At, None] = {}
        # This keeps its own stack, because recursion would overflow on a long branch.
        pending = [(need, False) for need in needs(term)][::-1]
        while pending:
            at, is_ready = pending.pop()
            if not isinstance(at, At) or at.node not in self.deferred or at in known or at in found:
                continue
            if is_ready:
                found[at] = None
            else:
                pending += [(at, True), *[(need, False) for need in needs(self.deferred[at.node][at.read])]]
        return list(found)


def prove(trace: Trace) -> Proof:
    return _Prover(trace).run()


class _Prover:
    def __init__(self, trace: Trace) -> None:
        self.nodes = trace.nodes
        self.proof = Proof()
        self.writes = Writes(self.nodes)
        self.selections = Selections(self.nodes, trace.inputs)
        self.ancestors: dict[Node, set[Node]] = {}  # Each node counts as its own ancestor.
        for node in self.nodes:
            self.ancestors[node] = {node}.union(*(self.ancestors[each] for each in operands(node)))
        self.reads: dict[Node, dict[Read, None]] = defaultdict(dict)  # The inner dict is an ordered set.
        self.indices: dict[Node, set[Node]] = defaultdict(set)  # The indices at which a value is read.
        self.results: dict[Node, Call] = {}  # The replacement for each gather at a selection's indices.

    def run(self) -> Proof:
        for node in reversed(self.nodes):
            if not reads_shape_only(node) and not self._defer(node) and not self._gather(node):
                self._read_whole(operands(node), self._blame(node))
        for node in list(self.proof.deferred):
            if operation(node) == "getitem" and node.all_input_nodes[0] not in self.proof.deferred:
                del self.proof.deferred[node]  # Its list is computed in full, so there is nothing to defer.
        for node, result in self.results.items():
            if node.all_input_nodes[0] in self.proof.deferred:
                self.proof.replaced[node] = result
        self._find_roles()
        return self.proof

    def _defer(self, node: Node) -> bool:
        """Try to defer the node, and return whether that succeeded. All of its users have been visited."""
        if node.op != "call_function" or node in self.proof.refusals or not self.indices[node]:
            return False
        try:
            self._check_effects(node)
            steps = self._steps(node)
        except Refusal as refusal:
            self.proof.refusals[node] = f"`{operation(node)}` {refusal}"
            return False
        self.proof.deferred[node] = steps
        for step in steps.values():
            self._pass_on(node, step, self.indices[node])
        if operation(node) == BRANCHES:
            self._read_whole(operands(node), "packed branches read it")
        elif gather := as_gather(node):
            self._use_index(node, gather)
        return True

    def _check_effects(self, node: Node) -> None:
        if any(node in self.ancestors[index] for index in self.indices[node]):
            raise Refusal("decides which of its own rows are read")
        if self._overwrites(node):
            raise Refusal("writes in place")
        if (gather := as_gather(node)) and (fault := self._index_fault(gather)):
            raise Refusal(fault)
        for operand in operands(node):
            if write := self.writes.to(operand, after=node):
                raise Refusal(f"reads a value that `{operation(write)}` later writes in place")

    def _overwrites(self, node: Node) -> bool:
        """Return whether the node writes in place to a value that something else can see.

        Batch norm in training mode is excluded, because its own rule refuses it with a more useful message.
        """
        return (
            bool(written(node)) and not self.writes.is_private(node) and not arguments(node).get("training")
        )

    def _steps(self, node: Node) -> dict[Read, Call | At]:
        if operation(node) == BRANCHES and not self.reads[node]:
            return {}  # `_gather` passes the indices of each `take_selected` straight to the branches.
        if (rule := rule_for(node)) is None:
            raise Refusal("is not known to work row by row")
        return {read: rule(node, read) for read in self.reads[node]}

    def _gather(self, node: Node) -> bool:
        """If the node is a gather at a selection's indices, record the points it reads and return True."""
        if (gather := as_gather(node)) is None or self._gather_fault(gather):
            return False
        if operation(node) == TAKE_SELECTED and operation(gather.source) == BRANCHES:
            self.results[node] = Call(gather.source.target, (*gather.source.args[:3], *gather.indices))  # type: ignore[arg-type]
        elif result := gathered(node):
            self.results[node] = result
            self._pass_on(node, result, set(gather.indices))
        else:
            return False
        self._use_index(node, gather)
        return True

    def _use_index(self, node: Node, gather: Gather) -> None:
        self.indices[gather.source] |= set(gather.indices)
        self._read_whole(gather.indices + gather.plain, f"`{operation(node)}` takes it as its index")

    def _gather_fault(self, gather: Gather) -> str | None:
        return self._index_fault(gather) or self.selections.fault(gather.indices)

    def _index_fault(self, gather: Gather) -> str | None:
        for index in gather.indices + gather.plain:
            if write := self.writes.to(index, after=self.nodes[0]):
                return f"reads it at an index that `{operation(write)}` writes in place"
        return None

    def _pass_on(self, node: Node, step: Call | At, indices: set[Node]) -> None:
        """Record which operands `step` needs only at points, and which it needs in full."""
        for need in needs(step):
            if isinstance(need, At):
                self.reads[need.node][need.read] = None
                self.indices[need.node] |= indices
            elif is_tensor(need):
                self._read_whole([need], f"`{operation(node)}` uses all of it for each row")

    def _read_whole(self, values: list[Node], reason: str) -> None:
        for value in values:
            self.proof.refusals.setdefault(value, reason)

    def _blame(self, node: Node) -> str:
        """Explain, for the plan, why the operands of a node that is not deferred must be computed in full."""
        name = operation(node)
        if node.op == "output":
            return _OUTPUT
        if self._overwrites(node):
            return f"`{name}` writes in place"
        if gather := as_gather(node):
            return f"`{name}` {self._gather_fault(gather) or 'does not read it by rows'}"
        if name in REDUCTIONS:
            return f"`{name}` reduces it, and reads every row"
        if rule_for(node) is None:
            return f"`{name}` is not known to work row by row"
        reason = self.proof.refusals.get(node, f"`{name}` reads every row")
        return f"`{name}` passes every row on to an output" if reason == _OUTPUT else reason

    def _find_roles(self) -> None:
        """Record, for the plan, which values feed a selection and which already use selected rows only."""
        origin = self.selections.origin
        proof = self.proof
        # A threshold counts as a selection only if its mask is used as an index.
        selections = {each for each in origin.values() if example(each).dtype != torch.bool}
        for node in self.nodes:
            gather = as_gather(node)
            if gather and not self.selections.fault(gather.indices):
                selections |= {origin[index] for index in gather.indices if index in origin}
                proof.selected.add(node)
            elif proof.selected.intersection(operands(node)):
                proof.selected.add(node)
        for selection in filter(selections.__contains__, reversed(self.nodes)):
            proof.ranks.update(dict.fromkeys(self.ancestors[selection], selection))
