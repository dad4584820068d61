"""A module is exported as a graph of ATen operators, whose nodes and in-place writes are inspected here.

A deferred operation runs later, so its inputs must not change in the meantime.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor, nn
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import Dim, ShapesCollection
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import TreeSpec, tree_leaves, tree_map_only

Size: TypeAlias = int | sympy.Expr


class Refusal(Exception):
    """This is raised when a value cannot be deferred, and so needs every row. The message says why."""


def operation(node: Node) -> str:
    """Return the operator's name, such as `relu`. Names outside ATen keep their namespace."""
    if isinstance(node.target, OpOverload):
        return node.target.name().partition(".")[0].removeprefix("aten::")
    if node.target is operator.getitem:
        return "getitem"
    return f"python::{getattr(node.target, '__name__', node.op)}"


def arguments(node: Node) -> dict[str, Any]:
    """Return an operator's arguments by name, with their defaults."""
    if not isinstance(node.target, OpOverload):
        return {}
    schema = node.target._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def example(node: Node) -> Any:
    """Return the fake value that tracing recorded for the node, or the first of a list of them."""
    value = node.meta.get("val")
    return value[0] if isinstance(value, list | tuple) and value else value


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(example(node), Tensor)


def operands(node: Node) -> list[Node]:
    """Return the tensors whose values the node depends on."""
    return [] if reads_shape_only(node) else [each for each in node.all_input_nodes if is_tensor(each)]


def reads_shape_only(node: Node) -> bool:
    return operation(node) in ("sym_size", "sym_numel", "_assert_tensor_metadata")


def shape(node: Node) -> tuple[Size, ...]:
    """Return the node's shape, in which a size that may change between calls is a SymPy expression."""
    return tuple(map(size, example(node).shape))


def size(value: int | torch.SymInt) -> Size:
    expression = value.node.expr if isinstance(value, torch.SymInt) else sympy.Integer(value)
    return int(expression) if expression.is_Integer else expression


@dataclass(frozen=True)
class Trace:
    module: GraphModule
    inputs: list[Node]  # One for each of the flattened arguments.
    state: dict[Node, str]  # The path of each parameter and buffer.
    constants: dict[Node, Tensor]
    outputs: TreeSpec
    admits: Callable[[Sequence[Tensor]], bool]  # Whether tensors of these sizes would give the same graph.

    @property
    def nodes(self) -> list[Node]:
        return list(self.module.graph.nodes)


def trace(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    """Export the module with every size that it does not fix left symbolic. Raise `Refusal` on failure."""
    # Detaching makes new objects. Export would otherwise merge two arguments that are the same tensor.
    args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
    shapes = ShapesCollection()
    for leaf in tree_leaves((args, kwargs)):
        if isinstance(leaf, Tensor):
            shapes[leaf] = {axis: Dim.AUTO for axis, size in enumerate(leaf.shape) if size > 1}
    try:
        with torch.no_grad():
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    except Exception as error:  # Export runs the caller's code, which can fail in any way.
        first_line = str(error).strip().partition("\n")[0]
        raise Refusal(f"torch.export cannot trace the module: {first_line}") from error

    signature = program.graph_signature
    graph = program.graph
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in signature.output_specs):
        raise Refusal("the module replaces its own state as it runs")
    drop_unused(graph)
    for node in graph.nodes:
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()) and operation(node) != "detach_":
            raise Refusal(f"`{operation(node)}` changes a tensor's shape in place")
    inputs = []
    state = {}
    constants = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(node)
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            state[node] = str(spec.target)
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            constants[node] = program.constants[str(spec.target)]
        else:
            raise Refusal(f"the module holds {spec.target}, which is not a tensor")
    return Trace(program.graph_module, inputs, state, constants, program.call_spec.out_spec, _guard(inputs))


def drop_unused(graph: Graph) -> None:
    """Remove unused ATen operators. Others stay, as they may have effects that their schemas do not show."""
    graph.eliminate_dead_code(
        lambda node: (
            node.is_impure()
            or not (operation(node) == "getitem" or getattr(node.target, "namespace", "") == "aten")
        )
    )


def _guard(inputs: list[Node]) -> Callable[[Sequence[Tensor]], bool]:
    """Build a check that new inputs satisfy everything that tracing assumed.

    Export's own check is not enough: it omits strides, and the assumption that no symbolic size is 0 or 1.
    """
    fakes = [example(node) for node in inputs if is_tensor(node)]
    mode = detect_fake_mode(fakes)
    if mode is None or mode.shape_env is None:
        raise Refusal("the module has no tensor among its inputs")
    shapes = mode.shape_env
    condition = shapes.produce_guards_expression(fakes, ignore_static=False)
    code = compile(condition or "True", "<shapes>", "eval")
    return lambda tensors: shapes.evaluate_guards_expression(code, tensors)  # type: ignore[arg-type]


class Writes:
    """This finds which in-place writes can change which values, from the operators' alias annotations."""

    def __init__(self, nodes: list[Node]) -> None:
        self._position = {node: position for position, node in enumerate(nodes)}
        # The nodes whose memory each value may share. None stands for memory that the caller owns.
        self._memory: dict[Node, set[Node | None]] = {}
        for node in nodes:
            own: set[Node | None] = {None if node.op == "placeholder" else node}
            self._memory[node] = own.union(*(self._memory[source] for source in _aliased(node)))
        self._writes = [node for node in nodes if written(node) and not self.is_private(node)]

    def is_private(self, write: Node) -> bool:
        """Return whether nothing else sees what `write` overwrites, as with `ReLU(inplace=True)`."""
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
    values = arguments(node)
    targets: list[Node] = []
    for argument in node.target._schema.arguments:
        # A normalisation layer's schema does not declare that it updates its running statistics.
        updated = argument.name.startswith("running_") and (
            values.get("training") or values.get("use_input_stats")
        )
        if updated or (argument.alias_info and argument.alias_info.is_write):
            map_arg(values[argument.name], targets.append)
    return targets


def _aliased(node: Node) -> list[Node]:
    """Return the operands whose memory the node's result may share."""
    if not isinstance(node.target, OpOverload):
        return operands(node)
    if any(result.alias_info for result in node.target._schema.returns):
        return written(node) or operands(node)[:1]
    # Some composite operators, such as an inactive dropout, return their input without declaring it.
    memory = example(node).untyped_storage() if is_tensor(node) else None
    return [operand for operand in operands(node) if example(operand).untyped_storage() is memory]
