"""Files, frames, scenes and classes are found and ordered by their names, as people write those."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from flashbev_det.core.errors import UserError, require

IMAGES = (".jpg", ".jpeg", ".png")
SCANS = (".pcd.bin", ".pcd", ".ply", ".npy", ".bin")

_NUMBER = re.compile(r"(\d+(?:\.\d+)?)")


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sort names so that frame9 comes before frame10."""

    def parts(name: str) -> list[object]:
        return [Decimal(part) if place % 2 else part for place, part in enumerate(_NUMBER.split(name))]

    return sorted(names, key=lambda name: (parts(name), name))


def plain(name: str) -> str:
    """Give what is left of a name in a spreadsheet, which takes 007 and 7.0 for the number 7."""
    if re.fullmatch(r"\d+([.,]\d+)?", name):
        return f"{Decimal(name.replace(',', '.')).normalize():f}"
    return " ".join(unicodedata.normalize("NFC", name).split())  # A Mac stores a name's accents apart.


class FrameNames:
    """The recorded frames' names are kept here, to find the frame that a table's cell means."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)
        self.by_plain: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self.names):
            self.by_plain[plain(name)].append(name)

    def find(self, cell: str, origin: str) -> str:
        if cell in self.names:
            return cell
        readings = {plain(cell)}
        if re.fullmatch(r"[1-9]\d{0,2}([., ]\d{3})+", cell):  # Its marks may part thousands.
            readings.add(re.sub("[., ]", "", cell))
        found = sorted(name for reading in readings for name in self.by_plain.get(reading, ()))
        require(len(found) < 2, f"{origin}: the frame {cell} could be {' or '.join(found)}; write it in full")
        if found:
            return found[0]
        advice = f"a frame is a file's name without its ending, such as {min(self.names)}"
        if re.fullmatch(r"\d[.,]\d+[eE]\+?\d+", cell):
            advice = "a spreadsheet has rounded it, so format that column as text"
        raise UserError(f"{origin}: no sensor has a file of the frame {cell}; {advice}")


def check_spellings(kind: str, names: ArrayLike, origins: Sequence[str] | np.ndarray) -> None:
    """Refuse two spellings of one name, since `Car` beside `car` would become two classes or scenes."""
    distinct, rows = np.unique(names, return_index=True)
    first: dict[str, str] = {}
    for row, name in sorted(zip(rows.tolist(), distinct.tolist(), strict=True)):
        bare = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(".")
        other = first.setdefault(bare, name)
        require(other == name, f"{origins[row]}: the {kind} {name} is also written {other}; spell it one way")


def entry_of(folder: Path, *names: str) -> Path | None:
    """Find the entry that has one of these names in any case, since Windows and macOS tell none apart."""
    wanted = [name.lower() for name in names]
    found = sorted(path for path in folder.glob("*") if path.name.lower() in wanted)
    require(len(found) < 2, f"{folder} has {' and '.join(path.name for path in found)}; keep one")
    return found[0] if found else None


def files_by_frame(folder: Path, endings: tuple[str, ...]) -> dict[str, Path]:
    """List a sensor's files, if its folder exists. Hidden ones, such as a Mac's `._1.jpg`, are skipped."""
    found: dict[str, Path] = {}
    for name in sorted(os.listdir(folder)) if folder.is_dir() else ():  # noqa: PTH208
        ending = next((each for each in endings if name.lower().endswith(each)), None)
        if ending and not name.startswith("."):
            frame = name[: -len(ending)]
            path = folder / name
            require(frame not in found, f"{found.get(frame)} and {name} are of the same frame; keep one")
            require(
                not re.search(r"[\\\ud800-\udfff]", name),
                f"{path} has a backslash in its name, or bytes that are no UTF-8: rename it",
            )
            found[frame] = path
    return found
