"""The tuned runner captures a model as CUDA graphs, and replays one for each frame."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from flashbev_det.core.batch import Frame, Prediction, map_tensors
from flashbev_det.core.errors import UserError, require
from flashbev_det.inference.tuned.folding import fold_blocks
from flashbev_det.models import Voxelizer
from flashbev_det.parts import BEVModel
from flashbev_det.parts.capacities import (
    SparseLayer,
    capacity_for,
    run_and_count,
    sparse_layers,
    watching,
)
from flashbev_det.parts.capture import capture, keeping_compiled
from flashbev_det.parts.runner import Runner
from flashbev_det.settings.ops import GRAPH_ONLY, Ops
from flashbev_ops import Sites

_RADAR_CAPACITY = 4096  # Six sweeps of nuScenes' five radars have at most 3,750 points.


class TunedRunner:
    """This replays `runner` as one CUDA graph for each number of cameras. `mode` is that of `tuned=`."""

    def __init__(self, runner: Runner, mode: bool | str = True) -> None:
        self.model = runner.model
        self.ops = runner.ops
        self.compiled = mode != GRAPH_ONLY
        self.graphs: dict[int, CloudGraph | FrameGraph] = {}
        self.radar_capacity = _RADAR_CAPACITY

    def __call__(self, frame: Frame) -> Prediction:
        for earlier in frame.past:  # The graph holds one frame, with the memory as its input and output.
            frame = frame._replace(memory=self(earlier._replace(memory=frame.memory)).memory, past=())
        frame = self.model.completed(frame)
        if frame.radar is not None:
            frame = frame._replace(radar=self._padded(frame.radar))
        cameras = 0 if frame.cameras is None else frame.cameras.images.shape[1]
        if cameras not in self.graphs:
            kind = FrameGraph if frame.lidar is None else CloudGraph
            self.graphs[cameras] = kind(self.model, self.ops, self.compiled)
        return self.graphs[cameras](frame)

    def _padded(self, points: Tensor) -> Tensor:
        """Pad radar points to the graphs' capacity. More points than that need new graphs."""
        if points.shape[1] > self.radar_capacity:
            self.radar_capacity = 2 * points.shape[1]
            self.graphs.clear()
        return F.pad(points, (0, 0, 0, self.radar_capacity - points.shape[1]), value=math.nan)


def check_tuned(model: BEVModel, device: torch.device, ops: Ops) -> None:
    """Refuse at once what a graph cannot hold, which is any op that waits for the host."""
    require(
        ops.sparse_conv == "fused" or (ops.sparse_conv == "tensorized" and "lidar" not in model.sensors),
        f"the tuned mode needs ops.sparse_conv=fused: {ops.sparse_conv} reads its counts back to the host",
    )
    require(device.type == "cuda", "the tuned mode needs a CUDA GPU")


class FrameGraph:
    """This runs a copy of a camera model in bfloat16 and channels-last, `compiled` or not, as one graph.

    The first call builds the graph, and fixes the images' size and the largest batch. Calibration is an input
    like the images, so it may change every frame.
    """

    def __init__(self, model: BEVModel, ops: Ops, compiled: bool = True) -> None:
        self.model = frozen_copy(model)
        self.ops = ops
        self.compiled = compiled
        self.inputs: list[Tensor] = []

    @torch.inference_mode()
    def __call__(self, frame: Frame) -> Prediction:
        """Predict as `BEVModel.forward` does. The result is the caller's to keep."""
        tensors = [leaf for leaf in tree_leaves(frame) if leaf is not None]
        if not self.inputs:
            self._build(map_tensors(Tensor.clone, frame), tensors[0].device)
        batch = len(tensors[0])
        for static, given in zip(self.inputs, tensors, strict=True):
            part = static if batch == static.shape[0] else static[:batch]
            if given.shape != part.shape or given.dtype != static.dtype:
                raise ValueError(
                    f"the graph takes {static.dtype} {tuple(static.shape)} or a smaller batch, "
                    f"not {given.dtype} {tuple(given.shape)}"
                )
            part.copy_(given)
        self.graph.replay()
        return map_tensors(lambda field: field[:batch].clone(), self.outputs)

    def _build(self, frame: Frame, device: torch.device) -> None:
        check_tuned(self.model, device, self.ops)
        self.model.to(device).prove()
        model = torch.compile(self.model, fullgraph=True, dynamic=False) if self.compiled else self.model
        with tuning(device):
            self.graph, self.outputs = capture(lambda: model(frame, self.ops))
        self.inputs = [leaf for leaf in tree_leaves(frame) if leaf is not None]


