"""KITTI's label and result files are read and written here. A frame has one, with a line per object."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import read_json, read_text, writing
from flashbev_det.core.geometry.boxes import Cuboids, WorldBoxes, image_rectangles
from flashbev_det.core.geometry.rows import Rows

LEAST_IOU = {"Car": 0.7, "Pedestrian": 0.5, "Cyclist": 0.5}  # A match must exceed it.

DONT_CARE = "dontcare"

_NUMBERS = 14  # On a label's line. A result's line has a score besides.
_USUAL_IMAGE = (1242, 375)  # Of a frame that was imported without its image.
_LINE = "%s -1 -1 %.4f" + " %.2f" * 4 + " %.4f" * 7 + " %.8g\n"  # Truncation and occlusion are unknown.


@dataclass(frozen=True)
class KittiObjects(Rows):
    """This table has a row for each line of many frames' files, in order."""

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


def read_objects(files: Sequence[Path | None]) -> KittiObjects:
    """Read a file for each frame, where None stands for an empty one. All lines have a score, or none has."""
    origins = []
    names = []
    rows = []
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
    return KittiObjects(frames, name, numbers[:, 0], numbers[:, 1], numbers[:, 3:7], box, score)


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the words of each line that has any."""
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if words := line.split():
            yield number, words


class FrameCalibration(msgspec.Struct):
    """An import keeps this much of one frame's calibration."""

    P2: list[list[float]] | None  # None on a rig without a camera.
    rectified_from_ego: list[list[float]]
    image_size: tuple[int, int] | None = None


def read_cameras(path: Path) -> dict[str, FrameCalibration]:
    """Return each sample's camera, by its token."""
    try:
        return read_json(path, dict[str, FrameCalibration])
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is not as flashbev import wrote it: {error}") from None


def kitti_names(classes: Sequence[str], labels: np.ndarray, categories: np.ndarray) -> list[str]:
    """Name each class after its commonest category, where those that KITTI scores come first.

    Args:
        labels: (M,) each annotation's position in `classes`, or -1.
        categories: (M,) each annotation's name in its label file.
    """
    scored = {name.lower(): name for name in LEAST_IOU}
    names = []
    for label, name in enumerate(classes):
        own = [category for category, _ in Counter(categories[labels == label].tolist()).most_common()]
        best = next((scored[each.lower()] for each in own or [name] if each.lower() in scored), None)
        names.append(best or "_".join([*own, name][0].split()))
    return names


def result_text(
    boxes: WorldBoxes, names: Sequence[str], camera: FrameCalibration, global_from_ego: np.ndarray
) -> str:
    """Return a frame's result file. It has the boxes that the camera sees, as KITTI labels only those."""
    moved = boxes.cuboids.moved(np.array(camera.rectified_from_ego) @ np.linalg.inv(global_from_ego))
    turn = np.arctan2(-moved.axes[:, 2, 0], moved.axes[:, 0, 0])
    cos = np.cos(turn)
    sin = np.sin(turn)
    zero = np.zeros(len(boxes))
    axes = np.stack([cos, sin, zero, zero, zero, zero - 1, -sin, cos, zero], 1).reshape(-1, 3, 3)
    upright = Cuboids(moved.centre, boxes.cuboids.size, axes, moved.velocity)
    rectangles = image_rectangles(upright.corners(), np.array(camera.P2), camera.image_size or _USUAL_IMAGE)

    length, width, height = upright.size.T
    x, y, z = (moved.centre - moved.axes[:, :, 2] * height[:, None] / 2).T  # The middle of the box's floor.
    alpha = (turn - np.arctan2(x, z) + np.pi) % (2 * np.pi) - np.pi
    numbers = np.column_stack([alpha, rectangles, height, width, length, x, y, z, turn, boxes.score])
    is_seen = (rectangles[:, 2:] > rectangles[:, :2]).all(1)
    rows = zip(boxes.label[is_seen].tolist(), numbers[is_seen].tolist(), strict=True)
    return "".join(_LINE % (names[label], *row) for label, row in rows)


def write_results(folder: Path, texts: Mapping[str, str]) -> None:
    """Make the folder, and write a file for each frame."""
    with writing(folder):
        folder.mkdir()
        for frame, text in texts.items():
            (folder / f"{frame}.txt").write_text(text, "utf-8")
