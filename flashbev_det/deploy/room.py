"""How many points, voxels and sites an exported model has room for."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flashbev_det.deploy.capacities import sparse_layers, watching
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Frame, map_tensors
from flashbev_det.models.ops import Ops
from flashbev_det.parts import BEVModel
from flashbev_ops import Sites, SparseConv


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
