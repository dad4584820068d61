"""A camera model as a file that runs without this project: images and calibration in, final boxes out."""

import errno
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from flashbev_det.deploy.compare import Difference, compare, errors
from flashbev_det.deploy.fixed_rig import with_fixed_rig
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Cameras, Detections, Frame, Memory, Motion, map_tensors
from flashbev_det.models.ops import TENSORIZED, Ops
from flashbev_det.parts import BEVModel

Runner = Callable[..., Sequence[Tensor]]

FILES = {"aoti": "model.pt2", "onnx": "model.onnx"}
CALIBRATION = "image_from_ego"  # It is `Cameras.image_from_grid`, under its released name.
_MEMORY = [f"memory_{name}" for name in Memory._fields]
# A voxel within rounding of a view's edge moves a few logits further than rounding does.
_LARGEST, _TYPICAL, _UNMATCHED = 0.25, 2e-3, 0.05


class _Flat(nn.Module):
    """The model with its ops chosen, from plain tensors to a plain tuple. A `rig` is the second input."""

    rig: Tensor | None

    def __init__(self, model: BEVModel, ops: Ops, rig: Tensor | None = None) -> None:
        super().__init__()
        self.model, self.ops = model, ops
        self.register_buffer("rig", rig)

    def forward(self, images: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """Takes the values of `named_inputs`."""
        projections, *state = others if self.rig is None else (self.rig, *others)
        frame = Frame(Cameras(images, projections))
        if state:
            frame = frame._replace(motion=Motion(*state[:2]), memory=Memory(*state[2:]))
        found = self.model(frame, self.ops)
        return (
            *(found.detections or ()),
            *found.masks.values(),
            *found.outputs.values(),
            *(found.memory or ()),
        )


def named_inputs(frame: Frame, fixed_rig: bool) -> dict[str, Tensor]:
    """An exported file's inputs, in order."""
    assert frame.cameras is not None
    inputs = {"images": frame.cameras.images}
    if not fixed_rig:
        inputs[CALIBRATION] = frame.cameras.image_from_grid
    if frame.motion and frame.memory:
        inputs |= frame.motion._asdict() | dict(zip(_MEMORY, frame.memory, strict=True))
    return inputs


def exported_ops(kind: str, device: torch.device) -> Ops:
    """Only a package for a GPU can hold the kernels."""
    return Ops() if kind == "aoti" and device.type == "cuda" else replace(TENSORIZED, row_selective=True)


@torch.no_grad()
def export_model(
    model: BEVModel,
    kind: str,
    path: Path,
    example: Frame,
    second: Frame,
    fixed_rig: bool = False,
) -> tuple[list[str], Difference]:
    """Traces on `example`, and compares with the eager model on `second`.

    With `fixed_rig`, the file holds the calibration of `second`, which all its frames must share.
    `path` is written before that check, so it should be one from `replacing`.
    Returns the names of the file's outputs, and how far they are from the eager model's.
    """
    assert second.cameras is not None
    ops, rig = exported_ops(kind, second.cameras.images.device), None
    want = model.eval()(second, ops)._replace(active=None)  # This call also proves the head's plan.
    want = map_tensors(Tensor.cpu, want)
    if fixed_rig:
        rig = second.cameras.image_from_grid
        if ops.view_transform == "tensorized":  # The kernels need less memory than any table.
            model = with_fixed_rig(model, second, ops)
    flat = _Flat(model, ops, rig).eval()
    masks = [f"{name}_logits" for name in want.masks]
    names = [*(Detections._fields if want.detections else ()), *masks, *want.outputs]
    names += [f"next_{name}" for name in _MEMORY if want.memory]
    inputs = named_inputs(example, fixed_rig)
    run = package(flat, list(inputs.values()), path) if kind == "aoti" else _onnx(flat, inputs, path, names)
    outputs = iter(run(*named_inputs(second, fixed_rig).values()))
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


def _onnx(flat: _Flat, inputs: dict[str, Tensor], path: Path, names: list[str]) -> Runner:
    from flashbev_det.deploy.onnx_graph import write_onnx  # Its libraries take seconds to import.

    with _quietly():
        return write_onnx(flat, inputs, names, path)


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's own use of itself.
        warnings.filterwarnings("ignore", "TensorFloat32")  # The check needs it off.
        yield
