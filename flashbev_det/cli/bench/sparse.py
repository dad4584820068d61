"""Our sparse convolution beside spconv, in `voxelnext`: the backbone, a whole frame, and a training step."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashbev_det.cli.bench.latency import Latency, device_time, latencies
from flashbev_det.cli.bench.lidar import as_new, busy_model, first_sample, generated_sample
from flashbev_det.core.batch import Batch, Frame, map_tensors
from flashbev_det.inference.tuned.graphs import CloudGraph
from flashbev_det.models.ops import Ops
from flashbev_det.models.sparse.spconv import LIBRARIES
from flashbev_det.parts import BEVModel
from flashbev_det.settings.model import parts_of
from flashbev_det.settings.training import RunSettings
from flashbev_det.training.optimizer import build_optimizer

_DTYPES = {"float32": torch.float32, "float16": torch.float16}
_BOUNDS = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}  # Unrelated features would differ by 1.
_MOST_VOXELS = 1_600_000  # Of the large cloud: ten times the recipe's limit.

Calls = dict[str, Callable[[], Any]]


@dataclass(frozen=True)
class Row:
    work: str
    backend: str
    precision: str
    latency: Latency
    device_us: float  # The sum over its kernels and copies.
    error: (
        float | None
    )  # The relative norm of the backbone's difference from the tensorized one's in float32.


@dataclass(frozen=True)
class CloudResult:
    name: str
    points: int
    voxels: int
    rows: list[Row]


def run_sparse(run: RunSettings, root: str | None, repeats: int) -> list[CloudResult]:
    """The model is untrained, with a head that finds a crowd. `root` adds its first sample's cloud."""
    torch.backends.cuda.matmul.allow_tf32 = False
    installed = [*(name for name in LIBRARIES if importlib.util.find_spec(name)), "fused"]
    usual = [name for name in installed if name != "spconv_triton"]
    timed: list[tuple[Any, ...]] = []
    for name, batch, settings in _clouds(run, root):
        model, frame = busy_model(settings, batch.frame), batch.frame
        # spconv-triton takes minutes to tune its kernels, so it runs only the first cloud's backbone.
        backends = usual if timed else installed
        errors = _errors(model, frame, backends)
        works = {
            "backbone": _backbones(model, frame, backends),
            "frame": _frames(model, frame, usual),
            "training step": _steps(model, batch, run, usual),
        }
        times = {work: (calls, latencies(calls, repeats)) for work, calls in works.items()}
        voxels, _ = model.branches["lidar"].voxels(frame.lidar)
        timed.append((name, frame.lidar.shape[1], len(voxels), errors, times))

    def rows(errors: dict[str, float], works: dict[str, Any]) -> Iterator[Row]:
        for work, (calls, times) in works.items():
            for name, call in calls.items():
                backend, precision = name.split(", ")
                error = errors.get(name) if work == "backbone" else None
                yield Row(work, backend, precision, times[name], device_time(call), error)

    # The device times come last, because the profiler slows every launch after it.
    return [CloudResult(name, points, voxels, list(rows(*rest))) for name, points, voxels, *rest in timed]


def _clouds(run: RunSettings, root: str | None) -> Iterator[tuple[str, Any, RunSettings]]:
    """Each as a batch of one sample on the GPU, with the settings of a model that keeps all its voxels."""
    generated = map_tensors(Tensor.cuda, generated_sample(run))
    yield "generated", generated, run
    if root is not None:
        yield "the dataset's first", map_tensors(Tensor.cuda, first_sample(run, root)), run
    large = torch.cat([_turned(generated.frame.lidar, 2 * math.pi * n / 10) for n in range(10)], dim=1)
    run = deepcopy(run)
    for _, part in parts_of(run.model):
        if "training_voxels" in part:
            part.update(voxels=_MOST_VOXELS, training_voxels=_MOST_VOXELS)
    yield "ten turned copies of the generated", generated._replace(frame=Frame(lidar=large)), run


def _turned(points: Any, angle: float) -> Tensor:
    x, y, rest = points.split([1, 1, 3], dim=-1)
    cos, sin = math.cos(angle), math.sin(angle)
    return torch.cat([cos * x - sin * y, sin * x + cos * y, rest], dim=-1)


def _inference(call: Callable[[], Any], dtype: torch.dtype) -> Callable[[], Any]:
    return torch.inference_mode()(torch.autocast("cuda", dtype)(call) if dtype != torch.float32 else call)


def _backbones(model: BEVModel, frame: Frame, backends: list[str]) -> Calls:
    branch = model.branches["lidar"]
    voxels = branch.voxels(frame.lidar)

    def backbone(backend: str) -> Tensor:
        return branch.backbone(*as_new(*voxels), backend)[0]

    return {
        f"{backend}, {name}": _inference(partial(backbone, backend), dtype)
        for backend in backends
        for name, dtype in _DTYPES.items()
    }


def _errors(model: BEVModel, frame: Frame, backends: list[str]) -> dict[str, float]:
    want, errors = _backbones(model, frame, ["tensorized"])["tensorized, float32"](), {}
    for name, call in _backbones(model, frame, backends).items():
        errors[name] = ((call().float() - want).norm() / want.norm()).item()
        if not errors[name] < _BOUNDS[name.split(", ")[1]]:
            raise RuntimeError(f"the backbone of {name} is off by {errors[name]:.2g}, so it is not timed")
    return errors


def _frames(model: BEVModel, frame: Frame, backends: list[str]) -> Calls:
    calls: Calls = {
        f"{backend}, {name}": _inference(partial(model, frame, Ops(sparse_conv=backend)), dtype)
        for backend in backends
        for name, dtype in _DTYPES.items()
    }
    calls["fused, tuned bfloat16"] = partial(CloudGraph(model, Ops()), frame)
    got, want = [
        calls[f"fused, {name}"]().detections.scores.sort().values for name in ("tuned bfloat16", "float32")
    ]
    if not (error := (got - want).norm() / want.norm()) < _BOUNDS["bfloat16"]:
        raise RuntimeError(f"the tuned frame's scores are off by {error:.2g}, so it is not timed")
    return calls


def _steps(model: BEVModel, sample: Batch, run: RunSettings, backends: list[str]) -> Calls:
    """Forward, backward and AdamW in float16, with a scaled loss. The batch repeats the sample."""
    batch = map_tensors(lambda tensor: torch.cat([tensor] * run.data.batch_size), sample)

    def step(own: BEVModel, optimizer: Any, scaler: Any, ops: Ops) -> None:
        with torch.autocast("cuda", torch.float16):
            loss = torch.stack(list(own.losses(batch, ops).values())).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    calls: Calls = {}
    for backend in backends:
        own = deepcopy(model).train()
        optimizer, _ = build_optimizer(own, run.optimizer, 1000)
        scaler = torch.amp.GradScaler(init_scale=16.0)  # Low enough that no step is skipped.
        calls[f"{backend}, float16"] = partial(step, own, optimizer, scaler, Ops(sparse_conv=backend))
    return calls
