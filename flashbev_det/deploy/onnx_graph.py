"""A module as an ONNX file of standard operators."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnxscript import opset20
from torch import Tensor, nn

from flashbev_det.deploy.rewrites import rewrite_for_tensorrt
from flashbev_det.deploy.tensorrt import beyond_limits

log = logging.getLogger(__name__)


def write_onnx(
    module: nn.Module, inputs: dict[str, Tensor], outputs: Sequence[str], path: Path
) -> Callable[..., list[Tensor]]:
    """Traces `module` on the named `inputs`. Returns a function that runs the file in ONNX Runtime."""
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


def _stable_sort(values: Any, *, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    """The exporter lacks it. ONNX's TopK gives ties to the lower index."""
    count: Any = opset20.Constant(value_ints=[values.shape[dim]])
    return opset20.TopK(values, count, axis=dim, largest=descending)
