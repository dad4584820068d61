"""Detections on a dataset that was imported from KITTI's layout, written as KITTI's result files."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from flashbev_det.errors import UserError
from flashbev_det.geometry.boxes import Cuboids, WorldBoxes
from flashbev_det.geometry.frames import transform
from flashbev_det.jsonfile import read_json
from flashbev_det.metrics.kitti.scoring import LEAST_IOU
from flashbev_det.outputs import writing

_USUAL_IMAGE = (1242, 375)  # Of a frame that was imported without its image.
_NEAR = 0.1  # Metres. What is nearer to the camera's plane, or behind it, is cut off a box.
_LINE = "%s -1 -1 %.4f" + " %.2f" * 4 + " %.4f" * 7 + " %.8g\n"  # Truncation and occlusion are unknown.


class Camera(msgspec.Struct):
    """What an import keeps of one frame's calibration."""

    P2: list[list[float]] | None  # None on a rig without a camera.
    rectified_from_ego: list[list[float]]
    image_size: tuple[int, int] | None = None


def read_cameras(path: Path) -> dict[str, Camera]:
    """Return each sample's camera, by its token."""
    try:
        return read_json(path, dict[str, Camera])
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


def result_text(boxes: WorldBoxes, names: Sequence[str], camera: Camera, global_from_ego: np.ndarray) -> str:
    """Return a frame's result file. It has the boxes that the camera sees, as KITTI labels only those."""
    moved = boxes.cuboids.moved(np.array(camera.rectified_from_ego) @ np.linalg.inv(global_from_ego))
    turn = np.arctan2(-moved.axes[:, 2, 0], moved.axes[:, 0, 0])
    cos, sin, zero = np.cos(turn), np.sin(turn), np.zeros(len(boxes))
    axes = np.stack([cos, sin, zero, zero, zero, zero - 1, -sin, cos, zero], 1).reshape(-1, 3, 3)
    upright = Cuboids(moved.centre, boxes.cuboids.size, axes, moved.velocity)
    rectangles = _rectangles(upright.corners(), camera)

    length, width, height = upright.size.T
    x, y, z = (moved.centre - moved.axes[:, :, 2] * height[:, None] / 2).T  # The middle of the box's floor.
    alpha = (turn - np.arctan2(x, z) + np.pi) % (2 * np.pi) - np.pi
    numbers = np.column_stack([alpha, rectangles, height, width, length, x, y, z, turn, boxes.score])
    is_seen = (rectangles[:, 2:] > rectangles[:, :2]).all(1)
    rows = zip(boxes.label[is_seen].tolist(), numbers[is_seen].tolist(), strict=True)
    return "".join(_LINE % (names[label], *row) for label, row in rows)


def write_results(folder: Path, texts: Mapping[str, str]) -> None:
    """Write a file for each frame, and remove those of an earlier run, which would be scored too."""
    with writing(folder):
        folder.mkdir(exist_ok=True)
        for earlier in folder.glob("*.txt"):
            earlier.unlink()
        for frame, text in texts.items():
            (folder / f"{frame}.txt").write_text(text, "utf-8")


def _rectangles(corners: np.ndarray, camera: Camera) -> np.ndarray:
    """Return the bounds (M, 4) of boxes' corners (M, 8, 3) in the image. An unseen box's are empty."""
    projected = transform(np.array(camera.P2), corners)
    # The lines between any two corners lie in the box, and its edges are among them.
    start, end = [projected[:, corner] for corner in np.triu_indices(8, 1)]
    crosses = (start[..., 2] < _NEAR) != (end[..., 2] < _NEAR)
    share = (_NEAR - start[..., 2]) / np.where(crosses, end[..., 2] - start[..., 2], 1)
    points = np.concatenate([projected, start + share[..., None] * (end - start)], 1)
    is_ahead = np.concatenate([projected[..., 2] >= _NEAR, crosses], 1)[..., None]
    pixels = points[..., :2] / np.where(is_ahead, points[..., 2:], 1)
    low = pixels.min(1, where=is_ahead, initial=np.inf)
    high = pixels.max(1, where=is_ahead, initial=-np.inf)
    last = np.subtract(camera.image_size or _USUAL_IMAGE, 1)
    return np.column_stack([low.clip(0, last), high.clip(0, last)])
