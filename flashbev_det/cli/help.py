"""`--help` lists a verb's common keys, or those of a topic. An error names a key near a mistyped one."""

import re
import textwrap
from collections.abc import Sequence
from importlib.resources import files

import yaml
from hydra.errors import OverrideParseException
from omegaconf import DictConfig

from flashbev_det.cli.composing import Form, as_dictionary, inherited_keys
from flashbev_det.core.errors import require
from flashbev_det.settings.model import describe_model, referred_key
from flashbev_det.settings.schema import UnknownKey, flatten, keys_of

_ALL = "all"
_SCREEN = 20  # A verb with no more keys than this shows them all.
_WIDTH = 110
_WIDEST = 140  # A key's line is wrapped only beyond this, so that most keys can be found with grep.

# Of any other verb, `--help` shows the keys that are in no group, but for the rare ones, and the common ones.
_RARE = ("trusted_targets", "tf32", "init_partial", "checkpoint_every", "early_stopping", "loss_weights")
_COMMON = (
    *("data.root", "data.split", "data.sample", "data.scene", "data.sensors"),
    *("data.batch_size", "data.num_workers", "optimizer.lr", "scoring.max_distance", "scoring.official"),
    *("trainer.devices", "trainer.max_steps", "trainer.precision"),
)


def split_topic(arguments: Sequence[str]) -> tuple[list[str], str | None]:
    """Take the topic out of a command line with `--help TOPIC` or `--help=TOPIC`."""
    words = [
        word for each in arguments for word in (each.split("=", 1) if each.startswith("--help=") else [each])
    ]
    for place, word in enumerate(words[1:], 1):
        if words[place - 1] in ("--help", "-h") and re.fullmatch(r"\w[\w.]*", word):
            return [*words[:place], *words[place + 1 :]], word.rstrip(".")
    return words, None


def describe_keys(form: Form, config: DictConfig, topic: str | None) -> str:
    """Write a line for each key of the topic, or else for the common keys and the config groups."""
    values, described = _values_and_descriptions(form, config)
    # What only wires a model's parts together is rarely set by hand.
    plain = [
        key
        for key, value in values.items()
        if not (key.startswith("model.") and (key.endswith("_target_") or referred_key(value)))
    ]
    if topic:
        keys = list(values) if topic == _ALL else [key for key in plain if f"{key}.".startswith(f"{topic}.")]
        require(
            keys, f"--help takes {_ALL}, a key, or a group of keys such as {', '.join(_groups_of(plain))}"
        )
    elif len(plain) > _SCREEN:
        keys = [key for key in plain if key in _COMMON or ("." not in key and key not in _RARE)]
    else:
        keys = plain

    settings = {key: f"{key}={_as_typed(values[key])}" for key in keys}
    width = min(max(map(len, settings.values())), 43)
    wrapper = textwrap.TextWrapper(_WIDEST, subsequent_indent=" " * (width + 2), break_long_words=False)
    lines = [
        wrapper.fill(f"{setting:{width}}  {described.get(key, '')}") for key, setting in settings.items()
    ]
    if not topic and (groups := config_groups(form)):
        lines += ["", "Config groups, with their choices:", *_laid_out(groups)]
    if not topic and (rest := [key for key in plain if key not in keys]):
        topics = ", ".join([*_groups_of(rest), _ALL])
        lines += ["", f"There are {len(rest)} more keys. `--help TOPIC` lists those of: {topics}."]
    return "\n".join(lines).replace("$", "$$")  # Hydra fills the help in as a template.


def config_groups(form: Form) -> dict[str, list[str]]:
    """List the choices of each config group that a command line of this form may name."""
    keys = {key.partition(".")[0] for key, _ in keys_of(form.schema)}
    names = ["ops"] if "ops" in keys else []
    configs = files("flashbev_det.configs")
    if form.has_experiment:
        parts = sorted(f"model/{each.name}" for each in (configs / "model").iterdir() if each.is_dir())
        names = ["experiment", "data", *names, "model", *parts]
    return {
        name: sorted(each.name[:-5] for each in (configs / name).iterdir() if each.name.endswith(".yaml"))
        for name in names
    }


def _values_and_descriptions(form: Form, config: DictConfig) -> tuple[dict[str, object], dict[str, str]]:
    hidden = {"hydra", *inherited_keys(form.schema)}
    written = {
        name: value for name, value in as_dictionary(config, resolve=False).items() if name not in hidden
    }
    if str(written["output_dir"]).startswith("${unused:"):
        written["output_dir"] = f"outputs/{form.verb}/TIME"
    if form.verb == "convert":  # Its `model=` picks a config file, so the config has no such value to list.
        written["model"] = "???"
    described = {"output_dir": "The folder for everything that the command writes."}
    described |= describe_model(written.get("model", {}))
    for name, field in keys_of(form.schema):
        choices = field.metadata["choices"]
        described[name] = field.metadata["description"] + (f" ({', '.join(choices)})" if choices else "")
    return dict(flatten(written)), described


def _groups_of(keys: Sequence[str]) -> list[str]:
    return sorted({key.partition(".")[0] for key in keys if "." in key})


def _as_typed(value: object) -> str:
    listed = yaml.safe_dump([value], default_flow_style=True, width=999, allow_unicode=True)
    return listed[1:-2].replace("'", "").replace(", ", ",")


def _laid_out(groups: dict[str, list[str]]) -> list[str]:
    """Put as many groups on a line as fit, and wrap one that is longer than a line."""
    lines = [""]
    for group, names in groups.items():
        choices = f"  {group}={'|'.join(names)}"
        if len(choices) > _WIDTH:
            wrapped = textwrap.wrap(choices.replace("|", "| "), _WIDTH, subsequent_indent="    ")
            lines += [*(line.replace("| ", "|") for line in wrapped), ""]
        elif len(lines[-1] + choices) > _WIDTH:
            lines.append(choices)
        else:
            lines[-1] += choices
    return list(filter(None, lines))


def explain_error(form: Form, error: Exception) -> str:
    """Word an error for the user.

    Hydra's own advice for an unknown key is to add a `+`, with which the key would be refused again.
    """
    if isinstance(error, OverrideParseException):  # Its message is that of a lexer.
        return f"cannot read {error.override}: write key=value, key=[a,b] or key=['a, b',c]"
    groups = {*config_groups(form), *["experiment"] * (form.verb in ("show", "profile"))}
    real = [*dict(keys_of(form.schema)), "output_dir", *sorted(groups)]
    match = re.match(r"Could not override '(.*?)'", str(error))
    if match and match[1].startswith("model/") and match[1] in groups:
        return f"this model has no choice of {match[1]}: leave that out"
    if isinstance(error, UnknownKey):
        return _with_pointer(form, error)
    if not match or match[1] in real:
        # A data worker's error arrives with that process's traceback in front of its message.
        return str(error).rpartition("UserError: ")[2].partition("Config search path:")[0].strip()
    node = getattr(error.__cause__, "parent_node", None)
    if match[1].startswith("model.") and isinstance(node, DictConfig):
        model = as_dictionary(node._get_root(), resolve=False).get("model")
        real += [key for key, _ in flatten(model, "model.") if not key.endswith("._target_")]
    return _with_pointer(form, UnknownKey(match[1], real))


def _with_pointer(form: Form, error: UnknownKey) -> str:
    return str(error) if error.nearest else f"{error}; `flashbev {form.verb} --help {_ALL}` lists the keys"
