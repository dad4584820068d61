"""A Lightning trainer from the `trainer` config group."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import LearningRateMonitor, ProgressBar, TQDMProgressBar
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from flashbev_det.deploy.device import allow_tf32, choose_accelerator
from flashbev_det.errors import UserError, require
from flashbev_det.settings.schema import as_config
from flashbev_det.settings.training import EvalTrainer
from flashbev_det.training.cluster import check_own_start, find_launch, own_environment
from flashbev_det.training.named import named_callbacks, named_loggers

# The others would cast the weights, and with them the calibration, to another type.
_PRECISIONS = ("32-true", "16-mixed", "bf16-mixed")


def build_trainer(settings: EvalTrainer, *, tf32: bool, callbacks: list[Callback], **fixed: Any) -> Trainer:
    """`fixed` holds the arguments that a verb sets itself."""
    folder = getattr(fixed.get("logger"), "save_dir", fixed.get("default_root_dir"))
    allow_tf32(tf32)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)  # Guesses about workers and intervals.
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of torch.
    # `train` has its own rule for a folder with a checkpoint, and keeps no ranking of checkpoints.
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists|The dirpath has changed")
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)  # Banners and advertisements.
    own = {name: value for name, value in as_config(settings).items() if name not in ("logger", "callbacks")}
    arguments = {"enable_model_summary": False, **fixed, **own}
    arguments["logger"] = named_loggers(settings.logger, folder, fixed.get("logger"))
    callbacks = [*callbacks, *named_callbacks(settings.callbacks)]
    if not arguments["logger"]:
        callbacks = [each for each in callbacks if not isinstance(each, LearningRateMonitor)]
    arguments["accelerator"] = choose_accelerator(settings.accelerator, settings.strategy)
    arguments.pop("sync_batchnorm", None)  # Our module sees to that, because Lightning's way needs a GPU.
    if arguments.get("max_steps") is None:
        arguments["max_steps"] = -1
    if arguments.get("check_val_every_n_epoch"):
        arguments["val_check_interval"] = 1.0
    if launch := find_launch():
        arguments |= launch.arguments(settings)
    environment = [launch.environment] if launch else own_environment()
    arguments["plugins"] = [*(arguments.get("plugins") or []), *environment]
    if arguments["enable_progress_bar"] and not any(isinstance(each, ProgressBar) for each in callbacks):
        # In a log file, every refresh is another line.
        callbacks = [*callbacks, TQDMProgressBar(refresh_rate=1 if sys.stdout.isatty() else 100)]
    try:
        trainer = Trainer(**arguments, callbacks=callbacks)
        if cluster := getattr(trainer.strategy, "cluster_environment", None):  # Else it fails only later.
            cluster.validate_settings(trainer.num_devices, trainer.num_nodes)
    except (TypeError, ValueError) as error:
        raise UserError(f"trainer: {error}") from error
    except MisconfigurationException as error:
        require(
            not launch or not 0 < torch.cuda.device_count() < launch.here,
            "each process must see a GPU for every process on its node: start no more processes than GPUs, "
            "and give srun --gpus-per-node in place of --gpus-per-task or --gpu-bind",
        )
        raise UserError(f"trainer: {error}") from error
    if not launch:
        check_own_start(trainer)
    require(trainer.precision in _PRECISIONS, f"trainer.precision must be one of {', '.join(_PRECISIONS)}")
    return trainer


@contextmanager
def trainer_errors() -> Iterator[None]:
    """Lightning finds some wrong settings only when it has the data, and exits with 0 on SIGTERM."""
    try:
        yield
    except MisconfigurationException as error:
        raise UserError(f"trainer: {error}") from error
    except RuntimeError as error:  # Lightning has no type of its own for an EarlyStopping's wrong `monitor`.
        if not str(error).startswith("Early stopping conditioned on metric"):
            raise
        raise UserError(f"trainer.callbacks: {error}") from error
    except SIGTERMException:
        raise UserError("stopped by SIGTERM") from None
