"""Keeps the names and paths of a command line as text, where Hydra would refuse, convert or resolve them."""

import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError

_INPUTS = ("data.root", "checkpoint", "results", "against", "resume", "init_from", "source", "root", "frame")
_PATHS = (*_INPUTS, "output_dir", "hydra.run.dir", "hydra.sweep.dir")
_TEXTS = (*_PATHS, "data.version", "data.sample", "data.scene")
# These and the classes also take lists.
_NAMES = ("data.split", "data.train_split", "data.cameras", "data.radars", "without")

_OVERRIDE = re.compile(r"(\+{0,2})(\w[\w./@-]*)=(.+)", re.DOTALL)
_QUOTED = r"""(?:'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*")(?=\s*(?:[,\]}]|$))"""
# Text up to the next comma or closing bracket. Brackets that it opens itself belong to it.
_BARE = r"(?![\s\[{])(?:\\[,\[\]{}\\]|\{(?:[^{}]|\{[^{}]*\})*\}|\[[^\[\],]*\]|[^,\]}])+"
_DICTIONARY_KEY = r"(?<=[{,])\s*[\w.-]+\s*:"


def quote_arguments(arguments: Sequence[str]) -> list[str]:
    """The same command line, with quotes and escapes wherever Hydra needs them."""
    sweep = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    overrides = [_OVERRIDE.fullmatch(argument) for argument in arguments]
    typed = [override[2] for override in overrides if override]
    return [
        f"{override[1]}{override[2]}={_value(override[2], override[3], sweep, typed)}"
        if override
        else argument
        for override, argument in zip(overrides, arguments, strict=True)
    ]


def escaped(value: Any) -> Any:
    """Text, or nested lists and dictionaries of it, in the form that OmegaConf resolves to `value` itself."""
    if isinstance(value, dict):
        return {key: escaped(each) for key, each in value.items()}
    if isinstance(value, list):
        return [escaped(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def key_or_text(key: str, *, _parent_: Any) -> Any:
    """Resolves a `${key}` in a path or name to the key's value, or to that very text if there is none."""
    key = key.removesuffix("?")
    node = _parent_ if key.startswith(".") else _parent_._get_root()
    return OmegaConf.select(node, key, default=f"${{{key}}}")


def is_valid_interpolation(text: str) -> bool:
    """Whether OmegaConf can hold `text` as it is, which it cannot with an unclosed `${`."""
    try:
        OmegaConf.create([text])
    except GrammarParseError:
        return False
    return True


def _value(key: str, value: str, sweep: bool, typed: Collection[str]) -> str:
    is_text = key in (*_TEXTS, *_NAMES) or key.endswith(".classes")

    def item(written: str) -> str:
        parsed = _parsed(written)
        if written == "null" or (parsed is not HydraException and not is_text):
            return written
        # In a path a backslash is itself. Elsewhere it is Hydra's escape, as in `a\,b`.
        text = parsed if isinstance(parsed, str) and (written[0] in "'\"" or key not in _TEXTS) else written
        if key in _PATHS:
            text = os.path.expanduser(text)  # noqa: PTH111
        if key in _INPUTS and os.path.lexists(text):
            text = escaped(text)
        elif key in (*_TEXTS, *_NAMES):
            text = _with_known_interpolations(text, typed)
        return QuotedString(text, Quote.double if "'" in text else Quote.single).with_quotes()

    def piece(match: re.Match[str]) -> str:
        return item(match["item"].rstrip()) if match["item"] else match[0]

    lists_files = key == "init_from" and re.fullmatch(r"\[.*,.*\]", value) and not os.path.lexists(value)
    if key in _TEXTS and not (lists_files or (sweep and "," in value)):
        return item(value)
    if _parsed(value) is not HydraException and (not is_text or re.match(r"\w+\s*\(", value)):
        return value  # For text, that is one of Hydra's functions, such as `choice(a,b)`.
    keys = f"{_DICTIONARY_KEY}|" if re.search(r"(^|[\[,:])\s*\{", value) else ""
    return re.sub(f"{keys}(?P<item>{_QUOTED}|{_BARE})", piece, value)


def _parsed(value: str) -> Any:
    """What Hydra makes of `value`, or `HydraException` if it refuses it."""
    try:
        return OverridesParser.create().parse_overrides([f"key={value}"])[0].value()
    except HydraException:
        return HydraException


def _with_known_interpolations(text: str, typed: Collection[str]) -> str:
    """Only a `${` that names a key or a resolver stays an interpolation."""

    def rewritten(match: re.Match[str]) -> str:
        backslashes, name, end = match.groups()
        if len(backslashes) % 2 or name in typed:
            return match[0]
        if end == "}" and re.fullmatch(r"\.*[A-Za-z_][\w.-]*", name, re.ASCII):
            # The keys are not known before the config is composed. The ? keeps a name such as `true` text.
            return f"{backslashes}${{key_or_text:{name}?}}"
        is_compound = end == "[" or (not end and text.startswith("${", match.end()))  # ${a[0]} or ${a.${b}}
        is_known = is_compound or (end == ":" and OmegaConf.has_resolver(name))
        return match[0] if is_known else escaped(match[0])

    result = re.sub(r"(\\*)\$\{\s*([\w.-]*)\s*([}:\[]?)", rewritten, text)
    return result if is_valid_interpolation(result) else escaped(text)
