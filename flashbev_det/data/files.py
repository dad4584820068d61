"""Which of a dataset's files are there."""

import os
from operator import attrgetter
from pathlib import Path

import numpy as np


class Files:
    """Lists each folder under `root` once, which a network disk does far faster than asking for each file."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.listings: dict[bytes, frozenset[bytes]] = {}

    def exist(self, files: np.ndarray) -> np.ndarray:
        """For UTF-8 paths of any shape."""
        parts = [file.rpartition(b"/") for file in files.ravel().tolist()]
        for folder in {folder for folder, _, _ in parts} - self.listings.keys():
            self.listings[folder] = self._list(folder)
        found = [name in self.listings[folder] for folder, _, name in parts]
        return np.array(found, dtype=bool).reshape(files.shape)

    def _list(self, folder: bytes) -> frozenset[bytes]:
        try:
            with os.scandir(os.fsencode(self.root / folder.decode())) as entries:
                return frozenset(map(attrgetter("name"), filter(os.DirEntry.is_file, entries)))
        except OSError:
            return frozenset()
