"""Outputs are replaced whole and never replace an input. Users' text and JSON files are read here."""

import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import webencodings
from filelock import LeaseCompromise, SoftFileLease

from flashbev_det.core.errors import UserError, require

_PARTIAL = ".partial-flashbev-"
_HEARTBEAT_SECONDS = 1.0
_LEASE_SECONDS = 15.0  # Parsing a large table keeps Python from running the heartbeat for several seconds.

_opened: set[str | bytes | os.PathLike] | None = None  # What the command has read, while that is recorded.


@dataclass(frozen=True)
class Outputs:
    """These are the files that one run writes into its folder.

    Attributes:
        patterns: Globs for every file that such a run may write.
        is_ours: Whether a file that matches is from such a run, and not a user's or another verb's.
        subfolders: Folders that such a run may fill. A user's own may have the same name and the same kind
            of files, so the run lists what it puts there, and only that is ours while it is unchanged.
    """

    patterns: Sequence[str]
    is_ours: Callable[[Path], bool] = Path.is_file
    subfolders: Sequence[str] = ()

    def found_in(self, folder: Path) -> set[Path]:
        """List the files that an earlier run has left. Those in a linked subfolder are somebody else's."""
        files = {file for pattern in self.patterns for file in folder.glob(pattern) if file.is_file()}
        with _recording(None):
            own = set(filter(self.is_ours, files))
            own.update(*(_listed(folder / name) for name in self.subfolders))
        return {file for file in own if file.parent == folder or not file.parent.is_symlink()}


def _listing(subfolder: Path) -> Path:
    """Name the file that has a digest of each file that a run wrote into this subfolder."""
    return subfolder.with_name(f".{subfolder.name}.written.json")


def _listed(subfolder: Path) -> list[Path]:
    """Give a subfolder's listing, and those of its files that are still as they were written."""
    if not _listing(subfolder).is_file():
        return []
    unchanged = _digests(subfolder).items() & read_json(_listing(subfolder), dict[str, str]).items()
    return [_listing(subfolder), *(subfolder / name for name, _ in unchanged)]


def _digests(folder: Path) -> dict[str, str]:
    files = sorted(filter(Path.is_file, folder.glob("*")))
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


@contextmanager
def replacing_together(folder: Path, outputs: Outputs, expected: Sequence[str] = ()) -> Iterator[Path]:
    """Give an empty folder, whose files then take the place of all the earlier `outputs` in `folder`.

    If anything fails, the earlier ones stay. A file that the command has read is never removed, and the run
    is refused if it would replace one, or any other file that is not among the earlier outputs.

    Args:
        expected: Names that the run will write. A file in their way is refused at once, before the work.
    """
    earlier = outputs.found_in(folder)
    _refuse_obstacles([folder / name for name in expected], earlier)
    with ExitStack() as stack:
        with writing(folder):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=folder)))
            staged = scratch / "new"
            staged.mkdir()
        try:
            yield staged
        except UserError as error:  # The user knows only the folder that the files were meant for.
            raise UserError(str(error).replace(str(staged), str(folder))) from error
        for name in outputs.subfolders:
            if digests := _digests(staged / name):
                write_file(_listing(staged / name), msgspec.json.encode(digests))
        new = {file: folder / file.relative_to(staged) for file in staged.rglob("*") if file.is_file()}
        earlier -= _inputs_among(earlier)
        _refuse_obstacles([*new.values(), *(folder / name for name in expected)], earlier)
        # The earlier files leave first, so that even a killed process cannot mix two runs.
        with writing(folder):
            _move_all({file: scratch / str(number) for number, file in enumerate(earlier)} | new)
        for subfolder in {file.parent for file in earlier} - {folder}:
            remove_if_empty(subfolder)


def _refuse_obstacles(targets: Sequence[Path], earlier: set[Path]) -> None:
    obstacles = {path for path in targets if os.path.lexists(path)} - earlier
    if obstacles:
        inputs = _inputs_among(obstacles)
        what = "an input of this command" if inputs else "no output of an earlier run of this kind"
        raise UserError(
            f"{min(inputs or obstacles)} is {what}, and would be replaced: choose another output_dir"
        )


