"""A plan reports the outcome of a proof in terms of the module's own layers."""

import textwrap
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile

from torch.fx import Node

from flashbev_det.selective.graph import Trace, arguments, operands, operation, shape
from flashbev_det.selective.primitives import BRANCHES
from flashbev_det.selective.proof import Proof


@dataclass(frozen=True, repr=False)
class Plan:
    """A plan says how each branch is evaluated. A branch is a chain of layers, named after its submodule."""

    ranking: dict[str, str] = field(default_factory=dict)  # Maps a branch to the selection that it feeds.
    deferred: list[str] = field(default_factory=list)  # These now run only on the selected rows.
    refused: dict[str, str] = field(default_factory=dict)  # Maps a branch to why it cannot be deferred.
    selected: list[str] = field(default_factory=list)  # The module already runs these on selected rows.

    def __repr__(self) -> str:
        lines = []
        for selection in dict.fromkeys(self.ranking.values()):
            names = [name for name, reached in self.ranking.items() if reached == selection]
            lines.append(_listing(f"Ranking, on every row because `{selection}` selects by them", names))
        if self.selected:
            lines.append(_listing("Already on the selected rows only", self.selected))
        lines.append(
            _listing("Deferred to the selected rows", self.deferred) if self.deferred else "Nothing to defer."
        )
        for reason in dict.fromkeys(self.refused.values()):
            names = [name for name, own in self.refused.items() if own == reason]
            lines.append(_listing(f"Refused, because {reason}", names))
        return "\n".join(lines)


def _listing(title: str, names: list[str]) -> str:
    return f"{title} ({len(names)}):\n" + textwrap.fill(
        ", ".join(names), 100, initial_indent="  ", subsequent_indent="  "
    )


def describe(trace: Trace, proof: Proof) -> Plan:
    layers = _layers(trace)
    plan = Plan()

    def verdict(layer: Node) -> tuple[str, str]:
        if layer in proof.deferred:
            return "deferred", ""
        if layer in proof.selected:
            return "selected", ""
        if layer in proof.ranks:
            return "ranking", operation(proof.ranks[layer]).rpartition("::")[2]
        return "refused", proof.refusals.get(layer, "nothing reads it at selected rows")

    for chain in _chains(trace, {layer: verdict(layer) for layer in layers}):
        role, detail = verdict(chain[0])
        others = [path for layer, path in layers.items() if layer not in chain]
        names = [_name([layers[layer] for layer in chain], others)]
        if operation(chain[0]) == BRANCHES:
            count = shape(chain[0])[1] * len(arguments(chain[0])["widths"])
            names = [f"{names[0]}[{branch}]" for branch in range(count)]
        entries = getattr(plan, role)
        if isinstance(entries, dict):
            entries.update(dict.fromkeys(names, detail))
        else:
            entries += names
    return plan


def _layers(trace: Trace) -> dict[Node, str]:
    """Find the layers: nodes that combine weights with input-dependent values. Map each to its submodule."""
    owners = {node: path.rpartition(".")[0] or path for node, path in trace.state.items()}
    owners |= {node: node.name for node in trace.constants if len(shape(node)) > 1}
    varying = set(trace.inputs)
    layers = {}
    for node in trace.nodes:
        paths = [owners[operand] for operand in operands(node) if operand in owners]
        if varying.intersection(operands(node)):
            varying.add(node)
            if paths and node.op != "output":
                layers[node] = paths[0]
        elif paths:
            owners[node] = paths[0]
    return layers


def _chains(trace: Trace, verdicts: dict[Node, tuple[str, str]]) -> list[list[Node]]:
    """Group the layers into branches: sequences of layers that feed only each other and share a verdict."""
    previous: dict[Node, set[Node]] = {}
    following: dict[Node, set[Node]] = defaultdict(set)
    for node in trace.nodes:
        previous[node] = set().union(
            *({each} if each in verdicts else previous[each] for each in operands(node))
        )
        for layer in previous[node] if node in verdicts else ():
            following[layer].add(node)
    chains: dict[Node, list[Node]] = {}  # Keyed by each chain's last layer.
    for layer in verdicts:
        before = next(iter(previous[layer])) if len(previous[layer]) == 1 else None
        joins = before is not None and following[before] == {layer} and verdicts[before] == verdicts[layer]
        chains[layer] = [*chains.pop(before), layer] if before and joins else [layer]
    return list(chains.values())


def _name(own: list[str], others: list[str]) -> str:
    """Name a branch after the submodule that holds exactly its layers, or else after its first and last."""
    levels = zip(*(path.split(".") for path in own), strict=False)
    parent = ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    if own[0] == own[-1] or (parent and not any(f"{path}.".startswith(f"{parent}.") for path in others)):
        return parent or own[0]
    return f"{own[0]} to {own[-1]}"
