"""Writing a dataset so that it appears whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from flashbev_det.core.errors import require
from flashbev_det.core.files import writing

_UNFINISHED = ".unfinished-world-"


@contextmanager
def new_dataset(root: Path, names: Sequence[str]) -> Iterator[Path]:
    """Gives a hidden folder to write to, whose entries `names` then move into `root`, in that order.

    The folder of tables must be the last, since it makes `root` a dataset. Nothing is overwritten.
    """
    with writing(root):
        for killed in root.glob(f"{_UNFINISHED}*"):
            _discard(killed, names)
        for name in reversed(names):
            require(not (root / name).exists(), f"{root / name} exists already: choose another output_dir")
        root.mkdir(parents=True, exist_ok=True)
        # A new name each time, because the workers of a killed run may still be writing.
        unfinished = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=root))
        try:
            yield unfinished
            for name in names:
                (unfinished / name).rename(root / name)
        finally:
            _discard(unfinished, names)


def _discard(unfinished: Path, names: Sequence[str]) -> None:
    """If the move into the root stopped halfway, what had been moved goes too."""
    if (unfinished / names[-1]).exists():
        for name in names:
            if not (unfinished / name).exists():
                shutil.rmtree(unfinished.parent / name, ignore_errors=True)
        shutil.rmtree(unfinished / names[-1])
    shutil.rmtree(unfinished, ignore_errors=True)
