"""The `model` group, whose keys are the arguments of the classes that it names as `_target_`.

Importing our classes would import torch, so their arguments and descriptions are read from their source.
"""

import ast
import re
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from flashbev_det.settings.schema import Config, refuse_unknown

# The model's class does not take these. Its parts interpolate them, and users have typed them since 0.1.
SHARED = {
    "channels": "The width of the BEV features, which the parts share.",
    "vehicle_weight": "The weight of the mask loss against the heat maps' loss.",
    "box_weight": "The weight of the box loss against the heat maps' loss.",
    **dict.fromkeys(
        ("encoder", "view", "depth", "time", "position", "decoder", "head", "voxels", "backbone"),
        "A part of the model.",
    ),
}
_GRID = {axis: f"The grid along {axis}: lowest and highest metres, and cells." for axis in "xyz"}
_HYDRA_KEYS = ("_target_", "_args_", "_convert_", "_partial_", "_recursive_")


def parts_of(node: Any, path: str = "model") -> Iterator[tuple[str, Config]]:
    """Each node that names a class, with its dotted key."""
    if isinstance(node, dict) and "_target_" in node:
        yield path, node
    if isinstance(node, dict | list | tuple):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from parts_of(child, f"{path}.{name}")


def targets_of(node: Any) -> list[str]:
    """The classes that a group of settings names, each once."""
    return list(dict.fromkeys(str(part["_target_"]) for _, part in parts_of(node)))


def arguments_of(target: object) -> dict[str, str] | None:
    """Each argument of one of our classes with its description, or None for a user's class."""
    if target == "flashbev_ops.BEVGrid":
        return _GRID
    package, _, name = str(target).rpartition(".")
    return _documented().get(name) if package in ("flashbev_det.models", "flashbev_det.parts") else None


def check_model(written: Config, variables: Collection[str], typed: Collection[str]) -> None:
    """Refuses a key that nothing reads.

    Args:
        written: The `model` group before its interpolations are resolved.
        variables: The keys that are interpolated anywhere.
        typed: The keys on the command line. A shared key that is out of use is refused only among these.
    """
    for path, node in parts_of(written):
        if (arguments := arguments_of(node["_target_"])) is not None:
            known = [*arguments, *_HYDRA_KEYS]
            paths = {name: f"{path}.{name}" for name in {**arguments, **node}}
            real = [each for name, each in paths.items() if name in known or each in variables]
            if node is written:
                on_command_line = {name.split(".")[1] for name in typed if name.startswith("model.")}
                known += [*(SHARED.keys() - on_command_line), "frame", "grid", "branches", "stages", "tasks"]
            refuse_unknown(node, known, f"{path}.", variables, real)


@cache
def _documented() -> dict[str, dict[str, str]]:
    """By class name. An argument's description is its entry under `Args:`, in the class or in a base."""
    root = Path(__file__).parents[1]
    classes: dict[str, ast.ClassDef] = {}
    for folder in ("models", "parts", "compat"):
        for file in root.glob(f"{folder}/**/*.py"):
            classes |= {n.name: n for n in ast.parse(file.read_bytes()).body if isinstance(n, ast.ClassDef)}

    def entries(name: str) -> dict[str, str]:
        found: dict[str, str] = {}
        if name in classes:
            for base in classes[name].bases:
                found |= entries(ast.unparse(base))
            section = (ast.get_docstring(classes[name]) or "").partition("Args:")[2]
            found |= re.findall(r"^    (\w+): (.*)", section, re.MULTILINE)
        return found

    def arguments(node: ast.ClassDef) -> dict[str, str]:
        own = [m.args for m in node.body if isinstance(m, ast.FunctionDef) and m.name == "__init__"]
        names = [each.arg for init in own for each in init.args[1:]]
        # A dataclass, or a class that inherits its constructor, takes the arguments that are described.
        return {name: entries(node.name).get(name, "") for name in names} if own else entries(node.name)

    return {name: arguments(node) for name, node in classes.items()}
