"""Writing a file so that it is replaced whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flashbev_det.errors import UserError

_PARTIAL = ".partial-flashbev-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path of the same name to write to. That file replaces `path` once it is on the disk, whole.

    `np.save`, `tofile` and Pillow's JPEG writer can cut a file off without an error. Encode such a file
    in memory, and give it to `write_file`.
    """
    with writing(path), tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=path.parent) as folder:
        yield (partial := Path(folder) / path.name)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)


def write_file(path: Path, content: str | bytes) -> None:
    """Text is written as UTF-8. A file name's bytes that are no UTF-8 become escapes, as in JSON."""
    with replacing(path) as partial:
        partial.write_bytes(
            content.encode(errors="backslashreplace") if isinstance(content, str) else content
        )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` if writing fails, which the system's error for a full disk does not."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise UserError(f"{path} cannot be written, and is left as it was: {reason}") from error


def remove_partial_files(folder: Path) -> None:
    """Removes what a killed process was writing. Only the holder of the folder's lock may call this."""
    for partial in folder.glob(f"{_PARTIAL}*"):
        shutil.rmtree(partial, ignore_errors=True)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
