"""The benchmarks' results share these pieces of Markdown."""

from collections.abc import Mapping, Sequence

from tabulate import tabulate

from flashbev_det.cli.bench.latency import Latency
from flashbev_det.cli.bench.measure import Measurement

COMPARISON_HEADERS = ("Case", "Fused µs", "Tensorized µs", "Ratio", "Eager µs", "Eager ratio")
LATENCY_HEADERS = ("Ops", "Latency µs", "Ratio", "Peak MiB")


def table(rows: list[list[str]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)


def time_cell(measurement: Measurement | Latency) -> str:
    low, high = measurement.spread_us
    return f"{measurement.time_us:,.1f} ± {(high - low) / 2:,.1f}"


def comparison_cells(name: str, fused: Measurement, tensorized: Measurement | None) -> list[str]:
    """Fill the columns of `COMPARISON_HEADERS`."""
    ours = fused.eager_us
    theirs = tensorized.eager_us if tensorized else None
    return [
        name,
        time_cell(fused),
        time_cell(tensorized) if tensorized else "-",
        f"{tensorized.time_us / fused.time_us:.1f}x" if tensorized else "-",
        " / ".join(f"{time:,.0f}" if time else "-" for time in (ours, theirs)),
        f"{theirs / ours:.1f}x" if ours and theirs else "-",
    ]


def latency_rows(runs: Mapping[str, Latency], weights_mib: float = 0) -> list[list[str]]:
    """Fill the columns of `LATENCY_HEADERS`, with each ratio to the run that is called tensorized."""
    baseline = runs["tensorized"].time_us
    rows = []
    for name, run in runs.items():
        # A replay allocates next to nothing, because its graph holds the memory.
        peak = f"{run.peak_mib + weights_mib:,.1f}" if run.peak_mib > 0.5 else "-"
        rows.append([name, time_cell(run), f"{baseline / run.time_us:.2f}x", peak])
    return rows
