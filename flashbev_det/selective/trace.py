"""Exports a module as a graph of ATen operators, with a guard that says for which inputs it is valid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import detect_fake_mode
from torch.export import Dim, ShapesCollection
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import TreeSpec, tree_leaves, tree_map_only

from flashbev_det.selective.nodes import Refusal, example, is_tensor, operation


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

    signature, graph = program.graph_signature, program.graph
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in signature.output_specs):
        raise Refusal("the module replaces its own state as it runs")
    drop_unused(graph)
    for node in graph.nodes:
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()) and operation(node) != "detach_":
            raise Refusal(f"`{operation(node)}` changes a tensor's shape in place")
    inputs, state, constants = [], {}, {}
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
