"""`flashbev eval`."""

from pathlib import Path

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.data.module import NuScenesData
from flashbev_det.data.root import open_data
from flashbev_det.deploy.frame import check_tuned
from flashbev_det.errors import require
from flashbev_det.parts import BEVModel
from flashbev_det.ranks import is_first_process
from flashbev_det.settings.verbs import Ablate, Eval
from flashbev_det.training.module import BEVModule
from flashbev_det.training.trainer import build_trainer, trainer_errors


@trainer_errors()
def main(settings: Eval, output_dir: Path) -> None:
    fixed = {"logger": False, "enable_checkpointing": False, "default_root_dir": output_dir}
    trainer = build_trainer(settings.trainer, tf32=settings.tf32, callbacks=[], **fixed)
    require(trainer.limit_val_batches, "trainer.limit_val_batches=0 leaves nothing to evaluate")
    model, data = stored_model_and_data(settings)
    if settings.tuned:
        check_tuned(model, trainer.strategy.root_device, settings.ops)
    module = BEVModule(model, settings.ops, data.val, output_dir / "plain" if settings.tuned else output_dir)
    if is_first_process():
        module.output_dir.mkdir(exist_ok=True)
    trainer.validate(module, data, verbose=False)
    if settings.tuned:
        module.tune(output_dir)
        trainer.validate(module, data, verbose=False)
    if is_first_process():
        print(f"Outputs: {output_dir}")


def stored_model_and_data(settings: Eval | Ablate) -> tuple[BEVModel, NuScenesData]:
    checkpoint = read_checkpoint(settings.checkpoint)
    model = checkpoint.model(settings.trusted_targets, settings.model.head)
    data = settings.data.over(checkpoint.data)
    return model, NuScenesData(open_data(data, preferred=checkpoint.data.version), data, model.needs())
