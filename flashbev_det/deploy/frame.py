"""The tuned inference mode: a whole frame, from images to boxes, as one CUDA graph."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from flashbev_det.errors import require
from flashbev_det.geometry.batch import Frame, Prediction, map_tensors
from flashbev_det.models.ops import Ops
from flashbev_det.parts import BEVModel

Result = TypeVar("Result")


def static_ops(ops: Ops) -> Ops:
    """`ops` without reads by the host. spconv needs those, so the static-shape convolution replaces it."""
    require(ops.nms == "fused", "the tuned mode needs ops.nms=fused: the tensorized NMS runs on the host")
    return replace(ops, sparse_conv="tensorized")


def check_tuned(model: BEVModel, device: torch.device, ops: Ops) -> None:
    """Refuses at once what a graph cannot hold."""
    require("lidar" not in model.sensors, "tuned=true is for camera models: a scan has no fixed size")
    require(device.type == "cuda", "tuned=true needs a CUDA GPU")
    static_ops(ops)


def capture(call: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """A graph of `call`, and the tensors that each replay overwrites."""
    # Compilation, tuning and first allocations cannot happen inside a capture.
    for _ in range(2):
        call()
    graph = torch.cuda.CUDAGraph()
    # A data loader's pinning thread may call CUDA meanwhile.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        return graph, call()


class FrameGraph:
    """Runs a copy of a camera model in bfloat16 and channels-last, compiled, and replayed as one graph.

    The first call compiles, which takes a minute or two, and fixes the images' size and the largest
    batch. Calibration is an input like the images, so it may change every frame.
    """

    def __init__(self, model: BEVModel, ops: Ops) -> None:
        self.model, self.ops = deepcopy(model).eval().requires_grad_(False), static_ops(ops)
        for module in self.model.modules():
            if isinstance(module, nn.Conv2d):  # Else autocast would convert its weights in every frame.
                module.to(torch.bfloat16, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.inputs: list[Tensor] = []

    @torch.inference_mode()
    def __call__(self, frame: Frame) -> Prediction:
        """As `BEVModel.forward`. The result is the caller's to keep."""
        tensors = [leaf for leaf in tree_leaves(frame) if leaf is not None]
        if not self.inputs:
            self._build(map_tensors(Tensor.clone, frame), tensors[0].device)
        batch = len(tensors[0])
        for static, given in zip(self.inputs, tensors, strict=True):
            if given.shape != static[:batch].shape or given.dtype != static.dtype:
                raise ValueError(
                    f"the graph takes {static.dtype} {tuple(static.shape)} or a smaller batch, "
                    f"not {given.dtype} {tuple(given.shape)}"
                )
            static[:batch] = given
        self.graph.replay()
        return map_tensors(lambda field: field[:batch].clone(), self.outputs)

    def _build(self, frame: Frame, device: torch.device) -> None:
        require(device.type == "cuda", "the tuned mode needs a CUDA GPU")
        self.model.to(device).prove()
        compiled = torch.compile(self.model, fullgraph=True, dynamic=False)
        cudnn = torch.backends.cudnn
        with (
            torch.cuda.device(device),
            torch.autocast("cuda", torch.bfloat16, cache_enabled=False),
            cudnn.flags(enabled=True, benchmark=True, allow_tf32=cudnn.allow_tf32),
        ):
            self.graph, self.outputs = capture(lambda: compiled(frame, self.ops))
        self.inputs = [leaf for leaf in tree_leaves(frame) if leaf is not None]
