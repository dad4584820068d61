"""`flashbev convert`."""

from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from flashbev_det.cli.program import Config, experiment_config, required, run
from flashbev_det.deploy.checkpoint import write_weights
from flashbev_det.deploy.published import import_published
from flashbev_det.errors import require


def convert(config: Config, output_dir: Path) -> None:
    source = Path(str(required(config, "source", "a published checkpoint")))
    name = required(dict(HydraConfig.get().runtime.choices), "model", "simplebev or voxelnext")
    target = output_dir / "checkpoints" / "last.ckpt"
    require(not target.exists(), f"{target} exists: choose another output_dir")
    model, experiment = import_published(source, name, experiment_config)
    write_weights(target, model, experiment_config(experiment))
    if experiment == "flashbev_paper":
        print(f"{source} has no bev_compressor, so it is SimpleBEV's height-sum form, not the released one.")
    print(
        f"Checkpoint: {target}\n"
        f"  flashbev eval checkpoint={target} data.root=...\n"
        f"  flashbev train experiment={experiment} init_from={target} data.root=..."
    )


if __name__ == "__main__":
    run("convert", convert)
