"""Each experiment's result as paragraphs of Markdown."""

from collections.abc import Callable, Sequence
from typing import Any

from tabulate import tabulate

from flashbev_det.cli.bench.attention import AttentionResult
from flashbev_det.cli.bench.centerpoint import CenterPointResult
from flashbev_det.cli.bench.evaluation import EvaluationResult
from flashbev_det.cli.bench.frame import FrameResult
from flashbev_det.cli.bench.latency import Latency
from flashbev_det.cli.bench.lidar import LidarResult
from flashbev_det.cli.bench.measure import Measurement
from flashbev_det.cli.bench.package import PackageResult
from flashbev_det.cli.bench.postprocess import TailResult
from flashbev_det.cli.bench.scale import ScaleResult
from flashbev_det.cli.bench.sparse import CloudResult
from flashbev_det.cli.bench.tracking import TrackingResult
from flashbev_det.cli.bench.training import TrainingResult
from flashbev_det.cli.bench.view import Result, Yardsticks

_HEADERS = ("Case", "Fused µs", "Tensorized µs", "Ratio", "Eager µs", "Eager ratio", "Peak MiB", "Error")
_RUN_HEADERS = ("Ops", "Latency µs", "Ratio", "Peak MiB")
_CENTERPOINT_HEADERS = (
    "Form",
    "Precision",
    "Dense µs",
    "Selective µs",
    "Ratio",
    "To the faster dense",
    "Error",
)
_STAGE_HEADERS = ("Stage", "Tensorized, eager µs", "Fused, eager µs")


def view_parts(results: list[Result]) -> list[str]:
    return [
        "View transform. Pairs are fused / tensorized; the error is the largest against float64.",
        _table(list(map(_row, results)), _HEADERS),
    ]


def _yardstick_parts(extra: Yardsticks) -> list[str]:
    return [
        f"- `torch.compile` of the tensorized form: {_time(extra.compiled)} µs, "
        f"{extra.compiled.peak_mib:,.1f} MiB\n"
        f"- Plain PyTorch that gathers only the visible samples: {_time(extra.gathered)} µs, "
        f"{extra.gathered.peak_mib:,.1f} MiB\n"
        f"- A plain copy of the result: {_time(extra.copy)} µs\n"
        f"- The largest grid within the tensorized form's {extra.budget_mib:,.1f} MiB: "
        f"{extra.largest_side} x {extra.largest_side}, in {_time(extra.largest)} µs "
        f"and {extra.largest.peak_mib:,.1f} MiB"
    ]


def _tail_parts(tail: TailResult) -> list[str]:
    runs = [[*row, *map(str, tail.work[row[0]])] for row in _run_rows(tail.runs, weights_mib=0)]
    stages = [[*row, _time(tail.kernels[row[0]])] for row in _stage_rows(tail.stages)]
    graphs = [[name, _time(replay)] for name, replay in tail.graphs.items()]
    return [
        f"Post-processing: {tail.boxes} boxes; the op sets differ by at most {tail.difference:.1e}.",
        _table(runs, [*_RUN_HEADERS, "Launches", "Host syncs"]),
        _table(stages, [*_STAGE_HEADERS, "Fused, device µs"]),
        _table(graphs, ["Graph replay", "Device µs"]),
    ]


def _frame_parts(frame: FrameResult) -> list[str]:
    differences = ", ".join(f"{share:.1e} ({name})" for name, share in frame.differences.items())
    return [
        f"Whole frame. Fused is {frame.ops}.\n"
        f"The vehicle logits differ from the tensorized ones by {differences} of their spread.\n"
        f"Peaks include {frame.weights_mib:.0f} MiB of weights.",
        _table(_run_rows(frame.runs, frame.weights_mib), _RUN_HEADERS),
        _table(_stage_rows(frame.stages), _STAGE_HEADERS),
    ]


def _start_parts(seconds: dict[str, float]) -> list[str]:
    rows = [[name, f"{time:.1f}"] for name, time in seconds.items()]
    return ["The first frame of plain_r101 in a new process.", _table(rows, ("Start", "Seconds"))]


def _sensor_parts(runs: dict[str, Latency]) -> list[str]:
    rows = [[name, _time(run)] for name, run in runs.items()]
    return ["The tuned frame of each model.", _table(rows, ("experiment=", "Latency µs"))]


def _lidar_parts(lidar: LidarResult) -> list[str]:
    counts = ", ".join(f"{count:,} {name}" for name, count in lidar.counts.items())
    return [
        f"VoxelNeXt's frame: {counts}. Fused is {lidar.ops}.\n"
        f"The op sets' boxes differ by at most {lidar.difference:.1e}.",
        _table(_run_rows(lidar.runs, weights_mib=0), _RUN_HEADERS),
        _table(_stage_rows(lidar.stages), _STAGE_HEADERS),
    ]


def _sparse_parts(clouds: list[CloudResult]) -> list[str]:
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
            peak = "-" if "tuned" in row.precision else f"{row.latency.peak_mib:,.0f}"
            figures = _time(row.latency), ratio, f"{row.device_us:,.0f}", peak
            rows.append(
                [row.work, row.backend, row.precision, *figures, f"{row.error:.1e}" if row.error else "-"]
            )
        parts += [
            f"Cloud: {cloud.name}; {cloud.points:,} points, {cloud.voxels:,} voxels.",
            _table(rows, headers),
        ]
    return parts


def _attention_parts(results: list[AttentionResult]) -> list[str]:
    rows = [
        [
            result.name,
            *map(_time, (result.fused, result.tensorized)),
            f"{result.tensorized.time_us / result.fused.time_us:.1f}x",
            *_eager(result.fused, result.tensorized),
            f"{result.fused.peak_mib:,.0f} / {result.tensorized.peak_mib:,.0f}",
            f"{result.tensorized.peak_mib / result.fused.peak_mib:.1f}x",
            f"{result.error:.1e}",
        ]
        for result in results
    ]
    headers = [*_HEADERS[:6], "Peak MiB", "Memory ratio", "Error"]
    return [
        "Spatial cross-attention, against plain PyTorch that rebatches by camera.\n"
        "A backward pass's peak includes its forward pass.",
        _table(rows, headers),
    ]


def _training_parts(training: TrainingResult) -> list[str]:
    rows = [
        [
            name,
            f"{run.samples_per_second:.1f}",
            f"{run.data_wait:.1%}",
            f"{run.peak_gib:.1f}",
            str(training.largest_batch.get(name, "-")),
            f"{run.start_seconds:.0f}",
        ]
        for name, run in training.runs.items()
    ]
    headers = "Ops", "Samples/s", "Data wait", "Peak GiB", "Largest batch", "Warm-up s"
    return [f"Training plain_r101: {training.setting}.", _table(rows, headers)]


def _evaluation_parts(evaluation: EvaluationResult) -> list[str]:
    rows = [
        [name, f"{run.samples_per_second:.1f}", f"{run.data_wait:.1%}"]
        for name, run in evaluation.runs.items()
    ]
    headers = "Precision", "Samples/s", "Data wait"
    return [f"Evaluating plain_r50: {evaluation.setting}.", _table(rows, headers)]


def _package_parts(package: PackageResult) -> list[str]:
    views = [
        [f"Z = {count}, {name}", *rest]
        for count, runs in package.views.items()
        for name, *rest in _run_rows(runs, 0)
    ]
    return [
        "plain_r101 as an AOTInductor package, beside the eager model; then the view transform as one.",
        _table(_run_rows(package.frame, weights_mib=0), _RUN_HEADERS),
        _table(views, _RUN_HEADERS),
    ]


def _scale_parts(scale: ScaleResult) -> list[str]:
    rows = [[name, f"{cost.seconds:.2f}", f"{cost.peak_mib:,.0f}"] for name, cost in scale.costs.items()]
    return [
        f"At shares of nuScenes' size. The scores differ from the devkit's by {scale.difference:.1e}.\n"
        f"A worker's private memory is {scale.worker_mib['early']:.1f} MiB early in an epoch, "
        f"and {scale.worker_mib['end']:.1f} MiB at its end.",
        _table(rows, ("Work", "Seconds", "Peak MiB")),
    ]


def _tracking_parts(result: TrackingResult) -> list[str]:
    rows = [[name, f"{seconds:.2f}"] for name, seconds in result.seconds.items()]
    return [
        f"Tracking {result.boxes:,} generated boxes in {result.samples:,} samples, one run each. Scoring is "
        f"{result.speedup:.0f} times faster than the devkit's, and differs by {result.difference:.1e}.",
        _table(rows, ("Work", "CPU seconds")),
    ]


def _centerpoint_parts(result: CenterPointResult) -> list[str]:
    rows = []
    for pair in result.pairs:
        fastest = min(other.dense.time_us for other in result.pairs if other.precision == pair.precision)
        ratios = [f"{dense / pair.selective.time_us:.2f}x" for dense in (pair.dense.time_us, fastest)]
        times = _time(pair.dense), _time(pair.selective)
        rows.append([pair.form, pair.precision, *times, *ratios, f"{pair.difference:.1e}"])
    return [
        f"CenterPoint's branches and selection: {result.boxes} boxes, "
        f"which row-selective evaluation moves by at most {result.difference:.1e}.",
        _table(rows, _CENTERPOINT_HEADERS),
    ]


def _run_rows(runs: dict[str, Latency], weights_mib: float) -> list[list[str]]:
    baseline, rows = runs["tensorized"].time_us, []
    for name, run in runs.items():
        # A replay allocates next to nothing, because its graph holds the memory.
        peak = f"{run.peak_mib + weights_mib:,.1f}" if run.peak_mib > 0.5 else "-"
        rows.append([name, _time(run), f"{baseline / run.time_us:.2f}x", peak])
    return rows


def _stage_rows(stages: dict[str, dict[str, Latency]]) -> list[list[str]]:
    return [[name, _time(stage["tensorized"]), _time(stage["fused"])] for name, stage in stages.items()]


def _table(rows: list[list[str]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)


def _row(result: Result) -> list[str]:
    fused, tensorized = result.fused, result.tensorized
    return [
        result.case.name,
        _time(fused),
        _time(tensorized) if tensorized else "-",
        f"{tensorized.time_us / fused.time_us:.1f}x" if tensorized else "-",
        *_eager(fused, tensorized),
        f"{fused.peak_mib:,.1f} / " + (f"{tensorized.peak_mib:,.0f}" if tensorized else "-"),
        f"{result.error:.1e}",
    ]


def _eager(fused: Measurement, tensorized: Measurement | None) -> tuple[str, str]:
    """Both forms' times for an eager caller, and their ratio."""
    ours, theirs = fused.eager_us, tensorized.eager_us if tensorized else None
    times = " / ".join(f"{time:,.0f}" if time else "-" for time in (ours, theirs))
    return times, f"{theirs / ours:.1f}x" if ours and theirs else "-"


def _time(measurement: Measurement | Latency) -> str:
    low, high = measurement.spread_us
    return f"{measurement.time_us:,.1f} ± {(high - low) / 2:,.1f}"


# By the fields of `Benchmark`.
SECTIONS: dict[str, Callable[[Any], list[str]]] = {
    "yardsticks": _yardstick_parts,
    "cross_attention": _attention_parts,
    "tail": _tail_parts,
    "frame": _frame_parts,
    "start": _start_parts,
    "sensors": _sensor_parts,
    "centerpoint": _centerpoint_parts,
    "lidar": _lidar_parts,
    "sparse_conv": _sparse_parts,
    "training": _training_parts,
    "evaluation": _evaluation_parts,
    "package": _package_parts,
    "scale": _scale_parts,
    "tracking": _tracking_parts,
}
