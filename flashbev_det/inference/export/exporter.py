"""A model becomes a file that runs without this project, and is compared with the model that it came from."""

import errno
import io
import os
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import flashbev_det
import flashbev_ops
from flashbev_det.core.batch import Cameras, Detections, Frame, Memory, Motion, Prediction, map_tensors
from flashbev_det.core.errors import require
from flashbev_det.inference.export.fixed_rig import with_fixed_rig
from flashbev_det.inference.tuned.capacities import run_with_alarms
from flashbev_det.models import Voxelizer
from flashbev_det.models.ops import TENSORIZED, Ops
from flashbev_det.parts import BEVModel

_SAME_BOX = 0.05  # Two boxes of one class match if their centres are within this many metres.


@dataclass(frozen=True)
class Deviation:
    """A score within rounding of a threshold, or of another score, can leave a box without a match."""

    largest: float = 0.0  # Over all masks and other outputs, and over all numbers of matching boxes.
    boxes: int = 0  # Of both runs together.
    unmatched: int = 0

    def __or__(self, other: "Deviation") -> "Deviation":
        return Deviation(
            max(self.largest, other.largest), self.boxes + other.boxes, self.unmatched + other.unmatched
        )


def errors(a: Prediction, b: Prediction) -> list[torch.Tensor]:
    """The difference of each mask's logits, of each other output, and of any memory."""
    pairs = [(a.masks, b.masks), (a.outputs, b.outputs)]
    if a.memory and b.memory:
        pairs.append((a.memory._asdict(), b.memory._asdict()))
    return [first[name].float() - second[name].float() for first, second in pairs for name in second]


def compare(a: Prediction, b: Prediction) -> Deviation:
    """Matches the boxes of the two predictions. NaN counts as infinitely far."""
    total = Deviation()
    for error in errors(a, b):
        total |= Deviation(error.abs().nan_to_num(torch.inf).max().item())
    if a.detections is None or b.detections is None:
        return total
    for sample in range(len(a.detections.boxes)):
        first, second = [
            torch.cat([d.boxes[sample], d.scores[sample, :, None], d.classes[sample, :, None]], dim=1)[
                d.classes[sample] >= 0
            ]
            for d in (a.detections, b.detections)
        ]
        gaps = (first[:, None] - second).abs().nan_to_num(torch.inf)
        gaps[..., 6] = gaps[..., 6].minimum(2 * torch.pi - gaps[..., 6]).abs()  # Yaws of pi and -pi are one.
        matches = gaps[..., [0, 1, -1]].amax(-1) < _SAME_BOX
        unmatched = int((~matches.any(0)).sum() + (~matches.any(1)).sum())
        apart = gaps.amax(-1).where(matches, torch.inf)[matches.any(1)]
        largest = apart.amin(1).max().item() if len(apart) else 0.0
        total |= Deviation(largest, len(first) + len(second), unmatched)
    return total


Runner = Callable[..., Sequence[Tensor]]

FILES = {"aoti": "model.pt2", "onnx": "model.onnx"}
CALIBRATION = "image_from_ego"  # It is `Cameras.image_from_grid`, under its released name.
ALARMS = ("overflow", "dropped_voxels")  # The last outputs of a model with a sparse backbone.
_MEMORY = [f"memory_{name}" for name in Memory._fields]
# A voxel within rounding of a view's edge moves a few logits further than rounding does.
_LARGEST, _TYPICAL, _UNMATCHED = 0.25, 2e-3, 0.05


class _Flat(nn.Module):
    """The model with its ops chosen, from plain tensors to a plain tuple.

    Args:
        inputs: The keys of `named_inputs`, whose values it takes.
        rig: The calibration, if that is no input.
        alarms: Whether the model has capacities, and so gives the `ALARMS` too.
    """

    rig: Tensor | None

    def __init__(
        self, model: BEVModel, ops: Ops, inputs: list[str], rig: Tensor | None, alarms: bool
    ) -> None:
        super().__init__()
        self.model, self.ops, self.inputs, self.alarms = model, ops, inputs, alarms
        self.register_buffer("rig", rig)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        frame, alarms = self._frame(dict(zip(self.inputs, tensors, strict=True))), []
        if self.alarms:
            found, counts = run_with_alarms(self.model, frame, self.ops)
            alarms = [counts[0] > 0, counts[1:].sum()]
        else:
            found = self.model(frame, self.ops)
        return (
            *(found.detections or ()),
            *found.masks.values(),
            *found.outputs.values(),
            *(each.contiguous() for each in found.memory or ()),
            *alarms,
        )

    def _frame(self, given: dict[str, Tensor]) -> Frame:
        """The reverse of `named_inputs`."""
        frame = Frame(lidar=given.get("lidar"), radar=given.get("radar"))
        if "images" in given:
            projections = given[CALIBRATION] if self.rig is None else self.rig
            frame = frame._replace(cameras=Cameras(given["images"], projections))
        if self.model.temporal:
            motion, memory = [[given[name] for name in names] for names in (Motion._fields, _MEMORY)]
            frame = frame._replace(motion=Motion(*motion), memory=Memory(*memory))
        return frame


