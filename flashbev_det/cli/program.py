"""What every verb shares: Hydra, typed settings, and short messages for a user's mistakes."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from io import TextIOWrapper
from pathlib import Path
from typing import Any, cast

import hydra
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from flashbev_det.cli.folders import Folders
from flashbev_det.cli.help import describe_keys, explain_override, form_of, own_keys, variables_of
from flashbev_det.cli.quoting import escaped, is_valid_interpolation, key_or_text, quote_arguments
from flashbev_det.cli.recipes import AUTO, planned, with_experiment
from flashbev_det.core.errors import UserError, memory_errors, require
from flashbev_det.core.files import protecting_inputs
from flashbev_det.core.ranks import is_first_process
from flashbev_det.settings.model import model_settings
from flashbev_det.settings.omissions import leave_out_dependents
from flashbev_det.settings.schema import Config, UnknownKey, parse, real_keys
from flashbev_det.settings.training import RunSettings
from flashbev_det.settings.verbs import ShowTraining, Train


def run_verb(verb: str, first: int = 1) -> None:
    """Compose the verb's settings from `sys.argv[first:]`, and call the `main` of its module."""
    is_helper = verb in ("train", "eval") and not is_first_process()
    typed, given, folders = sys.argv[1:], sys.argv[first:], Folders()

    @hydra.main("pkg://flashbev_det.configs", form_of(verb)[0], version_base="1.3")
    @_short_errors(verb)
    @memory_errors(verb)
    def main(config: DictConfig) -> None:
        sys.argv[1:] = typed  # Lightning starts the other processes of a distributed run with these.
        _escape_runtime_paths()
        settings = _typed(verb, config)
        # Hydra has made the folder, with one inside for each job of a sweep.
        folder = Path(str(config.output_dir if is_helper else HydraConfig.get().runtime.output_dir))
        with nullcontext() if is_helper else folders.holding(folder):
            command, recipe = _command(verb), {}
            if HydraConfig.get().runtime.choices.get("experiment") == AUTO:
                config, plan = planned(form_of(verb)[0], settings, _overrides("task"))
                settings, recipe = _typed(verb, config), {"recipe": plan.text()} if verb == "train" else {}
                if not is_helper:
                    print(f"experiment=auto has planned this recipe:\n\n{plan.table()}\n", flush=True)
            command.main(settings, folder, **recipe)

    _register_resolvers(verb, None if is_helper else folders)
    arguments = given
    if is_helper:  # It writes nothing, so it has no use for the folder that Lightning passes on unescaped.
        arguments = [argument for argument in given if not argument.startswith("hydra.run.dir=")]
        arguments += ["hydra/job_logging=disabled", "hydra.run.dir=."]
    # `+trainer.NAME=` must go on working when NAME joins the listed ones.
    arguments = [f"+{each}" if each.startswith("+trainer.") else each for each in quote_arguments(arguments)]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves its own exceptions to us.
    # For --help, Hydra would spend a second on listing config groups that our template never shows.
    Hydra.format_config_groups = lambda *_, **__: ""  # type: ignore[method-assign]
    if isinstance(sys.stdout, TextIOWrapper):  # A name need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    with _short_errors(verb), folders, protecting_inputs():
        sys.argv[1:] = with_experiment(verb, arguments) if verb in ("train", "show") else arguments
        main()


def _command(verb: str) -> Any:
    """The garbage collector finds nothing while torch is imported, and would take a fifth of that time."""
    gc.disable()
    try:
        return import_module(f"flashbev_det.cli.{verb}")
    finally:
        gc.enable()


def _register_resolvers(verb: str, folders: Folders | None) -> None:
    """`folders` is None in a process that writes nothing."""

    @_short_errors(verb)  # OmegaConf would put its own words around the message.
    def unused(name: str) -> str:
        return folders.unused(name) if folders else name

    @_short_errors(verb)
    def held(name: object) -> str:
        path = Path(str(name)).absolute()
        require(
            is_valid_interpolation(str(path)), f"output_dir: Hydra cannot read the ${{ in {path}: rename it"
        )
        if folders:
            folders.hold(str(name))
        return str(name)

    resolvers: dict[str, Callable[..., Any]] = {
        "keys": lambda _root_: describe_keys(verb, _root_),
        "verb": lambda: verb,  # Hydra knows the verb too, but not yet when it names a sweep's folder.
        "key_or_text": key_or_text,
        "unused": unused,
        "held": held,
    }
    setup_globals()  # Hydra's own resolvers, which `quote_arguments` must know of.
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)


def _escape_runtime_paths() -> None:
    """Hydra stores these two as they are, so reading them would resolve a `${b}` in a folder's name."""
    with read_write(HydraConfig.get().runtime) as runtime:  # type: ignore[arg-type]
        written = cast(Config, OmegaConf.to_container(runtime))
        for name in ("cwd", "output_dir"):
            setattr(runtime, name, escaped(written[name]))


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
    schema, hydras = form_of(verb)[1], HydraConfig.get()
    written, values = [cast(Config, OmegaConf.to_container(config, resolve=each)) for each in (False, True)]
    variables = variables_of(written, _overrides("hydra"))
    del values["output_dir"]
    if schema in (Train, ShowTraining):
        values["model"] = model_settings(written["model"], values["model"], variables, typed_keys())
    elif verb == "convert":  # Its `model=` picks a config file, of which only the name is used.
        values["model"] = hydras.runtime.choices.get("model")
        for name in typed_keys():
            if name.startswith("model."):
                raise UnknownKey(name, real_keys(schema))
    settings: Any = parse(schema, own_keys(schema, values, typed_keys()), variables=variables)
    if schema in (Train, ShowTraining):
        settings.model = leave_out_dependents(settings.model, settings.data, typed_keys())
    return settings


def experiment_settings(experiment: str, *overrides: str) -> RunSettings:
    """The settings that a run of `experiment` would store, without a dataset."""
    config = hydra.compose("train", [f"experiment={experiment}", *overrides, "output_dir=null"])
    written, values = [cast(Config, OmegaConf.to_container(config, resolve=each)) for each in (False, True)]
    del values["output_dir"]
    values["model"] = model_settings(written["model"], values["model"])
    return parse(Train, values).stored()


def with_overrides(stored: Config, config: Config) -> Config:
    """`stored`, but with the values that `config` has for the keys named on the command line."""
    merged, given = OmegaConf.create(escaped(stored)), OmegaConf.create(escaped(config))
    for key in typed_keys():
        if key.split(".")[0] in config:  # Also a key that is newer than `stored`.
            # Selecting resolves text, which must be escaped again, and leaves a list or a group as it is.
            OmegaConf.update(merged, key, escaped(OmegaConf.select(given, key)), merge=False)
    return cast(Config, OmegaConf.to_container(merged, resolve=True))


def typed_keys() -> list[str]:
    """The keys and the groups that the command line names."""
    return [override.lstrip("+~").split("=")[0].replace("/", ".") for override in _overrides("task")]


def _overrides(kind: str) -> list[str]:
    """Hydra's own overrides or the task's, with their interpolations unresolved."""
    return cast(list[str], OmegaConf.to_container(getattr(HydraConfig.get().overrides, kind)))