def _move_all(moves: dict[Path, Path]) -> None:
    """Rename each file in turn, and undo that if one cannot be."""
    with ExitStack() as undo:
        for source, target in moves.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()


@contextmanager
def protecting_inputs() -> Iterator[None]:
    """Take every file that this process opens for reading as an input, which `replacing_together` spares."""
    _add_audit_hook()
    with _recording(set()):
        yield


def stop_recording_inputs() -> None:
    """End the record of inputs, which would grow with every file that a long run reads."""
    global _opened
    _opened = None


@contextmanager
def _recording(record: set[Any] | None) -> Iterator[None]:
    global _opened
    outer = _opened
    _opened = record
    try:
        yield
    finally:
        _opened = outer


@cache
def _add_audit_hook() -> None:
    """Python reports each `open` to it, whichever reader calls that. It cannot be removed again."""

    def record(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _opened is not None:
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & os.O_WRONLY:
                _opened.add(path)

    sys.addaudithook(record)


def _inputs_among(files: set[Path]) -> set[Path]:
    """Pick the files that the command has read, under any name and through any link."""
    read = set(map(_identity, list(_opened))) - {None} if files and _opened else set()
    return {file for file in files if _identity(file) in read}


def _identity(path: str | bytes | os.PathLike) -> tuple[int, int] | None:
    try:
        status = Path(os.fsdecode(path)).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path of the same name to write to. That file replaces `path` once it is on the disk, whole.

    `np.save`, `tofile` and Pillow's JPEG writer can cut a file off without an error. Encode such a file
    in memory, and give it to `write_file`.
    """
    with writing(path), tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=path.parent) as folder:
        yield (partial := Path(folder) / path.name)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)


def write_file(path: Path, content: str | bytes) -> None:
    """Replace a file whole, with text as UTF-8. A file name's bytes that are no UTF-8 become escapes."""
    with replacing(path) as partial:
        partial.write_bytes(
            content.encode(errors="backslashreplace") if isinstance(content, str) else content
        )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` if writing fails, which the system's error for a full disk does not."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise UserError(f"{path} cannot be written, and is left as it was: {reason}") from error


def lease(path: Path, on_loss: Callable[[LeaseCompromise], None] | None = None) -> SoftFileLease:
    """Make a lock that ends with its process. It needs no `flock`, which a cluster may lack."""
    return SoftFileLease(
        path, lease_duration=_LEASE_SECONDS, heartbeat_interval=_HEARTBEAT_SECONDS, on_compromise=on_loss
    )


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Give a hidden folder in an output folder, for files that may be too large for the system's own."""
    with writing(parent):
        scratch = tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=parent)
    with scratch as name:
        yield Path(name).absolute()


def remove_partial_files(folder: Path) -> None:
    """Remove what a killed process was writing. Only the holder of the folder's lock may call this."""
    for partial in folder.glob(f"{_PARTIAL}*"):
        shutil.rmtree(partial, ignore_errors=True)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def read_text(path: Path) -> str:
    """Read UTF-8, or the UTF-16 that a byte order mark announces."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: it is not Unicode text; save it as UTF-8") from None
    require("\0" not in text, f"{path} has zero bytes, so it is damaged or no plain text; save it as UTF-8")
    return text


def read_json(path: Path, schema: Any) -> Any:
    """Read a JSON file, or raise `msgspec.ValidationError` if it is no `schema`. A NaN becomes None."""
    text = read_text(path)
    try:
        return decode_json(text, schema)
    except msgspec.ValidationError:
        raise
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}); was it written to its end?") from error


def decode_json(text: str, schema: Any) -> Any:
    """Decode JSON as a `schema`, or raise a `ValueError`. A NaN becomes None."""
    try:
        return msgspec.json.decode(text, type=schema, strict=False)
    except msgspec.DecodeError:  # Python writes these, though JSON has none. Looking takes seconds.
        for constant in ("NaN", "-Infinity", "Infinity"):
            text = re.sub(constant + r"(?=\s*[,\]}])", "null", text)
        return msgspec.json.decode(text, type=schema, strict=False)
