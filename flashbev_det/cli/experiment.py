"""`fb.experiment` composes the settings of a `flashbev train` command line, without running it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.version import VersionBase
from omegaconf import open_dict
from omegaconf.errors import OmegaConfBaseException

from flashbev_det.cli.composing import Form
from flashbev_det.cli.help import explain_error
from flashbev_det.cli.program import for_hydra
from flashbev_det.cli.recipes import job_settings
from flashbev_det.core.errors import UserError, require
from flashbev_det.settings.verbs import Train


def experiment(name: str | Path, *overrides: str, config_dir: str | Path | None = None) -> Train:
    """Give the settings of `flashbev train experiment=NAME OVERRIDES`.

    Args:
        name: An experiment, "auto" or a recipe file. It may be left out, as on the command line.
        overrides: Each is one `key=value`, as in "data.root=world".
        config_dir: A folder with configs of your own, like `--config-dir`.
    """
    is_override = isinstance(name, str) and "=" in name and not Path(name).is_file()
    arguments = [str(name) if is_override else f"experiment={name}", *overrides]
    for argument in arguments:
        require(
            isinstance(argument, str) and not argument.startswith("-"),
            f"each override must be a text such as 'data.root=world', not {argument!r}",
        )
        require(
            not argument.startswith("output_dir="),
            "output_dir has no effect here: give a folder to build_module, or to your Trainer",
        )
    form = Form.of("train", arguments)
    try:
        with _own_hydra():
            return _compose(form, [*for_hydra(form, arguments), "output_dir=null", *_search(config_dir)])
    except (OSError, HydraException, OmegaConfBaseException) as error:
        raise UserError(explain_error(form, error)) from None


def _compose(form: Form, arguments: list[str]) -> Train:
    config = hydra.compose(form.config_name, arguments, return_hydra_config=True)
    HydraConfig.instance().set_config(config)
    with open_dict(config):
        del config["hydra"]
    run, _ = job_settings(form, config)
    if run.resume:
        from flashbev_det.cli.train import resumed_run  # It loads torch.

        return resumed_run(run)
    return run


def _search(config_dir: str | Path | None) -> list[str]:
    if config_dir is None:
        return []
    folder = Path(config_dir).expanduser().absolute()
    require(folder.is_dir(), f"config_dir: {folder} is not a folder")
    return [f"hydra.searchpath=[{QuotedString(f'file://{folder}', Quote.single).with_quotes()}]"]


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Start Hydra on our configs, and then put back its global state: the caller may be a Hydra app too."""
    singletons: list[Any] = [each.instance() for each in (GlobalHydra, HydraConfig, JobRuntime, VersionBase)]
    states = [vars(each).copy() for each in singletons]
    try:
        for each in singletons:
            type(each).__init__(each)
        hydra.initialize_config_module("flashbev_det.configs", version_base="1.3")
        yield
    finally:
        for each, state in zip(singletons, states, strict=True):
            vars(each).update(state)
