"""A module becomes an ONNX file of standard operators, rewritten to stay within TensorRT's limits."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from numpy.typing import ArrayLike, DTypeLike
from onnx_ir.passes import common
from onnxscript import opset20
from torch import Tensor, nn

from flashbev_det.inference.export.tensorrt import MAX_K, beyond_limits

log = logging.getLogger(__name__)


def write_onnx(
    module: nn.Module, inputs: dict[str, Tensor], outputs: Sequence[str], path: Path
) -> Callable[..., list[Tensor]]:
    """Trace `module` on the named `inputs`, and return a function that runs the file in ONNX Runtime."""
    for name in ("onnxscript", "onnx_ir", "torch.onnx"):
        logging.getLogger(name).setLevel(logging.ERROR)  # Each pass reports itself.
    program = torch.onnx.export(
        module,
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=outputs,
        opset_version=20,
        custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
        verbose=False,
    )
    assert program is not None
    rewrite_for_tensorrt(program.model)
    if faults := beyond_limits(program.model):
        log.warning("TensorRT may refuse this graph, although ONNX Runtime takes it: %s.", "; ".join(faults))
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with this computer's paths.
    program.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])

    def run(*tensors: Tensor) -> list[Tensor]:
        feed = {name: tensor.cpu().numpy() for name, tensor in zip(inputs, tensors, strict=True)}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return run


def rewrite_for_tensorrt(model: ir.Model) -> None:
    """Apply each of `_RULES`. Call it after the exporter's optimizer, which would undo some of them."""
    for node in list(model.graph):
        op = _Builder()
        if node.op_type in _RULES and (outputs := _RULES[node.op_type](op, node, *node.inputs)):
            ir.convenience.replace_nodes_and_values(
                model.graph, node, [node], op.nodes, node.outputs, outputs
            )
    # The limits are checked on each tensor's type and shape, so the new tensors need theirs.
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.NameFixPass(),
        common.ShapeInferencePass(strict_mode=False),
    )(model)


class _Builder(ir.tape.Tape):
    """A builder records the nodes that replace one node."""

    def __call__(self, operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.op(operator, inputs, attributes)

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> ir.Value:
        return self("Constant", value=ir.tensor(np.array(values, dtype)))


def _equal(op: _Builder, node: ir.Node, a: ir.Value, b: ir.Value) -> list[ir.Value]:
    """Equal takes no booleans. The exporter compares two signs with it in every integer division."""
    return [op("Not", op("Xor", a, b))] if a.dtype == ir.DataType.BOOL else []


def _clip(op: _Builder, node: ir.Node, values: ir.Value, *bounds: ir.Value | None) -> list[ir.Value]:
    """Clip takes no integers."""
    if values.dtype is None or values.dtype.is_floating_point():
        return []
    for operator, bound in zip(("Max", "Min"), bounds, strict=False):
        values = values if bound is None else op(operator, values, bound)
    return [values] if op.nodes else []


def _top_k(op: _Builder, node: ir.Node, values: ir.Value, k: ir.Value) -> list[ir.Value]:
    """TopK must sort, and takes at most `MAX_K` values. More are taken in rounds, each from what is left."""
    node.attributes["sorted"] = ir.AttrInt64("sorted", 1)
    constant = ir.convenience.get_const_tensor(k)
    if constant is None or (count := constant.numpy().item()) <= MAX_K:
        return []
    assert values.dtype is not None
    axis = node.attributes.get_int("axis", -1)
    largest = node.attributes.get_int("largest", 1)
    dtype = values.dtype.numpy()
    if values.dtype.is_floating_point():
        ends = [-np.inf, np.finfo(dtype).min] if largest else [np.inf, np.finfo(dtype).max]
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        ends = [low, low + 1] if largest else [high, high - 1]
    taken, worst = [op.constant(end, dtype) for end in ends]
    # No value may look like the mark of a taken one, or an index could be taken twice.
    left = op("Max" if largest else "Min", values, worst)
    rounds: list[ir.Value] = []
    for start in range(0, count, MAX_K):
        if rounds:
            marks = op("Expand", taken, op("Shape", rounds[-1]))
            left = op("ScatterElements", left, rounds[-1], marks, axis=axis)
        size = op.constant([min(MAX_K, count - start)])
        settings = {"axis": axis, "largest": largest, "sorted": 1}
        rounds.append(op.op_multi_out("TopK", [left, size], settings, num_outputs=2)[1])
    indices = op("Concat", *rounds, axis=axis)
    return [op("GatherElements", values, indices, axis=axis), indices]


def _resize(op: _Builder, node: ir.Node, *_: ir.Value | None) -> list[ir.Value]:
    """Resize cannot be bicubic, as it is for a transformer's position embedding. That one is a constant."""
    if node.attributes.get_string("mode") != "cubic" or node.graph is None:
        return []
    try:
        graph = ir.convenience.extract(node.graph, [], node.outputs)
    except ValueError:  # It depends on the model's inputs.
        return []
    content = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    [values] = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, {})
    return [op.constant(values, values.dtype)]


