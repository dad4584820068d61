"""Tracks in-place writes. A deferred operation runs later, so its inputs must not change in the meantime."""

from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Node
from torch.fx.node import map_arg

from flashbev_det.selective.nodes import arguments, example, is_tensor, operands, operation, reads_shape_only


class Writes:
    """Finds which in-place writes can change which values, from the operators' alias annotations."""

    def __init__(self, nodes: list[Node]) -> None:
        self._position = {node: position for position, node in enumerate(nodes)}
        # The nodes whose memory each value may share. None stands for memory that the caller owns.
        self._memory: dict[Node, set[Node | None]] = {}
        for node in nodes:
            own: set[Node | None] = {None if node.op == "placeholder" else node}
            self._memory[node] = own.union(*(self._memory[source] for source in _aliased(node)))
        self._writes = [node for node in nodes if written(node) and not self.is_private(node)]

    def is_private(self, write: Node) -> bool:
        """Whether nothing else sees the value that `write` overwrites, as with `ReLU(inplace=True)`."""
        if written(write) != list(write.args[:1]) or not operation(write).endswith("_"):
            return False
        pending = written(write)
        while pending:
            value = pending.pop()
            if value.op == "placeholder" or sum(not reads_shape_only(user) for user in value.users) > 1:
                return False
            pending += _aliased(value)
        return True

    def to(self, value: Node, after: Node) -> Node | None:
        """Return a write that may change `value` once the node `after` has run, if there is one."""
        for write in self._writes:
            if self._position[write] > self._position[after] and any(
                self._memory[target] & self._memory[value] for target in written(write)
            ):
                return write
        return None


def written(node: Node) -> list[Node]:
    if isinstance(node.target, HigherOrderOperator):  # Its body is not inspected, so assume the worst.
        return operands(node)
    if not isinstance(node.target, OpOverload):
        return []
    values, targets = arguments(node), list[Node]()
    for argument in node.target._schema.arguments:
        # A normalisation layer's schema does not declare that it updates its running statistics.
        updated = argument.name.startswith("running_") and (
            values.get("training") or values.get("use_input_stats")
        )
        if updated or (argument.alias_info and argument.alias_info.is_write):
            map_arg(values[argument.name], targets.append)
    return targets


def _aliased(node: Node) -> list[Node]:
    """The operands whose memory the node's result may share."""
    if not isinstance(node.target, OpOverload):
        return operands(node)
    if any(result.alias_info for result in node.target._schema.returns):
        return written(node) or operands(node)[:1]
    # Some composite operators, such as an inactive dropout, return their input without declaring it.
    memory = example(node).untyped_storage() if is_tensor(node) else None
    return [operand for operand in operands(node) if example(operand).untyped_storage() is memory]
