"""What every verb shares: Hydra, typed settings, and short messages for a user's mistakes."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from flashbev_det.cli.keys import describe_keys, explain_override, variables_of
from flashbev_det.errors import UserError
from flashbev_det.ranks import is_first_process
from flashbev_det.settings.model import check_model
from flashbev_det.settings.schema import Config, UnknownKey, parse, real_keys
from flashbev_det.settings.training import RunSettings
from flashbev_det.settings.verbs import VERBS, Train

_PATH_KEYS = ("output_dir", "data.root", "checkpoint", "results", "resume", "init_from", "source", "root")
_TEXT_KEYS = (*_PATH_KEYS, "frame", "data.sample", "data.scene")


def run(verb: str) -> None:
    """Composes the verb's settings from the command line, and calls its `main` in `commands`."""
    is_helper = verb in ("train", "eval") and not is_first_process()

    @hydra.main("pkg://flashbev_det.configs", verb, version_base="1.3")
    @_short_errors(verb)
    def main(config: DictConfig) -> None:
        # Hydra has made the folder, with one inside for each job of a sweep.
        folder = config.output_dir if is_helper else HydraConfig.get().runtime.output_dir
        settings = _typed(verb, config)
        import_module(f"flashbev_det.commands.{verb}").main(settings, Path(str(folder)))

    OmegaConf.register_new_resolver("keys", lambda _root_: describe_keys(verb, _root_), replace=True)
    # Hydra knows the verb too, but not yet when it names a sweep's folder.
    OmegaConf.register_new_resolver("verb", lambda: verb, replace=True)
    sweep = {"-m", "--multirun"} & set(sys.argv)
    quoted = [_quote_text(argument, bool(sweep)) for argument in sys.argv[1:]]
    # `+trainer.NAME=` must go on working when NAME joins the listed ones.
    sys.argv[1:] = [f"+{argument}" if argument.startswith("+trainer.") else argument for argument in quoted]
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
        sys.exit(f"flashbev {verb}: {explain_override(verb, error) or message.strip()}")


def _typed(verb: str, config: DictConfig) -> Any:
    """The verb's dataclass. A key that would have no effect is refused here."""
    schema, hydras = VERBS[verb][0], HydraConfig.get()
    written, values = [cast(Config, OmegaConf.to_container(config, resolve=each)) for each in (False, True)]
    variables = variables_of(written, hydras.overrides.hydra)
    del values["output_dir"]
    if verb == "train":
        check_model(written["model"], variables, typed_keys())
    elif verb == "convert":  # Its `model=` picks a config file, of which only the name is used.
        values["model"] = hydras.runtime.choices.get("model")
        for name in typed_keys():
            if name.startswith("model."):
                raise UnknownKey(name, real_keys(schema))
    return parse(schema, values, variables=variables)


def experiment_settings(experiment: str) -> RunSettings:
    """The settings that a run of `experiment` would store, without a dataset."""
    config = hydra.compose("train", [f"experiment={experiment}", "output_dir=null"])
    values = cast(Config, OmegaConf.to_container(config, resolve=True))
    del values["output_dir"]
    return parse(Train, values).stored()


def with_overrides(stored: Config, config: Config) -> Config:
    """`stored`, but with the values that `config` has for the keys named on the command line."""
    merged, given = OmegaConf.create(stored), OmegaConf.create(config)
    for key in typed_keys():
        if key.split(".")[0] in config:  # Also a key that is newer than `stored`.
            OmegaConf.update(merged, key, OmegaConf.select(given, key), merge=False)
    return cast(Config, OmegaConf.to_container(merged))


def typed_keys() -> list[str]:
    """The keys and the groups that the command line names."""
    overrides = HydraConfig.get().overrides.task
    return [override.lstrip("+~").split("=")[0].replace("/", ".") for override in overrides]


def _quote_text(argument: str, sweep: bool) -> str:
    """Let a path or name hold what Hydra would refuse or convert: `epoch=3.ckpt`, `~`, `é`, `2026`."""
    key, _, value = argument.partition("=")
    if key not in _TEXT_KEYS or value in ("", "null") or value[0] in "'\"" or (sweep and "," in value):
        return argument
    return f"{key}={QuotedString(os.path.expanduser(value), Quote.single).with_quotes()}"  # noqa: PTH111
