"""How a key is declared, and how a composed config becomes dataclasses."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import MISSING, Field, asdict, field, fields, is_dataclass
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from flashbev_det.core.errors import UserError, require

Settings = TypeVar("Settings")
Config = dict[str, Any]


def key(description: str, default: Any = MISSING, *, limits: tuple = (), choices: tuple = ()) -> Any:
    """A dataclass field with a one-line description. `limits` is `(lowest,)` or `(lowest, highest)`."""
    metadata = {"description": description, "limits": limits, "choices": choices}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def parse(schema: type[Settings], values: Any, prefix: str = "", variables: Collection[str] = ()) -> Settings:
    """Check `values` against the dataclass `schema`, and build it.

    Args:
        prefix: Where `values` stand in the config, as in "data.".
        variables: Keys that other values interpolate. They are allowed although `schema` lacks them.
    """
    require(isinstance(values, Mapping), f"{prefix[:-1]} must be a group of keys, not {values}")
    known: dict[str, Field] = {each.name: each for each in fields(schema)}  # type: ignore[arg-type]
    others = getattr(schema, "OTHERS", "").split()
    refuse_unknown(values, {*known, *others} - {"others"}, prefix, variables, real_keys(schema, prefix))
    values = {**values, "others": {name: values[name] for name in others if name in values}}
    typed, arguments = OmegaConf.structured(schema), {}
    for name, each in known.items():
        value, path = values.get(name, "???"), prefix + name
        if isinstance(each.type, type) and is_dataclass(each.type):
            arguments[name] = parse(each.type, values.get(name, {}), f"{path}.", variables)
        elif value != "???" and (value is not None or each.type is not str):
            arguments[name] = _checked(path, _converted(typed, each, value, path), each.metadata)
        elif each.default is MISSING and each.default_factory is MISSING:
            description = each.metadata["description"]
            raise UserError(f"{path}= is needed: {description[0].lower()}{description[1:-1]}")
    return schema(**arguments)


def keys_of(schema: Any, prefix: str = "") -> Iterator[tuple[str, Field]]:
    """Each dotted key of a dataclass, with its field."""
    for each in fields(schema):
        if is_dataclass(each.type):
            yield from keys_of(each.type, f"{prefix}{each.name}.")
        elif each.metadata:
            yield prefix + each.name, each


def real_keys(schema: Any, prefix: str = "") -> list[str]:
    """Every key that `parse` accepts."""
    keys = [prefix + each.name for each in fields(schema) if each.metadata]
    keys += [prefix + name for name in getattr(schema, "OTHERS", "").split()]
    for each in fields(schema):
        keys += real_keys(each.type, f"{prefix}{each.name}.") if is_dataclass(each.type) else []
    return keys


def as_config(settings: Any) -> Config:
    """The reverse of `parse`."""

    def spread_others(pairs: list[tuple[str, Any]]) -> Config:
        config = dict(pairs)
        others = config.pop("others", {})
        return config | others

    return asdict(settings, dict_factory=spread_others)


def flatten(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key of nested dictionaries, with its value."""
    if isinstance(config, Mapping) and config:
        for name, child in config.items():
            yield from flatten(child, f"{prefix}{name}.")
    else:
        yield prefix[:-1], config


def refuse_unknown(
    values: Config, known: Collection[str], prefix: str, variables: Collection[str], real: list[str]
) -> None:
    """Raises `UnknownKey` for a key that is not `known`, unless another value interpolates it."""
    for name, value in values.items():
        path = f"{prefix}{name}."
        if name not in known and not any(f"{variable}.".startswith(path) for variable in variables):
            raise UnknownKey(next(flatten(value, path))[0], real)


class UnknownKey(UserError):
    """A key that would have no effect. The message names the nearest of the `real` keys."""

    def __init__(self, name: str, real: Iterable[str]) -> None:
        def likeness(other: str) -> float:
            """The last word counts by itself too, because a key is often given in the wrong group."""
            pairs = (name, other), (name.rpartition(".")[2], other.rpartition(".")[2])
            return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

        nearest = max(real, key=likeness, default=None)
        super().__init__(f"there is no key {name}" + (f"; the nearest is {nearest}" if nearest else ""))


def _converted(typed: Any, each: Field, value: Any, path: str) -> Any:
    """OmegaConf converts `value` to the field's type. Text skips that, or `${` in it would be resolved."""
    if each.type in (Any, Config) or (isinstance(value, str) and each.type in (str, str | None)):
        return value
    try:
        typed[each.name] = value
    except OmegaConfBaseException as error:
        raise UserError(f"{path}: {str(error).splitlines()[0]}") from error
    converted = typed[each.name]
    return OmegaConf.to_container(converted) if OmegaConf.is_config(converted) else converted


def _checked(path: str, value: Any, metadata: Mapping[str, Any]) -> Any:
    limits, choices = metadata.get("limits"), metadata.get("choices")
    for each in value if isinstance(value, list) else [] if value is None else [value]:
        if choices:
            options = f"{', '.join(choices[:-1])} or {choices[-1]}"
            require(each in choices, f"{path} must be {options}, not {each}")
        elif limits:
            span = f"from {limits[0]} to {limits[1]}" if limits[1:] else f"at least {limits[0]}"
            require(limits[0] <= each <= (*limits, each)[1], f"{path} must be {span}, not {each}")
    return value
