"""A config that Hydra has composed becomes a verb's typed settings. A key without effect is refused here."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from flashbev_det.settings.model import draft_model, model_settings
from flashbev_det.settings.omissions import leave_out_dependents
from flashbev_det.settings.schema import Config, Settings, UnknownKey, escaped, flatten, keys_of, parse
from flashbev_det.settings.training import RunSettings
from flashbev_det.settings.verbs import VERBS, Convert, ProfileExperiment, ShowTraining, Train

_OF_EXPERIMENTS = (
    Train,
    ShowTraining,
    ProfileExperiment,
)  # These settings are composed from the config of training.


@dataclass(frozen=True)
class Form:
    """A form pairs a config file with the class of its settings. `show` and `profile` have two forms."""

    verb: str
    config_name: str
    schema: type

    @staticmethod
    def of(verb: str, arguments: Sequence[str]) -> "Form":
        if verb == "show" and any(re.match(r"\+*(experiment\b|data\.augment)", each) for each in arguments):
            return Form(verb, "show_training", ShowTraining)
        if verb == "profile" and any(re.match(r"\+*experiment=", each) for each in arguments):
            return Form(verb, "profile_experiment", ProfileExperiment)
        return Form(verb, verb, VERBS[verb][0])

    @property
    def has_experiment(self) -> bool:
        return self.schema in _OF_EXPERIMENTS


def typed_settings(
    schema: type[Settings], config: DictConfig, overrides: Sequence[str] = (), is_draft: bool = False
) -> Settings:
    """Check and build the settings that `config` holds. `overrides` are those that composed it.

    A draft is what `experiment=auto` plans from. Its model has no parts yet.
    """
    written = as_dictionary(config, resolve=False)
    values = as_dictionary(config, resolve=True)
    typed = [_key_of(override) for override in overrides]
    variables = _interpolated_keys(written, overrides)
    has_model = schema in _OF_EXPERIMENTS
    if is_draft:
        written["model"] = draft_model(written["model"], typed)
    if has_model:
        values["model"] = model_settings(written["model"], values["model"], variables, typed)
    elif schema is Convert:  # Its `model=` picks a config file, of which only the name is used.
        values["model"] = HydraConfig.get().runtime.choices.get("model") or "???"
        for name in typed:
            if name.startswith("model."):
                raise UnknownKey(name, dict(keys_of(schema)))
    inherited = inherited_keys(schema) - {name.partition(".")[0] for name in typed}
    settings: Any = parse(schema, _without(values, schema, {"output_dir", *variables, *inherited}))
    if has_model:
        settings.model = leave_out_dependents(settings.model, settings.data, typed)
    return cast(Settings, settings)


def experiment_settings(experiment: str, *overrides: str) -> RunSettings:
    """Return the settings that a run of `experiment` would store, without a dataset."""
    config = hydra.compose("train", [f"experiment={experiment}", *overrides, "output_dir=null"])
    return typed_settings(Train, config).stored()


def with_overrides(stored: Config, config: Config) -> Config:
    """Return `stored`, but with the values that `config` has for the keys on the command line."""
    merged = OmegaConf.create(escaped(stored))
    given = OmegaConf.create(escaped(config))
    for key in typed_keys():
        if key.split(".")[0] in config:  # Also a key that is newer than `stored`.
            # Selecting resolves text, which must be escaped again, and leaves a list or a group as it is.
            OmegaConf.update(merged, key, escaped(OmegaConf.select(given, key)), merge=False)
    return as_dictionary(merged, resolve=True)


def typed_keys() -> list[str]:
    """List the keys and the groups that the running job's command line names."""
    return [_key_of(override) for override in job_overrides("task")]


def job_overrides(kind: str) -> list[str]:
    """List the running job's overrides of the "task" or of "hydra", with their interpolations unresolved."""
    return cast(list[str], OmegaConf.to_container(getattr(HydraConfig.get().overrides, kind)))


def inherited_keys(schema: type) -> set[str]:
    """Name the keys that a verb has no use for, but gets with the config of training."""
    if schema not in _OF_EXPERIMENTS:
        return set()
    return {each.name for each in fields(Train)} - {each.name for each in fields(schema)}


def as_dictionary(config: object, *, resolve: bool) -> Config:
    return cast(Config, OmegaConf.to_container(config, resolve=resolve))


def _key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0].replace("/", ".")


def _interpolated_keys(written: Config, overrides: Iterable[str]) -> set[str]:
    found = set()
    for name, value in [*flatten(written), ("", list(overrides))]:
        for dots, key in re.findall(r"\$\{\s*(?:[\w.]+:)?\s*(\.*)(\w[\w.]*)", str(value)):
            found.add(".".join([*name.split(".")[: -len(dots)], key]) if dots else key)
    return found


def _without(values: Config, schema: Any, spare: Collection[str], prefix: str = "") -> Config:
    """Drop those of the `spare` keys that `schema` lacks, such as a user's own that only feeds another."""
    types = {each.name: each.type for each in fields(schema)}
    kept = {}
    for name, value in values.items():
        group = f"{prefix}{name}."
        if is_dataclass(types.get(name)) and isinstance(value, dict):
            kept[name] = _without(value, types[name], spare, group)
        elif name in types or not any(f"{key}.".startswith(group) for key in spare):
            kept[name] = value
    return kept
