"""The tuned inference mode: a whole frame, from images to boxes, as one CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from flashbev_det.deploy.compiled import keeping_compiled
from flashbev_det.deploy.folding import fold_blocks
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Frame, Prediction, map_tensors
from flashbev_det.models.ops import Ops
from flashbev_det.parts import BEVModel

Result = TypeVar("Result")


def check_tuned(model: BEVModel, device: torch.device, ops: Ops) -> None:
    """Refuses at once what a graph cannot hold, which is any op that waits for the host."""
    require(
        ops.sparse_conv == "fused" or (ops.sparse_conv == "tensorized" and "lidar" not in model.sensors),
        f"the tuned mode needs ops.sparse_conv=fused: {ops.sparse_conv} reads its counts back to the host",
    )
    require(device.type == "cuda", "the tuned mode needs a CUDA GPU")


def capture(call: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """A graph of `call`, and the tensors that each replay overwrites. It runs on the current GPU."""
    # Compilation, tuning and first allocations cannot happen inside a capture.
    for _ in range(2):
        call()
    graph = torch.cuda.CUDAGraph()
    # torch's default stream for captures belongs to the GPU of the process's first capture. The mode lets a
    # data loader's pinning thread call CUDA meanwhile.
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        return graph, call()


def frozen_copy(model: BEVModel) -> BEVModel:
    """A copy for inference. Its convolutions are in bfloat16, or autocast would convert them every frame."""
    model = deepcopy(model).eval()
    with torch.no_grad():
        fold_blocks(model)
    for module in model.requires_grad_(False).modules():
        if isinstance(module, nn.Conv2d):
            module.to(torch.bfloat16, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


@contextmanager
def tuning(device: torch.device) -> Iterator[None]:
    """The settings under which a graph is built."""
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


class FrameGraph:
    """Runs a copy of a camera model in bfloat16 and channels-last, `compiled` or not, as one CUDA graph.

    The first call builds the graph, and fixes the images' size and the largest batch. Calibration is an input
    like the images, so it may change every frame.
    """

    def __init__(self, model: BEVModel, ops: Ops, compiled: bool = True) -> None:
        self.model, self.ops, self.compiled = frozen_copy(model), ops, compiled
        self.inputs: list[Tensor] = []

    @torch.inference_mode()
    def __call__(self, frame: Frame) -> Prediction:
        """As `BEVModel.forward`. The result is the caller's to keep."""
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
