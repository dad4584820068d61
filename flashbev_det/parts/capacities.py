"""A capacity is a fixed number of rows for a model's points, voxels or sites.

With capacities every tensor has a static shape, which a CUDA graph and an exported package both need.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from flashbev_det.core.batch import Frame, Prediction
from flashbev_det.models import Voxelizer
from flashbev_det.models.sparse.backbone import HeightCompression
from flashbev_det.parts.model import BEVModel
from flashbev_det.settings.ops import Ops
from flashbev_ops import Sites, SparseConv

SparseLayer = SparseConv | Voxelizer | HeightCompression  # Each has a `capacity`, and gives rows and sites.

_SPARE = 256  # A small count varies by more than any share of it.


def sparse_layers(model: nn.Module) -> list[SparseLayer]:
    return [layer for layer in model.modules() if isinstance(layer, SparseLayer)]


def capacity_for(count: int, margin: float = 0.25) -> int:
    """Add a margin to a measured count. Padding costs little, since the kernels skip its products."""
    return count + math.floor(count * margin) + _SPARE


@contextmanager
def watching(
    layers: Sequence[SparseLayer], watch: Callable[[SparseLayer, Tensor, Sites], None]
) -> Iterator[None]:
    """Call `watch` with a layer and its result, whenever one of `layers` has run."""
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda own, _, result: watch(own, *result)))
        yield


@contextmanager
def overflow_flags(layers: Sequence[SparseLayer]) -> Iterator[dict[int, Tensor]]:
    """Collect the running layers' overflow flags by identity, since submanifold layers share theirs."""
    flags: dict[int, Tensor] = {}

    def note(layer: SparseLayer, features: Tensor, sites: Sites) -> None:
        if sites.overflow is not None:
            flags[id(sites.overflow)] = sites.overflow

    with watching(layers, note):
        yield flags


def run_and_count(model: BEVModel, frame: Frame, ops: Ops) -> tuple[Prediction, Tensor]:
    """Run a model whose capacities are set, without reading anything from the device.

    Returns:
        The prediction, and (1 + V,) int64: how many capacities overflowed, followed by how many voxels each
        of the V voxelizers dropped at its limit.
    """
    assert frame.lidar is not None
    layers = sparse_layers(model)
    with overflow_flags(layers) as flags:
        prediction = model(frame, ops)
    zero = frame.lidar.new_zeros((), dtype=torch.int64)
    counts = [torch.stack([zero.bool(), *flags.values()]).sum()]
    for layer in layers:
        if isinstance(layer, Voxelizer):
            counts.append(zero if layer.dropped is None else layer.dropped)
            layer.dropped = None  # torch.export refuses a module that keeps a tensor of the trace.
    return prediction, torch.stack(counts)
