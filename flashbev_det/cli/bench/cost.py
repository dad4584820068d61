"""A model's cost on one batch is measured for each part: parameters, FLOPs, peak memory and latency."""

import gc
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from flashbev_det.cli.bench.measure import peak_bytes
from flashbev_det.core.batch import Frame, map_tensors
from flashbev_det.inference.tuned.graphs import TunedRunner
from flashbev_det.parts import BEVModel
from flashbev_det.parts.capacities import sparse_layers
from flashbev_det.parts.runner import Runner
from flashbev_det.settings.ops import GRAPH_ONLY, Ops
from flashbev_ops import Sites, SparseConv, sparse_conv

TOTAL = "total"

Parts = Mapping[str, nn.Module]
Around = Callable[..., Any]  # It gets a part's name, its `forward` and that's arguments, and calls it.

_PLAIN_LAYERS = ("torch.", "flashbev_det.models.layers")  # The modules of what is too small for a row.


@dataclass(frozen=True)
class Cost:
    """This is the cost of a part, or of the whole model. What was not measured is None."""

    parameters: int
    flops: int  # Two for each multiply-add of its convolutions and matrix products.
    peak_mib: float  # Eager, above what was allocated before it ran.
    eager_ms: float
    tuned_ms: float | None = None
    tuned_mib: float | None = None  # All that the tuned mode holds, with its copy of the weights.


@torch.no_grad()
def measure_costs(
    model: BEVModel, frame: Frame, ops: Ops, tuned: bool | str, repeats: int
) -> dict[str, Cost]:
    """Measure each part that runs, by its path, and last the `TOTAL`. The batch's frames must be equal."""
    device = next(model.parameters()).device
    runner = Runner(model, ops)
    frame = frame._replace(memory=runner(frame).memory)  # This also compiles the kernels.
    outer, inner = _parts_of(model)
    parts = {TOTAL: model, **outer, **inner}
    eager = _Stopwatch(device)
    with _wrapped(parts, eager.around()):
        eager_ms = eager.medians(partial(runner, frame), repeats)
    flops = _count_flops(model, frame, ops, parts)
    gc.collect()  # Else the profiler warns of earlier tensors that are freed while it runs.
    peaks: dict[str, int] = {}
    for level in {TOTAL: model}, outer, inner:  # One measurement cannot hold another.
        peaks |= _peaks(partial(runner, frame), level, device)

    order = [name for top in outer for name in parts if f"{name}.".startswith(f"{top}.") and name in eager_ms]
    costs = {
        name: Cost(_parameters(parts[name]), flops[name], peaks[name] / 2**20, eager_ms[name])
        for name in (*order, TOTAL)
    }
    if tuned:
        held_mib, total_ms = _tuned_whole(runner, frame, tuned, repeats, device)
        times = _tuned_parts(runner, frame, {name: parts[name] for name in costs}, tuned, repeats, device)
        costs = {name: replace(cost, tuned_ms=times.get(name)) for name, cost in costs.items()}
        costs[TOTAL] = replace(costs[TOTAL], tuned_ms=total_ms, tuned_mib=held_mib)
    return costs


def _parts_of(model: BEVModel) -> tuple[Parts, Parts]:
    """Give the branches, stages and tasks, and then the networks within the branches."""
    outer = {
        f"{group}.{name}": part
        for group in ("branches", "stages", "tasks")
        for name, part in getattr(model, group).items()
    }
    inner = {
        f"branches.{branch}.{name}": child
        for branch, part in model.branches.items()
        for name, child in part.named_children()
        if not type(child).__module__.startswith(_PLAIN_LAYERS)
    }
    return outer, inner


def _parameters(part: nn.Module) -> int:
    return sum(weight.numel() for weight in part.parameters())


@contextmanager
def _wrapped(parts: Parts, around: Around) -> Iterator[None]:
    """Let `around` call each part's `forward`, also in a copy of the model, and inside any of its hooks."""
    own = {name: vars(part).get("forward") for name, part in parts.items()}
    for name, part in parts.items():
        vars(part)["forward"] = partial(around, name, part.forward)
    try:
        yield
    finally:
        for name, part in parts.items():
            vars(part).pop("forward", None)
            if own[name]:
                vars(part)["forward"] = own[name]


