"""Mistakes that a user can mend."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

Settings = TypeVar("Settings")


class UserError(Exception):
    """Bad input. The command line prints the message, which names the cause, without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def parse_settings(schema: type[Settings], values: Mapping[str, Any], name: str) -> Settings:
    """Check the config node called `name` against a dataclass, and build it."""
    try:
        return cast(Settings, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), values)))
    except OmegaConfBaseException as error:
        key = ".".join(part for part in (name, error.full_key) if part)
        raise UserError(f"{key}: {str(error).splitlines()[0]}") from error


def parse_fields(schema: type[Settings], values: Mapping[str, Any], name: str) -> Settings:
    """Likewise for a node that has more keys than the dataclass."""
    own = {key: value for key, value in values.items() if key in schema.__annotations__}
    return parse_settings(schema, own, name)
