"""`flashbev bench` checks and times what docs/speed.md reports. Each experiment has a module here."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from tqdm import tqdm

from flashbev_det.cli import written
from flashbev_det.cli.bench import (
    attention,
    centerpoint,
    evaluation,
    frame,
    maps,
    peers,
    postprocess,
    scale,
    sparse,
    tracking,
    training,
    view,
)
from flashbev_det.cli.bench.cases import EXPERIMENTS
from flashbev_det.cli.bench.report import (
    Benchmark,
    Section,
    describe_system,
    format_benchmark,
    write_benchmark,
)
from flashbev_det.cli.composing import experiment_settings
from flashbev_det.core.device import choose_device
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing_together
from flashbev_det.settings.training import RunSettings
from flashbev_det.settings.verbs import USUAL_EXPERIMENTS, Bench

Measured = TypeVar("Measured")

_GPU_ONLY = (
    "tail",
    "frame",
    "start",
    "sensors",
    "sparse_conv",
    "cross_attention",
    "training",
    *peers.INSTALLS,
)
_PROFILED = ("tail", "sparse_conv", *peers.INSTALLS)  # The profiler slows every launch after it.


def main(settings: Bench, output_dir: Path) -> None:
    device = choose_device(settings.device)
    on_gpu = device.type == "cuda"
    repeats = settings.repeats or (50 if on_gpu else 5)
    names = settings.experiments or (USUAL_EXPERIMENTS if on_gpu else ["paper"])
    require(on_gpu or not set(_GPU_ONLY) & set(names), f"{', '.join(_GPU_ONLY)} need a CUDA GPU")
    require("training" in names or not settings.recipes, "recipes needs experiments=[training]")
    profiled = [name for name in _PROFILED if name in names]
    require(len(profiled) < 2, f"{' and '.join(profiled)} would slow each other: run them one at a time")
    peers.require_installed(names)
    recipes = training.read_recipes(settings.recipes) if "training" in names else {}
    torch.manual_seed(0)
    cases = {
        name: [view.run_case(case, device, repeats) for case in tqdm(own, name, leave=False, disable=None)]
        for name, own in EXPERIMENTS.items()
        if name in names
    }
    benchmark = Benchmark(describe_system(device), repeats, cases)
    _save(output_dir, benchmark)
    for name, run in _other_experiments(device, repeats, settings.root, recipes).items():
        if name in names:
            benchmark.sections[name] = run()
            _save(output_dir, benchmark)  # At once, since a later one may fail.
    print(f"{format_benchmark(benchmark)}\nOutputs: {output_dir}")


def _other_experiments(
    device: torch.device, repeats: int, root: str | None, recipes: Mapping[str, RunSettings]
) -> dict[str, Callable[[], Section]]:
    """Return the experiments beside the view transform's cases, in the order in which they run."""

    def section(
        run: Callable[[], Measured], describe: Callable[[Measured], list[str]]
    ) -> Callable[[], Section]:
        return lambda: Section(result := run(), describe(result))

    def recipe(name: str) -> RunSettings:
        return experiment_settings(*name.split())

    return {
        "yardsticks": section(lambda: view.run_yardsticks(device, repeats), view.format_yardsticks),
        "frame": section(lambda: frame.run_frame(recipe("plain_r101"), device, repeats), frame.format_frame),
        "start": section(lambda: frame.run_starts(recipe("plain_r101")), frame.format_starts),
        "sensors": section(
            lambda: frame.run_sensors({name: recipe(name) for name in frame.SENSOR_MODELS}, repeats),
            frame.format_sensors,
        ),
        "centerpoint": section(
            lambda: centerpoint.run_centerpoint(device, repeats), centerpoint.format_centerpoint
        ),
        "cross_attention": section(
            lambda: attention.run_attention(device, repeats), attention.format_attention
        ),
        "training": section(lambda: training.run_training(recipes, root, repeats), training.format_training),
        "evaluation": section(
            lambda: evaluation.run_evaluation(recipe("plain_r50"), root, device, repeats),
            evaluation.format_evaluation,
        ),
        "scale": section(lambda: scale.run_scale(recipe("plain_r101")), scale.format_scale),
        "tracking": section(tracking.run_tracking, tracking.format_tracking),
        "maps": section(lambda: maps.run_maps(10 * repeats), maps.format_maps),
        # These are `_PROFILED`, and so come last.
        "spconv_triton": section(
            lambda: peers.run_peers(peers.sparse_works(recipe("voxelnext"), root), repeats),
            peers.format_peers,
        ),
        "deformops": section(
            lambda: peers.run_peers(peers.attention_works(device), repeats), peers.format_peers
        ),
        "sparse_conv": section(
            lambda: sparse.run_sparse(recipe("voxelnext"), root, repeats), sparse.format_sparse
        ),
        "tail": section(lambda: postprocess.run_tail(device, repeats), postprocess.format_tail),
    }


def _save(output_dir: Path, benchmark: Benchmark) -> None:
    with replacing_together(output_dir, written.BENCH) as folder:
        write_benchmark(folder, benchmark)
