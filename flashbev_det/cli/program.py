"""Every verb starts here: Hydra composes its settings, they are checked, and only then is its module loaded.

That is why `--help` and a mistyped key are answered at once, without torch.
"""

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from io import TextIOWrapper
from pathlib import Path
from types import ModuleType

import hydra
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from flashbev_det.cli.composing import Form, as_dictionary, job_overrides
from flashbev_det.cli.folders import Folders
from flashbev_det.cli.help import describe_keys, explain_error, split_topic
from flashbev_det.cli.quoting import GROUPS, is_valid_interpolation, quote_arguments
from flashbev_det.cli.recipes import job_settings, shared_text, with_experiment
from flashbev_det.cli.sweep import SweepTables
from flashbev_det.core.errors import UserError, memory_errors, require
from flashbev_det.core.files import protecting_inputs
from flashbev_det.core.ranks import is_first_process
from flashbev_det.settings.schema import escaped


def run_verb(verb: str, arguments: Sequence[str] | None = None) -> None:
    """Run `verb` on its `arguments`, which by default are all of the command line's."""
    command_line = sys.argv[1:]
    arguments, topic = split_topic(command_line if arguments is None else arguments)
    form = Form.of(verb, arguments)
    folders = Folders()
    sweep = SweepTables()
    # Of a distributed run's processes, only the first writes files and holds a folder.
    writes = verb not in ("train", "eval") or is_first_process()

    @hydra.main("pkg://flashbev_det.configs", form.config_name, version_base="1.3")
    @_short_errors(form)
    @memory_errors(verb)
    def run_jobs(config: DictConfig) -> None:
        sys.argv[1:] = command_line  # Lightning starts the other processes of a distributed run with these.
        _run_job(form, config, folders if writes else None)
        job = HydraConfig.get()
        if writes and job.mode == RunMode.MULTIRUN and verb in ("train", "eval", "score"):
            sweep.add(Path(job.sweep.dir), str(job.sweep.subdir), job_overrides("task"))

    _set_up_hydra(form, folders if writes else None, topic)
    if isinstance(sys.stdout, TextIOWrapper):  # A name need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    with _short_errors(form), folders, protecting_inputs():
        sys.argv[1:] = for_hydra(form, arguments if writes else _without_folder(arguments))
        run_jobs()
    if sweep.jobs:
        print(f"\n{sweep.table()}\n\nAll scores: {sweep.folder / 'sweep.csv'}")


def for_hydra(form: Form, arguments: Sequence[str]) -> list[str]:
    """Turn a user's arguments into those that mean the same to Hydra."""
    for group in GROUPS:
        require(f"{group}=null" not in arguments, f"{group} cannot be null: leave it out for its default")
    # `+trainer.NAME=` must go on working when NAME joins the listed ones.
    quoted = quote_arguments(arguments, form.schema)
    quoted = [f"+{each}" if each.startswith("+trainer.") else each for each in quoted]
    has_both = {"checkpoint", "experiment"} <= {each.lstrip("+").partition("=")[0] for each in quoted}
    require(form.verb != "profile" or not has_both, "give checkpoint= or experiment=, not both")
    return with_experiment(form.verb, quoted) if form.has_experiment or form.verb == "show" else quoted


def _run_job(form: Form, config: DictConfig, folders: Folders | None) -> None:
    """Call the verb's `main`, as a sweep does for each job. A process that only helps has no `folders`."""
    _escape_runtime_paths()
    # Planning would import torch itself, but more slowly than `_load` does.
    settings, recipe = job_settings(
        form, config, prints=folders is not None, before_planning=lambda: _load(form.verb)
    )
    extras = {"recipe": shared_text(recipe)} if recipe and form.verb == "train" else {}
    # Hydra has made the folder, with one inside for each job of a sweep.
    folder = Path(str(HydraConfig.get().runtime.output_dir if folders else config.output_dir))
    with folders.holding(folder) if folders else nullcontext():
        _load(form.verb).main(settings, folder, **extras)


def _load(verb: str) -> ModuleType:
    """Import a verb's module, and hide all that the imports made from the garbage collector.

    It would find nothing there, and take two seconds over torch's objects: now, later and at the exit.
    """
    name = f"flashbev_det.cli.{verb}"
    if name in sys.modules:  # A later job of a sweep must not keep the earlier ones' garbage forever.
        return sys.modules[name]
    started = sys.modules["__main__"]
    if started.__spec__ and started.__spec__.name == name:  # `python -m` has run the module already.
        sys.modules[name] = started
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _without_folder(arguments: Sequence[str]) -> list[str]:
    """Keep Hydra from making a folder, such as the one that Lightning passes on without escaping its name."""
    others = [argument for argument in arguments if not argument.startswith("hydra.run.dir=")]
    return [*others, "hydra/job_logging=disabled", "hydra.run.dir=."]


def _set_up_hydra(form: Form, folders: Folders | None, topic: str | None) -> None:
    """Register the resolvers that `configs/program.yaml` uses."""

    @_short_errors(form)  # OmegaConf would put its own words around the message.
    def unused(name: str) -> str:
        return folders.unused(name) if folders else name

    @_short_errors(form)
    def held(name: object) -> str:
        path = Path(str(name)).absolute()
        require(
            is_valid_interpolation(str(path)), f"output_dir: Hydra cannot read the ${{ in {path}: rename it"
        )
        if folders:
            folders.hold(str(name))
        return str(name)

    @_short_errors(form)
    def keys(_root_: DictConfig) -> str:
        return describe_keys(form, _root_, topic)

    OmegaConf.register_new_resolver("unused", unused, replace=True)
    OmegaConf.register_new_resolver("held", held, replace=True)
    OmegaConf.register_new_resolver("keys", keys, replace=True)
    # Hydra knows the verb too, but not yet when it names a sweep's folder.
    OmegaConf.register_new_resolver("verb", lambda: form.verb, replace=True)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves its own exceptions to us.
    # For --help, Hydra would spend a second on listing config groups that our template never shows.
    Hydra.format_config_groups = lambda *_, **__: ""  # type: ignore[method-assign]


def _escape_runtime_paths() -> None:
    """Hydra stores these two as they are, so reading them would resolve a `${b}` in a folder's name."""
    with read_write(HydraConfig.get().runtime) as runtime:  # type: ignore[arg-type]
        written = as_dictionary(runtime, resolve=False)
        for name in ("cwd", "output_dir"):
            setattr(runtime, name, escaped(written[name]))


@contextmanager
def _short_errors(form: Form) -> Iterator[None]:
    """End with a message and exit code 1, in place of a traceback, if the user can mend the cause."""
    try:
        yield
    except (UserError, OSError, HydraException, OmegaConfBaseException) as error:
        sys.exit(f"flashbev {form.verb}: {explain_error(form, error)}")
