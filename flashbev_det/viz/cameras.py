"""Camera images with boxes in three dimensions."""

import cv2
import numpy as np
from matplotlib import colormaps

from flashbev_det.geometry.boxes import Cuboids
from flashbev_det.geometry.frames import resizing, transform
from flashbev_det.viz.scene import Scene, View
from flashbev_det.viz.style import (
    BACKGROUND,
    LABEL,
    TEXT,
    Colour,
    blank,
    class_colour,
    draw_caption,
    draw_lines,
)

_RING = [(0, 1), (1, 2), (2, 3), (3, 0)]
# Of `Cuboids.corners`: the roof, the floor and the posts; then a cross on the front.
_EDGES = [*_RING, *((a + 4, b + 4) for a, b in _RING), *((a, a + 4) for a in range(4))]
_CROSS, _CROSS_ABOVE = [(0, 7), (3, 4)], 30  # Pixels across. On a smaller box it would be a blot.
_NEAR = 0.2  # Metres: where an edge is cut off before the camera.


def draw_cameras(scene: Scene, width: int) -> np.ndarray:
    """As a driver sees them: those that look ahead from left to right, then the others likewise."""
    headings = [np.arctan2(view.image_from_ego[2, 1], view.image_from_ego[2, 0]) for view in scene.views]
    order = sorted(range(len(headings)), key=lambda n: (abs(headings[n]) > np.pi / 2, -np.sin(headings[n])))
    columns = min(len(order), 3 if len(order) <= 9 else 6) if len(order) != 4 else 2
    size = width // max(columns, 2), width // max(columns, 2) * 9 // 16
    tiles = [_tile(scene, scene.views[n], size) for n in order]
    canvas = blank(width, -(-len(tiles) // columns) * size[1], BACKGROUND)
    for n, tile in enumerate(tiles):
        left, top = (width - columns * size[0]) // 2 + n % columns * size[0], n // columns * size[1]
        canvas[top : top + size[1], left : left + size[0]] = tile
    return canvas


def _tile(scene: Scene, view: View, size: tuple[int, int]) -> np.ndarray:
    scale = min(size[0] / view.image.shape[1], size[1] / view.image.shape[0])
    image = cv2.resize(view.image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    projection = resizing((scale, scale)) @ view.image_from_ego
    if scene.points is not None and scene.predicted is None:
        _draw_points(image, projection, scene.points[:, :3])
    for objects in filter(None, (scene.labelled, scene.predicted)):
        plain = objects is scene.labelled and scene.predicted is not None
        for row in np.argsort(-transform(projection, objects.cuboids.centre)[:, 2]):
            _draw_box(
                image,
                projection,
                objects.cuboids[row : row + 1],
                LABEL if plain else class_colour(objects.labels[row]),
            )
    draw_caption(image, [(view.name, TEXT)], size=12)
    tile = blank(*size, BACKGROUND)
    top, left = (size[1] - image.shape[0]) // 2, (size[0] - image.shape[1]) // 2
    tile[top : top + image.shape[0], left : left + image.shape[1]] = image
    return tile


def _draw_box(image: np.ndarray, projection: np.ndarray, box: Cuboids, colour: Colour) -> None:
    corners = transform(projection, box.corners()[0])
    span = np.ptp(corners[:, 0] / np.maximum(corners[:, 2], _NEAR))
    ends = corners[_EDGES + _CROSS if span > _CROSS_ABOVE and colour != LABEL else _EDGES]
    ends = ends[(ends[..., 2] > _NEAR).any(1)]
    others, depth = ends[:, ::-1], ends[..., 2:]
    share = np.divide(_NEAR - depth, others[..., 2:] - depth, out=np.zeros_like(depth), where=depth < _NEAR)
    ends = ends + share * (others - ends)
    draw_lines(image, ends[..., :2] / ends[..., 2:], colour)


def _draw_points(image: np.ndarray, projection: np.ndarray, points: np.ndarray) -> None:
    """Coloured by depth. With a right calibration, the colours change at the outlines of things."""
    scaled = transform(projection, points)
    scaled = scaled[scaled[:, 2] > 1]
    pixels = (scaled[:, :2] / scaled[:, 2:]).round()
    seen = ((pixels >= 0) & (pixels < image.shape[1::-1])).all(1)
    x, y = pixels[seen].astype(int).T
    image[y, x] = colormaps["turbo_r"](np.sqrt(scaled[seen, 2] / 60), bytes=True)[:, :3]
