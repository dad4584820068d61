"""Names of frames, scenes and classes, as people and spreadsheets write them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import ArrayLike

from flashbev_det.errors import UserError, require

_NUMBER = re.compile(r"(\d+(?:\.\d+)?)")


def in_natural_order(names: Iterable[str]) -> list[str]:
    """With frame9 before frame10."""

    def parts(name: str) -> list[object]:
        return [Decimal(part) if place % 2 else part for place, part in enumerate(_NUMBER.split(name))]

    return sorted(names, key=lambda name: (parts(name), name))


def plain(name: str) -> str:
    """What is left of a name in a spreadsheet, which takes 007 and 7.0 for the number 7."""
    if re.fullmatch(r"\d+([.,]\d+)?", name):
        return f"{Decimal(name.replace(',', '.')).normalize():f}"
    return " ".join(unicodedata.normalize("NFC", name).split())  # A Mac stores a name's accents apart.


class FrameNames:
    """Finds the frame that a table's cell means."""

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
    """`Car` beside `car` would silently become two classes, and likewise two scenes."""
    distinct, rows = np.unique(names, return_index=True)
    first: dict[str, str] = {}
    for row, name in sorted(zip(rows.tolist(), distinct.tolist(), strict=True)):
        bare = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(".")
        other = first.setdefault(bare, name)
        require(other == name, f"{origins[row]}: the {kind} {name} is also written {other}; spell it one way")
