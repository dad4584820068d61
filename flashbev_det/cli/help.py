"""A verb's keys are listed in `--help`, and the nearest real one is suggested for a mistyped one."""

import re

import yaml
from hydra.errors import OverrideParseException
from omegaconf import DictConfig

from flashbev_det.cli.composing import Form, as_dictionary, inherited_keys
from flashbev_det.settings.model import describe_model
from flashbev_det.settings.omissions import KEY_OF_GROUP
from flashbev_det.settings.schema import UnknownKey, flatten, keys_of

_GROUPS = {
    "train": ["experiment", "data", "ops", "model", "model/view", "model/time", "model/head"],
    "show": ["experiment"],
}


def describe_keys(form: Form, config: DictConfig) -> str:
    """Write one line for each key of the composed config, with its value and its description."""
    hidden = {"hydra", *inherited_keys(form.schema)}
    written = {
        name: value for name, value in as_dictionary(config, resolve=False).items() if name not in hidden
    }
    if form.verb == "convert":  # Its `model=` picks a config file, so the config has no such value to list.
        written["model"] = "???"
    described = {"output_dir": "The folder for everything that the command writes."}
    described |= describe_model(written.get("model", {}))
    for name, field in keys_of(form.schema):
        choices = field.metadata["choices"]
        described[name] = field.metadata["description"] + (f" ({', '.join(choices)})" if choices else "")

    lines = []
    for name, value in flatten(written):
        listed = yaml.safe_dump([value], default_flow_style=True, width=999, allow_unicode=True)
        text = listed[1:-2].replace("'", "")
        lines.append(f"{name}={text.replace(', ', ',')}".ljust(43) + f"  {described.get(name, '')}")
    return "\n".join(lines).replace("$", "$$")  # Hydra fills the help in as a template.


def explain_error(form: Form, error: Exception) -> str:
    """Word an error for the user.

    Hydra's own advice for an unknown key is to add a `+`, with which the key would be refused again.
    """
    if isinstance(error, OverrideParseException):  # Its message is that of a lexer.
        return f"cannot read {error.override}: write key=value, key=[a,b] or key=['a, b',c]"
    real = [*dict(keys_of(form.schema)), "output_dir", *_GROUPS.get(form.verb, [])]
    match = re.match(r"Could not override '(.*?)'", str(error))
    if match and match[1] in KEY_OF_GROUP and form.verb in _GROUPS:
        return f"this model has no choice of {match[1]}: leave that out"
    if not match or match[1] in real:
        # A data worker's error arrives with that process's traceback in front of its message.
        return str(error).rpartition("UserError: ")[2].partition("Config search path:")[0].strip()
    node = getattr(error.__cause__, "parent_node", None)
    if match[1].startswith("model.") and isinstance(node, DictConfig):
        model = as_dictionary(node._get_root(), resolve=False).get("model")
        real += [key for key, _ in flatten(model, "model.") if not key.endswith("._target_")]
    return str(UnknownKey(match[1], real))
