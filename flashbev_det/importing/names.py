"""Names of frames, scenes and classes, as people and spreadsheets write them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal

import numpy as np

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
    return unicodedata.normalize("NFC", name)  # A Mac stores the accents of a file's name apart.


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
        found = self.by_plain.get(plain(cell), [])
        require(len(found) < 2, f"{origin}: the frame {cell} could be {' or '.join(found)}; write it in full")
        if found:
            return found[0]
        advice = f"a frame is a file's name without its ending, such as {min(self.names)}"
        if re.fullmatch(r"\d[.,]\d+[eE]\+?\d+", cell):
            advice = "a spreadsheet has rounded it, so format that column as text"
        raise UserError(f"{origin}: no sensor has a file of the frame {cell}; {advice}")


def check_spellings(categories: np.ndarray, origins: np.ndarray) -> None:
    """`Car` beside `car` would silently become two classes."""
    names, rows = np.unique(categories, return_index=True)
    first: dict[str, str] = {}
    for row, name in sorted(zip(rows.tolist(), names.tolist(), strict=True)):
        other = first.setdefault(name.casefold(), name)
        require(other == name, f"{origins[row]}: the class {name} is also written {other}; spell it one way")
