"""`flashbev train`."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import yaml
from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger

from flashbev_det.checkpoints.files import Checkpoint, read_checkpoint
from flashbev_det.checkpoints.paths import record_in_run, without_paths
from flashbev_det.cli import written
from flashbev_det.cli.composing import typed_keys, with_overrides
from flashbev_det.cli.program import run_verb
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing_together, stop_recording_inputs, write_file
from flashbev_det.core.ranks import is_first_process
from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.tables.root import check_classes, open_data, with_defaults
from flashbev_det.evaluation.detection.report import has_tracking_scores
from flashbev_det.settings.model import differing_keys, targets_of
from flashbev_det.settings.schema import as_config, parse
from flashbev_det.settings.training import RunSettings
from flashbev_det.settings.verbs import Train
from flashbev_det.training.callbacks import (
    LogSample,
    SaveOnSigterm,
    Speed,
    StopOnDivergence,
    restoring_sigterm,
)
from flashbev_det.training.cluster import forks
from flashbev_det.training.ema import Averaging
from flashbev_det.training.module import BEVModule
from flashbev_det.training.optimizer import freeze
from flashbev_det.training.resume import ExactResume, deterministic_on_cpu, starting_model
from flashbev_det.training.saving import BEST, LAST, AtomicFiles, KeepBest, claim
from flashbev_det.training.trainer import build_trainer, is_lightnings, trainer_errors

log = logging.getLogger(__name__)


@trainer_errors()
@restoring_sigterm()
def main(settings: Train, output_dir: Path, recipe: str | None = None) -> None:
    """`recipe` is the text of the one that `experiment=auto` has planned."""
    resumed = read_checkpoint(settings.resume) if settings.resume else None
    run = _resumed_settings(resumed, settings) if resumed else settings.stored()
    folder = output_dir / "checkpoints"
    trainer = _trainer(run, folder)
    with claim(folder, resumed.path if resumed else None) if is_first_process() else nullcontext():
        _fit(trainer, run, settings, resumed, output_dir, recipe)


def _fit(
    trainer: Trainer,
    run: RunSettings,
    start: Train,
    resumed: Checkpoint | None,
    output_dir: Path,
    recipe: str | None,
) -> None:
    seed_everything(run.seed, workers=True, verbose=False)
    if not resumed:
        run.data = start.data = with_defaults(run.data)  # The model is built for the dataset's own classes.
    index, last = open_data(run.data), output_dir / "checkpoints" / LAST
    check_classes(index)
    model, new = (resumed.model(start.trusted_targets), []) if resumed else starting_model(start)
    freeze(model, run.freeze, new)
    data = NuScenesData(index, run.data, model.needs(), run.seed)
    if run.data.sectors is None and model.box_head is not None:
        run.data.sectors = data.train.labelled_sectors()
    model.search_only(run.data.sectors)
    for task in model.tasks.values():
        task.check_dataset(index)
    if model.temporal:
        model.temporal.check_dataset(index)
    run.data.root, run.data.version = str(index.root.resolve()), index.version
    module = BEVModule(model, run.ops, data.val, output_dir, run)
    if is_first_process():
        is_continued = resumed is not None and resumed.path.resolve().parent == last.parent.resolve()
        _write_settings(output_dir, run, recipe, is_continued)
    stop_recording_inputs()

    with deterministic_on_cpu(trainer):
        trainer.fit(module, data, ckpt_path=resumed.path if resumed else None, weights_only=True)
    if run.trainer.fast_dev_run:
        return
    if resumed and resumed.step == trainer.global_step:
        limit = "early_stopping" if trainer.should_stop else "trainer.max_steps or max_epochs"
        log.warning("No steps are left after %d: raise %s to go on.", resumed.step, limit)
    trainer.save_checkpoint(last)
    if module.validated_step != trainer.global_step:
        trainer.validate(module, data, verbose=False)
    if is_first_process():
        print(f"Checkpoint: {last}")


def _write_settings(output_dir: Path, run: RunSettings, recipe: str | None, is_continued: bool) -> None:
    """Write a run's settings. Unless it continues in its own folder, an earlier run's scores and logs go."""
    config, digests = without_paths(as_config(run))
    texts = {"config.yaml": yaml.safe_dump(config, allow_unicode=True, sort_keys=False)}
    if recipe:
        texts["recipe.yaml"] = recipe
    outputs = replace(written.TRAIN, patterns=list(texts)) if is_continued else written.TRAIN
    require(
        not has_tracking_scores(output_dir),
        f"{output_dir} has tracking scores, which would be replaced: choose another output_dir",
    )
    with replacing_together(output_dir, outputs) as folder:
        for name, text in texts.items():
            write_file(folder / name, text)
    record_in_run(output_dir, digests)


def _resumed_settings(checkpoint: Checkpoint, settings: Train) -> RunSettings:
    """The stored run's settings under the command line's. The model and the optimizer cannot change."""
    path, given = checkpoint.path, settings.stored()
    require(checkpoint.resumable, f"{path} holds weights but no run: start from it with init_from=")
    stored = parse(RunSettings, checkpoint.config)
    run = parse(RunSettings, with_overrides(as_config(stored), as_config(given)))
    if {"experiment", "model"} & set(typed_keys()):  # These choose a whole model.
        run.model = given.model
    require(run.data.classes == stored.data.classes, f"resume= keeps the classes of {path}")
    changed = ", ".join(differing_keys(run.model, stored.model)[:3])
    require(not changed, f"resume= keeps the model settings of {path}; to change {changed}, use init_from=")
    require(
        run.optimizer == stored.optimizer,
        f"resume= keeps the optimizer settings of {path}; to change them, use init_from=",
    )
    run.model = stored.model
    typed = targets_of([given.trainer.logger, given.trainer.callbacks])
    named = targets_of([run.trainer.logger, run.trainer.callbacks])
    foreign = [target for target in named if target not in typed and not is_lightnings(target)]
    checkpoint.check_trusted(foreign, settings.trusted_targets)
    return run


def _trainer(run: RunSettings, folder: Path) -> Trainer:
    lengths = {run.trainer.max_steps, run.trainer.max_epochs} - {None, -1}
    require(lengths, "the schedule needs trainer.max_steps or trainer.max_epochs")
    strategy = run.trainer.strategy
    require(not forks(strategy), f"trainer.strategy={strategy} cannot save a run: set trainer.strategy=auto")
    saver = ModelCheckpoint(
        folder, Path(LAST).stem, every_n_train_steps=run.checkpoint_every, enable_version_counter=False
    )
    guards = [Averaging(run.ema), StopOnDivergence(), ExactResume(run.seed), SaveOnSigterm(folder / LAST)]
    best = KeepBest(folder / BEST, run.early_stopping)
    return build_trainer(
        run.trainer,
        tf32=run.tf32,
        callbacks=[*guards, Speed(), LogSample(), saver, best, LearningRateMonitor()],
        logger=TensorBoardLogger(folder.parent, name="tensorboard", version="", default_hp_metric=False),
        plugins=[AtomicFiles()],
        default_root_dir=folder,  # Under SLURM, Lightning would resume any run that it finds there.
    )


if __name__ == "__main__":
    run_verb("train")
