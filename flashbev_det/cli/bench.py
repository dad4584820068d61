"""`flashbev bench`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from flashbev_det.bench.attention import run_attention
from flashbev_det.bench.cases import EXPERIMENTS
from flashbev_det.bench.centerpoint import run_centerpoint
from flashbev_det.bench.frame import run_frame
from flashbev_det.bench.lidar import run_lidar
from flashbev_det.bench.package import run_package
from flashbev_det.bench.report import Benchmark, describe_system, format_benchmark, write_benchmark
from flashbev_det.bench.scale import run_scale
from flashbev_det.bench.tail import run_tail
from flashbev_det.bench.training import run_training
from flashbev_det.bench.view import run_case, run_yardsticks
from flashbev_det.cli.program import Config, experiment_config, run
from flashbev_det.deploy.device import choose_device
from flashbev_det.errors import parse_settings, require

_USUAL = (*EXPERIMENTS, "yardsticks", "tail", "frame", "centerpoint", "lidar", "cross_attention")
_CHOICES = (*_USUAL, "training", "package", "scale")
_GPU_ONLY = ("tail", "frame", "lidar", "cross_attention", "training", "package")


@dataclass
class BenchSettings:
    device: str
    experiments: list[str] | None
    repeats: int | None
    root: str | None

    def __post_init__(self) -> None:
        require(
            self.device in ("auto", "cpu", "cuda"), f"device must be auto, cpu or cuda, not {self.device}"
        )
        for name in self.experiments or ():
            require(name in _CHOICES, f"there is no experiment {name}; choose from {', '.join(_CHOICES)}")
        require(self.repeats is None or self.repeats >= 2, f"repeats must be at least 2, not {self.repeats}")


def bench(config: Config, output_dir: Path) -> None:
    settings = parse_settings(BenchSettings, config, "")
    device = choose_device(settings.device)
    on_gpu = device.type == "cuda"
    repeats = settings.repeats or (50 if on_gpu else 5)
    names = settings.experiments or (_USUAL if on_gpu else ["paper"])
    require(on_gpu or not set(_GPU_ONLY) & set(names), f"{', '.join(_GPU_ONLY)} need a CUDA GPU")
    torch.manual_seed(0)
    experiments = {
        name: [run_case(case, device, repeats) for case in tqdm(cases, name, leave=False, disable=None)]
        for name, cases in EXPERIMENTS.items()
        if name in names
    }
    others: dict[str, Callable[[], Any]] = {
        "yardsticks": lambda: run_yardsticks(device, repeats),
        "frame": lambda: run_frame(experiment_config("flashbev_r101"), device, repeats),
        "centerpoint": lambda: run_centerpoint(device, repeats),
        "lidar": lambda: run_lidar(experiment_config("voxelnext"), device, repeats),
        "cross_attention": lambda: run_attention(device, repeats),
        "training": lambda: run_training(experiment_config("flashbev_r101"), settings.root, repeats),
        "package": lambda: run_package(experiment_config("flashbev_r101"), device, repeats),
        "scale": lambda: run_scale(experiment_config("flashbev_r101")["data"]),
        # Last, because it ends by counting launches, and the profiler slows every launch after that.
        "tail": lambda: run_tail(device, repeats),
    }
    benchmark = Benchmark(describe_system(device), repeats, experiments)
    write_benchmark(output_dir, benchmark)
    for name in filter(names.__contains__, others):  # Each is saved at once, since a later one may fail.
        benchmark = replace(benchmark, **{name: others[name]()})
        write_benchmark(output_dir, benchmark)
    print(f"{format_benchmark(benchmark)}\nOutputs: {output_dir}")


if __name__ == "__main__":
    run("bench", bench)
