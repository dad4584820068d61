"""`flashbev train` fits what `training.build` makes, under a trainer that keeps the run in a folder."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import yaml
from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.checkpoints.paths import record_in_run, without_paths
from flashbev_det.cli import written
from flashbev_det.cli.composing import typed_keys, with_overrides
from flashbev_det.cli.program import run_verb
from flashbev_det.core.device import cpu_threads
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing_together, stop_recording_inputs, write_file
from flashbev_det.core.ranks import is_first_process
from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.tables.root import with_defaults
from flashbev_det.evaluation.detection.report import has_other_scores
from flashbev_det.settings.model import differing_keys, targets_of
from flashbev_det.settings.schema import as_config, parse
from flashbev_det.settings.training import RunSettings
from flashbev_det.settings.verbs import Train
from flashbev_det.training.build import build_data, build_model, build_module
from flashbev_det.training.callbacks import (
    LogSample,
    SaveOnSigterm,
    TuneConvolutions,
    restoring_sigterm,
)
from flashbev_det.training.cluster import forks
from flashbev_det.training.module import BEVModule
from flashbev_det.training.resume import deterministic_on_cpu
from flashbev_det.training.saving import BEST, LAST, AtomicFiles, KeepBest, claim
from flashbev_det.training.speed import Speed
from flashbev_det.training.trainer import build_trainer, is_lightnings, trainer_errors

log = logging.getLogger(__name__)


@trainer_errors()
@restoring_sigterm()
def main(settings: Train, output_dir: Path, recipe: str | None = None) -> None:
    """Train a run into `output_dir`. `recipe` is the text of the one that `experiment=auto` has planned."""
    run = resumed_run(settings)
    folder = output_dir / "checkpoints"
    resumed = Path(run.resume).expanduser() if run.resume else None
    trainer = _trainer(run, folder)
    with cpu_threads(run.threads), claim(folder, resumed) if is_first_process() else nullcontext():
        if not resumed:
            with_defaults(run.data)  # A missing data.root must show before any weights are downloaded.
        seed_everything(run.seed, workers=True, verbose=False)
        model = build_model(run)
        data = build_data(run, model)
        module = build_module(run, model, data, output_dir)
        if is_first_process():
            assert module.run is not None
            is_continued = resumed is not None and resumed.resolve().parent == folder.resolve()
            _write_settings(output_dir, module.run, recipe, is_continued)
        stop_recording_inputs()
        with deterministic_on_cpu(trainer):
            trainer.fit(module, data, ckpt_path=resumed, weights_only=True)
        if not run.trainer.fast_dev_run:
            _finish(trainer, module, data, folder / LAST)


def _finish(trainer: Trainer, module: BEVModule, data: NuScenesData, last: Path) -> None:
    """Save the last step, and score it unless that has just been done."""
    if module.loaded_step == trainer.global_step:
        limit = "early_stopping" if trainer.should_stop else "trainer.max_steps, max_epochs or max_samples"
        log.warning("No steps are left after %d: raise %s to go on.", trainer.global_step, limit)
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
    outputs = replace(written.TRAIN, patterns=[*texts, written.HPARAMS]) if is_continued else written.TRAIN
    require(
        not has_other_scores(output_dir),
        f"{output_dir} has a metrics.json of tracks or of another tool: choose another output_dir",
    )
    with replacing_together(output_dir, outputs) as folder:
        for name, text in texts.items():
            write_file(folder / name, text)
    record_in_run(output_dir, digests)


def resumed_run(settings: Train) -> Train:
    """With `resume=`, put the typed keys over the stored run's. Its model and optimizer cannot change."""
    if not settings.resume:
        return settings
    checkpoint = read_checkpoint(settings.resume)
    path = checkpoint.path
    given = settings.stored()
    require(checkpoint.resumable, f"{path} holds weights but no run: start from it with init_from=")
    stored = parse(RunSettings, checkpoint.config)
    run = parse(RunSettings, with_overrides(as_config(stored), as_config(given)))
    if {"experiment", "model"} & set(typed_keys()):  # These choose a whole model.
        run.model = given.model
    require(run.data.classes == stored.data.classes, f"resume= keeps the classes of {path}")
    converted = {"model.head.equal_shares", "model.encoder.legacy"} - set(
        typed_keys()
    )  # No experiment has them.
    changed = ", ".join([key for key in differing_keys(run.model, stored.model) if key not in converted][:3])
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
    return replace(settings, **vars(run))


def _trainer(run: RunSettings, folder: Path) -> Trainer:
    lengths = {run.trainer.max_steps, run.trainer.max_epochs, run.trainer.max_samples} - {None, -1}
    require(lengths, "the schedule needs trainer.max_steps, trainer.max_epochs or trainer.max_samples")
    strategy = run.trainer.strategy
    require(not forks(strategy), f"trainer.strategy={strategy} cannot save a run: set trainer.strategy=auto")
    saver = ModelCheckpoint(
        folder, Path(LAST).stem, every_n_train_steps=run.checkpoint_every, enable_version_counter=False
    )
    best = KeepBest(folder / BEST, run.early_stopping)
    callbacks = [SaveOnSigterm(folder / LAST), Speed(), LogSample(), saver, best, LearningRateMonitor()]
    if run.trainer.benchmark is None:
        callbacks.append(TuneConvolutions())
    return build_trainer(
        run.trainer,
        tf32=run.tf32,
        callbacks=callbacks,
        logger=TensorBoardLogger(folder.parent, name="tensorboard", version="", default_hp_metric=False),
        plugins=[AtomicFiles()],
        default_root_dir=folder,  # Under SLURM, Lightning would resume any run that it finds there.
    )


if __name__ == "__main__":
    run_verb("train")
