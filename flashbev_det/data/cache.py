"""What is slow to derive from a dataset, kept outside it, since datasets are often read-only."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from flashbev_det.errors import UserError

_UNUSED_SECONDS = 30 * 86_400


class CacheError(UserError):
    """The cache cannot be written."""


def cached_folder(family: str, state: str, build: Callable[[Path], None]) -> Path:
    """A folder that `build` fills, unless it has for this `state`.

    Of processes that start together, one builds and the others wait. None ever sees half a folder.
    The `family`'s other states go only when long unused, since each node may have its own copy of a dataset.
    """
    parent = Path(os.environ.get("FLASHBEV_CACHE") or "~/.cache/flashbev-det").expanduser() / family
    folder, partial = parent / state, parent / "partial"
    try:
        if folder.is_dir():
            with suppress(OSError):
                os.utime(folder)
            return folder
        parent.mkdir(parents=True, exist_ok=True)
        with FileLock(parent / "lock"):
            if not folder.is_dir():
                for other in filter(Path.is_dir, parent.iterdir()):
                    if other == partial or time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                        shutil.rmtree(other, ignore_errors=True)
                partial.mkdir(exist_ok=True)
                try:
                    build(partial)
                    partial.rename(folder)
                finally:  # Under the lock, or it could be another process's.
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise CacheError(
            f"the cache cannot be written ({error}): set FLASHBEV_CACHE to another folder"
        ) from error
    return folder


def save_arrays(folder: Path, table: Any) -> None:
    """A dataclass of arrays and of such dataclasses, as files and folders."""
    folder.mkdir(exist_ok=True)
    for field in fields(table):
        if is_dataclass(value := getattr(table, field.name)):
            save_arrays(folder / field.name, value)
        else:
            np.save(folder / f"{field.name}.npy", value, allow_pickle=False)


def load_arrays(folder: Path, schema: Any) -> Any:
    """The reverse, read-only and memory-mapped."""

    def load(path: Path, kind: Any) -> Any:
        if kind is np.ndarray:
            return np.asarray(np.load(path.with_suffix(".npy"), mmap_mode="r"))
        return kind(*[load(path / field.name, field.type) for field in fields(kind)])

    try:
        return load(folder, schema)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"the cache {folder} is damaged: delete it, and it is built again") from error
