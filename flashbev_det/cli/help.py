"""A verb's keys are listed in `--help`, and the nearest real one is suggested for a mistyped one.

`show` has two forms, and every other verb one.
"""

import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import fields
from typing import cast

import yaml
from hydra.errors import OverrideParseException
from omegaconf import DictConfig, OmegaConf

from flashbev_det.settings.model import describe_model
from flashbev_det.settings.schema import Config, UnknownKey, flatten, keys_of, real_keys
from flashbev_det.settings.verbs import VERBS, ShowTraining, Train


def form_of(verb: str) -> tuple[str, type]:
    """The config's name and the settings' class. This is decided before Hydra reads the command line."""
    if verb == "show" and any(re.match(r"\+*(experiment\b|data\.augment)", each) for each in sys.argv[1:]):
        return "show_training", ShowTraining
    return verb, VERBS[verb][0]


def own_keys(schema: type, config: Config, typed: Collection[str] = ()) -> Config:
    """Without the other keys of training that `show` inherits. A `typed` one stays, to be refused."""
    if schema is not ShowTraining:
        return config
    foreign = {each.name for each in fields(Train)} - {each.name for each in fields(schema)}
    foreign -= {name.partition(".")[0] for name in typed}
    return {name: value for name, value in config.items() if name not in foreign}


_GROUPS = {
    "train": ["experiment", "data", "ops", "model", "model/view", "model/time", "model/head"],
    "show": ["experiment"],
}


def describe_keys(verb: str, config: DictConfig) -> str:
    """One line for each key of the composed config: its value and its description."""
    schema = form_of(verb)[1]
    written = own_keys(schema, cast(Config, OmegaConf.to_container(config)))
    del written["hydra"]
    if verb == "convert":  # Its `model=` picks a config file, so the config has no such value to list.
        written["model"] = "???"
    described = {"output_dir": "The folder for everything that the command writes."}
    described |= describe_model(written.get("model", {}))
    for name, field in keys_of(schema):
        choices = field.metadata["choices"]
        described[name] = field.metadata["description"] + (f" ({', '.join(choices)})" if choices else "")

    lines = []
    for name, value in flatten(written):
        listed = yaml.safe_dump([value], default_flow_style=True, width=999, allow_unicode=True)
        text = listed[1:-2].replace("'", "")
        lines.append(f"{name}={text.replace(', ', ',')}".ljust(43) + f"  {described.get(name, '')}")
    return "\n".join(lines).replace("$", "$$")  # Hydra fills the help in as a template.


def explain_override(verb: str, error: Exception) -> str | None:
    """Hydra's own advice for an unknown key is to add a `+`, with which the key would be refused again."""
    if isinstance(error, OverrideParseException):  # Its message is that of a lexer.
        return f"cannot read {error.override}: write key=value, key=[a,b] or key=['a, b',c]"
    match, real = re.match(r"Could not override '(.*?)'", str(error)), real_keys(form_of(verb)[1])
    real += ["output_dir", *_GROUPS.get(verb, [])]
    if not match or (name := match[1]) in real:
        return None
    node = getattr(error.__cause__, "parent_node", None)
    if name.startswith("model.") and isinstance(node, DictConfig):
        config = cast(Config, OmegaConf.to_container(node._get_root()))
        real += [key for key, _ in flatten(config.get("model"), "model.") if not key.endswith("._target_")]
    return str(UnknownKey(name, real))


def variables_of(written: Config, overrides: Iterable[str]) -> set[str]:
    """The keys that are interpolated anywhere in an unresolved config, or in Hydra's own `overrides`."""
    found = set()
    for name, value in [*flatten(written), ("", list(overrides))]:
        for dots, key in re.findall(r"\$\{\s*(?:[\w.]+:)?\s*(\.*)(\w[\w.]*)", str(value)):
            found.add(".".join([*name.split(".")[: -len(dots)], key]) if dots else key)
    return found
