"""A camera model as a file that runs without this project: images and calibration in, final boxes out."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flashbev_det.deploy.compare import Difference, compare
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Detections, Prediction
from flashbev_det.models import Model
from flashbev_det.models.ops import TENSORIZED, Ops

Runner = Callable[..., Sequence[Tensor]]

FILES = {"aoti": "model.pt2", "onnx": "model.onnx"}
INPUTS = ("images", "image_from_ego")
# A voxel within rounding of a view's edge moves a few logits further than rounding does.
_LARGEST, _TYPICAL, _UNMATCHED = 0.25, 2e-3, 0.05


class _Flat(nn.Module):
    """The model with its ops chosen, and a plain tuple for a result."""

    def __init__(self, model: Model, ops: Ops) -> None:
        super().__init__()
        self.model, self.ops = model, ops

    def forward(self, images: Tensor, image_from_ego: Tensor) -> tuple[Tensor, ...]:
        detections, logits, _ = self.model(images, image_from_ego, self.ops)
        return *(detections or ()), logits


def output_names(model: Model) -> list[str]:
    return [*(Detections._fields if hasattr(model, "head") else ()), "vehicle_logits"]


def exported_ops(kind: str, device: torch.device) -> Ops:
    """Only a package for a GPU can hold the kernels. spconv would need its own library."""
    if kind == "aoti" and device.type == "cuda":
        return replace(Ops(), sparse_conv="tensorized")
    return replace(TENSORIZED, row_selective=True)


@torch.no_grad()
def export_model(
    model: Model, kind: str, path: Path, example: Sequence[Tensor], second: Sequence[Tensor]
) -> Difference:
    """Trace on `example`, and compare with the eager model on `second`. A file that differs is not kept."""
    flat, partial = _Flat(model, exported_ops(kind, example[0].device)).eval(), path.with_stem("partial")
    try:
        run = package(flat, example, partial) if kind == "aoti" else _onnx(flat, example, partial)
        got, want = [_prediction([each.cpu() for each in form(*second)]) for form in (run, flat)]
        difference, error = compare(got, want), got.vehicle_logits - want.vehicle_logits  # type: ignore[operator]
        require(
            difference.largest < _LARGEST
            and error.square().mean().sqrt() < _TYPICAL
            and difference.unmatched <= 2 + _UNMATCHED * difference.boxes,
            f"the exported model differs from the eager one by up to {difference.largest:.2g}, and in "
            f"{difference.unmatched} of their {difference.boxes} boxes, so it is not written",
        )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return difference


def package(module: nn.Module, example: Sequence[Tensor], path: Path) -> Runner:
    """Write an AOTInductor package, and load it again."""
    program = torch.export.export(module, tuple(example))
    try:
        with _quietly():
            torch._inductor.aoti_compile_and_package(program, package_path=str(path))
    except Exception as error:
        require("InvalidCxxCompiler" not in repr(error), "format=aoti needs a C++ compiler, such as g++")
        raise
    return torch._inductor.aoti_load_package(str(path))


def _onnx(flat: _Flat, example: Sequence[Tensor], path: Path) -> Runner:
    import onnxruntime
    from onnxscript import opset20

    def stable_sort(values: Any, *, stable: bool, dim: int = -1, descending: bool = False) -> Any:
        """The exporter lacks it. ONNX's TopK gives ties to the lower index."""
        count: Any = opset20.Constant(value_ints=[values.shape[dim]])
        return opset20.TopK(values, count, axis=dim, largest=descending)

    for name in ("onnxscript", "onnx_ir", "torch.onnx"):
        logging.getLogger(name).setLevel(logging.ERROR)  # Each pass reports itself.
    with _quietly():
        program = torch.onnx.export(
            flat,
            tuple(example),
            input_names=INPUTS,
            output_names=output_names(flat.model),
            opset_version=20,
            custom_translation_table={torch.ops.aten.sort.stable: stable_sort},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with this computer's paths.
    program.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: tensor.cpu().numpy() for name, tensor in zip(INPUTS, inputs, strict=True)}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return run


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's own use of itself.
        warnings.filterwarnings("ignore", "TensorFloat32")  # The check needs it off.
        yield


def _prediction(outputs: Sequence[Tensor]) -> Prediction:
    return Prediction(Detections(*outputs[:-1]) if len(outputs) > 1 else None, outputs[-1])
