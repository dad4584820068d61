"""A command makes its output folders, and no other command may use them while it runs."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import LeaseCompromise, Timeout

from flashbev_det.core.errors import UserError
from flashbev_det.core.files import lease, remove_if_empty, remove_partial_files, writing

LOCK = ".flashbev.lock"


class Folders(ExitStack):
    """This holds a command's folders. On exit it removes those that it made and that are still empty."""

    def __init__(self) -> None:
        super().__init__()
        self._unused: dict[str, str] = {}
        self._held: set[Path] = set()

    def unused(self, name: str) -> str:
        """Make the folder `name`, or `name_2` and so on if that exists. Only one process can make each."""
        if name not in self._unused:
            with writing(Path(name)):
                self._make(Path(name).absolute().parent)
                for number in count(1):
                    folder = Path(name if number == 1 else f"{name}_{number}")
                    with suppress(FileExistsError):
                        folder.mkdir(parents=True)
                        break
            self.callback(remove_if_empty, folder.absolute())
            self._unused[name] = str(folder)
        return self._unused[name]

    def hold(self, name: str) -> None:
        """Make the folder, and hold it until the command ends."""
        self._make(Path(name).resolve())
        self.enter_context(self.holding(Path(name)))

    @contextmanager
    def holding(self, path: Path) -> Iterator[None]:
        """Hold a folder that exists, unless this command has it already."""
        folder = path.resolve()
        with ExitStack() as stack:
            if folder not in self._held:
                stack.enter_context(_locked(path))
                self._held.add(folder)
                stack.callback(self._held.remove, folder)
                remove_partial_files(folder)
            yield

    def _make(self, folder: Path) -> None:
        with writing(folder):
            for each in (*reversed(folder.parents), folder):
                if not each.exists():
                    self.callback(remove_if_empty, each)
            folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Wait for a dead command's lease to run out, but give up at a live one's first heartbeat."""
    file = folder.resolve() / LOCK
    beats = set()

    def is_beating() -> bool:
        with suppress(FileNotFoundError):
            beats.add(file.stat().st_mtime_ns)
        return len(beats) > 1

    lock = lease(file, _stop_superseded)
    with writing(folder):
        try:
            held = lock.acquire(timeout=2 * lock.lease_duration, cancel_check=is_beating)
        except Timeout:
            raise UserError(f"another run is writing to {folder}: choose another output_dir") from None
    with held:
        yield


def _stop_superseded(loss: LeaseCompromise) -> None:
    """End a command whose lock was taken while it was suspended, before it writes over the other's files."""
    if loss.reason != "refresh-failed":  # A file server's hiccup must not end a long run.
        print(f"flashbev: stopped, since it no longer holds {loss.lock_file}", file=sys.stderr, flush=True)
        os._exit(1)
