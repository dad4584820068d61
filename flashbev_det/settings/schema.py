"""Keys are declared as fields of dataclasses, which OmegaConf's structured configs check and build."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import MISSING, Field, field, fields, is_dataclass
from typing import Any, TypeVar, cast

from omegaconf import OmegaConf
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from flashbev_det.core.errors import UserError, require

Settings = TypeVar("Settings")
Config = dict[str, Any]

_NEAR = 0.75  # Two words of four letters may differ in one.


def key(description: str, default: Any = MISSING, *, limits: tuple = (), choices: tuple = ()) -> Any:
    """Declare a field with its line in `--help`. `limits` is `(lowest,)` or `(lowest, highest)`."""
    metadata = {"description": description, "limits": limits, "choices": choices}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def parse(schema: type[Settings], values: Mapping[str, Any], prefix: str = "") -> Settings:
    """Check `values`, which stand at `prefix` in the config, against the dataclass `schema`, and build it."""
    declared = dict(keys_of(schema, prefix))
    lists = tuple(f"{name}." for name, each in declared.items() if "list[" in str(each.type))
    for name, value in flatten(values, prefix):  # OmegaConf would speak of its nodes, or name no key.
        if isinstance(value, str | int | float | list) and value != "???":
            inner = next((each for each in declared if each.startswith(f"{name}.")), None)
            require(inner is None, f"{name} is a group, and takes no value: set its keys, such as {inner}")
        if f"{name}.".startswith(lists) and value not in (None, "???"):
            require(isinstance(value, list | tuple), f"{name} must be a list, as in [{value}]")
    try:
        config = OmegaConf.merge(OmegaConf.structured(schema, flags={"allow_objects": True}), escaped(values))
        for name, value in flatten(OmegaConf.to_container(config, throw_on_missing=True), prefix):
            if name in declared and value is not None:
                _check(name, value, declared[name].metadata["limits"], declared[name].metadata["choices"])
        return cast(Settings, OmegaConf.to_object(config))
    except OmegaConfBaseException as error:
        name = f"{prefix}{error.full_key}"
        if isinstance(error, ConfigKeyError):
            raise UnknownKey(name, declared) from None
        if isinstance(error, MissingMandatoryValue) and name in declared:
            description = declared[name].metadata["description"]
            raise UserError(f"{name}= is needed: {description[0].lower()}{description[1:-1]}") from None
        raise UserError(f"{name}: {str(error).splitlines()[0]}") from error


def _check(name: str, value: Any, limits: tuple, choices: tuple) -> None:
    for each in value if isinstance(value, list) else [value]:
        if choices:
            options = f"{', '.join(choices[:-1])} or {choices[-1]}"
            require(each in choices, f"{name} must be {options}, not {each}")
        elif limits:
            span = f"from {limits[0]} to {limits[1]}" if limits[1:] else f"at least {limits[0]}"
            is_within = not isinstance(each, list | dict) and limits[0] <= each <= (*limits, each)[1]
            require(is_within, f"{name} must be {span}, not {each}")


def as_config(settings: Any) -> Config:
    """Turn settings back into what `parse` takes. A key without a description is left out if it is None."""
    return {
        each.name: as_config(value) if is_dataclass(value) else deepcopy(value)
        for each in fields(settings)
        if (value := getattr(settings, each.name)) is not None or each.metadata.get("description")
    }


def keys_of(schema: Any, prefix: str = "") -> Iterator[tuple[str, Field]]:
    """Yield each dotted key of a dataclass, with its field."""
    for each in fields(schema):
        if is_dataclass(each.type):
            yield from keys_of(each.type, f"{prefix}{each.name}.")
        elif each.metadata:
            yield prefix + each.name, each


def flatten(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key of nested dictionaries, with its value."""
    if isinstance(config, Mapping) and config:
        for name, child in config.items():
            yield from flatten(child, f"{prefix}{name}.")
    else:
        yield prefix[:-1], config


def escaped(value: Any) -> Any:
    """Give text, also within lists and dictionaries, the form that OmegaConf resolves to `value` itself."""
    if isinstance(value, Mapping):
        return {name: escaped(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


class UnknownKey(UserError):
    """A key would have no effect. The message names the `nearest` of the `real` keys, if any is near."""

    def __init__(self, name: str, real: Iterable[str]) -> None:
        def likeness(other: str) -> float:
            return _likeness(name, other) + _likeness(_last_word(name), _last_word(other))

        keys = list(real)
        groups = [".".join(other.split(".")[: name.count(".") + 1]) for other in keys]
        near = [other for other in (*keys, *groups) if other != name and _is_near(name, other)]
        self.nearest = max(near, key=likeness, default=None)
        advice = f"; the nearest is {self.nearest}" if self.nearest else ""
        super().__init__(f"there is no key {name}{advice}")


def _is_near(name: str, other: str) -> bool:
    """Go by the last word, since a key is often given in the wrong group, and a group's keys start alike."""
    word = _last_word(name)
    own = _last_word(other)
    is_same = re.findall(r"[a-z0-9]", name.lower()) == re.findall(r"[a-z0-9]", other)
    return is_same or word in own.split("_") or _likeness(word, own) >= _NEAR


def _last_word(key: str) -> str:
    return re.split(r"[./]", key)[-1].lower()


def _likeness(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one, other).ratio()
