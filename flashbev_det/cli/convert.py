"""`flashbev convert`."""

import shlex
from pathlib import Path

from flashbev_det.checkpoints.files import write_weights
from flashbev_det.checkpoints.published import import_published
from flashbev_det.cli.composing import experiment_settings
from flashbev_det.cli.program import run_verb
from flashbev_det.core.errors import require
from flashbev_det.data.sensors.intensity import NUSCENES_SCALE
from flashbev_det.settings.verbs import Convert


def main(settings: Convert, output_dir: Path) -> None:
    source = Path(settings.source)
    target = output_dir / "checkpoints" / "last.ckpt"
    require(not target.exists(), f"{target} exists: choose another output_dir")
    model, experiment = import_published(source, settings.model, experiment_settings)
    run = experiment_settings(experiment)
    if "lidar" in model.sensors:
        run.data.intensity_scale = NUSCENES_SCALE
    write_weights(target, model, run)
    if len(model.sensors) > 1:
        name = "radar_sweeps" if "radar" in model.sensors else "sweeps"
        print(
            f"By its bev_compressor, {source} is {experiment}. The file does not say how many sweeps it was "
            f"trained with, so data.{name} is {getattr(run.data, name)}."
        )
    if experiment == "flashbev_paper":
        print(f"{source} has no bev_compressor, so it is SimpleBEV's height-sum form, not the released one.")
    print(
        f"Checkpoint: {target}\n"
        f"  flashbev eval checkpoint={shlex.quote(str(target))} data.root=...\n"
        f"  flashbev train experiment={experiment} init_from={shlex.quote(str(target))} data.root=..."
    )


if __name__ == "__main__":
    run_verb("convert")
