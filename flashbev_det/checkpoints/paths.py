"""This computer's paths, which have the user's name, are kept out of the files that people share.

A checkpoint or a recipe has a digest in the place of each absolute path. Two local records turn it back: one
in the run's folder, which moves with the run, and one in the cache, for a file that was copied out.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from flashbev_det.core.errors import UserError
from flashbev_det.core.files import read_json, write_file
from flashbev_det.data.cache import kept_folder
from flashbev_det.settings.schema import Config

RECORD = ".paths.json"  # In a run's folder.

_DIGEST = re.compile("path-[0-9a-f]{32}")


def without_paths(config: Config) -> tuple[Config, dict[str, str]]:
    """Return a run's settings with None for each absolute path, and those paths' digests by dotted key."""
    digests = {}

    def hide(key: str, value: Any) -> Any:
        if f"{key}.".startswith(("data.root.", "data.occupancy.")) and value is not None:
            digests[key] = _remember(str(Path(value).expanduser().resolve()))
        elif key.startswith(("model.", "trainer.")) and _is_path(value):
            digests[key] = _remember(value)
        return None if key in digests else value

    return _map_settings(hide, config), digests


def state_without_paths(state: Any) -> Any:
    """Return the callbacks' states, or a recipe's value, with a digest for each absolute path."""
    return _map_texts(lambda text: _remember(text) if _is_path(text) else text, state)


def state_with_paths(state: Any, run_folder: Path) -> Any:
    """Undo `state_without_paths`. A digest that is unknown on this computer stays."""
    return _map_texts(lambda text: _recall(text, run_folder) or text, state)


def restore_paths(content: dict[str, Any], file: Path) -> None:
    """Put the paths that are known on this computer back into the `content` of the checkpoint `file`."""
    stamp = content["flashbev"]
    digests = stamp.get("paths", {})
    run_folder = file.resolve().parent.parent

    def restore(key: str, value: Any) -> Any:
        return _recall(digests[key], run_folder) if value is None and key in digests else value

    stamp["config"] = _map_settings(restore, stamp["config"])
    if "callbacks" in content:
        content["callbacks"] = state_with_paths(content["callbacks"], run_folder)


def record_in_run(run_folder: Path, digests: dict[str, str]) -> None:
    """Note the paths of a run's settings in its folder, from there or from the home folder."""
    folder = run_folder.resolve()
    home = Path.home().resolve()
    record = {}
    for digest in digests.values():
        if found := _recall(digest, folder):
            path = Path(found)
            enters_home = path.is_relative_to(home) and not folder.is_relative_to(home)
            record[digest] = f"~/{path.relative_to(home)}" if enters_home else os.path.relpath(path, folder)
    write_file(run_folder / RECORD, json.dumps(record, indent=2))


def _remember(path: str) -> str:
    digest = f"path-{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}"
    entry = kept_folder("paths", digest)
    with suppress(OSError, UserError):  # A cache that cannot be written must not cost a checkpoint.
        if not entry.exists():
            entry.parent.mkdir(parents=True, exist_ok=True)
            write_file(entry, os.fsencode(path))
    return digest


def _recall(digest: str, run_folder: Path) -> str | None:
    """Return the path itself if it is still there, else the one that the run's folder leads to."""
    if not _DIGEST.fullmatch(digest):
        return None
    entry = kept_folder("paths", digest)
    paths = [os.fsdecode(entry.read_bytes())] if entry.is_file() else []
    if (run_folder / RECORD).is_file() and (noted := read_json(run_folder / RECORD, dict).get(digest)):
        paths.append(str((run_folder / Path(noted).expanduser()).resolve()))
    return next(filter(os.path.exists, paths), paths[0] if paths else None)


def _is_path(value: object) -> bool:
    """Tell a path from a name such as the topic /lidar/top, by whether its first folder exists."""
    return isinstance(value, str) and value.startswith("/") and Path(*Path(value).parts[:2]).exists()


def _map_settings(change: Callable[[str, Any], Any], node: Any, prefix: str = "") -> Any:
    if isinstance(node, dict):
        return {name: _map_settings(change, child, f"{prefix}{name}.") for name, child in node.items()}
    if isinstance(node, list):
        return [_map_settings(change, child, f"{prefix}{number}.") for number, child in enumerate(node)]
    return change(prefix[:-1], node)


def _map_texts(change: Callable[[str], str], node: Any) -> Any:
    """Change keys too, since Lightning ranks checkpoints in a dictionary by their paths."""
    if type(node) is dict:
        return {_map_texts(change, name): _map_texts(change, child) for name, child in node.items()}
    if type(node) in (list, tuple):
        return type(node)(_map_texts(change, child) for child in node)
    return change(node) if isinstance(node, str) else node
