"""A command line's experiment is its default, the planned `experiment=auto`, or a user's file."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from flashbev_det.cli.composing import Form, job_overrides, typed_settings
from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import read_text
from flashbev_det.settings.omissions import KEY_OF_GROUP
from flashbev_det.settings.scoring import ScoringRules
from flashbev_det.settings.verbs import ProfileExperiment, ShowTraining, Train

if TYPE_CHECKING:
    from flashbev_det.planning.recipe import Recipe

AUTO = "auto"

# These say where one run starts and ends, or what `show` draws, so a recipe does not keep them.
_OF_ONE_RUN = ("output_dir", "resume", "samples", "video")


def with_experiment(verb: str, arguments: Sequence[str]) -> list[str]:
    """Complete a quoted command line that may name an experiment, before Hydra reads it."""
    values = {_key(each): each.partition("=")[2] for each in arguments if "=" in each}
    implied = []
    if values.get("model/view") == "cross_attention" and "model/depth" not in values:
        values["model/depth"] = "null"  # An experiment's depth goes with its sampling view.
        implied.append("model/depth=null")
    implied += [f"++{key}=null" for group, key in KEY_OF_GROUP.items() if values.get(group) == "null"]
    if verb == "train" and (default := _default_experiment(arguments, values)):
        values["experiment"] = default
        implied.append(f"experiment={default}")
    is_auto = values.get("experiment") == AUTO
    for group in ("model", "data") if is_auto else ():
        require(group not in values, f"experiment=auto chooses {group}= itself: name another experiment")
    require(
        not is_auto or values.get("model.branches.camera") != "null",
        "experiment=auto plans for the sensors in data.sensors: leave the cameras out there",
    )
    # Hydra takes its overrides only in one run, with no option such as -m between them.
    first = next((place for place, each in enumerate(arguments) if "=" in each and each[0] != "-"), 0)
    return [_rewritten(each, is_auto) for each in (*arguments[:first], *implied, *arguments[first:])]


def job_settings(
    form: Form, config: DictConfig, prints: bool = True, before_planning: Callable[[], object] = lambda: None
) -> tuple[Any, "Recipe | None"]:
    """Check and build the running job's settings, and give the recipe too if `experiment=auto` plans one.

    A planned model's keys are checked only after the plan, which decides what parts it has.
    """
    overrides = [*job_overrides("task"), *job_overrides("hydra")]
    recipe = None
    if HydraConfig.get().runtime.choices.get("experiment") == AUTO:
        draft: Any = typed_settings(form.schema, config, overrides, is_draft=True)
        before_planning()
        config, recipe = _planned(form, draft)
        if prints:
            print(f"experiment=auto has planned this recipe:\n\n{recipe.table()}\n", flush=True)
    return typed_settings(form.schema, config, overrides), recipe


def _planned(form: Form, settings: Train | ShowTraining | ProfileExperiment) -> tuple[DictConfig, "Recipe"]:
    """Plan a recipe for the draft `settings`, and compose it. It holds the command line's overrides too."""
    from flashbev_det.planning.recipe import Recipe
    from flashbev_det.planning.rules import plan  # It loads torch.

    groups = {}
    keys = {}
    others = []
    known_groups = HydraConfig.get().runtime.choices
    for override in OverridesParser.create().parse_overrides(job_overrides("task")):
        key = override.key_or_group
        value = None if override.is_delete() else override.value()
        if key in _OF_ONE_RUN:
            others.append(str(override.input_line))
        elif key in known_groups or "/" in key:
            groups[key] = value or None
        else:
            keys[key] = _from_home(value) if key in ("data.root", "data.occupancy", "init_from") else value
    del groups["experiment"]
    for key, value in keys.items():
        if axis := re.match(r"model\.grid\.[xyz]\b", key):
            is_plain = key == axis[0] and isinstance(value, list) and "${" not in str(value)
            require(is_plain, f"experiment=auto computes with {axis[0]}: give its three numbers as a list")
    recipe = Recipe(keys, groups)
    if isinstance(settings, Train):
        plan(recipe, settings.data, settings.scoring, settings.trainer.accelerator)
    else:
        plan(recipe, settings.data, ScoringRules(), "auto")
    name = _registered(recipe.text())
    return hydra.compose(form.config_name, [f"experiment={name}", *others]), recipe


