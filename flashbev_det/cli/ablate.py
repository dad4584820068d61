"""`flashbev ablate` compares a checkpoint's fused and tensorized ops, one switch at a time."""

from pathlib import Path

import torch

from flashbev_det.cli import written
from flashbev_det.cli.bench.ablation import run_ablation, write_ablation
from flashbev_det.cli.bench.report import describe_system, format_system
from flashbev_det.cli.eval import stored_run
from flashbev_det.cli.program import run_verb
from flashbev_det.core.device import allow_tf32, choose_device
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing_together
from flashbev_det.settings.verbs import Ablate


def main(settings: Ablate, output_dir: Path) -> None:
    device = choose_device(settings.device)
    model, _, data, rules = stored_run(settings)
    split = data.val.split
    require(len(split.annotations), f"the split {split.name} has no annotations to score against")
    allow_tf32(False)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        ablation = run_ablation(
            model.to(device).eval(), data, device, settings.samples, settings.repeats, rules
        )
    with replacing_together(output_dir, written.ABLATE) as folder:
        table = write_ablation(folder, ablation, format_system(describe_system(device)))
    print(f"{table}\nOutputs: {output_dir}")


if __name__ == "__main__":
    run_verb("ablate")
