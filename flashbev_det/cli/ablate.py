"""`flashbev ablate`."""

from dataclasses import dataclass
from pathlib import Path

import torch

from flashbev_det.bench.ablation import run_ablation, write_ablation
from flashbev_det.bench.report import describe_system, format_system
from flashbev_det.cli.program import Config, run
from flashbev_det.cli.stored import checkpoint_path, open_stored_data
from flashbev_det.data.module import NuScenesData
from flashbev_det.deploy.device import allow_tf32
from flashbev_det.errors import parse_fields, require
from flashbev_det.inference import Predictor


@dataclass
class _Options:
    trusted_targets: list[str]
    device: str
    samples: int | None
    repeats: int

    def __post_init__(self) -> None:
        require(self.samples is None or self.samples >= 1, f"samples must be at least 1, not {self.samples}")
        require(self.repeats >= 2, f"repeats must be at least 2, not {self.repeats}")


def ablate(config: Config, output_dir: Path) -> None:
    options = parse_fields(_Options, config, "")
    predictor = Predictor(
        checkpoint_path(config), device=options.device, trusted_targets=options.trusted_targets
    )
    settings, index = open_stored_data(predictor.stored_data, config["data"])
    data, device = NuScenesData(index, settings, predictor.model.grid), predictor.device
    require(
        len(data.val.split.annotations),
        f"the split {data.val.split.name} has no annotations to score against",
    )
    allow_tf32(False)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        ablation = run_ablation(predictor.model, data, device, options.samples, options.repeats)
    print(write_ablation(output_dir, ablation, format_system(describe_system(device))))
    print(f"Outputs: {output_dir}")


if __name__ == "__main__":
    run("ablate", ablate)
