"""Helpers that inspect the nodes of an exported graph."""

import operator
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node

Size: TypeAlias = int | sympy.Expr


class Refusal(Exception):
    """Raised when a value cannot be deferred and must be computed on every row. The message says why."""


def operation(node: Node) -> str:
    """The operator's name, such as `relu`. Names outside ATen keep their namespace, to avoid confusion."""
    if isinstance(node.target, OpOverload):
        return node.target.name().partition(".")[0].removeprefix("aten::")
    if node.target is operator.getitem:
        return "getitem"
    return f"python::{getattr(node.target, '__name__', node.op)}"


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, with their defaults."""
    if not isinstance(node.target, OpOverload):
        return {}
    schema = node.target._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def example(node: Node) -> Any:
    """The fake value that tracing recorded for the node. For a list of tensors, this is the first of them."""
    value = node.meta.get("val")
    return value[0] if isinstance(value, list | tuple) and value else value


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(example(node), Tensor)


def operands(node: Node) -> list[Node]:
    """The tensors whose values the node depends on."""
    return [] if reads_shape_only(node) else [each for each in node.all_input_nodes if is_tensor(each)]


def reads_shape_only(node: Node) -> bool:
    return operation(node) in ("sym_size", "sym_numel", "_assert_tensor_metadata")


def shape(node: Node) -> tuple[Size, ...]:
    """The node's shape, in which a size that may change from call to call is a SymPy expression."""
    return tuple(map(size, example(node).shape))


def size(value: int | torch.SymInt) -> Size:
    expression = value.node.expr if isinstance(value, torch.SymInt) else sympy.Integer(value)
    return int(expression) if expression.is_Integer else expression
