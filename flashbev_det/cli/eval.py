"""`flashbev eval`."""

from dataclasses import dataclass
from pathlib import Path

from flashbev_det.cli.program import Config, run
from flashbev_det.cli.stored import checkpoint_path, open_stored_data
from flashbev_det.data.module import NuScenesData
from flashbev_det.deploy.build import check_pipeline
from flashbev_det.deploy.checkpoint import read_checkpoint
from flashbev_det.deploy.frame import check_tuned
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
    checkpoint = read_checkpoint(checkpoint_path(config))
    trainer = build_trainer(
        config["trainer"],
        tf32=options.tf32,
        callbacks=[],
        logger=False,
        enable_checkpointing=False,
        default_root_dir=output_dir,
    )
    require(trainer.limit_val_batches, "trainer.limit_val_batches=0 leaves nothing to evaluate")
    settings, index = open_stored_data(checkpoint.config["data"], config["data"])
    if tuned := options.tuned:
        check_tuned(settings.pipeline, trainer.strategy.root_device, ops)
    model = checkpoint.model(options.trusted_targets)
    check_pipeline(model, settings.pipeline)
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
