"""The `model` group, whose keys are the arguments of the classes that it names as `_target_`.

Each value stands in it once, also in a checkpoint. A part that is often changed has a short key, such as
`model.encoder`, and the place where it is used holds a reference to that: `${model.encoder}`.
"""

import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

from flashbev_det.core.errors import UserError, require
from flashbev_det.settings.arguments import arguments_of
from flashbev_det.settings.schema import Config, UnknownKey, flatten

MODEL = "flashbev_det.parts.BEVModel"
PART_GROUPS = ("branches", "stages", "tasks")
SHORT_PARTS = ("encoder", "view", "depth", "time", "position", "decoder", "head", "voxels", "backbone")
SHORT_KEYS = (*SHORT_PARTS, "channels", "vehicle_weight", "box_weight")  # The model's class takes none.

_PARTS = ("grid", "objective", *SHORT_PARTS)  # The arguments that are parts in their turn.
_HYDRA_KEYS = ("_target_", "_convert_", "_partial_", "_recursive_")
_MOST_REFERENCES = 10_000  # In a damaged file, a few references to references could fill the memory.
_REFERENCE = re.compile(r"\$\{(model(?:\.\w+)+)\}")


def parts_of(node: object, path: str = "model") -> Iterator[tuple[str, Config]]:
    """Yield each node that names a class, with its dotted key. References are not followed."""
    if isinstance(node, dict) and "_target_" in node:
        yield path, node
    if isinstance(node, dict | list | tuple):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from parts_of(child, f"{path}.{name}")


def targets_of(node: object) -> list[str]:
    """List the classes that a group of settings names, each once."""
    return list(dict.fromkeys(str(part["_target_"]) for _, part in parts_of(node)))


def is_built_in(part: Config) -> bool:
    return str(part["_target_"]).startswith(("flashbev_det.", "flashbev_ops."))


def referred_key(value: object) -> str | None:
    """Return the key that `value` refers to, or None if it is no reference."""
    match = _REFERENCE.fullmatch(value) if isinstance(value, str) else None
    return match[1] if match else None


def resolved(model: Config) -> Config:
    """Return a copy of `model` in which each reference is replaced by a copy of its value."""
    followed = itertools.count()

    def copy(node: Any) -> Any:
        if key := referred_key(node):
            require(next(followed) < _MOST_REFERENCES, "the model's settings have too many references")
            return copy(_locate(model, key)[1])
        if isinstance(node, dict):
            return {name: copy(child) for name, child in node.items()}
        return [copy(child) for child in node] if isinstance(node, list | tuple) else node

    try:
        return copy(model)
    except RecursionError:
        raise UserError("the model's settings refer to each other in a circle") from None


def short_key(model: Config, key: str) -> str:
    """Return the key under which the value of `key` stands, and is typed."""
    return _locate(model, key)[0]


def _locate(model: Config, key: str) -> tuple[str, Any]:
    """Follow the references on the way to `key`, and return where they end and the value there, or None."""
    path = "model"
    node: Any = model
    for name in key.split(".")[1:]:
        if isinstance(node, list):
            node = {str(index): child for index, child in enumerate(node)}
        path += f".{name}"
        node = node.get(name) if isinstance(node, dict) else None
        if other := referred_key(node):
            path, node = _locate(model, other)
    return path, node


def model_settings(
    written: Config, values: Config, variables: Collection[str] = (), typed: Collection[str] = ()
) -> Config:
    """Return a composed `model` group as a run stores it, and refuse a key that nothing reads.

    Args:
        written: The group before its interpolations are resolved. Those within the model stay references.
        values: The same, resolved.
        variables: The keys that are interpolated anywhere in the config.
        typed: The keys on the command line. An experiment's short keys may go unused, but not these.
    """
    model = _with_references(written, values)
    _check_keys(model, variables, typed)
    return without_unused_parts(model)


def draft_model(written: Config, typed: Collection[str]) -> Config:
    """Reduce a model that is yet to be planned to its grid, which the plan's rules compute with.

    A long spelling is refused first. In a recipe it would no longer show, since Hydra copies the part there.
    """
    for path, node in _places_of_parts(written):
        if isinstance(node, dict):
            _refuse_long_spelling(dict.fromkeys(SHORT_PARTS) | written, path, node, typed)
    return {"_target_": MODEL, "grid": written.get("grid")}


def _with_references(written: Any, values: Any) -> Any:
    if referred_key(written):
        return written
    if isinstance(written, dict):
        return {name: _with_references(child, values[name]) for name, child in written.items()}
    return list(map(_with_references, written, values)) if isinstance(written, list) else values


def without_unused_parts(model: Config) -> Config:
    """Drop the short keys' parts that nothing refers to, as when their branch is left out."""
    unused = _unused(model).intersection(SHORT_PARTS)
    return {name: value for name, value in model.items() if name not in unused}


