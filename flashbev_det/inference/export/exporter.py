"""The exporter traces a model on plain tensors, writes it, and compares the file with the eager model."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from flashbev_det.core.batch import (
    Cameras,
    Detections,
    Frame,
    Memory,
    Motion,
    Prediction,
    Tensors,
    map_tensors,
)
from flashbev_det.core.errors import require
from flashbev_det.inference.comparison import Deviation, compare, errors
from flashbev_det.inference.export.aoti import package
from flashbev_det.inference.export.fixed_rig import with_fixed_rig
from flashbev_det.inference.export.raw_images import RawImages
from flashbev_det.models import Voxelizer
from flashbev_det.parts import BEVModel
from flashbev_det.parts.capacities import run_and_count, sparse_layers
from flashbev_det.settings.ops import TENSORIZED, Ops

FILES = {"aoti": "model.pt2", "onnx": "model.onnx"}
CALIBRATION = "image_from_ego"  # A file's name for `Cameras.image_from_grid`.
OVERFLOW_OUTPUTS = ("overflow", "dropped_voxels")  # The last outputs of a model with a sparse backbone.
_MEMORY = [f"memory_{name}" for name in Memory._fields]

# How far a file may be from the eager model. A voxel within rounding of a view's edge moves a few logits
# further than rounding does.
_LARGEST_ERROR = 0.25
_RMS_ERROR = 2e-3
_UNMATCHED_SHARE = 0.05


@dataclass(frozen=True)
class Checked:
    """This is the call on which a file was compared with the eager model."""

    inputs: Tensors
    outputs: Tensors
    difference: Deviation


@torch.no_grad()
def export_model(
    model: BEVModel,
    kind: str,
    path: Path,
    example: Frame,
    second: Frame,
    fixed_rig: bool = False,
    capacities: Mapping[str, int] | None = None,
    raw: RawImages | None = None,
) -> Checked:
    """Trace a model on `example`, write it, and compare the file with the eager model on `second`.

    Args:
        kind: A key of `FILES`.
        path: It is written before the comparison, so it should be one from `replacing`.
        fixed_rig: Whether the file holds the calibration of `second`, which all its frames must share.
        capacities: For a sparse backbone, the rows of each layer that makes sites, by its name.
        raw: Whatever made the images of both frames from its examples. The file then takes those instead.
    """
    inputs = named_inputs(example, fixed_rig, raw)
    checked = named_inputs(second, fixed_rig, raw)
    ops = exported_ops(kind, next(iter(checked.values())).device)
    # This call also proves the head's plan, and fills the layers' caches with real tensors before the trace.
    want = map_tensors(Tensor.cpu, model.eval()(second, ops)._replace(active=None))
    rig = None
    if fixed_rig:
        assert second.cameras is not None
        rig = second.cameras.image_from_grid
        if ops.view_transform == "tensorized":  # The kernels need less memory than any table.
            model = with_fixed_rig(model, second, ops)
    if capacities:
        model = _with_capacities(model, capacities)
    flat = _Flat(model, ops, list(inputs), rig, raw, bool(capacities)).eval()
    names = [*_output_names(want), *(OVERFLOW_OUTPUTS if capacities else ())]
    values = [each.cpu() for each in _write(kind, flat, inputs, names, path)(*checked.values())]
    outputs = iter(values)
    got = map_tensors(lambda _: next(outputs), want)
    require(
        not (capacities and next(outputs)),
        "the exported model overflows on the frame that it is checked on, so it is not written: "
        "raise room.margin",
    )
    return Checked(
        map_tensors(Tensor.cpu, checked), dict(zip(names, values, strict=True)), _require_close(got, want)
    )


def named_inputs(frame: Frame, fixed_rig: bool, raw: RawImages | None = None) -> Tensors:
    """Return an exported file's inputs for a batch, in order."""
    images, projections = frame.cameras[:2] if frame.cameras else (None, None)
    inputs = {"images": images, CALIBRATION: None if fixed_rig else projections}
    if raw and images is not None:
        inputs = {**raw.examples(len(images), images.device)}
    inputs |= {"lidar": frame.lidar, "radar": frame.radar}
    if frame.motion and frame.memory:
        inputs |= frame.motion._asdict() | dict(zip(_MEMORY, frame.memory, strict=True))
    return {name: tensor.contiguous() for name, tensor in inputs.items() if tensor is not None}


def exported_ops(kind: str, device: torch.device) -> Ops:
    """Choose a file's ops. Only a package for a GPU can hold the kernels."""
    return Ops() if kind == "aoti" and device.type == "cuda" else replace(TENSORIZED, row_selective=True)


