"""CSV tables as spreadsheets save them. Every fault is reported with its file and line."""

import csv
import io
import json
import logging
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from flashbev_det.errors import UserError, require

log = logging.getLogger(__name__)

_DELIMITERS, _TITLE_ROWS = ",;\t|", 20
_OUR_UNITS = re.compile(r"\s*[(\[](m|rad|m/s)[)\]]$")
_TIME_UNIT = re.compile(r"^timestamp[\s_]*[(\[]?([mun]?s)[)\]]?$")
_NO_VALUE = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
# A number that would be another one if its only mark parted thousands.
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Sheet:
    path: Path
    lines: list[int]  # Of each row, counted from 1.
    columns: dict[str, list[str]]  # The cells, with one plain space between their words.
    numeric: Sequence[str]  # The columns that may hold numbers.

    def origin(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def check(self, holds: np.ndarray, column: str, rule: str) -> None:
        """Names the first row for which `holds` is false."""
        if not holds.all():
            row = int(holds.argmin())
            raise UserError(
                f"{self.origin(row)}: {column} is {self.columns[column][row] or 'empty'}, but {rule}"
            )

    def has_all(self, *columns: str) -> bool:
        """Whether these optional columns, which belong together, are there and hold anything."""
        used = [name for name in columns if any(self.columns.get(name, ()))]
        missing = [name for name in columns if name not in used]
        require(
            not (used and missing), f"{self.path} has {', '.join(used)}, so it needs {', '.join(missing)}"
        )
        return bool(used)

    def texts(self, column: str, *, needed: bool = True) -> list[str]:
        cells = self.columns.get(column, [""] * len(self.lines))
        if needed:
            self.check(np.array(list(map(bool, cells)), bool), column, "every row needs one")
        return cells

    def numbers(self, column: str, *, needed: bool = True) -> np.ndarray:
        """Where a number is not `needed`, a cell without a value is NaN."""
        cells = self.columns[column]
        mark = self._decimal_marks[column] or next(filter(None, self._decimal_marks.values()), ".")
        values = np.array([_number(cell, mark) for cell in cells], float)
        fine = np.isfinite(values)
        if not needed:
            fine |= np.array([is_blank(cell) for cell in cells], bool)
        if not fine.all() and _AMBIGUOUS.fullmatch(cells[fine.argmin()]):
            self.check(fine, column, "that may be thousands or a fraction: use a decimal point and no commas")
        self.check(fine, column, "it must be a number, without a unit")
        return values

    @cached_property
    def _decimal_marks(self) -> dict[str, str | None]:
        """By column, since a spreadsheet leaves the points in a column that is formatted as text."""
        return {column: _decimal_mark(self.columns.get(column, [])) for column in self.numeric}


def is_blank(cell: str) -> bool:
    return cell.lower() in _NO_VALUE


def read_sheet(path: Path, needed: Sequence[str], optional: Sequence[str], numeric: Sequence[str]) -> Sheet:
    """Columns may be in any order and case. Titles above the header, and empty rows, are skipped."""
    text, known = read_text(path), {*needed, *optional}
    delimiter, start, header = _header(path, text, known)
    missing = [name for name in needed if name not in header]
    require(
        not missing,
        f"{path}, line {start}: the header has no column {', '.join(missing)}; it needs {', '.join(needed)}",
    )
    for name in known:
        require(header.count(name) < 2, f"{path}, line {start}: the column {name} stands twice")
    if unused := [name for name in header if name and name not in known]:
        log.warning(
            "%s: %s is not used. Optional columns are %s.", path, ", ".join(unused), ", ".join(optional)
        )

    lines, rows, width = [], [], max(place for place, name in enumerate(header, 1) if name)
    for line, cells in _rows(path, text, delimiter):
        # Files that were joined repeat their header.
        if line > start and any(cells) and not (_name(cells[0]) == header[0] and _names(cells) == header):
            require(
                len(cells) >= width and not any(cells[len(header) :]),
                f"{path}, line {line}: it has {len(cells)} values, but the header has {len(header)}",
            )
            lines.append(line)
            rows.append(cells)
    columns = {name: [row[place] for row in rows] for place, name in enumerate(header) if name in known}
    return Sheet(path, lines, columns, numeric)


def read_text(path: Path) -> str:
    content = path.read_bytes()
    try:
        return unicodedata.normalize("NFC", content.decode(json.detect_encoding(content)).replace("\0", ""))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: it is not Unicode text; save it as UTF-8") from None


def _header(path: Path, text: str, known: set[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the line and the names of the row that has the most `known` names."""
    candidates = [
        (delimiter, line, _names(cells))
        for delimiter in _DELIMITERS
        for line, cells in islice(_rows(path, text[: 2**16], delimiter, strict=False), _TITLE_ROWS)
    ]
    best = max(candidates, key=lambda each: len(known & set(each[2])), default=None)
    if best is None or not known & set(best[2]):
        raise UserError(f"{path}, line 1: it needs a header that names its columns, parted by commas")
    return best


def _rows(path: Path, text: str, delimiter: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it starts."""
    line, lines = 1, io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            yield line, [" ".join(cell.split()) for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: it is not valid CSV ({error}); is a quote left open?"
        ) from None


def _names(cells: list[str]) -> list[str]:
    return list(map(_name, cells))


def _name(cell: str) -> str:
    """NumPy puts a # before a header."""
    name = _OUR_UNITS.sub("", cell.lower().lstrip("#\ufeff "))
    return _TIME_UNIT.sub(r"timestamp_\1", name)


def _decimal_mark(cells: list[str]) -> str | None:
    """That of the first number which leaves no doubt."""
    for cell in cells:
        marks = re.findall("[.,]", cell)
        if marks and marks.count(marks[-1]) == 1 and not _AMBIGUOUS.fullmatch(cell):
            return marks[-1]
    return None


def _number(cell: str, mark: str) -> float:
    """NaN if it is none, or if it is ambiguous."""
    if mark == "." and "_" not in cell:
        try:
            return float(cell)
        except ValueError:
            pass
    cell, other = cell.replace("\N{MINUS SIGN}", "-"), "," if mark == "." else "."
    if other in cell and _AMBIGUOUS.fullmatch(cell):
        return math.nan
    whole = rf"\d*|\d{{1,3}}([{other}'\u2019\s]\d{{3}})+"
    if not re.fullmatch(rf"[+-]?(?=[{mark}]?\d)({whole})([{mark}]\d*)?([eE][+-]?\d+)?", cell):
        return math.nan
    return float(re.sub(rf"[{other}'\u2019\s]", "", cell).replace(mark, "."))
