"""A benchmark's results are written as Markdown, JSON and a plot."""

import json
import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from flashbev_det.cli.bench.view import CaseResult, format_cases
from flashbev_det.core.files import replacing, write_file


@dataclass(frozen=True)
class Section:
    result: object  # Dataclasses, lists and dictionaries, for `bench.json`.
    paragraphs: list[str]  # Markdown.


@dataclass(frozen=True)
class Benchmark:
    system: dict[str, str]
    repeats: int
    experiments: dict[str, list[CaseResult]]  # Those of the view transform, which share a table and a plot.
    sections: dict[str, Section] = field(default_factory=dict)  # All other experiments.

    @property
    def cases(self) -> list[CaseResult]:
        return [result for results in self.experiments.values() for result in results]


def describe_system(device: torch.device) -> dict[str, str]:
    system = {"device": f"{platform.machine()} CPU, {torch.get_num_threads()} threads"}
    if device.type == "cuda":
        system = {"device": torch.cuda.get_device_name(device), "CUDA": str(torch.version.cuda)}
        system["triton"] = version("triton")
    return system | {name: version(name) for name in ("torch", "flashbev-det")}


def format_system(system: dict[str, str]) -> str:
    return ", ".join(f"{name}: {value}" for name, value in system.items())


def write_benchmark(folder: Path, benchmark: Benchmark) -> None:
    content = asdict(benchmark)
    results = {name: section["result"] for name, section in content.pop("sections").items()}
    write_file(folder / "bench.json", json.dumps(content | results, indent=2))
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
        parts += format_cases(benchmark.cases)
    for section in benchmark.sections.values():
        parts += section.paragraphs
    return "\n\n".join(parts)


def _plot(benchmark: Benchmark) -> Figure:
    results = benchmark.cases
    figure = Figure(figsize=(10, 1.5 + 0.33 * len(results)), layout="constrained")
    figure.suptitle(f"View transform on {benchmark.system['device']}")
    time, memory = figure.subplots(1, 2, sharey=True)
    ticks = np.arange(len(results))
    for axes, quantity, label in ((time, "time_us", "time, µs"), (memory, "peak_mib", "peak memory, MiB")):
        for shift, form, colour in ((-0.2, "fused", "tab:blue"), (0.2, "tensorized", "silver")):
            values = [getattr(getattr(result, form), quantity, np.nan) for result in results]
            axes.barh(ticks + shift, values, 0.4, color=colour, label=form, log=True)
        axes.set_xlabel(label)
        axes.set_xlim(left=1)
    time.set_yticks(ticks, [result.case.name for result in results])
    time.set_ylim(len(results) - 0.4, -0.6)
    figure.legend(*time.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure
