"""Our sparse convolution is timed beside spconv, in VoxelNeXt's backbone, frame and training step."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashbev_det.cli.bench.latency import Latency, device_time, latencies
from flashbev_det.cli.bench.tables import table, time_cell
from flashbev_det.cli.bench.workload import busy_lidar_model, first_sample, generated_sample
from flashbev_det.core.batch import Batch, Frame, map_tensors
from flashbev_det.inference.tuned.graphs import CloudGraph
from flashbev_det.parts import BEVModel
from flashbev_det.settings.model import parts_of
from flashbev_det.settings.ops import Ops
from flashbev_det.settings.training import RunSettings
from flashbev_det.training.optimizer import build_optimizer
from flashbev_det.training.schedule import Schedule
from flashbev_det.training.step import Step, WeightedLosses
from flashbev_ops import Sites

_DTYPES = {"float32": torch.float32, "float16": torch.float16}
_BOUNDS = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}  # Unrelated features would differ by 1.
_MOST_VOXELS = 1_600_000  # Of the large cloud: ten times the recipe's limit.
_GRAPH = "fused, float16 in a graph"  # As flashbev train runs a step.

Calls = dict[str, Callable[[], Any]]


@dataclass(frozen=True)
class Row:
    work: str
    backend: str
    precision: str
    latency: Latency
    device_us: float  # The sum over its kernels and copies.
    error: float | None  # A backbone's difference from the tensorized one in float32, in relative norm.


@dataclass(frozen=True)
class CloudResult:
    name: str
    points: int
    voxels: int
    rows: list[Row]


@dataclass(frozen=True)
class _Timed:
    """This holds a cloud's calls and their latencies, which still lack the device's times."""

    result: CloudResult
    errors: dict[str, float]
    works: dict[str, tuple[Calls, dict[str, Latency]]]


def run_sparse(run: RunSettings, root: str | None, repeats: int) -> list[CloudResult]:
    """Time an untrained model on generated clouds. `root` adds its first sample's cloud."""
    torch.backends.cuda.matmul.allow_tf32 = False
    backends = ["spconv", "fused"] if importlib.util.find_spec("spconv") else ["fused"]
    clouds = []
    for name, batch, settings in each_cloud(run, root):
        frame = batch.frame
        assert frame.lidar is not None
        model = busy_lidar_model(settings, frame)
        errors = _errors(model, frame, backends)
        works = {
            "backbone": _backbones(model, frame, backends),
            "frame": _frames(model, frame, backends),
            "training step": _steps(model, batch, run, backends),
        }
        timed = {work: (calls, latencies(calls, repeats)) for work, calls in works.items()}
        voxels, _ = model.branches["lidar"].voxels(frame.lidar)
        clouds.append(_Timed(CloudResult(name, frame.lidar.shape[1], len(voxels), []), errors, timed))

    # The device's times come last, because the profiler slows every launch after it.
    for cloud in clouds:
        for work, (calls, times) in cloud.works.items():
            for name, call in calls.items():
                backend, precision = name.split(", ")
                error = cloud.errors.get(name) if work == "backbone" else None
                cloud.result.rows.append(Row(work, backend, precision, times[name], device_time(call), error))
    return [cloud.result for cloud in clouds]


def format_sparse(clouds: list[CloudResult]) -> list[str]:
    parts = [
        "Sparse convolution in VoxelNeXt. A ratio is to spconv at its faster precision that is as accurate."
    ]
    headers = "Work", "Backend", "Precision", "Latency µs", "Ratio", "Device µs", "Peak MiB", "Error"
    for cloud in clouds:
        rows = []
        for row in cloud.rows:
            peers = [each for each in cloud.rows if (each.work, each.backend) == (row.work, "spconv")]
            peers = [each for each in peers if row.precision != "float32" or each.precision == "float32"]
            best = min((each.latency.time_us for each in peers), default=None)
            ratio = f"{best / row.latency.time_us:.2f}x" if best else "-"
            peak = (
                "-"
                if "tuned" in row.precision or "graph" in row.precision
                else f"{row.latency.peak_mib:,.0f}"
            )
            figures = time_cell(row.latency), ratio, f"{row.device_us:,.0f}", peak
            rows.append(
                [row.work, row.backend, row.precision, *figures, f"{row.error:.1e}" if row.error else "-"]
            )
        parts += [
            f"Cloud: {cloud.name}; {cloud.points:,} points, {cloud.voxels:,} voxels.",
            table(rows, headers),
        ]
    return parts


def each_cloud(run: RunSettings, root: str | None) -> Iterator[tuple[str, Batch, RunSettings]]:
    """Yield each cloud's name, its batch on the GPU, and the settings of a model that keeps its voxels."""
    generated = map_tensors(Tensor.cuda, generated_sample(run))
    yield "generated", generated, run
    if root is not None:
        yield "the dataset's first", map_tensors(Tensor.cuda, first_sample(run, root)), run
    assert generated.frame.lidar is not None
    large = torch.cat([_turned(generated.frame.lidar, 2 * math.pi * n / 10) for n in range(10)], dim=1)
    run = deepcopy(run)
    for _, part in parts_of(run.model):
        if "training_voxels" in part:
            part.update(voxels=_MOST_VOXELS, training_voxels=_MOST_VOXELS)
    yield "ten turned copies of the generated", generated._replace(frame=Frame(lidar=large)), run


def _turned(points: Tensor, angle: float) -> Tensor:
    x, y, rest = points.split([1, 1, 3], dim=-1)
    cos = math.cos(angle)
    sin = math.sin(angle)
    return torch.cat([cos * x - sin * y, sin * x + cos * y, rest], dim=-1)


def _inference(call: Callable[[], Any], dtype: torch.dtype) -> Callable[[], Any]:
    return torch.inference_mode()(torch.autocast("cuda", dtype)(call) if dtype != torch.float32 else call)


def _backbones(model: BEVModel, frame: Frame, backends: list[str]) -> Calls:
    branch = model.branches["lidar"]
    voxels = branch.voxels(frame.lidar)

    def backbone(backend: str) -> Tensor:
        return branch.backbone(*without_tables(*voxels), backend)[0]

    return {
        f"{backend}, {name}": _inference(partial(backbone, backend), dtype)
        for backend in backends
        for name, dtype in _DTYPES.items()
    }


def without_tables(features: Tensor, sites: Sites) -> tuple[Tensor, Sites]:
    """Drop the sites' neighbour tables, which every timed call must build as for a new cloud."""
    sites = copy(sites)
    sites.tables = {}
    return features, sites


def _errors(model: BEVModel, frame: Frame, backends: list[str]) -> dict[str, float]:
    want = _backbones(model, frame, ["tensorized"])["tensorized, float32"]()
    errors = {}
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
    """Build steps of forward, backward and AdamW in float16. The batch repeats the sample."""
    batch = map_tensors(lambda tensor: torch.cat([tensor] * run.data.batch_size), sample)

    def whole(step: Step, optimizer: torch.optim.Optimizer) -> None:
        with torch.autocast("cuda", torch.float16):
            loss = step(batch).total
        step.scaler.scale(loss).backward()
        step.scaler.step(optimizer)
        step.scaler.update()
        optimizer.zero_grad()

    variants = {f"{backend}, float16": Ops(sparse_conv=backend) for backend in backends}
    if "spconv" in backends:  # Where the host bounds a step, PyTorch's own norms may be the faster ones.
        variants["spconv, float16 with plain layers"] = Ops(sparse_conv="spconv", layers="tensorized")
    calls: Calls = {}
    for name, ops in (variants | {_GRAPH: Ops()}).items():
        own = deepcopy(model).train()
        optimizer, _ = build_optimizer(own, run.optimizer, Schedule(1000, run.data.batch_size))
        scaler = torch.amp.GradScaler(init_scale=16.0)  # Low enough that no step is skipped.
        step = Step(WeightedLosses(own, ops, {}), name == _GRAPH, scaler)
        calls[name] = partial(whole, step, optimizer)
        while step.captures and step.graph is None:
            calls[name]()
    return calls
