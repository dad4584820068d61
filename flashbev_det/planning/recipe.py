"""A recipe holds settings with the reason for each, and writes them as a table or as an experiment's file."""

import math
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import yaml

from flashbev_det.settings.schema import Config

_TYPED = "As on the command line."
_HEADER = """\
# @package _global_
# Planned by experiment=auto. Edit it, and run it with: flashbev train experiment=recipe.yaml
# A value that starts with path- stands for an absolute path. On another computer, give that key anew.
"""
_WIDTH = 110

_Value = TypeVar("_Value", covariant=True)


@dataclass(frozen=True)
class _Choice(Generic[_Value]):
    value: _Value
    reason: str


class Recipe:
    """A recipe collects choices. A key or a config group that was typed keeps its typed value.

    Args:
        typed_keys: The command line's values, by dotted key.
        typed_groups: Its options, by config group, such as "model/head".
    """

    def __init__(self, typed_keys: Config, typed_groups: Config) -> None:
        self._typed_keys = {key: _Choice(value, _TYPED) for key, value in typed_keys.items()}
        self._typed_groups = {group: _Choice(option, _TYPED) for group, option in typed_groups.items()}
        self._keys: dict[str, _Choice[object]] = {}
        self._groups: dict[str, _Choice[str | None]] = {}

    def typed(self, key: str) -> Any:
        """Return the command line's value for a key, or None."""
        choice = self._typed_keys.get(key)
        return choice.value if choice else None

    def has_typed_below(self, key: str) -> bool:
        """Tell whether the command line names this key, or any in its group."""
        return any(f"{typed}.".startswith(f"{key}.") for typed in self._typed_keys)

    def has_typed_group(self, group: str) -> bool:
        """Tell whether the command line chooses this config group's option."""
        return group in self._typed_groups

    def choose(self, values: Mapping[str, object], reason: str) -> None:
        """Set some keys for one reason."""
        self._keys |= {key: _Choice(value, reason) for key, value in values.items()}

    def use(self, group: str, option: str, reason: str) -> str | None:
        """Choose a config group's option, and return the one that holds."""
        self._groups[group] = _Choice(option, reason)
        return self.option(group)

    def option(self, group: str) -> str | None:
        """Return the option that holds for a config group, if any was chosen or typed."""
        choice = (self._groups | self._typed_groups).get(group)
        return choice.value if choice else None

    def __getitem__(self, key: str) -> Any:
        """Return the value that holds for a key that was chosen. Its type depends on the key."""
        node: Any = self._tree()
        for name in key.split("."):
            node = node[name]
        return node.value

    def table(self) -> str:
        """List the choices as they would be typed, under their reasons."""
        by_reason: dict[str, list[str]] = {}
        for key, choice in (self._groups | self._keys | self._typed_groups | self._typed_keys).items():
            typed = re.sub(r"([,:]) ", r"\1", _flow(choice.value))
            by_reason.setdefault(choice.reason, []).append(f"{key}={typed}")
        by_reason[_TYPED] = by_reason.pop(_TYPED, [])  # These come last.
        lines = []
        for reason, settings in by_reason.items():
            lines += textwrap.wrap(reason, _WIDTH)
            lines += _wrapped(" ".join(settings), "    ")
        return "\n".join(lines)

    def text(self, spelled: Callable[[object], object] = lambda value: value) -> str:
        """Write an experiment's config file, with each value as it is `spelled`, under its reason."""
        lines = [_HEADER, "defaults:"]
        for group, choice in (self._groups | self._typed_groups).items():
            lines += [*_wrapped(choice.reason, "  # "), f"  - override /{group}: {_flow(choice.value)}"]
        return "\n".join([*lines, "", *_tree_lines(self._tree(), "", spelled), ""])

    def _tree(self) -> Config:
        """Nest the choices in dictionaries, by the parts of their keys."""
        tree: Config = {}
        for key, choice in (self._keys | self._typed_keys).items():
            _insert(tree, key.split("."), choice)
        return tree


def _insert(tree: Config, path: list[str], choice: _Choice) -> None:
    """Put a choice into the tree. A dictionary is merged with the keys there, as on a command line."""
    name, *rest = path
    present = tree.get(name)
    if isinstance(present, _Choice) and isinstance(present.value, dict) and rest:
        present = tree[name] = {key: _Choice(value, present.reason) for key, value in present.value.items()}
    if rest:
        tree[name] = present if isinstance(present, dict) else {}
        _insert(tree[name], rest, choice)
    elif isinstance(present, dict) and isinstance(choice.value, dict):
        for key, value in choice.value.items():
            _insert(present, [key], _Choice(value, choice.reason))
    else:
        tree[name] = choice


def _tree_lines(tree: Config, indent: str, spelled: Callable[[object], object]) -> list[str]:
    lines = []
    reason = None
    for name, node in tree.items():
        if isinstance(node, dict):
            lines += [f"{indent}{_flow(name)}:", *_tree_lines(node, f"{indent}  ", spelled)]
            reason = None
        else:
            lines += [] if node.reason == reason else _wrapped(node.reason, f"{indent}# ")
            lines.append(f"{indent}{_flow(name)}: {_flow(spelled(node.value))}")
            reason = node.reason
    return lines


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_long_words=False
    )


def _flow(value: object) -> str:
    """Write a value as YAML on one line."""
    return yaml.safe_dump([value], default_flow_style=True, width=math.inf, allow_unicode=True)[1:-2]
