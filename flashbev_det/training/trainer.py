"""The `trainer` config group becomes a Lightning trainer, with the loggers and callbacks that it names."""

import inspect
import io
import logging
import pickle
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from pytorch_lightning import Callback, Trainer, callbacks, loggers
from pytorch_lightning.callbacks import LearningRateMonitor, ProgressBar, TQDMProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from flashbev_det.core.device import allow_tf32, choose_accelerator
from flashbev_det.core.errors import UserError, require
from flashbev_det.settings.schema import as_config
from flashbev_det.settings.training import EvalTrainer
from flashbev_det.training.cluster import check_own_start, find_launch, own_environment

# The others would cast the weights, and with them the calibration, to another type.
_PRECISIONS = ("32-true", "16-mixed", "bf16-mixed")


def named_loggers(config: object, folder: str | Path | None, own: Logger | bool | None) -> list[Logger]:
    """Build the loggers of `trainer.logger`, whose `save_dir` defaults to `folder`, and add our `own`."""
    if config is False:
        return []
    named = [] if config is True else _build("trainer.logger", config, Logger, {"save_dir": folder})
    return [*named, *([own] if isinstance(own, Logger) else [])]


def named_callbacks(config: object) -> list[Callback]:
    """Build the callbacks of `trainer.callbacks`."""
    built = _build("trainer.callbacks", config, Callback, {})
    for callback in built:  # Its state goes into every checkpoint, and those are never unpickled.
        stored = io.BytesIO()
        try:
            torch.save(callback.state_dict(), stored)
            torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
        except pickle.PickleError:
            name = type(callback).__name__
            raise UserError(
                f"trainer.callbacks: the state of {name} must be tensors and plain data"
            ) from None
    return built


def is_lightnings(target: str) -> bool:
    """Tell whether `target` is a logger or a callback by the name that Lightning's manual gives it."""
    package, _, name = target.rpartition(".")
    return any(package == each.__name__ and name in each.__all__ for each in (loggers, callbacks))


def _build(key: str, config: object, base: type, defaults: dict[str, object]) -> list[Any]:
    built = []
    for node in _nodes(key, config, base):
        try:
            made = get_object(node["_target_"])
            require(
                isinstance(made, type) and issubclass(made, base),
                f"{key}: {node['_target_']} is no {base.__name__} of the package pytorch_lightning",
            )
            taken = inspect.signature(made).parameters.keys() - node.keys()
            extra = {name: value for name, value in defaults.items() if name in taken}
            built.append(instantiate(node, _partial_=True, _convert_="all")(**extra))
        except (ImportError, TypeError, ValueError, InstantiationException) as error:
            raise UserError(f"{key}: {node['_target_']}: {error.__cause__ or error}") from error
    return built


def _nodes(key: str, config: object, base: type) -> Iterator[dict[str, Any]]:
    """A config may give one, a list of them, or a group of them by name, in which null leaves one out."""
    if isinstance(config, dict) and "_target_" in config:
        yield config
    elif isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            yield from _nodes(key, child, base)
    else:
        example = "loggers.CSVLogger" if base is Logger else "callbacks.ModelSummary"
        advice = f"as in {{_target_:pytorch_lightning.{example}}}"
        require(config is None, f"{key} must name each class, {advice}, not {config!r}")


def build_trainer(settings: EvalTrainer, *, tf32: bool, callbacks: list[Callback], **fixed: Any) -> Trainer:
    """Build a verb's trainer, where `fixed` holds the arguments that the verb sets itself."""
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
    if arguments.pop("max_samples", None) and arguments["max_epochs"] is None:
        arguments["max_epochs"] = -1  # Our module counts the samples. Lightning would assume 1,000 epochs.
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
    check_precision(trainer)
    return trainer


def check_precision(trainer: Trainer) -> None:
    require(trainer.precision in _PRECISIONS, f"trainer.precision must be one of {', '.join(_PRECISIONS)}")


@contextmanager
def trainer_errors() -> Iterator[None]:
    """Report the wrong settings that Lightning finds late, and a SIGTERM, on which it would exit with 0."""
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
