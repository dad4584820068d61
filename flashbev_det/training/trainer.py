"""A Lightning trainer from the `trainer` config group."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import TQDMProgressBar
from pytorch_lightning.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from flashbev_det.deploy.device import allow_tf32
from flashbev_det.errors import UserError, parse_fields, require
from flashbev_det.ranks import RANK_VARIABLES, is_first_process

# The others would cast the weights, and with them the calibration, to another type.
_PRECISIONS = ("32-true", "16-mixed", "bf16-mixed")


@dataclass
class _Checked:
    """The arguments that Lightning would take unchecked, and fail on or misread later."""

    max_steps: int | None = None
    max_epochs: int | None = None
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = None
    val_check_interval: int | float | None = None
    check_val_every_n_epoch: int | None = None
    num_sanity_val_steps: int = 0
    log_every_n_steps: int = 1
    deterministic: bool = False
    enable_progress_bar: bool = True
    sync_batchnorm: bool = False

    def __post_init__(self) -> None:
        for name in ("accumulate_grad_batches", "val_check_interval", "check_val_every_n_epoch"):
            value = getattr(self, name)
            require(value is None or value > 0, f"trainer.{name} must be positive, not {value}")
        if self.max_steps is None:
            self.max_steps = -1
        if self.check_val_every_n_epoch:
            self.val_check_interval = 1.0


def build_trainer(
    config: Mapping[str, Any], *, tf32: bool, callbacks: list[Callback], **fixed: Any
) -> Trainer:
    allow_tf32(tf32)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)  # Guesses about workers and intervals.
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of torch.
    # `train` has its own rule for a folder with a checkpoint, and keeps no ranking of checkpoints.
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists|The dirpath has changed")
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)  # Banners and advertisements.
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)  # Advice meant for spconv.
    arguments = {"enable_model_summary": False, **config, **vars(parse_fields(_Checked, config, "trainer"))}
    del arguments["sync_batchnorm"]  # `Training` sees to it.
    if (arguments.get("devices"), arguments.get("num_nodes", 1)) == (1, 1):
        arguments |= _launched_layout()
    if arguments["enable_progress_bar"]:
        # In a log file, every refresh is another line.
        callbacks = [*callbacks, TQDMProgressBar(refresh_rate=1 if sys.stdout.isatty() else 100)]
    try:
        trainer = Trainer(**(fixed | arguments), callbacks=callbacks)
        if cluster := getattr(trainer.strategy, "cluster_environment", None):  # Else it fails only later.
            cluster.validate_settings(trainer.num_devices, trainer.num_nodes)
    except (TypeError, ValueError) as error:
        raise UserError(f"trainer: {error}") from error
    require(
        is_first_process() or trainer.num_devices * trainer.num_nodes > 1,
        f"one of {', '.join(RANK_VARIABLES)} names a rank: set trainer.devices and trainer.num_nodes",
    )
    require(trainer.precision in _PRECISIONS, f"trainer.precision must be one of {', '.join(_PRECISIONS)}")
    return trainer


def _launched_layout() -> dict[str, int]:
    """What torchrun or srun started. On one device, each of their processes would be a run of its own."""
    if TorchElasticEnvironment.detect():
        nodes, processes = int(os.environ["GROUP_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
    elif SLURMEnvironment.detect() and "SLURM_STEP_ID" in os.environ:  # A batch script alone is no step.
        nodes, processes = int(os.environ["SLURM_NNODES"]), int(os.environ["SLURM_NTASKS"])
    else:
        return {}
    return {"num_nodes": nodes, "devices": processes // nodes}


@contextmanager
def trainer_errors() -> Iterator[None]:
    """Lightning finds some wrong settings only when it has the data, and exits with 0 on SIGTERM."""
    try:
        yield
    except MisconfigurationException as error:
        raise UserError(f"trainer: {error}") from error
    except SIGTERMException:
        raise UserError("stopped by SIGTERM") from None
