"""The tuned mode of a LiDAR model: from points to boxes as one CUDA graph, although clouds differ in size."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from flashbev_det.deploy.capacities import run_and_count, sparse_layers, watching, with_room
from flashbev_det.deploy.frame import capture, check_tuned, frozen_copy, tuning
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Frame, Prediction, map_tensors
from flashbev_det.models import Voxelizer
from flashbev_det.models.ops import Ops
from flashbev_det.parts import BEVModel
from flashbev_ops import Sites


class CloudGraph:
    """Runs a copy of a model in bfloat16, with a fixed capacity for the points and for each set of sites.

    The counts stay on the device. After a replay, one read says whether any of them overflowed. The frame
    is then captured again with more room, and rerun. Capacities never shrink, so that soon stops happening.

    If the model has other sensors too, their branches run beside the LiDAR's, whose many small kernels leave
    much of the GPU idle. `compiled` then applies to every part without a sparse layer.
    """

    def __init__(self, model: BEVModel, ops: Ops, compiled: bool = True) -> None:
        self.model, self.ops = frozen_copy(model), ops
        self.layers = sparse_layers(self.model)
        self.voxelizers = [layer for layer in self.layers if isinstance(layer, Voxelizer)]
        self.capacities: dict[Any, int] = {}
        self.frame: Any = None  # The graph's inputs.
        self.lidar_branches = [branch for branch in self.model.branches.values() if "lidar" in branch.sensors]
        others = [branch for branch in self.model.branches.values() if branch not in self.lidar_branches]
        if others and compiled:
            for part in (*others, *self.model.stages.values(), *self.model.tasks.values()):
                if not sparse_layers(part):
                    part.compile(dynamic=False)

    @torch.inference_mode()
    def __call__(self, frame: Frame) -> Prediction:
        """As `BEVModel.forward`. The result is the caller's to keep."""
        prediction = self._replay(frame) if self._fits(frame) else None
        if prediction is None:
            self._build(frame)
            prediction = self._replay(frame)
        require(prediction is not None, "the model's sites change between runs of one frame: use tuned=false")
        return prediction  # type: ignore[return-value]

    def _fits(self, frame: Any) -> bool:
        def sizes(of: Any) -> list[Any]:
            return [len(of.lidar), *((each.shape, each.dtype) for each in _others(of))]

        if self.frame is None:
            return False
        return frame.lidar.shape[1] <= self.frame.lidar.shape[1] and sizes(frame) == sizes(self.frame)

    def _replay(self, frame: Any) -> Prediction | None:
        """None after an overflow."""
        points = frame.lidar.shape[1]
        self.frame.lidar[:, :points], self.frame.lidar[:, points:] = frame.lidar, torch.nan
        for static, given in zip(_others(self.frame), _others(frame), strict=True):
            static.copy_(given)
        self.graph.replay()
        prediction = map_tensors(Tensor.clone, self.outputs)
        overflow, *dropped = self.alarms.tolist()
        if overflow:
            return None
        for voxelizer, count in zip(self.voxelizers, dropped, strict=True):
            voxelizer.warn(count)
        return prediction

    def _build(self, frame: Any) -> None:
        device, (batch, points, channels) = frame.lidar.device, frame.lidar.shape
        check_tuned(self.model, device, self.ops)
        points = max(with_room(points), 0 if self.frame is None else self.frame.lidar.shape[1])
        self.model.to(device).prove()
        with tuning(device):
            self._measure(frame)
            cloud = frame.lidar.new_full((batch, points, channels), torch.nan)
            self.frame = map_tensors(Tensor.clone, frame._replace(lidar=None))._replace(lidar=cloud)
            self.graph, (self.outputs, self.alarms) = capture(self._run)

    def _measure(self, frame: Frame) -> None:
        """Runs the frame without capacities, and gives each layer room for what it made, and some more."""

        def note(layer: Any, features: Tensor, sites: Sites) -> None:
            self.capacities[layer] = max(self.capacities.get(layer, 0), with_room(len(sites)))
            layer.to(features.dtype)  # Else its weights would be converted in every frame.

        for layer in self.layers:
            layer.capacity = None
        with watching(self.layers, note):
            self.model(frame, self.ops)
        for layer, capacity in self.capacities.items():
            layer.capacity = capacity

    def _run(self) -> tuple[Prediction, Tensor]:
        overlaps = len(self.model.branches) > 1 and self.frame.lidar.is_cuda
        with _on_own_stream(self.lidar_branches) if overlaps else nullcontext():
            return run_and_count(self.model, self.frame, self.ops)


@contextmanager
def _on_own_stream(branches: Sequence[nn.Module]) -> Iterator[None]:
    """For one call of a model. In a graph, `branches` then do not wait for those that come before them."""
    usual, own = torch.cuda.current_stream(), torch.cuda.Stream()
    own.wait_stream(usual)

    def join(*_: Any) -> None:
        torch.cuda.set_stream(usual)
        usual.wait_stream(own)

    with ExitStack() as hooks:
        for branch in branches:
            hooks.enter_context(branch.register_forward_pre_hook(lambda *_: torch.cuda.set_stream(own)))
            hooks.enter_context(branch.register_forward_hook(join, always_call=True))
        yield


def _others(frame: Frame) -> list[Tensor]:
    """The tensors of the other sensors."""
    return [leaf for leaf in tree_leaves(frame._replace(lidar=None)) if leaf is not None]