def named_inputs(frame: Frame, fixed_rig: bool) -> dict[str, Tensor]:
    """An exported file's inputs, in order."""
    images, projections = frame.cameras[:2] if frame.cameras else (None, None)
    inputs = {"images": images, CALIBRATION: None if fixed_rig else projections}
    inputs |= {"lidar": frame.lidar, "radar": frame.radar}
    if frame.motion and frame.memory:
        inputs |= frame.motion._asdict() | dict(zip(_MEMORY, frame.memory, strict=True))
    return {name: tensor.contiguous() for name, tensor in inputs.items() if tensor is not None}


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
    capacities: Mapping[str, int] | None = None,
) -> tuple[list[str], Deviation]:
    """Traces on `example`, and compares with the eager model on `second`.

    With `fixed_rig`, the file holds the calibration of `second`, which all its frames must share.
    A sparse backbone needs `capacities`: the rows of each layer that makes sites, by its name.
    `path` is written before that check, so it should be one from `replacing`.
    Returns the names of the file's outputs, and how far they are from the eager model's.
    """
    inputs, checked = [named_inputs(frame, fixed_rig) for frame in (example, second)]
    ops, rig = exported_ops(kind, next(iter(checked.values())).device), None
    # This call also proves the head's plan, and fills the layers' caches with real tensors before the trace.
    want = map_tensors(Tensor.cpu, model.eval()(second, ops)._replace(active=None))
    if fixed_rig:
        assert second.cameras is not None
        rig = second.cameras.image_from_grid
        if ops.view_transform == "tensorized":  # The kernels need less memory than any table.
            model = with_fixed_rig(model, second, ops)
    if capacities:
        model = _with_capacities(model, capacities)
    flat = _Flat(model, ops, list(inputs), rig, bool(capacities)).eval()
    masks = [f"{name}_logits" for name in want.masks]
    names = [*(Detections._fields if want.detections else ()), *masks, *want.outputs]
    names += [f"next_{name}" for name in _MEMORY if want.memory]
    names += ALARMS if capacities else ()
    run = package(flat, list(inputs.values()), path) if kind == "aoti" else _onnx(flat, inputs, path, names)
    outputs = iter(run(*checked.values()))
    got = map_tensors(lambda _: next(outputs).cpu(), want)
    require(
        not (capacities and next(outputs)),
        "the exported model overflows on the frame that it is checked on, so it is not written: "
        "raise room.margin",
    )
    difference = compare(got, want)
    require(
        difference.largest < _LARGEST
        and all(error.square().mean().sqrt() < _TYPICAL for error in errors(got, want))
        and difference.unmatched <= 2 + _UNMATCHED * difference.boxes,
        f"the exported model differs from the eager one by up to {difference.largest:.2g}, and in "
        f"{difference.unmatched} of their {difference.boxes} boxes, so it is not written",
    )
    return names, difference


def _with_capacities(model: BEVModel, capacities: Mapping[str, int]) -> BEVModel:
    model = deepcopy(model)
    layers = dict[str, Any](model.named_modules())
    for name, rows in capacities.items():
        layers[name].capacity = rows
    for layer in layers.values():
        if isinstance(layer, Voxelizer):
            layer.dropped = None  # As the trace leaves it. torch.export refuses a module that it has changed.
    model.prove()
    return model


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
    _write_without_paths(content, path)
    return torch._inductor.aoti_load_package(str(path))


def _write_without_paths(archive: io.BytesIO, path: Path) -> None:
    """Copy a package, with underscores in the place of this computer's folders, which have the user's name.

    The compilers leave them in comments, assertions and debug sections. Each keeps its length, so that no
    offset in a binary moves. The loader looks for a GPU's kernels by their file names alone.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir  # It takes a second to import.

    packages = [Path(str(each.__file__)).parents[1] for each in (torch, flashbev_det, flashbev_ops)]
    folders = [Path.home(), Path.cwd(), *packages]
    folders += map(Path, [cache_dir(), sys.prefix, sys.base_prefix, *sys.path])
    names = {os.fsencode(form) for each in folders for form in (each.absolute(), each.resolve())}
    # A name as short as /tmp could also be four bytes of the weights.
    longest_first = sorted((name for name in names if len(name) > 4), key=len, reverse=True)
    pattern = re.compile(rb"(?:%b)(?=[/\0\s\"'])" % b"|".join(map(re.escape, longest_first)))
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(path, "w") as target:
        for member in source.namelist():
            content = pattern.sub(lambda found: b"/".ljust(len(found[0]), b"_"), source.read(member))
            target.writestr(zipfile.ZipInfo(member), content)


def _onnx(flat: _Flat, inputs: dict[str, Tensor], path: Path, names: list[str]) -> Runner:
    from flashbev_det.inference.export.onnx_graph import write_onnx  # Its libraries take seconds to import.

    with _quietly():
        return write_onnx(flat, inputs, names, path)


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's own use of itself.
        warnings.filterwarnings("ignore", "TensorFloat32")  # The check needs it off.
        yield