def shared_text(recipe: "Recipe") -> str:
    """Write a run's `recipe.yaml`. People share that file, so it holds no absolute path."""
    from flashbev_det.checkpoints.paths import state_without_paths  # It loads NumPy.

    return recipe.text(state_without_paths)


def _default_experiment(arguments: Sequence[str], values: Mapping[str, str]) -> str | None:
    """Choose the experiment of a command line that names none, where that is not the config's own default."""
    if values.keys() & {"experiment", "resume"}:
        return None
    if values.get("model", "camera") != "camera":
        return "plain_r50"  # The usual default chooses parts that only the camera model has.
    return AUTO if not values.keys() & {"model", "data"} and _names_imported_data(arguments) else None


def _rewritten(argument: str, is_auto: bool) -> str:
    """Put an override of the model or of the experiment in the way that Hydra needs it."""
    key = _key(argument)
    value = argument.partition("=")[2]
    if key.startswith("model/") and value == "null":
        return f"{key}=[]"  # That is how Hydra leaves a config group out.
    # A model's keys need no +, since we check them against its classes. Only Hydra can tell that a part
    # which is to be left out is misspelt, but which parts a planned model has is not known yet.
    is_left_out = re.fullmatch(r"model\.(branches|stages|tasks)\.\w+=null", argument) and not is_auto
    if key.startswith("model.") and "=" in argument and not is_left_out:
        return f"++{key}={value}"
    if key == "experiment" and value.strip("'\"").endswith((".yaml", ".yml")):
        file = Path(_values(argument)[0]).expanduser()
        if file.exists() or len(file.parts) > 1 or file.stem == "recipe":  # Hydra takes demo.yaml for demo.
            return f"experiment={_registered(_read_recipe(file), file)}"
    return argument


def _from_home(value: Any) -> Any:
    """Spell a path in the home folder without the user's name, so that a shared recipe can show it."""
    if isinstance(value, list):
        return list(map(_from_home, value))
    if isinstance(value, str) and Path(value).is_relative_to(Path.home()):
        return str("~" / Path(value).relative_to(Path.home()))
    return value


def _read_recipe(file: Path) -> str:
    """Refuse what a rig file is refused for: a repeated key, or aliases that stand for billions of values."""
    from flashbev_det.data.sensors.calibration import parse_rig_file  # It loads NumPy.

    require(file.is_file(), f"experiment: {file} is not a file")
    try:
        parse_rig_file(file, "recipe")
    except UserError as error:
        raise UserError(f"experiment: {error}") from None
    return read_text(file)


def _registered(text: str, file: Path | None = None) -> str:
    """Make an experiment of YAML, which is a `file`'s or has just been planned, and return its name."""
    from flashbev_det.checkpoints.paths import state_with_paths  # It loads NumPy.

    origin = file or AUTO
    try:
        content = yaml.safe_load(text)
        if file:
            content = state_with_paths(content, file.parent)
        require(
            isinstance(content, dict), f"experiment: {origin} must hold keys, as a run's recipe.yaml does"
        )
        ConfigStore.instance().store("recipe", content, group="experiment", package="_global_")
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"experiment: {origin} cannot be read: {error}") from error
    return "recipe"


def _names_imported_data(arguments: Sequence[str]) -> bool:
    try:
        roots = [root for each in arguments if _key(each) == "data.root" for root in _values(each)]
        resolved = OmegaConf.to_container(OmegaConf.create(roots), resolve=True)
    except (HydraException, OmegaConfBaseException):  # Hydra reports the mistake when it reads the line.
        return False
    if not roots:
        return False
    from flashbev_det.data.tables.origin import is_imported  # It loads NumPy, which `--help` does without.

    listed = [each if isinstance(each, list) else [each] for each in resolved or ()]
    return all(any(is_imported(str(root)) for root in each) for each in listed)


def _key(argument: str) -> str:
    return argument.lstrip("+").partition("=")[0]


def _values(argument: str) -> list[Any]:
    """List the value of `key=value`, or each one of a sweep."""
    override = OverridesParser.create().parse_overrides([argument])[0]
    if override.is_sweep_override():
        return [getattr(each, "text", each) for each in override.sweep_iterator()]
    return [override.value()]
