"""Each case of the view transform is checked against float64, and then timed in both forms."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from flashbev_det.cli.bench.cases import DEPTH_RANGE, Case, with_layout
from flashbev_det.cli.bench.measure import Measurement, measure, peak_bytes
from flashbev_det.cli.bench.tables import COMPARISON_HEADERS, comparison_cells, table, time_cell
from flashbev_ops import Backend, BEVGrid, view_transform
from flashbev_ops.lowlevel import visible_voxels

_EDGE = 1e-3  # Pixels. Nearer to a view's edge, rounding may decide whether a camera sees a voxel.
_TOLERANCE = {"float32": 1e-4, "bfloat16": 8e-3}  # Of the largest error, as a share of the largest value.


@dataclass(frozen=True)
class CaseResult:
    case: Case
    error: float  # The fused form's largest, against float64, away from view edges.
    result_mib: float
    fused: Measurement
    tensorized: Measurement | None  # In its faster layout. None if it is out of memory or not deterministic.


@dataclass(frozen=True)
class Yardsticks:
    """These are further baselines for the forward pass in the paper's setting."""

    compiled: Measurement  # `torch.compile` of the tensorized form.
    gathered: Measurement  # The plain PyTorch form that reads only the visible samples, as on a CPU.
    copy: Measurement  # Of a tensor as large as the result.
    budget_mib: float  # The tensorized form's peak.
    largest_side: int  # Of the square grid that the fused form computes within that.
    largest: Measurement


def run_case(case: Case, device: torch.device, repeats: int) -> CaseResult:
    # A backward pass runs on its forward pass's stream, and the default stream cannot be captured.
    stream = torch.cuda.Stream() if device.type == "cuda" else None
    with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(not case.one_thread):
        return _run_case(case, device, repeats)


