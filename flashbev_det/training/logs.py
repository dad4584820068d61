"""Loggers get a run's settings, so that its scores can be compared with those of other runs."""

from collections.abc import Iterable

from pytorch_lightning.loggers import Logger, TensorBoardLogger
from torch.utils.tensorboard.summary import hparams

from flashbev_det.checkpoints.paths import state_without_paths, without_paths
from flashbev_det.settings.schema import Config, as_config, flatten


def log_settings(loggers: Iterable[Logger], settings: object) -> None:
    """Log a verb's settings, without absolute paths, and without the loggers' own, which may hold a key."""
    config = as_config(settings)
    config["trainer"] = {k: v for k, v in config["trainer"].items() if k not in ("logger", "callbacks")}
    shared = state_without_paths(without_paths(config)[0])
    for logger in loggers:
        logger.log_hyperparams(shared)


def add_to_hparams_tab(loggers: Iterable[Logger], scores: Iterable[str]) -> None:
    """List the run in TensorBoard's table of runs. Lightning's way would also log a false first score."""
    for logger in loggers:
        if isinstance(logger, TensorBoardLogger) and logger.hparams:
            settings: Config = {
                key: value if isinstance(value, int | float) else str(value)
                for key, value in flatten(logger.hparams)
            }
            for summary in hparams(settings, dict.fromkeys(scores, 0)):
                logger.experiment._get_file_writer().add_summary(summary)  # It reopens a closed one.
