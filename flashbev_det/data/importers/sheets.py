"""`frames.csv` and `boxes.csv` are read as spreadsheets save them. A fault is named by its file and line."""

import csv
import io
import logging
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import read_text
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import affine, rotation_matrices
from flashbev_det.data.importers.names import FrameNames, check_spellings, entry_of
from flashbev_det.data.importers.recordings import LabelledBoxes, RecordedFrame
from flashbev_det.data.sensors.plausibility import Implausible, check_rotations

log = logging.getLogger(__name__)

ONLY_SCENE = "recording"  # The name of the scene, if the source has none.
UNIX_TIME = (1e9, 3e9)  # From 2001 to 2065.

_DELIMITERS = ",;\t|"
_UNREAD_TABLES = ("xlsx", "xls", "ods", "numbers", "csv.txt", "csv.csv")
_TITLE_ROWS = 20  # The header is among so many first rows.
_OUR_UNITS = re.compile(r"\s*[(\[](m|rad|m/s)[)\]]$")
_TIME_UNIT = re.compile(r"^timestamp[\s_]*[(\[]?([mun]?s)[)\]]?$")
_NO_VALUE = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
# A number that would be another one if its only mark parted thousands.
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")

_SIZE = ("length", "width", "height")
_BOX = ("x", "y", "z", *_SIZE, "yaw")
_VELOCITY = ("vx", "vy")
_MAX_YAW = 3 * np.pi  # A full turn, and the quarter or half that a change of convention adds.

_POSITION = ("x", "y", "z")
_ROTATION = ("qw", "qx", "qy", "qz")
_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")
_STATED_TIMES = ("timestamp_s", "timestamp_ms", "timestamp_us", "timestamp_ns")  # In the order of `_UNITS`.
_FRAME_NUMBERS = ("timestamp", *_STATED_TIMES, *_POSITION, *_ROTATION)
_SHORTEST_INTERVAL = 0.009  # Seconds. From here to a thousand times as much, only one unit fits.
_VIDEO_INTERVAL = 0.032  # Seconds. Frames that seem closer may as well be a thousand times as far apart.
_SPLITS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


