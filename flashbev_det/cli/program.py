"""What every verb shares: Hydra, and short messages for a user's mistakes."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from flashbev_det.errors import UserError, require
from flashbev_det.ranks import is_first_process

Config = dict[str, Any]

START_KEYS = ("resume", "init_from", "trusted_targets")  # Of `train`, and not stored with its settings.
_TEXT_KEYS = (
    "output_dir",
    "data.root",
    "checkpoint",
    "results",
    "resume",
    "init_from",
    "source",
    "root",
    "frame",
    "data.sample",
    "data.scene",
)


def run(verb: str, task: Callable[[Config, Path], None]) -> None:
    """Call `task` with the verb's resolved config and its output folder."""
    is_helper = verb in ("train", "eval") and not is_first_process()

    @hydra.main("pkg://flashbev_det.configs", verb, version_base="1.3")
    @_short_errors(verb)
    def main(config: DictConfig) -> None:
        resolved = cast(Config, OmegaConf.to_container(config, resolve=True))
        # Hydra has made the folder, with one inside for each job of a sweep.
        asked, made = resolved.pop("output_dir"), HydraConfig.get().runtime.output_dir
        task(resolved, Path(str(asked) if is_helper else made))

    # Hydra knows the verb too, but not yet when it names a sweep's folder.
    OmegaConf.register_new_resolver("verb", lambda: verb, replace=True)
    sweep = {"-m", "--multirun"} & set(sys.argv)
    sys.argv[1:] = [_quote_text(argument, bool(sweep)) for argument in sys.argv[1:]]
    # `+trainer.NAME=` must go on working when NAME joins the listed ones.
    sys.argv[1:] = [
        f"+{argument}" if argument.startswith("+trainer.") else argument for argument in sys.argv[1:]
    ]
    if is_helper:  # It writes nothing, and by its own clock would make a folder of another name.
        sys.argv += ["hydra/job_logging=disabled", "hydra.run.dir=."]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves its own exceptions to us.
    with _short_errors(verb):
        main()


@contextmanager
def _short_errors(verb: str) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, HydraException, OmegaConfBaseException) as error:
        # A data worker's error arrives with that process's traceback in front of its message.
        message = str(error).rpartition(f"{UserError.__name__}: ")[2].partition("Config search path:")[0]
        sys.exit(f"flashbev {verb}: {message.strip()}")


def required(config: Config, key: str, meaning: str) -> Any:
    """The value of a dotted key that has no default."""
    value: Any = config
    for part in key.split("."):
        value = value[part]
    require(value not in (None, "???"), f"{key}= is needed: {meaning}")
    return value


def experiment_config(experiment: str) -> Config:
    """The settings that a run of `experiment` would store, without a dataset."""
    config = hydra.compose("train", [f"experiment={experiment}", "output_dir=null", "data.root=null"])
    resolved = cast(Config, OmegaConf.to_container(config, resolve=True))
    return {key: value for key, value in resolved.items() if key not in ("output_dir", *START_KEYS)}


def with_overrides(stored: Config, config: Config) -> Config:
    """`stored`, but with the values that `config` has for the keys named on the command line."""
    merged, given = OmegaConf.create(stored), OmegaConf.create(config)
    for key in overridden_keys():
        if key.split(".")[0] in config:  # Also a key that is newer than `stored`.
            OmegaConf.update(merged, key, OmegaConf.select(given, key), merge=False)
    return cast(Config, OmegaConf.to_container(merged))


def overridden_keys() -> list[str]:
    overrides = HydraConfig.get().overrides.task
    return [override.lstrip("+~").split("=")[0].replace("/", ".") for override in overrides]


def _quote_text(argument: str, sweep: bool) -> str:
    """Let a path or name hold what Hydra would refuse or convert: `epoch=3.ckpt`, `~`, `é`, `2026`."""
    key, _, value = argument.partition("=")
    if key not in _TEXT_KEYS or value in ("", "null") or value[0] in "'\"" or (sweep and "," in value):
        return argument
    return f"{key}={QuotedString(os.path.expanduser(value), Quote.single).with_quotes()}"  # noqa: PTH111