class CloudGraph:
    """This runs a copy of a model in bfloat16, with a fixed capacity for the points and each set of sites.

    The counts stay on the device. After a replay, one read says whether any of them overflowed. The frame
    is then captured again with larger ones, and rerun. Capacities never shrink, so that soon stops happening.

    If the model has other sensors too, `compiled` applies to every part without a sparse layer.
    """

    def __init__(self, model: BEVModel, ops: Ops, compiled: bool = True) -> None:
        self.model = frozen_copy(model)
        self.ops = ops
        self.layers = sparse_layers(self.model)
        self.voxelizers = [layer for layer in self.layers if isinstance(layer, Voxelizer)]
        self.capacities: dict[SparseLayer, int] = {}
        self.frame = Frame()  # The graph's inputs.
        others = [branch for branch in self.model.branches.values() if "lidar" not in branch.sensors]
        if others and compiled:
            for part in (*others, *self.model.stages.values(), *self.model.tasks.values()):
                if not sparse_layers(part):
                    part.compile(dynamic=False)

    @torch.inference_mode()
    def __call__(self, frame: Frame) -> Prediction:
        """Predict as `BEVModel.forward` does. The result is the caller's to keep."""
        prediction = self._replay(frame) if self._fits(frame) else None
        if prediction is None:
            self._build(frame)
            prediction = self._replay(frame)
        if prediction is None:
            raise UserError("the model's sites change between runs of one frame: use tuned=false")
        return prediction

    def _fits(self, frame: Frame) -> bool:
        def sizes(of: Frame) -> list[object]:
            return [len(_cloud(of)), *((each.shape, each.dtype) for each in _others(of))]

        if self.frame.lidar is None:
            return False
        return _cloud(frame).shape[1] <= self.frame.lidar.shape[1] and sizes(frame) == sizes(self.frame)

    def _replay(self, frame: Frame) -> Prediction | None:
        """Run the graph on a frame that fits its inputs. Return None after an overflow."""
        points = _cloud(frame).shape[1]
        _cloud(self.frame)[:, :points] = _cloud(frame)
        _cloud(self.frame)[:, points:] = torch.nan
        for static, given in zip(_others(self.frame), _others(frame), strict=True):
            static.copy_(given)
        self.graph.replay()
        prediction = map_tensors(Tensor.clone, self.outputs)
        overflow, *dropped = self.counts.tolist()
        if overflow:
            return None
        for voxelizer, count in zip(self.voxelizers, dropped, strict=True):
            voxelizer.warn(count)
        return prediction

    def _build(self, frame: Frame) -> None:
        device = _cloud(frame).device
        batch, points, channels = _cloud(frame).shape
        check_tuned(self.model, device, self.ops)
        points = max(capacity_for(points), 0 if self.frame.lidar is None else self.frame.lidar.shape[1])
        self.model.to(device).prove()
        with tuning(device):
            self._measure(frame)
            cloud = _cloud(frame).new_full((batch, points, channels), torch.nan)
            self.frame = map_tensors(Tensor.clone, frame._replace(lidar=None))._replace(lidar=cloud)
            self.graph, (self.outputs, self.counts) = capture(
                lambda: run_and_count(self.model, self.frame, self.ops)
            )

    def _measure(self, frame: Frame) -> None:
        """Run the frame without capacities, and give each layer one that holds its sites with a margin."""

        def note(layer: SparseLayer, features: Tensor, sites: Sites) -> None:
            self.capacities[layer] = max(self.capacities.get(layer, 0), capacity_for(len(sites)))
            layer.to(features.dtype)  # Else its weights would be converted in every frame.

        for layer in self.layers:
            layer.capacity = None
        with watching(self.layers, note):
            self.model(frame, self.ops)
        for layer, capacity in self.capacities.items():
            layer.capacity = capacity


def frozen_copy(model: BEVModel) -> BEVModel:
    """Copy a model for inference, with convolutions in bfloat16, which autocast would convert each frame."""
    model = deepcopy(model).eval()
    with torch.no_grad():
        fold_blocks(model)
    for module in model.requires_grad_(False).modules():
        if isinstance(module, nn.Conv2d):
            module.to(torch.bfloat16, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


@contextmanager
def tuning(device: torch.device) -> Iterator[None]:
    """Apply the settings under which a graph is built."""
    with (
        torch.cuda.device(device),
        torch.autocast(device.type, torch.bfloat16, cache_enabled=False),
        _fastest_convolutions(),
        keeping_compiled(),
    ):
        yield


@contextmanager
def _fastest_convolutions() -> Iterator[None]:
    """Let cuDNN time its algorithms, and leave the caller's precision as it is.

    `cudnn.flags` reads `allow_tf32`, which raises once a program has set an `fp32_precision`.
    """
    cudnn = torch.backends.cudnn
    before = cudnn.enabled, cudnn.benchmark, cudnn.deterministic
    cudnn.enabled = True
    cudnn.benchmark = True
    cudnn.deterministic = False
    try:
        yield
    finally:
        cudnn.enabled, cudnn.benchmark, cudnn.deterministic = before


def _cloud(frame: Frame) -> Tensor:
    assert frame.lidar is not None
    return frame.lidar


def _others(frame: Frame) -> list[Tensor]:
    """Return all of a frame's tensors but the LiDAR's."""
    return [leaf for leaf in tree_leaves(frame._replace(lidar=None)) if leaf is not None]
