"""A camera model as a file that runs without this project: images and calibration in, final boxes out."""

import errno
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flashbev_det.deploy.compare import Difference, compare, errors
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Cameras, Detections, Frame, Prediction, map_tensors
from flashbev_det.models.ops import TENSORIZED, Ops
from flashbev_det.parts import BEVModel

Runner = Callable[..., Sequence[Tensor]]

FILES = {"aoti": "model.pt2", "onnx": "model.onnx"}
INPUTS = ("images", "image_from_ego")  # The second is `Cameras.image_from_grid`, under its released name.
# A voxel within rounding of a view's edge moves a few logits further than rounding does.
_LARGEST, _TYPICAL, _UNMATCHED = 0.25, 2e-3, 0.05


class _Flat(nn.Module):
    """The model with its ops chosen, from plain tensors to a plain tuple."""

    def __init__(self, model: BEVModel, ops: Ops) -> None:
        super().__init__()
        self.model, self.ops = model, ops

    def predict(self, images: Tensor, image_from_grid: Tensor) -> Prediction:
        return self.model(Frame(Cameras(images, image_from_grid)), self.ops)._replace(active=None)

    def forward(self, images: Tensor, image_from_ego: Tensor) -> tuple[Tensor, ...]:
        found = self.predict(images, image_from_ego)
        return *(found.detections or ()), *found.masks.values(), *found.outputs.values()


def exported_ops(kind: str, device: torch.device) -> Ops:
    """Only a package for a GPU can hold the kernels."""
    return Ops() if kind == "aoti" and device.type == "cuda" else replace(TENSORIZED, row_selective=True)


@torch.no_grad()
def export_model(
    model: BEVModel, kind: str, path: Path, example: Sequence[Tensor], second: Sequence[Tensor]
) -> tuple[list[str], Difference]:
    """Traces on `example`, and compares with the eager model on `second`.

    `path` is written before that check, so it should be one from `replacing`.
    Returns the names of the file's outputs, and how far they are from the eager model's.
    """
    flat = _Flat(model, exported_ops(kind, example[0].device)).eval()
    want = map_tensors(Tensor.cpu, flat.predict(*second))  # This call also proves the head's plan.
    masks = [f"{name}_logits" for name in want.masks]
    names = [*(Detections._fields if want.detections else ()), *masks, *want.outputs]
    run = package(flat, example, path) if kind == "aoti" else _onnx(flat, example, path, names)
    outputs = iter(run(*second))
    got = map_tensors(lambda _: next(outputs).cpu(), want)
    difference = compare(got, want)
    require(
        difference.largest < _LARGEST
        and all(error.square().mean().sqrt() < _TYPICAL for error in errors(got, want))
        and difference.unmatched <= 2 + _UNMATCHED * difference.boxes,
        f"the exported model differs from the eager one by up to {difference.largest:.2g}, and in "
        f"{difference.unmatched} of their {difference.boxes} boxes, so it is not written",
    )
    return names, difference


def package(module: nn.Module, example: Sequence[Tensor], path: Path) -> Runner:
    """Write an AOTInductor package, and load it again."""
    program = torch.export.export(module, tuple(example))
    content = io.BytesIO()  # Python reports a failed write with its cause, which torch's own writer does not.
    try:
        with _quietly():
            torch._inductor.aoti_compile_and_package(program, package_path=content)
    except Exception as error:
        require("InvalidCxxCompiler" not in repr(error), "format=aoti needs a C++ compiler, such as g++")
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # The compiler and torch give only the words.
            if os.strerror(code) in str(error):
                raise OSError(
                    code, f"{os.strerror(code)}, here or in torch's folder of compiled files"
                ) from error
        raise
    path.write_bytes(content.getbuffer())
    return torch._inductor.aoti_load_package(str(path))


def _onnx(flat: _Flat, example: Sequence[Tensor], path: Path, names: list[str]) -> Runner:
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
            output_names=names,
            opset_version=20,
            custom_translation_table={torch.ops.aten.sort.stable: stable_sort},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with this computer's paths.
    program.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])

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
