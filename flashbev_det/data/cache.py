"""What is slow to derive from a dataset is kept outside it, since datasets are often read-only.

A folder is used only if its files match their checksums. So no crash or race can give a wrong result, and
the lock only keeps processes from doing the same work.
"""

import io
import json
import logging
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import joblib
import numpy as np

from flashbev_det.core.errors import UserError
from flashbev_det.core.files import lease

log = logging.getLogger(__name__)

_INDEX_VERSION = 9  # Raise it with any change to `Contents` or `Radars`, or to how the tables are read.
_CHECKSUMS = "checksums.json"
_PARTIAL = "partial"
_UNUSED_SECONDS = 30 * 86_400
_ABANDONED_SECONDS = 86_400
_WAIT_SECONDS = 20 * 60
_BLOCK_BYTES = 2**18
_CHECKED_BYTES = 2**29

Arrays = TypeVar("Arrays")


class CacheError(UserError):
    """The cache cannot be written."""


def cached_folder(family: str, state: str, build: Callable[[Path], None], wait: float | None = None) -> Path:
    """Give the folder of this `state`, which `build` fills unless its files are still as they were built.

    Of processes that start together, one builds and the others wait, for up to `wait` seconds.
    """
    folder = kept_folder(family, state)
    parent = folder.parent
    if _is_intact(folder):
        return folder
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            # The holder may take too long, and the lock's file may be another user's.
            with suppress(TimeoutError, PermissionError):
                stack.enter_context(lease(parent / f"{state}.lock").acquire(wait or _WAIT_SECONDS))
            if not _is_intact(folder):
                _rebuild(folder, build)
    except OSError as error:
        raise CacheError(
            f"the cache cannot be written ({folder}: {error}): set FLASHBEV_CACHE to another folder"
        ) from error
    return folder


def kept_folder(family: str, state: str) -> Path:
    """Name the folder for the files of `state`. This counts as a use, and removes long unused states."""
    folder = Path(os.environ.get("FLASHBEV_CACHE") or "~/.cache/flashbev-det").expanduser() / family / state
    with suppress(OSError):
        if folder.exists():
            os.utime(folder)
        _prune(folder.parent)
    return folder


def _prune(parent: Path) -> None:
    """Remove a family's states, but only long unused ones, since each node may have its own dataset.

    Other families of its kind are pruned too, since that of a moved dataset or an older release is never
    opened again. The cache may be a folder with other things in it, so there only what we built goes.
    """
    kind = parent.name.partition("-")[0]
    built = {file.parent for file in parent.parent.glob(f"{kind}-*/*/{_CHECKSUMS}")}
    for folder in built | set(filter(Path.is_dir, parent.glob("*"))):
        kept = _ABANDONED_SECONDS if folder.name.startswith(_PARTIAL) else _UNUSED_SECONDS
        if time.time() - folder.stat().st_mtime > kept:
            shutil.rmtree(folder, ignore_errors=True)


def _rebuild(folder: Path, build: Callable[[Path], None]) -> None:
    if (folder / _CHECKSUMS).exists():
        log.warning("The cache %s is damaged, and is built again.", folder)
    with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=folder.parent) as scratch:
        build(partial := Path(scratch))
        files = [file for file in partial.rglob("*") if file.is_file()]
        checksums = {str(file.relative_to(partial)): _checksum(file) for file in files}
        (partial / _CHECKSUMS).write_text(json.dumps(checksums), "utf-8")
        if not _is_intact(folder):  # Else another process was faster, and may be reading its files.
            for name in (*checksums, _CHECKSUMS):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).replace(folder / name)


def _is_intact(folder: Path) -> bool:
    try:
        checksums = json.loads((folder / _CHECKSUMS).read_bytes())
        return all(_checksum(folder / name) == checksum for name, checksum in checksums.items())
    except (OSError, ValueError, AttributeError):
        return False


def _checksum(path: Path) -> str:
    """Give the length and the CRC-32, which is several times faster than a cryptographic hash.

    Of a huge file it covers evenly spaced blocks, to keep a start quick. Its reader must check the rest.
    """
    with path.open("rb") as file:
        crc = 0
        size = path.stat().st_size
        for start in range(0, size, _BLOCK_BYTES * (1 + size // _CHECKED_BYTES)):
            file.seek(start)
            crc = zlib.crc32(file.read(_BLOCK_BYTES), crc)
        return f"{size} {crc}"


def damaged(folder: Path) -> UserError:
    """Give the error for damage that a reader finds. The next start rebuilds the folder."""
    with suppress(OSError):
        (folder / _CHECKSUMS).unlink()
    return UserError(f"the cache {folder} is damaged: run the command again, or resume, and it is rebuilt")


def save_arrays(folder: Path, table: Any) -> None:
    """Save a dataclass of arrays and of such dataclasses, as files and folders."""
    folder.mkdir(exist_ok=True)
    for field in fields(table):
        if is_dataclass(value := getattr(table, field.name)):
            save_arrays(folder / field.name, value)
        else:  # NumPy's own writer does not notice when the disk refuses the end of a file.
            np.save(content := io.BytesIO(), value, allow_pickle=False)
            (folder / f"{field.name}.npy").write_bytes(content.getbuffer())


def load_arrays(folder: Path, schema: type[Arrays]) -> Arrays:
    """Load what `save_arrays` wrote, read-only and memory-mapped."""

    def load(path: Path, kind: Any) -> Any:
        if kind is np.ndarray:
            return np.asarray(np.load(path.with_suffix(".npy"), mmap_mode="r"))
        return kind(*[load(path / field.name, field.type) for field in fields(kind)])

    try:
        return load(folder, schema)
    except (OSError, ValueError, EOFError) as error:
        raise damaged(folder) from error


def cached_arrays(
    folder: Path, kind: str, schema: type[Arrays], parse: Callable[[Path], Arrays], inputs: object = None
) -> Arrays:
    """Map what `parse` gives from the cache, under a name that changes when a JSON file or `inputs` do."""
    stats = {table.name: table.stat() for table in folder.glob("*.json") if table.is_file()}
    state = {name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()}
    family = f"{kind}-{_INDEX_VERSION}-{joblib.hash(str(folder.resolve()))}"
    try:
        cached = cached_folder(
            family, str(joblib.hash((state, inputs))), partial(_index, folder, kind, parse)
        )
    except CacheError as error:
        log.warning("The tables are parsed at every start, because %s", error)
        return parse(folder)
    return load_arrays(cached, schema)


def _index(folder: Path, kind: str, parse: Callable[[Path], object], target: Path) -> None:
    log.info("Indexing %s%s, once", "" if kind == "index" else f"the {kind} of ", folder)
    save_arrays(target, parse(folder))
