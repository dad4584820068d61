"""A benchmark's results as a table, JSON and a plot."""

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from tabulate import tabulate

from flashbev_det.bench.frame import FrameResult
from flashbev_det.bench.latency import Latency
from flashbev_det.bench.measure import Measurement
from flashbev_det.bench.tail import TailResult
from flashbev_det.bench.view import Result, Yardsticks

_HEADERS = ("Case", "Fused µs", "Tensorized µs", "Ratio", "Result MiB", "Peak MiB", "Host µs", "Error")


@dataclass(frozen=True)
class Benchmark:
    system: dict[str, str]
    repeats: int
    experiments: dict[str, list[Result]]
    yardsticks: Yardsticks | None
    tail: TailResult | None
    frame: FrameResult | None


def describe_system(device: torch.device) -> dict[str, str]:
    system = {"device": f"{platform.machine()} CPU, {torch.get_num_threads()} threads"}
    if device.type == "cuda":
        system = {"device": torch.cuda.get_device_name(device), "CUDA": str(torch.version.cuda)}
        system["triton"] = version("triton")
    return system | {name: version(name) for name in ("torch", "flashbev-det")}


def write_benchmark(folder: Path, benchmark: Benchmark) -> None:
    (folder / "bench.json").write_text(json.dumps(asdict(benchmark), indent=2))
    (folder / "bench.md").write_text(format_benchmark(benchmark) + "\n", encoding="utf-8")
    if benchmark.experiments:
        _plot(benchmark).savefig(folder / "bench.png", dpi=110)


def format_benchmark(benchmark: Benchmark) -> str:
    parts = [
        ", ".join(f"{name}: {value}" for name, value in benchmark.system.items()),
        f"Times are medians of {benchmark.repeats} calls, ± half the 10th to 90th percentile range.",
    ]
    if benchmark.experiments:
        parts += [
            "View transform. Pairs are fused / tensorized; the error is the largest against float64.",
            _table(
                [_row(result) for results in benchmark.experiments.values() for result in results], _HEADERS
            ),
        ]
    if extra := benchmark.yardsticks:
        parts.append(
            f"- `torch.compile` of the tensorized form: {_time(extra.compiled)} µs, "
            f"{extra.compiled.peak_mib:,.1f} MiB\n"
            f"- A plain copy of the result: {_time(extra.copy)} µs\n"
            f"- The largest grid within the tensorized form's {extra.budget_mib:,.1f} MiB: "
            f"{extra.largest_side} x {extra.largest_side}, in {_time(extra.largest)} µs "
            f"and {extra.largest.peak_mib:,.1f} MiB"
        )
    if benchmark.tail:
        parts += _tail_parts(benchmark.tail)
    if benchmark.frame:
        parts += _frame_parts(benchmark.frame)
    return "\n\n".join(parts)


def _tail_parts(tail: TailResult) -> list[str]:
    stages = [
        [name, _time(stage.fused_device), _time(stage.fused), _time(stage.tensorized)]
        for name, stage in tail.stages.items()
    ]
    return [
        f"Detection tail: {tail.boxes} boxes; the op sets differ by at most {tail.difference:.1e}.",
        _runs(tail.runs, weights_mib=0),
        _table(stages, ["Stage", "Fused, device µs", "Fused, eager µs", "Tensorized, eager µs"]),
        _table(
            [[name, _time(replay)] for name, replay in tail.graphs.items()], ["Graph replay", "Device µs"]
        ),
    ]


def _frame_parts(frame: FrameResult) -> list[str]:
    differences = " and ".join(f"{share:.1e} ({name})" for name, share in frame.differences.items())
    stages = [[name, *map(_time, pair)] for name, pair in frame.stages.items()]
    return [
        f"Whole frame. Fused is {frame.ops}.\n"
        f"The vehicle logits differ from the tensorized ones by {differences} of their spread.\n"
        f"Peaks include {frame.weights_mib:.0f} MiB of weights; a graph's own memory is not counted.",
        _runs(frame.runs, frame.weights_mib),
        _table(stages, ["Stage", "Fused, eager µs", "Tensorized, eager µs"]),
    ]


def _runs(runs: dict[str, Latency], weights_mib: float) -> str:
    baseline = next(iter(runs.values())).time_us
    rows = [
        [
            name,
            _time(run),
            f"{baseline / run.time_us:.2f}x",
            str(run.launches),
            str(run.syncs),
            f"{run.peak_mib + weights_mib:,.1f}" if run.peak_mib > 0.5 else "-",
        ]
        for name, run in runs.items()
    ]
    return _table(rows, ["Ops", "Latency µs", "Ratio", "Launches", "Host syncs", "Peak MiB"])


def _table(rows: list[list[str]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)


def _row(result: Result) -> list[str]:
    fused, tensorized = result.fused, result.tensorized
    return [
        result.case.name,
        _time(fused),
        _time(tensorized) if tensorized else "-",
        f"{tensorized.time_us / fused.time_us:.1f}x" if tensorized else "-",
        f"{result.result_mib:,.1f}",
        f"{fused.peak_mib:,.1f} / " + (f"{tensorized.peak_mib:,.0f}" if tensorized else "-"),
        " / ".join(f"{form.host_us:.0f}" if form and form.host_us else "-" for form in (fused, tensorized)),
        f"{result.error:.1e}",
    ]


def _time(measurement: Measurement | Latency) -> str:
    low, high = measurement.spread_us
    return f"{measurement.time_us:,.1f} ± {(high - low) / 2:,.1f}"


def _plot(benchmark: Benchmark) -> Figure:
    results = [result for results in benchmark.experiments.values() for result in results]
    figure = Figure(figsize=(10, 1.5 + 0.33 * len(results)), layout="constrained")
    figure.suptitle(f"View transform on {benchmark.system['device']}")
    time, memory = figure.subplots(1, 2, sharey=True)
    places = np.arange(len(results))
    for axes, field, label in ((time, "time_us", "time, µs"), (memory, "peak_mib", "peak memory, MiB")):
        for shift, form, colour in ((-0.2, "fused", "tab:blue"), (0.2, "tensorized", "silver")):
            values = [getattr(getattr(result, form), field, np.nan) for result in results]
            axes.barh(places + shift, values, 0.4, color=colour, label=form, log=True)
        axes.set_xlabel(label)
        axes.set_xlim(left=1)
    time.set_yticks(places, [result.case.name for result in results])
    time.set_ylim(len(results) - 0.4, -0.6)
    figure.legend(*time.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure
