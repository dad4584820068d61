"""KITTI's label and result files, of which each frame has one, with a line for each object."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashbev_det.errors import UserError, require
from flashbev_det.geometry.rows import Rows

DONT_CARE = "dontcare"

_NUMBERS = 14  # On a label's line. A result's line has a score besides.


@dataclass(frozen=True)
class Objects(Rows):
    """The lines of many frames' files, in order."""

    frame: np.ndarray  # (M,) positions in the list of files
    name: np.ndarray  # (M,) the class in lower case, since KITTI's scorer ignores the case
    truncation: np.ndarray  # (M,)
    occlusion: np.ndarray  # (M,)
    rectangle: np.ndarray  # (M, 4): left, top, right and bottom, in pixels
    box: np.ndarray  # (M, 7): centre, length, width, height and yaw, with x ahead, y left and z up
    score: np.ndarray  # (M,); NaN on a line without one


def frame_files(folder: Path, key: str) -> dict[str, Path]:
    """Return each frame's file in `folder`, or in its `data`, where KITTI's own scorer wants results."""
    require(folder.is_dir(), f"{key}: {folder} is not a folder, with a text file for each frame")
    files = _text_files(folder / "data") or _text_files(folder)
    if not files:
        inner = next((f"; try {each}" for each in sorted(folder.iterdir()) if _text_files(each)), "")
        raise UserError(f"{key}: {folder} has no file such as 000001.txt{inner}")
    return files


def _text_files(folder: Path) -> dict[str, Path]:
    files = sorted(folder.iterdir(), key=str) if folder.is_dir() else []
    return {file.stem: file for file in files if file.suffix.lower() == ".txt" and file.name[0] != "."}


def read_frame_list(path: Path) -> list[str]:
    """Return the frames that a file such as `ImageSets/val.txt` names, each once."""
    require(path.is_file(), f"frames: {path} is not a file")
    frames = list(dict.fromkeys(words[0] for _, words in _lines(path)))
    require(frames, f"frames: {path} names no frame")
    return frames


def read_objects(files: Sequence[Path | None]) -> Objects:
    """Read a file for each frame, where None stands for an empty one. All lines have a score, or none has."""
    origins, names, rows = [], [], []
    for frame, path in enumerate(files):
        for line, words in _lines(path) if path else ():
            origins.append((frame, line))
            names.append(words[0].lower())
            rows.append(words[1:])

    def refuse(row: int, fault: str) -> UserError:
        frame, line = origins[row]
        return UserError(f"{files[frame]}, line {line}: {fault}")

    numbers = np.full((len(rows), _NUMBERS + 1), np.nan)
    counts = np.array([len(words) for words in rows], int)
    for row in np.flatnonzero((counts < _NUMBERS) | (counts > _NUMBERS + 1))[:1]:
        raise refuse(
            row,
            f"a line is a class without spaces, {_NUMBERS} numbers and a result's score, with spaces between "
            f"them, but {counts[row]} values follow {names[row]!r}",
        )
    for row, words in enumerate(rows):
        try:
            numbers[row, : len(words)] = words
        except ValueError as error:
            raise refuse(row, str(error)) from None
    for row in np.flatnonzero(np.isfinite(numbers).sum(1) < counts)[:1]:
        raise refuse(row, "its numbers must be finite")
    name = np.array(names, str)
    has_score = counts > _NUMBERS
    if has_score.any():
        for row in np.flatnonzero(~has_score & (name != DONT_CARE))[:1]:
            raise refuse(row, "it has no score, or lacks another number, while other lines have all 15")

    height, width, length, x, y, z, turn, score = numbers[:, 7:].T
    box = np.column_stack([z, -x, height / 2 - y, length, width, height, -turn - np.pi / 2])
    frames = np.array([frame for frame, _ in origins], int)
    return Objects(frames, name, numbers[:, 0], numbers[:, 1], numbers[:, 3:7], box, score)


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the words of each line that has any."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    for number, line in enumerate(text.splitlines(), 1):
        if words := line.split():
            yield number, words
