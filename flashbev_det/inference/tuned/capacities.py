"""Fixed numbers of rows for a model's points, voxels and sites give every tensor a static shape."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flashbev_det.core.batch import Detections, Frame, Prediction, map_tensors
from flashbev_det.core.errors import require
from flashbev_det.models import Voxelizer
from flashbev_det.models.ops import Ops
from flashbev_det.models.sparse.backbone import HeightCompression
from flashbev_det.parts import BEVModel
from flashbev_ops import Sites, SparseConv

_SPARE = 256  # A small count varies by more than any share of it.


def sparse_layers(model: nn.Module) -> list[Any]:
    """The layers that have a `capacity`, and that give features with their sites."""
    kinds = SparseConv, Voxelizer, HeightCompression
    return [layer for layer in model.modules() if isinstance(layer, kinds)]


def with_room(count: int, margin: float = 0.25) -> int:
    """Padding costs little, since the kernels skip its products."""
    return count + math.floor(count * margin) + _SPARE


@contextmanager
def watching(layers: list[Any], watch: Callable[[Any, Tensor, Sites], None]) -> Iterator[None]:
    """Calls `watch` with a layer and its result, whenever one of `layers` has run."""
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda own, _, result: watch(own, *result)))
        yield


def run_with_alarms(model: BEVModel, frame: Frame, ops: Ops) -> tuple[Prediction, Tensor]:
    """Run a model as `run_and_count` does, but give nothing that looks like a result after an overflow.

    Then every slot of the boxes is unused, the masks and other outputs are NaN, and the memory is empty.
    """
    found, alarms = run_and_count(model, frame, ops)
    overflow = alarms[0] > 0

    def emptied(values: Tensor) -> Tensor:
        return values.masked_fill(overflow, 0)

    def unknown(values: Tensor) -> Tensor:
        return values.masked_fill(overflow, math.nan) if values.is_floating_point() else emptied(values)

    if found.detections:
        boxes, scores, classes = found.detections
        unused = Detections(emptied(boxes), emptied(scores), classes.masked_fill(overflow, -1))
        found = found._replace(detections=unused)
    found = found._replace(
        masks=map_tensors(unknown, found.masks),
        outputs=map_tensors(unknown, found.outputs),
        memory=map_tensors(emptied, found.memory),
    )
    return found, alarms


def run_and_count(model: BEVModel, frame: Frame, ops: Ops) -> tuple[Prediction, Tensor]:
    """Runs a model whose capacities are set, and reads nothing from the device.

    Returns:
        The prediction, and (1 + V,) int64: how many capacities overflowed, followed by how many voxels each
        of the V voxelizers dropped at its limit.
    """
    assert frame.lidar is not None
    layers, flags = sparse_layers(model), {}
    with watching(layers, lambda layer, features, sites: flags.update({id(sites.overflow): sites.overflow})):
        prediction = model(frame, ops)
    zero = frame.lidar.new_zeros((), dtype=torch.int64)
    alarms = [torch.stack([zero.bool(), *(flag for flag in flags.values() if flag is not None)]).sum()]
    for layer in layers:
        if isinstance(layer, Voxelizer):
            alarms.append(zero if layer.dropped is None else layer.dropped)
            layer.dropped = None  # torch.export refuses a module that keeps a tensor of the trace.
    return prediction, torch.stack(alarms)


@dataclass(frozen=True)
class Counts:
    points: dict[str, int]  # By the field of `Frame`.
    sites: dict[str, int]  # By the name of the layer that makes them.


def point_sensors(model: BEVModel) -> list[str]:
    return [sensor for sensor in model.sensors if sensor != "cameras"]


@torch.no_grad()
def largest_counts(model: BEVModel, frames: Iterable[Frame], ops: Ops) -> Counts:
    """The most that any of `frames` has. They have no batch axis, and the model has no capacities."""
    names, device = {layer: name for name, layer in model.named_modules()}, next(model.parameters()).device
    # A submanifold convolution keeps its input's sites.
    layers = [
        each
        for each in sparse_layers(model)
        if not (isinstance(each, SparseConv) and each.window.submanifold)
    ]
    points: Counter[str] = Counter()
    sites: Counter[str] = Counter()

    def note(layer: Any, features: Tensor, made: Sites) -> None:
        sites[names[layer]] = max(sites[names[layer]], len(made))

    with watching(layers, note):
        for frame in frames:
            for sensor in point_sensors(model):
                points[sensor] = max(points[sensor], len(getattr(frame, sensor)))
            if layers and frame.lidar is not None:
                model(map_tensors(lambda tensor: tensor[None].to(device), frame), ops)
    unmeasured = [names[layer] for layer in layers if names[layer] not in sites]
    require(
        not unmeasured, f"only sites from a LiDAR can be exported, and not those of {', '.join(unmeasured)}"
    )
    return Counts(dict(points), dict(sites))


def padded(clouds: list[Tensor], rows: int) -> Tensor:
    """From B clouds (P, C) of at most `rows` points to (B, rows, C), in which NaN is padding."""
    batch = clouds[0].new_full((len(clouds), rows, clouds[0].shape[1]), torch.nan)
    for sample, points in zip(batch, clouds, strict=True):
        sample[: len(points)] = points
    return batch