def run_yardsticks(device: torch.device, repeats: int) -> Yardsticks:
    case = Case("largest grid", channels_last=False)
    features, projections = case.inputs(device)
    tensorized = partial(view_transform, features, projections, case.grid, backend="tensorized")
    out = tensorized()
    budget = peak_bytes(tensorized, device)
    compiled = torch.compile(lambda: tensorized(), fullgraph=True)
    _check_against(compiled(), features, projections, case.grid, case)
    axes = [*case.grid.x, *case.grid.y, *case.grid.z]
    gathered = partial(
        torch.ops.flashbev.view_transform_gather, with_layout(features, True), projections, axes, False, 0.5
    )
    _check_against(gathered().movedim(-1, 1), features, projections, case.grid, case)

    side = math.isqrt(budget // (case.channels * out.element_size()))
    grid = replace(case, side=side).grid
    largest = partial(view_transform, with_layout(features, True), projections, grid)
    last_rows = replace(grid, x=(grid.x[1] - 8 * grid.cell[0], grid.x[1], 8))
    _check_against(largest()[:, :, -8:], features, projections, last_rows, case)
    return Yardsticks(
        measure(compiled, device, repeats),
        measure(gathered, device, repeats),
        measure(out.clone, device, repeats, captured=True),
        budget / 2**20,
        side,
        measure(largest, device, repeats),
    )


def format_cases(results: list[CaseResult]) -> list[str]:
    rows = []
    for result in results:
        theirs = f"{result.tensorized.peak_mib:,.0f}" if result.tensorized else "-"
        times = comparison_cells(result.case.name, result.fused, result.tensorized)
        rows.append([*times, f"{result.fused.peak_mib:,.1f} / {theirs}", f"{result.error:.1e}"])
    return [
        "View transform. Pairs are fused / tensorized; the error is the largest against float64.",
        table(rows, [*COMPARISON_HEADERS, "Peak MiB", "Error"]),
    ]


def format_yardsticks(extra: Yardsticks) -> list[str]:
    return [
        f"- `torch.compile` of the tensorized form: {time_cell(extra.compiled)} µs, "
        f"{extra.compiled.peak_mib:,.1f} MiB\n"
        f"- Plain PyTorch that gathers only the visible samples: {time_cell(extra.gathered)} µs, "
        f"{extra.gathered.peak_mib:,.1f} MiB\n"
        f"- A plain copy of the result: {time_cell(extra.copy)} µs\n"
        f"- The largest grid within the tensorized form's {extra.budget_mib:,.1f} MiB: "
        f"{extra.largest_side} x {extra.largest_side}, in {time_cell(extra.largest)} µs "
        f"and {extra.largest.peak_mib:,.1f} MiB"
    ]


def _run_case(case: Case, device: torch.device, repeats: int) -> CaseResult:
    features, projections = case.inputs(device)
    depth = case.depth(features)
    clear = _clear_of_edges(features, projections, case.grid, case.height == "stack")
    cotangent = torch.randn_like(view_transform(features, projections, case.grid, case.height)).mul_(clear)

    def prepare(levels: list[Tensor], backend: Backend, grad: Tensor) -> Callable[[], list[Tensor]]:
        dtype = torch.promote_types(levels[0].dtype, torch.float32)
        levels = [level.detach().requires_grad_(case.backward) for level in levels]
        weights = [level.detach().to(dtype).requires_grad_(case.backward) for level in depth]
        forward = partial(view_transform, levels, projections, case.grid, case.height, backend=backend)
        if weights:
            forward = partial(forward, depth=weights, depth_range=DEPTH_RANGE)
        if not case.backward:
            return lambda: [forward()]
        out = forward()
        grad = torch.empty_like(out).copy_(grad)  # In each form's own layout.
        if case.with_forward:
            return lambda: list(torch.autograd.grad(forward(), levels + weights, grad))
        return lambda: list(torch.autograd.grad(out, levels + weights, grad, retain_graph=True))

    fused = prepare(features, "fused", cotangent)
    with _deterministic(case.deterministic):
        results = fused()
    error = largest = 0.0
    by_channel = results[: len(features)]
    by_depth = results[len(features) :]
    sums = [torch.zeros_like(got, dtype=torch.float64) for got in by_depth]
    for first in range(0, case.channels, 16):  # A few channels at a time, to spare memory.
        part = slice(first, first + 16)
        exact = prepare(
            [level[:, :, part].double() for level in features], "tensorized", cotangent[:, part]
        )()
        for got, want in zip(by_channel, exact[: len(features)], strict=True):
            difference = got[:, :, part] - want if case.backward else (got[:, part] - want) * clear
            error = max(error, difference.abs().nan_to_num(math.inf).max().item())
            largest = max(largest, want.abs().max().item())
        for total, term in zip(sums, exact[len(features) :], strict=True):
            total += term
    _require_right(case, error, largest)
    for got, want in zip(by_depth, sums, strict=True):  # On their own, because they are far larger.
        depth_error = (got - want).abs().max().item()
        _require_right(case, depth_error, want.abs().max().item())
        error = max(error, depth_error)

    with _deterministic(case.deterministic):
        fused_measurement = measure(fused, device, repeats, captured=True)
    baselines = []
    for channels_last in () if case.deterministic else (False, True):
        try:
            baseline = prepare(with_layout(features, channels_last), "tensorized", cotangent)
            baselines.append(measure(baseline, device, repeats, captured=True))
        except torch.OutOfMemoryError:
            break
    result_mib = sum(result.nbytes for result in results) / 2**20
    fastest = min(baselines, key=lambda measurement: measurement.time_us, default=None)
    return CaseResult(case, error, result_mib, fused_measurement, fastest)


def _check_against(
    got: Tensor, features: list[Tensor], projections: list[Tensor], grid: BEVGrid, case: Case
) -> None:
    want = view_transform([level.double() for level in features], projections, grid, backend="tensorized")
    error = ((got - want) * _clear_of_edges(features, projections, grid, False)).abs().max().item()
    _require_right(case, error, want.abs().max().item())


def _require_right(case: Case, error: float, largest: float) -> None:
    if not error <= _TOLERANCE[case.dtype] * largest:
        raise RuntimeError(
            f"{case.name}: the result is off by {error:.2g} in {largest:.2g}, so it is not timed"
        )


def _clear_of_edges(features: list[Tensor], projections: list[Tensor], grid: BEVGrid, stack: bool) -> Tensor:
    """Mark the cells that are clear of every view's edge, in a mask that broadcasts over the result."""
    edges = []
    for level, matrices in zip(features, projections, strict=True):
        height, width = level.shape[-2:]
        inner, outer = (
            visible_voxels(matrices.double(), grid, height, width, 0.5 + d) for d in (-_EDGE, _EDGE)
        )
        edges.append(inner != outer)
    clear = ~torch.cat(edges, dim=1).any(1, keepdim=True)
    return clear if stack else clear.all(2)


@contextmanager
def _deterministic(enabled: bool) -> Iterator[None]:
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