class _Flat(nn.Module):
    """This module runs a model with its ops chosen, from plain tensors to a plain tuple.

    Args:
        inputs: The keys of `named_inputs`, whose values it takes.
        rig: The calibration, if that is no input.
        raw: The preprocessing, if the inputs are the cameras' own images.
        may_overflow: Whether the model has capacities, and so gives the `OVERFLOW_OUTPUTS` too.
    """

    rig: Tensor | None

    def __init__(
        self,
        model: BEVModel,
        ops: Ops,
        inputs: list[str],
        rig: Tensor | None,
        raw: RawImages | None,
        may_overflow: bool,
    ) -> None:
        super().__init__()
        self.model = model
        self.ops = ops
        self.inputs = inputs
        self.raw = raw
        self.may_overflow = may_overflow
        self.register_buffer("rig", rig)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        frame = self._frame(dict(zip(self.inputs, tensors, strict=True)))
        flags = []
        if self.may_overflow:
            found, counts = run_and_count(self.model, frame, self.ops)
            flags = [counts[0] > 0, counts[1:].sum()]
            found = _voided(found, flags[0])
        else:
            found = self.model(frame, self.ops)
        return (
            *(_best_first(found.detections) if found.detections else ()),
            *found.masks.values(),
            *found.outputs.values(),
            *(each.contiguous() for each in found.memory or ()),
            *flags,
        )

    def _frame(self, given: dict[str, Tensor]) -> Frame:
        """Undo `named_inputs`."""
        frame = Frame(lidar=given.get("lidar"), radar=given.get("radar"))
        if self.raw:
            given["images"] = self.raw(*(given[name] for name in self.raw.cameras))
        if "images" in given:
            projections = given[CALIBRATION] if self.rig is None else self.rig
            frame = frame._replace(cameras=Cameras(given["images"], projections))
        if self.model.temporal:
            motion = Motion(*(given[name] for name in Motion._fields))
            frame = frame._replace(motion=motion, memory=Memory(*(given[name] for name in _MEMORY)))
        return frame


def _best_first(detections: Detections) -> Detections:
    """Sort each sample's slots by score, with the unused ones last, in whichever order a head gives them."""
    boxes, scores, classes = detections
    order = scores.where(classes >= 0, -1).sort(dim=1, descending=True, stable=True).indices
    return Detections(
        boxes.gather(1, order[..., None].expand_as(boxes)), scores.gather(1, order), classes.gather(1, order)
    )


def _voided(prediction: Prediction, overflow: Tensor) -> Prediction:
    """Leave nothing that looks like a result if `overflow` () is true.

    Then every slot of the boxes is unused, the masks and other outputs are NaN, and the memory is empty.
    """

    def emptied(values: Tensor) -> Tensor:
        return values.masked_fill(overflow, 0)

    def unknown(values: Tensor) -> Tensor:
        return values.masked_fill(overflow, math.nan) if values.is_floating_point() else emptied(values)

    if prediction.detections:
        boxes, scores, classes = prediction.detections
        unused = Detections(emptied(boxes), emptied(scores), classes.masked_fill(overflow, -1))
        prediction = prediction._replace(detections=unused)
    return prediction._replace(
        masks=map_tensors(unknown, prediction.masks),
        outputs=map_tensors(unknown, prediction.outputs),
        memory=map_tensors(emptied, prediction.memory),
    )


def _output_names(prediction: Prediction) -> list[str]:
    """Name a prediction's tensors, in the order in which `_Flat` gives them."""
    return [
        *(Detections._fields if prediction.detections else ()),
        *(f"{name}_logits" for name in prediction.masks),
        *prediction.outputs,
        *(f"next_{name}" for name in _MEMORY if prediction.memory),
    ]


def _with_capacities(model: BEVModel, capacities: Mapping[str, int]) -> BEVModel:
    model = deepcopy(model)
    names = {layer: name for name, layer in model.named_modules()}
    for layer in sparse_layers(model):
        layer.capacity = capacities.get(names[layer])
        if isinstance(layer, Voxelizer):
            layer.dropped = None  # As the trace leaves it. torch.export refuses a module that it has changed.
    model.prove()
    return model


def _write(
    kind: str, flat: _Flat, inputs: dict[str, Tensor], outputs: list[str], path: Path
) -> Callable[..., Sequence[Tensor]]:
    """Write the file, and return a function that runs it."""
    with _quietly():
        if kind == "aoti":
            return package(flat, list(inputs.values()), path)
        from flashbev_det.inference.export.onnx_graph import write_onnx  # Its libraries import slowly.

        return write_onnx(flat, inputs, outputs, path)


def _require_close(got: Prediction, want: Prediction) -> Deviation:
    difference = compare(got, want)
    require(
        difference.largest < _LARGEST_ERROR
        and all(error.square().mean().sqrt() < _RMS_ERROR for error in errors(got, want))
        and difference.unmatched <= 2 + _UNMATCHED_SHARE * difference.boxes,
        f"the exported model differs from the eager one by up to {difference.largest:.2g}, and in "
        f"{difference.unmatched} of their {difference.boxes} boxes, so it is not written",
    )
    return difference


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's own use of itself.
        warnings.filterwarnings("ignore", "TensorFloat32")  # The check needs it off.
        yield