@dataclass(frozen=True)
class Sheet:
    """A sheet holds the known columns of one table, as text."""

    path: Path
    lines: list[int]  # Of each row, counted from 1.
    columns: dict[str, list[str]]  # The cells, with one plain space between their words.
    numeric: Sequence[str]  # The columns that may hold numbers.

    def origin(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def check(self, holds: np.ndarray, column: str, rule: str) -> None:
        """Refuse the first row for which `holds` is false."""
        if not holds.all():
            row = int(holds.argmin())
            raise UserError(
                f"{self.origin(row)}: {column} is {self.columns[column][row] or 'empty'}, but {rule}"
            )

    def has_all(self, *columns: str) -> bool:
        """Tell whether these optional columns, which belong together, are there and hold anything."""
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
        """Parse a column. Where a number is not `needed`, a cell without a value is NaN."""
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
        """Each column has its own mark, since a spreadsheet leaves the points in one that is text."""
        return {column: _decimal_mark(self.columns.get(column, [])) for column in self.numeric}


def find_table(folder: Path, name: str) -> Path | None:
    """Find a table. One in a format that is not read must not pass for none."""
    path = entry_of(folder, f"{name}.csv", f"{name}.tsv")
    if not path and (other := entry_of(folder, *(f"{name}.{ending}" for ending in _UNREAD_TABLES))):
        raise UserError(f"{other} cannot be read: save it as {name}.csv")
    return path


def is_blank(cell: str) -> bool:
    return cell.lower() in _NO_VALUE


def read_sheet(path: Path, needed: Sequence[str], optional: Sequence[str], numeric: Sequence[str]) -> Sheet:
    """Read columns in any order and case. Titles above the header, and empty rows, are skipped."""
    text = unicodedata.normalize("NFC", read_text(path))  # A Mac stores a name's accents apart.
    known = {*needed, *optional}
    delimiter, start, written = _header(path, text, known)
    header = _with_usual_names(written, known)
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

    lines = []
    rows = []
    width = max(place for place, name in enumerate(header, 1) if name)
    for line, cells in _rows(path, text, delimiter):
        # Files that were joined repeat their header.
        if line > start and any(cells) and not (_name(cells[0]) == written[0] and _names(cells) == written):
            require(
                len(cells) >= width and not any(cells[len(header) :]),
                f"{path}, line {line}: it has {len(cells)} values, but the header has {len(header)}",
            )
            lines.append(line)
            rows.append(cells)
    columns = {name: [row[place] for row in rows] for place, name in enumerate(header) if name in known}
    return Sheet(path, lines, columns, numeric)


def _header(path: Path, text: str, known: set[str]) -> tuple[str, int, list[str]]:
    """Find the row that has the most `known` names, and give its delimiter, its line and its names."""
    candidates = [
        (delimiter, line, _names(cells))
        for delimiter in _DELIMITERS
        for line, cells in islice(_rows(path, text[: 2**16], delimiter, strict=False), _TITLE_ROWS)
    ]
    best = max(candidates, key=lambda each: len(known & set(each[2])), default=None)
    if best is None or not known & set(best[2]):
        raise UserError(f"{path}, line 1: it needs a header that names its columns, parted by commas")
    return best


def _with_usual_names(header: list[str], known: set[str]) -> list[str]:
    """Take a column such as track_id or timestamps for the `known` one, if no other may be that."""
    header = list(header)
    for name in known - set(header):
        alike = [each for each in header if re.fullmatch(f"{name}(s|[ _]?(id|name))", each)]
        if len(alike) == 1:
            header[header.index(alike[0])] = name
    return header


def _rows(path: Path, text: str, delimiter: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Give each row with the line on which it starts."""
    line = 1
    lines = io.StringIO(text, newline="")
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
    """Give a column's plain name, without its unit, and without the # that NumPy puts before a header."""
    name = _OUR_UNITS.sub("", cell.lower().lstrip("#\ufeff "))
    return _TIME_UNIT.sub(r"timestamp_\1", name)


def _decimal_mark(cells: list[str]) -> str | None:
    """Find the decimal mark of the first number that leaves no doubt."""
    for cell in cells:
        marks = re.findall("[.,]", cell)
        if marks and marks.count(marks[-1]) == 1 and not _AMBIGUOUS.fullmatch(cell):
            return marks[-1]
    return None


def _number(cell: str, mark: str) -> float:
    """Parse a cell with this decimal `mark`. It is NaN if it is no number, or an ambiguous one."""
    if mark == "." and "_" not in cell:
        try:
            return float(cell)
        except ValueError:
            pass
    cell = cell.replace("\N{MINUS SIGN}", "-")
    other = "," if mark == "." else "."
    if other in cell and _AMBIGUOUS.fullmatch(cell):
        return math.nan
    whole = rf"\d*|\d{{1,3}}([{other}'\u2019\s]\d{{3}})+"
    if not re.fullmatch(rf"[+-]?(?=[{mark}]?\d)({whole})([{mark}]\d*)?([eE][+-]?\d+)?", cell):
        return math.nan
    return float(re.sub(rf"[{other}'\u2019\s]", "", cell).replace(mark, "."))


def read_boxes(path: Path, names: FrameNames) -> LabelledBoxes:
    """Read `boxes.csv`."""
    sheet = read_sheet(path, ["frame", "class", *_BOX], [*_VELOCITY, "track"], [*_BOX, *_VELOCITY])
    numbers = {column: sheet.numbers(column) for column in _BOX}
    for column in _SIZE:
        sheet.check(numbers[column] > 0, column, "it must be positive")
    sheet.check(np.abs(numbers["yaw"]) <= _MAX_YAW, "yaw", "it must be in radians, not degrees")

    velocity = np.full((len(sheet.lines), 2), np.nan)
    if sheet.has_all(*_VELOCITY):
        velocity = np.column_stack([sheet.numbers(column, needed=False) for column in _VELOCITY])
        for column, known in zip(_VELOCITY, np.isfinite(velocity).T, strict=True):
            sheet.check(known | np.isnan(velocity).all(1), column, "a velocity needs both vx and vy")

    origins = [sheet.origin(row) for row in range(len(sheet.lines))]
    frames = list(map(names.find, sheet.texts("frame"), origins))
    # Trackers write -1 for a box that belongs to no track.
    cells = [cell.removesuffix(".0") for cell in sheet.texts("track", needed=False)]
    tracks = ["" if is_blank(cell) or cell == "-1" else cell for cell in cells]
    return LabelledBoxes(
        frame=np.array(frames, str),
        origin=np.array(origins, object),
        category=np.array(sheet.texts("class"), str),
        cuboids=Cuboids.from_flat(np.column_stack([*numbers.values(), velocity])),
        track=np.array(tracks, str),
        visibility=np.full(len(frames), ""),
    )


def read_frames(path: Path, names: FrameNames) -> list[RecordedFrame]:
    """Read `frames.csv`. The frames are in the order of the file, and have no captures yet."""
    sheet = read_sheet(path, ["frame"], ["scene", "split", *_FRAME_NUMBERS], _FRAME_NUMBERS)
    require(sheet.lines, f"{path} lists no frames")
    splits = [_SPLITS.get(name.lower(), name.lower()) for name in sheet.texts("split", needed=False)]
    if sheet.has_all("scene"):
        scenes = sheet.texts("scene")
    else:
        scenes = [f"{ONLY_SCENE}-{split}" if split else ONLY_SCENE for split in splits]

    frames: list[RecordedFrame] = []
    first_rows: dict[str, int] = {}
    for row, cell in enumerate(sheet.texts("frame")):
        name = names.find(cell, sheet.origin(row))
        first = first_rows.setdefault(name, row)
        require(first == row, f"{sheet.origin(row)}: the frame {name} is also on line {sheet.lines[first]}")
        frames.append(RecordedFrame(name, sheet.origin(row), {}, scenes[row], splits[row]))
    check_spellings("scene", scenes, [frame.origin for frame in frames])
    if timed := [column for column in ("timestamp", *_STATED_TIMES) if sheet.has_all(column)]:
        require(len(timed) == 1, f"{path} has {' and '.join(timed)}; keep one")
        for frame, time in zip(frames, _microseconds(sheet, timed[0], scenes), strict=True):
            frame.microseconds = time
    if sheet.has_all(*_POSITION, *_ROTATION):
        for frame, pose in zip(frames, _poses(sheet), strict=True):
            frame.global_from_ego = pose
    return frames


def _poses(sheet: Sheet) -> np.ndarray:
    position, rotation = (np.column_stack(list(map(sheet.numbers, each))) for each in (_POSITION, _ROTATION))
    try:
        check_rotations(rotation)
    except Implausible as error:
        raise UserError(f"{sheet.origin(error.row)}: {error}") from None
    return affine(rotation_matrices(rotation), position)


def _microseconds(sheet: Sheet, column: str, scenes: list[str]) -> list[int]:
    times = sheet.numbers(column)
    order = np.lexsort((times, np.array(scenes))).tolist()
    successive = [(before, row) for before, row in pairwise(order) if scenes[before] == scenes[row]]
    if column in _STATED_TIMES:
        power = _STATED_TIMES.index(column)
    else:
        power = time_unit(sheet.path, times, [times[row] - times[before] for before, row in successive])
    microseconds = (times * 1000.0 ** (2 - power)).round()
    sheet.check(np.abs(microseconds) < 2**53, column, f"the others are in {_UNITS[power]}")
    for before, row in successive:
        require(
            microseconds[before] < microseconds[row],
            f"{sheet.origin(row)}: its timestamp is also that of line {sheet.lines[before]}, in one scene. "
            "Has a spreadsheet rounded them?",
        )
    log.info("The timestamps of %s are taken as %s.", sheet.path.name, _UNITS[power])
    return microseconds.astype(int).tolist()


def time_unit(path: Path, times: np.ndarray, intervals: list[float]) -> int:
    """Find the position in `_UNITS` at which these are Unix times, or else frames at a camera's rate."""
    usual = np.median(intervals) if intervals else 0
    for power in range(len(_UNITS)):
        # Microseconds since power-on can look like Unix time in seconds, but for their long intervals.
        if UNIX_TIME[0] <= np.median(times) / 1000**power < UNIX_TIME[1] and usual / 1000**power < 3600:
            return power
    power = math.floor(math.log(usual / _SHORTEST_INTERVAL, 1000)) if usual > 0 else 0
    power = min(max(power, 0), len(_UNITS) - 1)
    seconds = usual / 1000**power
    in_whole_minutes = power == 1 and usual % 60 == 0
    require(
        not power or not (seconds < _VIDEO_INTERVAL or in_whole_minutes),
        f"{path}: frames are {usual:g} apart, which may be {_UNITS[power - 1]} or {_UNITS[power]}; "
        f"in frames.csv, call the column {_STATED_TIMES[power - 1]} or {_STATED_TIMES[power]}",
    )
    return power