class _Stopwatch:
    """This times the parts of a running model. On a GPU it marks the stream, so that the host never waits."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.spans: list[tuple[str, Any, Any]] = []  # The last frame's: a name, and two events or times.

    def around(self, compiled: Collection[str] = ()) -> Around:
        """Give a function for `_wrapped`, which also compiles the named parts."""
        programs: dict[str, Callable[..., Any]] = {}

        def timed(name: str, forward: Callable[..., Any], /, *given: object, **named: object) -> object:
            if name == TOTAL:
                self.spans = []
            if name in compiled and name not in programs:
                programs[name] = torch.compile(forward, dynamic=False)
            start = self._mark()
            result = programs.get(name, forward)(*given, **named)
            self.spans.append((name, start, self._mark()))
            return result

        return timed

    def medians(self, call: Callable[[], object], repeats: int) -> dict[str, float]:
        """Give each part's median milliseconds. The `TOTAL` is from an idle device to the finished result."""
        frames = []
        for _ in range(repeats):
            self._wait()
            began = time.perf_counter()
            call()
            self._wait()
            total = 1e3 * (time.perf_counter() - began)
            times = dict.fromkeys((name for name, _, _ in self.spans), 0.0)
            for name, start, end in self.spans:
                times[name] += start.elapsed_time(end) if self.on_gpu else 1e3 * (end - start)
            frames.append(times | {TOTAL: total})
        return {name: statistics.median(each[name] for each in frames) for name in frames[0]}

    def _mark(self) -> torch.cuda.Event | float:
        if not self.on_gpu:
            return time.perf_counter()
        # An external event becomes a node of a graph, so each replay records it again.
        event = torch.cuda.Event(enable_timing=True, external=torch.cuda.is_current_stream_capturing())
        event.record()
        return event

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()


def _count_flops(model: BEVModel, frame: Frame, ops: Ops, names: Collection[str]) -> dict[str, int]:
    """Count on the CPU, since a kernel hides its products, and for only one of a batch's equal frames."""
    model = deepcopy(model).cpu()
    parts = {name: model if name == TOTAL else model.get_submodule(name) for name in names}
    batch = len(next(leaf for leaf in tree_leaves(frame) if leaf is not None))
    counter = FlopCounterMode(display=False)
    flops = dict.fromkeys(parts, 0)
    wasted = 0  # The PyTorch form of a sparse convolution also multiplies its absent neighbours.

    def counted(name: str, forward: Callable[..., Any], /, *given: object, **named: object) -> object:
        before = counter.get_total_flops() - wasted
        result = forward(*given, **named)
        flops[name] += counter.get_total_flops() - wasted - before
        return result

    def sparse(
        name: str, forward: Callable[..., Any], rows: Tensor, sites: Sites, /, **named: object
    ) -> object:
        nonlocal wasted
        before = counter.get_total_flops()
        result = forward(rows, sites, **named)
        weight = layers[name].weight
        needed = 2 * _neighbour_pairs(layers[name], sites) * weight.shape[0] * weight.shape[-1]
        wasted += counter.get_total_flops() - before - needed
        return result

    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, SparseConv)}
    with _wrapped(layers, sparse), _wrapped(parts, counted), counter:
        model(map_tensors(lambda each: each[:1].cpu(), frame), replace(ops, sparse_conv="tensorized"))
    return {name: batch * count for name, count in flops.items()}


def _neighbour_pairs(layer: SparseConv, sites: Sites) -> int:
    """Count the pairs of an output and an input under its window, by convolving ones."""
    window = layer.window
    ones = layer.weight.new_ones(len(sites), 1)
    stride, padding = (None, None) if window.submanifold else (window.stride, window.padding)
    weight = ones.new_ones(1, *window.kernel, 1)
    counts, _ = sparse_conv(ones, sites, weight, stride=stride, padding=padding, backend="tensorized")
    return int(counts.long().sum())


def _peaks(call: Callable[[], object], parts: Parts, device: torch.device) -> dict[str, int]:
    peaks: dict[str, int] = {}

    def measured(name: str, forward: Callable[..., Any], /, *given: object, **named: object) -> object:
        results = []
        peak = peak_bytes(lambda: results.append(forward(*given, **named)), device)
        peaks[name] = max(peak, peaks.get(name, 0))
        return results[0]

    if parts:
        with _wrapped(parts, measured):
            call()
    return peaks


def _tuned_whole(
    runner: Runner, frame: Frame, mode: bool | str, repeats: int, device: torch.device
) -> tuple[float, float]:
    """Give the MiB that the tuned mode holds on the GPU, and its median milliseconds."""
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    tuned = TunedRunner(runner, mode)
    tuned(frame)
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved() - before
    return held / 2**20, _Stopwatch(device).medians(partial(tuned, frame), repeats)[TOTAL]


def _tuned_parts(
    runner: Runner, frame: Frame, parts: Parts, mode: bool | str, repeats: int, device: torch.device
) -> dict[str, float]:
    """Time the parts in a second graph. There each is compiled by itself, so that it keeps its borders."""
    model = runner.model
    lidars = tuple(
        f"branches.{name}." for name, branch in model.branches.items() if "lidar" in branch.sensors
    )
    compiled = [
        name
        for name, part in parts.items()
        if name != TOTAL and not any(other.startswith(f"{name}.") for other in parts)
        if not (lidars and (sparse_layers(part) or f"{name}.".startswith(lidars)))
    ]
    compiles = mode != GRAPH_ONLY and len(lidars) < len(model.branches)
    stopwatch = _Stopwatch(device)
    with _wrapped(parts, stopwatch.around(compiled if compiles else ())):
        tuned = TunedRunner(runner, GRAPH_ONLY)
        tuned(frame)
    return stopwatch.medians(partial(tuned, frame), repeats)
