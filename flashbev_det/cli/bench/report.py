"""A benchmark's results as a table, JSON and a plot."""

import json
import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from flashbev_det.cli.bench.attention import AttentionResult
from flashbev_det.cli.bench.centerpoint import CenterPointResult
from flashbev_det.cli.bench.evaluation import EvaluationResult
from flashbev_det.cli.bench.frame import FrameResult
from flashbev_det.cli.bench.latency import Latency
from flashbev_det.cli.bench.lidar import LidarResult
from flashbev_det.cli.bench.package import PackageResult
from flashbev_det.cli.bench.postprocess import TailResult
from flashbev_det.cli.bench.scale import ScaleResult
from flashbev_det.cli.bench.sections import SECTIONS, view_parts
from flashbev_det.cli.bench.sparse import CloudResult
from flashbev_det.cli.bench.tracking import TrackingResult
from flashbev_det.cli.bench.training import TrainingResult
from flashbev_det.cli.bench.view import Result, Yardsticks
from flashbev_det.core.files import replacing, write_file


@dataclass(frozen=True)
class Benchmark:
    system: dict[str, str]
    repeats: int
    experiments: dict[str, list[Result]]
    yardsticks: Yardsticks | None = None
    tail: TailResult | None = None
    frame: FrameResult | None = None
    start: dict[str, float] | None = None
    sensors: dict[str, Latency] | None = None
    centerpoint: CenterPointResult | None = None
    lidar: LidarResult | None = None
    sparse_conv: list[CloudResult] | None = None
    cross_attention: list[AttentionResult] | None = None
    training: TrainingResult | None = None
    evaluation: EvaluationResult | None = None
    package: PackageResult | None = None
    scale: ScaleResult | None = None
    tracking: TrackingResult | None = None


def describe_system(device: torch.device) -> dict[str, str]:
    system = {"device": f"{platform.machine()} CPU, {torch.get_num_threads()} threads"}
    if device.type == "cuda":
        system = {"device": torch.cuda.get_device_name(device), "CUDA": str(torch.version.cuda)}
        system["triton"] = version("triton")
    return system | {name: version(name) for name in ("torch", "flashbev-det")}


def format_system(system: dict[str, str]) -> str:
    return ", ".join(f"{name}: {value}" for name, value in system.items())


def write_benchmark(folder: Path, benchmark: Benchmark) -> None:
    write_file(folder / "bench.json", json.dumps(asdict(benchmark), indent=2))
    write_file(folder / "bench.md", format_benchmark(benchmark) + "\n")
    if benchmark.experiments:
        with replacing(folder / "bench.png") as partial:
            _plot(benchmark).savefig(partial, dpi=110)


def format_benchmark(benchmark: Benchmark) -> str:
    parts = [
        format_system(benchmark.system),
        f"Times are medians of about {benchmark.repeats} calls, ± half the 10th to 90th percentile range.",
    ]
    if benchmark.experiments:
        parts += view_parts([result for results in benchmark.experiments.values() for result in results])
    for name, section in SECTIONS.items():
        if result := getattr(benchmark, name):
            parts += section(result)
    return "\n\n".join(parts)


def _plot(benchmark: Benchmark) -> Figure:
    results = [result for results in benchmark.experiments.values() for result in results]
    figure = Figure(figsize=(10, 1.5 + 0.33 * len(results)), layout="constrained")
    figure.suptitle(f"View transform on {benchmark.system['device']}")
    time, memory = figure.subplots(1, 2, sharey=True)
    ticks = np.arange(len(results))
    for axes, field, label in ((time, "time_us", "time, µs"), (memory, "peak_mib", "peak memory, MiB")):
        for shift, form, colour in ((-0.2, "fused", "tab:blue"), (0.2, "tensorized", "silver")):
            values = [getattr(getattr(result, form), field, np.nan) for result in results]
            axes.barh(ticks + shift, values, 0.4, color=colour, label=form, log=True)
        axes.set_xlabel(label)
        axes.set_xlim(left=1)
    time.set_yticks(ticks, [result.case.name for result in results])
    time.set_ylim(len(results) - 0.4, -0.6)
    figure.legend(*time.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure
