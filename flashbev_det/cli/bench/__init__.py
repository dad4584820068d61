"""`flashbev bench`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from flashbev_det.cli import written
from flashbev_det.cli.bench.attention import run_attention
from flashbev_det.cli.bench.cases import EXPERIMENTS
from flashbev_det.cli.bench.centerpoint import run_centerpoint
from flashbev_det.cli.bench.evaluation import run_evaluation
from flashbev_det.cli.bench.frame import run_frame
from flashbev_det.cli.bench.lidar import run_lidar
from flashbev_det.cli.bench.package import run_package
from flashbev_det.cli.bench.postprocess import run_tail
from flashbev_det.cli.bench.report import Benchmark, describe_system, format_benchmark, write_benchmark
from flashbev_det.cli.bench.scale import run_scale
from flashbev_det.cli.bench.sensors import MODELS, run_sensors
from flashbev_det.cli.bench.sparse import run_sparse
from flashbev_det.cli.bench.start import run_starts
from flashbev_det.cli.bench.tracking import run_tracking
from flashbev_det.cli.bench.training import run_training
from flashbev_det.cli.bench.view import run_case, run_yardsticks
from flashbev_det.cli.composing import experiment_settings
from flashbev_det.core.device import choose_device
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing_together
from flashbev_det.settings.verbs import USUAL_EXPERIMENTS, Bench

_GPU_ONLY = (
    "tail",
    "frame",
    "start",
    "sensors",
    "lidar",
    "sparse_conv",
    "cross_attention",
    "training",
    "package",
)


def main(settings: Bench, output_dir: Path) -> None:
    device = choose_device(settings.device)
    on_gpu = device.type == "cuda"
    repeats = settings.repeats or (50 if on_gpu else 5)
    names = settings.experiments or (USUAL_EXPERIMENTS if on_gpu else ["paper"])
    require(on_gpu or not set(_GPU_ONLY) & set(names), f"{', '.join(_GPU_ONLY)} need a CUDA GPU")
    require(not {"sparse_conv", "tail"} <= set(names), "sparse_conv would slow tail: run them one at a time")
    torch.manual_seed(0)
    experiments = {
        name: [run_case(case, device, repeats) for case in tqdm(cases, name, leave=False, disable=None)]
        for name, cases in EXPERIMENTS.items()
        if name in names
    }
    others: dict[str, Callable[[], Any]] = {
        "yardsticks": lambda: run_yardsticks(device, repeats),
        "frame": lambda: run_frame(experiment_settings("plain_r101"), device, repeats),
        "start": lambda: run_starts(experiment_settings("plain_r101")),
        "sensors": lambda: run_sensors(
            {name: experiment_settings(*name.split()) for name in MODELS}, repeats
        ),
        "centerpoint": lambda: run_centerpoint(device, repeats),
        "lidar": lambda: run_lidar(experiment_settings("voxelnext"), device, repeats),
        "cross_attention": lambda: run_attention(device, repeats),
        "training": lambda: run_training(experiment_settings("plain_r101"), settings.root, repeats),
        "evaluation": lambda: run_evaluation(
            experiment_settings("plain_r50"), settings.root, device, repeats
        ),
        "package": lambda: run_package(experiment_settings("plain_r101"), device, repeats),
        "scale": lambda: run_scale(experiment_settings("plain_r101")),
        "tracking": run_tracking,
        # These two end with the profiler, which slows every launch after it.
        "sparse_conv": lambda: run_sparse(experiment_settings("voxelnext"), settings.root, repeats),
        "tail": lambda: run_tail(device, repeats),
    }
    benchmark = Benchmark(describe_system(device), repeats, experiments)
    _save(output_dir, benchmark)
    for name in filter(names.__contains__, others):  # Each is saved at once, since a later one may fail.
        benchmark = replace(benchmark, **{name: others[name]()})
        _save(output_dir, benchmark)
    print(f"{format_benchmark(benchmark)}\nOutputs: {output_dir}")


def _save(output_dir: Path, benchmark: Benchmark) -> None:
    with replacing_together(output_dir, written.BENCH) as folder:
        write_benchmark(folder, benchmark)
