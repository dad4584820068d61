"""`flashbev train`."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from omegaconf import OmegaConf
from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger

from flashbev_det.cli.program import START_KEYS, Config, overridden_keys, required, run, with_overrides
from flashbev_det.data.module import NuScenesData
from flashbev_det.data.settings import parse_data
from flashbev_det.deploy.build import build_model, check_pipeline
from flashbev_det.deploy.checkpoint import Checkpoint, read_checkpoint
from flashbev_det.errors import parse_fields, require
from flashbev_det.models import Model
from flashbev_det.ranks import is_first_process
from flashbev_det.training.guards import SaveOnSigterm, StopOnDivergence
from flashbev_det.training.module import Training
from flashbev_det.training.samples import LogSample
from flashbev_det.training.saving import BEST, LAST, AtomicFiles, KeepBest, claim
from flashbev_det.training.speed import Speed
from flashbev_det.training.trainer import build_trainer, trainer_errors

log = logging.getLogger(__name__)


@dataclass
class _Start:
    """Where a run starts from, which its checkpoints do not store."""

    resume: str | None
    init_from: str | None
    trusted_targets: list[str]

    def __post_init__(self) -> None:
        require(not (self.resume and self.init_from), "give resume= or init_from=, not both")


@dataclass
class _Run:
    seed: int
    tf32: bool
    checkpoint_every: int
    compile: bool = False

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**31, f"seed must be from 0 to {2**31 - 1}, not {self.seed}")
        require(
            self.checkpoint_every >= 0, f"checkpoint_every must be at least 0, not {self.checkpoint_every}"
        )


@trainer_errors()
def train(config: Config, output_dir: Path) -> None:
    start = parse_fields(_Start, config, "")
    config = {key: value for key, value in config.items() if key not in START_KEYS}
    resumed = read_checkpoint(start.resume) if start.resume else None
    if resumed:
        config = _resumed_config(resumed, config)
    required(config, "data.root", "the nuScenes folder, or one from flashbev generate")
    config |= vars(parse_fields(_Run, config, ""))
    folder = output_dir / "checkpoints"
    trainer = _trainer(config, folder)
    with claim(folder, resumed.path if resumed else None) if is_first_process() else nullcontext():
        _fit(trainer, config, start, resumed, output_dir)


def _fit(
    trainer: Trainer, config: Config, start: _Start, resumed: Checkpoint | None, output_dir: Path
) -> None:
    settings, last = parse_data(config["data"]), output_dir / "checkpoints" / LAST
    # A resumed run must not replay the order and the augmentation of its first steps.
    seed_everything(config["seed"] + (resumed.step if resumed else 0), workers=True, verbose=False)
    index = settings.open()
    model = resumed.model(start.trusted_targets) if resumed else _new_model(config, start.init_from)
    check_pipeline(model, settings.pipeline)
    data = NuScenesData(index, settings, model.grid, config["seed"])
    config["data"].update(root=str(index.root.resolve()), version=index.version)
    module = Training(model, data.val, output_dir, config)
    if is_first_process():
        OmegaConf.save(config, output_dir / "config.yaml")

    trainer.fit(module, data, ckpt_path=resumed.path if resumed else None, weights_only=True)
    if config["trainer"].get("fast_dev_run"):
        return
    if resumed and resumed.step == trainer.global_step:
        log.warning(
            "No steps are left after %d: raise trainer.max_steps or max_epochs to go on.", resumed.step
        )
    trainer.save_checkpoint(last)
    if module.validated_step != trainer.global_step:
        trainer.validate(module, data, verbose=False)
    if is_first_process():
        print(f"Checkpoint: {last}")


def _resumed_config(checkpoint: Checkpoint, config: Config) -> Config:
    """The stored run's settings under the command line's. The model and the optimizer cannot change."""
    require(
        checkpoint.resumable, f"{checkpoint.path} holds weights but no run: start from it with init_from="
    )
    merged = with_overrides(checkpoint.config, config)
    if "experiment" in overridden_keys():
        merged["model"] = config["model"]
    require(
        merged["data"].get("classes") == checkpoint.config["data"].get("classes"),
        f"resume= keeps the classes of {checkpoint.path}",
    )
    for section in ("model", "optimizer"):
        require(
            merged[section] == checkpoint.config[section],
            f"resume= keeps the {section} settings of {checkpoint.path}; to change them, use init_from=",
        )
    return merged


def _new_model(config: Config, init_from: str | None) -> Model:
    start = read_checkpoint(init_from) if init_from else None
    model = build_model(config["model"], config["data"].get("classes"), pretrained=start is None)
    if start:
        start.load_into(model)
    return model


def _trainer(config: Config, folder: Path) -> Trainer:
    steps, epochs = config["trainer"]["max_steps"], config["trainer"]["max_epochs"]
    require(
        steps not in (None, -1) or epochs not in (None, -1),
        "the schedule needs trainer.max_steps or trainer.max_epochs",
    )
    saver = ModelCheckpoint(
        folder, Path(LAST).stem, every_n_train_steps=config["checkpoint_every"], enable_version_counter=False
    )
    guards = [StopOnDivergence(), SaveOnSigterm(folder / LAST)]
    return build_trainer(
        config["trainer"],
        tf32=config["tf32"],
        callbacks=[*guards, Speed(), LogSample(), saver, KeepBest(folder / BEST), LearningRateMonitor()],
        logger=TensorBoardLogger(folder.parent, name="tensorboard", version="", default_hp_metric=False),
        plugins=[AtomicFiles()],
        default_root_dir=folder,  # Under SLURM, Lightning would resume any run that it finds there.
    )


if __name__ == "__main__":
    run("train", train)
