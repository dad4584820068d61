"""Which of a dataset's files are there."""

import os
from functools import cache
from pathlib import Path

import numpy as np


def files_exist(root: Path, files: np.ndarray) -> np.ndarray:
    """For UTF-8 paths of any shape. Each folder is listed once, which a network disk does far faster."""

    @cache
    def listing(folder: bytes) -> frozenset[bytes]:
        try:
            with os.scandir(os.fsencode(root / folder.decode())) as entries:
                return frozenset(entry.name for entry in entries if entry.is_file())
        except OSError:
            return frozenset()

    parts = (file.rpartition(b"/") for file in files.ravel().tolist())
    return np.array([name in listing(folder) for folder, _, name in parts], dtype=bool).reshape(files.shape)
