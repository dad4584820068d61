"""What is slow to derive from a dataset, kept outside it, since datasets are often read-only."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from flashbev_det.errors import UserError


def cached_folder(name: str, build: Callable[[Path], None]) -> Path:
    """The folder `name`, which `build` fills unless it exists. So a name must tell all that it depends on.

    Of processes that start together, one builds and the others wait. None ever sees half a folder.
    """
    root = Path(os.environ.get("FLASHBEV_CACHE") or "~/.cache/flashbev-det").expanduser()
    folder, partial = root / name, root / f"{name}.partial"
    if folder.is_dir():
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{name}.lock"):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)  # Of a process that was killed.
                partial.mkdir()
                build(partial)
                partial.rename(folder)
    except OSError as error:
        raise UserError(f"{error}; set FLASHBEV_CACHE to a writable folder with room") from error
    return folder
