"""Names and paths on a command line get the quotes and escapes without which Hydra would not keep them.

Hydra's grammar refuses `vélo`, `a=b` and `José's`, and makes a number of `1.10`.
"""

import os
import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Quote, QuotedString
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import Container, OmegaConf
from omegaconf.errors import GrammarParseError

from flashbev_det.settings.schema import escaped, keys_of

GROUPS = ("experiment", "model", "data", "ops", "trainer", "scoring")  # These pick a config file by its name.
_FOLDERS = ("output_dir", "hydra.run.dir", "hydra.sweep.dir")
_NAME_OR_LIST = ("root", "split", "train_split", "classes", "init_from")  # OmegaConf has no type for these.

_OVERRIDE = re.compile(r"^(?P<signs>\+*)(?P<key>\w[\w./@-]*)=(?P<value>.+)", re.DOTALL)
_QUOTED = r"""(?:'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*")(?=\s*(?:[,\]}]|$))"""
# Text up to the next comma or closing bracket. Brackets that it opens itself belong to it.
_BARE = r"(?![\s\[{])(?:\\[,\[\]{}\\]|\{(?:[^{}]|\{[^{}]*\})*\}|\[[^\[\],]*\]|[^,\]}])+"
_DICTIONARY_KEY = r"(?<=[{,])\s*[\w.-]+\s*:"


def quote_arguments(arguments: Sequence[str], schema: type) -> list[str]:
    """Quote each value that `schema` declares as text, and any other that Hydra would refuse."""
    setup_globals()  # These are Hydra's own resolvers, which must be told from text.
    OmegaConf.register_new_resolver("key_or_text", _key_or_text, replace=True)
    is_sweep = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    types = dict.fromkeys(_FOLDERS, str) | {name: each.type for name, each in keys_of(schema)}

    def quote(override: re.Match[str]) -> str:
        key, value = override.group("key", "value")
        is_single = types.get(key) in (str, str | None) or (key == "data.root" and os.path.lexists(value))
        is_names = types.get(key) in (list[str], list[str] | None) or key.split(".")[-1] in _NAME_OR_LIST
        is_names |= (key in GROUPS or "/" in key) and _has_number(value)
        if (is_sweep and "," in value) or (not is_single and re.fullmatch(r"([\[{]|\w+\().*[\]})]", value)):
            value = _items(value, is_single or is_names)
        else:
            value = _item(value, is_single or is_names, is_alone=True)
        return f"{override['signs']}{key}={value}"

    return [_OVERRIDE.sub(quote, each) for each in arguments]


def is_valid_interpolation(text: str) -> bool:
    """Say whether OmegaConf can hold `text` as it is, which it cannot with an unclosed `${`."""
    try:
        OmegaConf.create([text])
    except GrammarParseError:
        return False
    return True


def _items(value: str, is_text: bool) -> str:
    """Quote the items of a list, a dictionary or a sweep. A function such as `choice(a,b)` stays as it is."""
    if _parsed(value) is not None and (not is_text or re.match(r"\w+\s*\(", value)):
        return value
    keys = f"{_DICTIONARY_KEY}|" if re.search(r"(^|[\[,:])\s*\{", value) else ""
    pattern = f"{keys}(?P<item>{_QUOTED}|{_BARE})"
    return re.sub(pattern, lambda each: _item(each[0].rstrip(), is_text) if each["item"] else each[0], value)


def _item(written: str, is_text: bool, is_alone: bool = False) -> str:
    parsed = _parsed(written)
    if written == "null" or (parsed is not None and not is_text):
        return written
    # A backslash is itself in a path, and Hydra's escape only within a list or quotes, as in `[a\,b]`.
    text = parsed if isinstance(parsed, str) and (written[0] in "'\"" or not is_alone) else written
    if is_text:
        text = os.path.expanduser(text)  # noqa: PTH111
        resolving = re.sub(r"(?<!\\)\$\{\s*([\w.-]*)\s*([}:]?)", _interpolation, text)
        text = resolving if is_valid_interpolation(resolving) and not os.path.lexists(text) else escaped(text)
    return QuotedString(text, Quote.double if "'" in text else Quote.single).with_quotes()


def _interpolation(start: re.Match[str]) -> str:
    """Keep a `${` as an interpolation only if it names a key or a resolver."""
    name, end = start.groups()
    if end == "}":  # The keys are not known before the config is composed. The ? keeps `true` text.
        return f"${{key_or_text:{name}?}}"
    return escaped(start[0]) if end == ":" and not OmegaConf.has_resolver(name) else start[0]


def _key_or_text(key: str, *, _parent_: Container) -> object:
    """Resolve a `${key}` in a name or path to the key's value, or to that very text if there is none."""
    key = key.removesuffix("?")
    node = _parent_ if key.startswith(".") else _parent_._get_root()
    return OmegaConf.select(node, key, default=f"${{{key}}}")


def _has_number(value: str) -> bool:
    """Say whether Hydra makes a number or a boolean of `value`, or of an item of its list or sweep."""
    parsed = _parsed(value)
    items = parsed.list if isinstance(parsed, ChoiceSweep) else parsed
    return any(isinstance(each, int | float) for each in (items if isinstance(items, list) else [items]))


def _parsed(value: str) -> object:
    """Return what Hydra makes of `value`, or None if it refuses it."""
    try:
        return OverridesParser.create().parse_overrides([f"key={value}"])[0].value()
    except HydraException:
        return None