def _unused(model: Config) -> set[str]:
    """Name the model's keys that neither its class nor any of its parts takes."""
    if model.get("_target_") != MODEL:  # A user's class may take any of them.
        return set()
    used = ["frame", "grid", "also_without", *PART_GROUPS, *_HYDRA_KEYS]
    for name in used:  # The list grows as references are found.
        referred = {key.split(".")[1] for key in _REFERENCE.findall(str(model.get(name)))}
        used += referred.difference(used)
    return model.keys() - set(used)


def differing_keys(first: Config, second: Config) -> list[str]:
    """List the keys in which two models differ. A part that is null counts as one that is absent."""
    ours, theirs = [dict(flatten(resolved(model), "model.")) for model in (first, second)]
    keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    return list(dict.fromkeys(short_key(first, key) for key in keys))


def _check_keys(model: Config, variables: Collection[str], typed: Collection[str]) -> None:
    """Refuse a key that nothing reads. What only a constructor can tell is left to `build_model`."""
    real = [key for key, _ in flatten(model, "model.") if not key.endswith("._target_")]
    used = without_unused_parts(model)
    for path, node in _places_of_parts(used):
        if isinstance(node, dict):
            _refuse_long_spelling(model, path, node, typed)
            if "_target_" not in node:
                raise _no_part(model, path, node, real)
        is_part = (
            isinstance(node, dict) or referred_key(node) or (node is None and not path.endswith(".grid"))
        )
        require(is_part, f"{path} must be a group of keys, not {'null' if node is None else node}")

    for name in _unused(model):
        key = next((key for key in typed if f"{key}.".startswith(f"model.{name}.")), None)
        if name in SHORT_KEYS:
            is_group = key == f"model.{name}" and name in SHORT_PARTS
            require(is_group or not key, f"{key} has no effect, since no part of this model uses it")
        elif not any(f"{variable}.".startswith(f"model.{name}.") for variable in variables):
            raise _unknown(model, f"model.{name}", real)

    for path, part in parts_of(used):
        if is_built_in(part) and part is not used:
            known = {*arguments_of(part["_target_"]), *_PARTS, *_HYDRA_KEYS, "classes"}
            for name in part.keys() - known:
                raise _unknown(model, f"{path}.{name}", real)


def _places_of_parts(model: Config) -> Iterator[tuple[str, object]]:
    """Yield each key that must hold a part or null, with its value."""
    for group in PART_GROUPS:
        parts = model.get(group, {})
        require(
            isinstance(parts, dict), f"model.{group} must hold parts by their names, not {parts or 'null'}"
        )
        yield from ((f"model.{group}.{name}", part) for name, part in parts.items())
    for path, part in parts_of(model):
        if is_built_in(part):
            names = [name for name in _PARTS if name in part and name not in arguments_of(part["_target_"])]
        else:  # Of a user's class, we can only tell a grid.
            names = ["grid"] if isinstance(part.get("grid"), dict) else []
        yield from ((f"{path}.{name}", part[name]) for name in names)


def _refuse_long_spelling(model: Config, path: str, node: Config, typed: Collection[str]) -> None:
    """Hydra does not follow a reference to set a key behind it, but puts that key alone in its place."""
    parent, _, name = path.rpartition(".")
    had_reference = (
        name in _PARTS and name in model and parent not in ("model", "model.branches", "model.tasks")
    )
    is_alone = "_target_" not in node or (len(node) == 1 and f"{path}._target_" in typed and model.get(name))
    if had_reference and is_alone:
        key = next(flatten(node, f"{path}."))[0]
        short = short_key(model, f"model.{name}{key.removeprefix(path)}")
        raise UserError(f"{key} is set by its short key: write {short} in its place")


def _no_part(model: Config, path: str, node: Config, real: list[str]) -> UserError:
    """Explain keys that stand where no class is named."""
    key = next(flatten(node, f"{path}."))[0]
    parent, _, name = path.rpartition(".")
    if parent == "model":
        return UserError(f"{key} has no effect without model.{name}._target_, which model/{name}= sets")
    return UserError(f"{_unknown(model, path, real)}. A new part needs {path}._target_")


def _unknown(model: Config, path: str, real: list[str]) -> UnknownKey:
    key = next(flatten(_locate(model, path)[1], f"{path}."))[0]
    return UnknownKey(key, [other for other in real if not f"{other}.".startswith(f"{path}.")])


def describe_model(model: object) -> dict[str, str]:
    """Give each key of a model group its line for `--help`."""
    described = {key: "A part of the model." for key, _ in flatten(model, "model.")}
    for path, part in parts_of(model):
        declared = arguments_of(part["_target_"]) if is_built_in(part) else {}
        for name, value in part.items():
            key = f"{path}.{name}"
            if name in declared:
                described[key] = declared[name].description
            elif not (is_built_in(part) or referred_key(value)):
                described[key] = f"An argument of {part['_target_']}."
        described[f"{path}._target_"] = "The class of this part."
    described["model.vehicle_weight"] = "The weight of the mask loss against the heat maps' loss."
    return described
