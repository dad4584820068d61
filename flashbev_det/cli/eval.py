"""`flashbev eval`."""

from dataclasses import dataclass
from pathlib import Path

from flashbev_det.cli.program import Config, required, run
from flashbev_det.data.module import NuScenesData
from flashbev_det.data.settings import parse_data
from flashbev_det.deploy.checkpoint import check_pipeline, read_checkpoint
from flashbev_det.deploy.frame import static_ops
from flashbev_det.errors import parse_fields, parse_settings, require
from flashbev_det.models.ops import Ops
from flashbev_det.ranks import is_first_process
from flashbev_det.training.evaluation import Evaluation, TunedEvaluation
from flashbev_det.training.trainer import build_trainer, trainer_errors


@dataclass
class _Options:
    trusted_targets: list[str]
    tuned: bool
    tf32: bool


@trainer_errors()
def evaluate(config: Config, output_dir: Path) -> None:
    options = parse_fields(_Options, config, "")
    ops = parse_settings(Ops, config["ops"], "ops")
    checkpoint = read_checkpoint(
        required(config, "checkpoint", "a file written by flashbev train or convert")
    )
    trained_on = checkpoint.config["data"]
    given = {key: value for key, value in config["data"].items() if value is not None}
    config["data"] = {**trained_on, "version": None, "split": None, **given}
    required(config, "data.root", "the nuScenes folder")
    settings = parse_data(config["data"])
    trainer = build_trainer(
        config["trainer"],
        tf32=options.tf32,
        callbacks=[],
        logger=False,
        enable_checkpointing=False,
        default_root_dir=output_dir,
    )
    require(trainer.limit_val_batches, "trainer.limit_val_batches=0 leaves nothing to evaluate")
    if tuned := options.tuned:
        require(settings.pipeline != "lidar", "tuned=true is for camera models: a scan has no fixed size")
        require(trainer.strategy.root_device.type == "cuda", "tuned=true needs a CUDA GPU")
        static_ops(ops)  # Refuses what a graph cannot hold now, rather than after the plain pass.
    model = checkpoint.model(options.trusted_targets)
    check_pipeline(model, settings.pipeline)
    index = settings.open(preferred=trained_on["version"])
    data = NuScenesData(index, settings, model.grid)
    plain = Evaluation(model, ops, data.val, output_dir / "plain" if tuned else output_dir)
    if is_first_process():
        plain.output_dir.mkdir(exist_ok=True)
    trainer.validate(plain, data, verbose=False)
    if tuned:
        trainer.validate(TunedEvaluation(plain, output_dir), data, verbose=False)
    if is_first_process():
        print(f"Outputs: {output_dir}")


if __name__ == "__main__":
    run("eval", evaluate)
