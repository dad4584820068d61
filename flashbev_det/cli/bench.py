"""`flashbev bench`."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from tqdm import tqdm

from flashbev_det.bench.cases import EXPERIMENTS
from flashbev_det.bench.centerpoint import run_centerpoint
from flashbev_det.bench.frame import run_frame
from flashbev_det.bench.lidar import run_lidar
from flashbev_det.bench.report import Benchmark, describe_system, format_benchmark, write_benchmark
from flashbev_det.bench.tail import run_tail
from flashbev_det.bench.view import run_case, run_yardsticks
from flashbev_det.cli.program import Config, experiment_config, run
from flashbev_det.errors import parse_settings, require

_CHOICES = (*EXPERIMENTS, "yardsticks", "tail", "frame", "centerpoint", "lidar")


@dataclass
class BenchSettings:
    device: str
    experiments: list[str] | None
    repeats: int | None

    def __post_init__(self) -> None:
        require(
            self.device in ("auto", "cpu", "cuda"), f"device must be auto, cpu or cuda, not {self.device}"
        )
        require(self.device != "cuda" or torch.cuda.is_available(), "device=cuda, but torch finds no GPU")
        for name in self.experiments or ():
            require(name in _CHOICES, f"there is no experiment {name}; choose from {', '.join(_CHOICES)}")
        require(self.repeats is None or self.repeats >= 2, f"repeats must be at least 2, not {self.repeats}")


def bench(config: Config, output_dir: Path) -> None:
    settings = parse_settings(BenchSettings, config, "")
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    device, repeats = torch.device("cuda" if on_gpu else "cpu"), settings.repeats or (50 if on_gpu else 5)
    names = settings.experiments or (_CHOICES if on_gpu else ["paper"])
    require(on_gpu or not {"tail", "frame", "lidar"} & set(names), "tail, frame and lidar need a CUDA GPU")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else the profiler announces each start and stop.
    torch.manual_seed(0)
    experiments = {
        name: [run_case(case, device, repeats) for case in tqdm(cases, name, leave=False, disable=None)]
        for name, cases in EXPERIMENTS.items()
        if name in names
    }
    yardsticks = run_yardsticks(device, repeats) if "yardsticks" in names else None
    frame = run_frame(experiment_config("flashbev_r101"), device, repeats) if "frame" in names else None
    centerpoint = run_centerpoint(device, repeats) if "centerpoint" in names else None
    lidar = run_lidar(experiment_config("voxelnext"), device, repeats) if "lidar" in names else None
    # Last, because it ends by counting launches, and the profiler slows every launch after that.
    tail = run_tail(device, repeats) if "tail" in names else None
    benchmark = Benchmark(
        describe_system(device), repeats, experiments, yardsticks, tail, frame, centerpoint, lidar
    )
    write_benchmark(output_dir, benchmark)
    print(f"{format_benchmark(benchmark)}\nOutputs: {output_dir}")


if __name__ == "__main__":
    run("bench", bench)
