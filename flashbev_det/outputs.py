"""Writing a file so that it is replaced whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flashbev_det.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path of the same name to write to. That file replaces `path` once it is on the disk, whole."""
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            yield (partial := Path(folder) / path.name)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        reason = error.strerror or error
        raise UserError(f"{path} cannot be written, and is left as it was: {reason}") from error
