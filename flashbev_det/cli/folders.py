"""The output folders of one command, which no other command may use while it runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from flashbev_det.core.errors import UserError
from flashbev_det.core.files import remove_if_empty, remove_partial_files, writing
from flashbev_det.core.locks import Held, locked

LOCK = ".flashbev.lock"


class Folders(ExitStack):
    """On exit it releases the folders, and removes those that it made and that are still empty."""

    def __init__(self) -> None:
        super().__init__()
        self._unused: dict[str, str] = {}
        self._held: set[Path] = set()

    def unused(self, name: str) -> str:
        """Makes the folder `name`, or `name_2` and so on if that exists. Only one process can make each."""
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
        """Makes the folder, and holds it until the command ends."""
        self._make(Path(name).resolve())
        self.enter_context(self.holding(Path(name)))

    @contextmanager
    def holding(self, path: Path) -> Iterator[None]:
        """Holds a folder that exists, unless this command has it already."""
        folder = path.resolve()
        with ExitStack() as stack:
            if folder not in self._held:
                with writing(path):
                    try:
                        stack.enter_context(locked(folder / LOCK))
                    except Held:
                        raise UserError(
                            f"another run is writing to {path}: choose another output_dir"
                        ) from None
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
