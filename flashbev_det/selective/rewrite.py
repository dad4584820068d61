"""A traced graph is rebuilt so that each deferred value is computed only where a gather reads it."""

from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from flashbev_det.selective import points
from flashbev_det.selective.gathers import located
from flashbev_det.selective.graph import (
    Refusal,
    Trace,
    drop_unused,
    example,
    operation,
    reads_shape_only,
    shape,
    size,
)
from flashbev_det.selective.proof import Proof
from flashbev_det.selective.reads import At, Axis, Call, Shared

Bindings = Mapping[Any, Callable[..., Any]]


def rewrite(trace: Trace, proof: Proof, bindings: Bindings, order: list[Node] | None = None) -> GraphModule:
    """Build a function of (module, context, *flattened arguments) that returns the flattened result.

    The function holds no weights. It reads them from the module on each call, so they cannot go stale. Each
    operator in `bindings` is replaced by its function, whose first two arguments are the module and the
    context. The nodes run in `order`, which by default is the trace's own.
    """
    return _Rewriter(trace, proof, bindings).run(order or trace.nodes)


class _Rewriter:
    def __init__(self, trace: Trace, proof: Proof, bindings: Bindings) -> None:
        self.trace = trace
        self.proof = proof
        self.bindings = bindings
        self.graph = Graph()
        self.bound = self.graph.placeholder("module"), self.graph.placeholder("context")
        inputs = {node: self.graph.placeholder(f"input_{i}") for i, node in enumerate(trace.inputs)}
        self.made: dict[Any, Any] = inputs  # The new graph's value for each term that has been emitted.

    def run(self, order: list[Node]) -> GraphModule:
        held: dict[str, Any] = {}
        for node in order:
            if node in self.trace.state and node.users:
                self.made[node] = self._attribute(self.trace.state[node])
            elif node in self.trace.constants or node.op == "get_attr":
                attribute = getattr(self.trace.module, str(node.target), None)
                held[node.name] = self.trace.constants.get(node, attribute)
                self.made[node] = self.graph.get_attr(node.name)
            elif node.op == "output":
                self.graph.output(self._emit(node.args[0]))
            elif node.op == "call_function" and node not in self.proof.deferred:
                self.made[node] = self._replace(node)
        drop_unused(self.graph)
        return GraphModule(held, self.graph)

    def _attribute(self, path: str) -> Any:
        if path and path not in self.made:
            owner, _, name = path.rpartition(".")
            self.made[path] = self.graph.call_function(getattr, (self._attribute(owner), name))
        return self.made[path] if path else self.bound[0]

    def _replace(self, node: Node) -> Any:
        if reads_shape_only(node) and node.all_input_nodes[0] in self.proof.deferred:
            return None if example(node) is None else self._emit(size(example(node)))
        if result := self.proof.replaced.get(node):
            for at in self.proof.values_in(result, known=self.made):
                self.made[at] = self._emit(self.proof.deferred[at.node][at.read])
            return self._emit(result)
        return self._emit(Call(node.target, node.args, tuple(node.kwargs.items())))  # type: ignore[arg-type]

    def _emit(self, term: Any) -> Any:
        if isinstance(term, Node | At | Shared | sympy.Expr):
            if term not in self.made:
                self.made[term] = self._make(term)
            return self.made[term]
        return self._make(term)

    def _make(self, term: Any) -> Any:
        if isinstance(term, At):
            return self._emit(Call(points.take, (term.node, term.read)))
        if isinstance(term, Axis):
            return self._emit((term.index, term.first, term.last))
        if isinstance(term, Call):
            args = self._emit(term.args)
            kwargs = dict(self._emit(term.kwargs))
            if term.function in self.bindings:
                return self.graph.call_function(self.bindings[term.function], (*self.bound, *args), kwargs)
            return self.graph.call_function(term.function, args, kwargs)
        if isinstance(term, sympy.Expr):
            return self._size(term)
        if isinstance(term, tuple | list):
            return (tuple if isinstance(term, tuple) else list)(map(self._emit, term))
        return term

    def _size(self, expression: sympy.Expr) -> Any:
        """Emit a symbolic size. Read it from the first value that has it, or compute it from its symbols."""
        for node in self.trace.nodes:
            value = example(node)
            if isinstance(value, torch.SymInt) and node in self.made and size(value) == expression:
                return self.made[node]
            if isinstance(node.meta.get("val"), torch.Tensor) and expression in shape(node):
                if node in self.made:
                    return self.graph.call_method("size", (self.made[node], shape(node).index(expression)))
                if node in self.proof.deferred and operation(node) == "index" and expression.is_Symbol:
                    return self._emit(Call(points.count, (located(node)[0],)))  # The mask's True count.
        if expression.is_Symbol:
            raise Refusal("a size of the deferred values cannot be told from the others")
        tracer = GraphAppendingTracer(self.graph)
        symbols = {symbol: Proxy(self._emit(symbol), tracer) for symbol in expression.free_symbols}
        return sympy_interp(PythonReferenceAnalysis, symbols, expression).node