def _grid_sample(op: _Builder, node: ir.Node, volume: ir.Value, grid: ir.Value) -> list[ir.Value]:
    """GridSample takes no volume, such as the depth weights. So its slices become one tall image.

    That is sampled in the two slices around each point. A row of zeros above and below each slice keeps its
    neighbours out.
    """
    settings = node.attributes
    is_usual = not settings.get_int("align_corners", 0) and (
        settings.get_string("mode", "linear"),
        settings.get_string("padding_mode", "zeros"),
    ) == ("linear", "zeros")
    if volume.shape is None or grid.shape is None or len(volume.shape) != 5 or not is_usual:
        return []
    batch, channels, slices, height, width = volume.shape.numpy()
    points = grid.shape.numpy()[1:4]

    def linear(values: ir.Value, factor: float, offset: float) -> ir.Value:
        scaled = op("Mul", values, op.constant(factor, np.float32))
        return op("Add", scaled, op.constant(offset, np.float32))

    padded = op("Pad", volume, op.constant([0, 0, 0, 1, 0] * 2))
    rows = slices * (height + 2)
    image = op("Reshape", padded, op.constant([batch, channels, rows, width]))
    flat = op("Reshape", grid, op.constant([batch, -1, points[2], 3]))
    x, y, z = [op("Gather", flat, op.constant([axis]), axis=3) for axis in range(3)]
    ends = [op.constant(end, np.float32) for end in (0, height + 1)]
    row = op("Clip", linear(y, height / 2, (height + 1) / 2), *ends)  # Within a padded slice.
    place = linear(z, slices / 2, (slices - 1) / 2)
    first = op("Floor", place)
    samples = []
    for step in (0, 1):
        tall = op("Add", linear(first, height + 2, step * (height + 2)), row)
        samples.append(op("GridSample", image, op("Concat", x, linear(tall, 2 / rows, 1 / rows - 1), axis=3)))
    share = op("Reshape", op("Sub", place, first), op.constant([batch, 1, -1, points[2]]))
    blended = op("Add", samples[0], op("Mul", share, op("Sub", *reversed(samples))))
    return [op("Reshape", blended, op.constant([batch, channels, *points]))]


_RULES: dict[str, Callable[..., Sequence[ir.Value]]] = {
    "Clip": _clip,
    "Equal": _equal,
    "GridSample": _grid_sample,
    "Resize": _resize,
    "TopK": _top_k,
}


def _stable_sort(values: Any, *, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    """Translate a stable sort, which the exporter lacks. ONNX's TopK gives ties to the lower index."""
    count: Any = opset20.Constant(value_ints=[values.shape[dim]])
    return opset20.TopK(values, count, axis=dim, largest=descending)
