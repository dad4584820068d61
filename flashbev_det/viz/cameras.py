"""Camera images are drawn with a scene's boxes and points projected into them."""

from dataclasses import replace

import cv2
import numpy as np
from matplotlib import colormaps

from flashbev_det.core.geometry.frames import resizing, transform
from flashbev_det.core.geometry.lens import is_inside
from flashbev_det.viz.scene import Scene, View
from flashbev_det.viz.style import (
    BACKGROUND,
    LABEL,
    RADAR,
    TEXT,
    Colour,
    blank,
    class_colour,
    draw_caption,
    draw_lines,
    draw_rings,
    draw_tags,
)

_RING = [(0, 1), (1, 2), (2, 3), (3, 0)]
# Of `Cuboids.corners`: the roof, the floor and the posts; then a cross on the front.
_EDGES = [*_RING, *((a + 4, b + 4) for a, b in _RING), *((a, a + 4) for a in range(4))]
_CROSS = [(0, 7), (3, 4)]
_CROSS_ABOVE = 30  # Pixels across. On a smaller box it would be a blot.
_NEAR = 0.2  # Metres: where an edge is cut off before the camera.
_FAR = 60  # Metres: the end of the colours of depth.
_STEP = np.radians(1)  # Between the points of a bent edge. OpenCV draws much shorter pieces too faintly.


def draw_cameras(scene: Scene, width: int) -> np.ndarray:
    """Draw all of a scene's images side by side."""
    aspect = max(view.image.shape[0] / view.image.shape[1] for view in scene.views)
    size = _tile_size(len(scene.views), width, aspect)
    return _side_by_side([_tile(scene, scene.views[n], size) for n in _order(scene.views)], width)


def draw_depths(scene: Scene, width: int) -> np.ndarray:
    """Draw the predicted depths in the cameras' order, and in the colours of `_draw_points`."""
    assert scene.depth is not None
    count, rows, columns = scene.depth.shape
    size = _tile_size(count, width, rows / columns)
    tiles = []
    one_each = count == len(scene.views)  # A wide lens gives the model several images.
    for n in _order(scene.views) if one_each else range(count):
        tiles.append(cv2.resize(_depth_colours(scene.depth[n]), size, interpolation=cv2.INTER_NEAREST))
        name = scene.views[n].name if one_each else f"image {n + 1}"
        draw_caption(tiles[-1], [(f"Depth of {name}: red is near, blue is {_FAR} m", TEXT)], size=12)
    return _side_by_side(tiles, width)


def _order(views: list[View]) -> list[int]:
    """Order the views as a driver sees them: those ahead from left to right, then the others likewise."""
    headings = [np.arctan2(view.image_from_ego[2, 1], view.image_from_ego[2, 0]) for view in views]
    return sorted(range(len(views)), key=lambda n: (abs(headings[n]) > np.pi / 2, -np.sin(headings[n])))


def _columns(count: int) -> int:
    return min(count, 3 if count <= 9 else 6) if count != 4 else 2


def _tile_size(count: int, width: int, aspect: float) -> tuple[int, int]:
    across = width // max(_columns(count), 2)
    return across, int(across * min(aspect, 3 / 4))


def _side_by_side(tiles: list[np.ndarray], width: int) -> np.ndarray:
    columns = _columns(len(tiles))
    size = tiles[0].shape[1::-1]
    canvas = blank(width, -(-len(tiles) // columns) * size[1], BACKGROUND)
    for n, tile in enumerate(tiles):
        left = (width - columns * size[0]) // 2 + n % columns * size[0]
        top = n // columns * size[1]
        canvas[top : top + size[1], left : left + size[0]] = tile
    return canvas


def _tile(scene: Scene, view: View, size: tuple[int, int]) -> np.ndarray:
    scale = min(size[0] / view.image.shape[1], size[1] / view.image.shape[0])
    image = cv2.resize(view.image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    shrink = resizing((scale, scale))
    intrinsic = None if view.intrinsic is None else shrink @ view.intrinsic
    view = replace(view, image=image, image_from_ego=shrink @ view.image_from_ego, intrinsic=intrinsic)
    if scene.points is not None and scene.predicted is None:
        _draw_points(view, scene.points[:, :3])
    if scene.radar is not None and scene.predicted is None:
        scaled = transform(view.image_from_ego, scene.radar[:, :3])
        draw_rings(image, _pixels(view, scaled[_depth(view, scaled) > 1]), RADAR, radius=3)
    for objects in filter(None, (scene.labelled, scene.predicted)):
        plain = objects is scene.labelled and scene.predicted is not None
        outlines = []
        corners = transform(view.image_from_ego, objects.cuboids.corners())
        for row in np.argsort(-_depth(view, corners.mean(1))):
            colour = LABEL if plain else class_colour(objects.labels[row])
            outlines.append((row, _draw_box(view, corners[row], colour)))
        if objects.tags and not plain:
            draw_tags(image, [(objects.tags[row], outline) for row, outline in reversed(outlines)])
    draw_caption(image, [(view.name, TEXT)], size=12)
    tile = blank(*size, BACKGROUND)
    top = (size[1] - image.shape[0]) // 2
    left = (size[0] - image.shape[1]) // 2
    tile[top : top + image.shape[0], left : left + image.shape[1]] = image
    return tile


def _draw_box(view: View, corners: np.ndarray, colour: Colour) -> np.ndarray:
    """Draw corners (8, 3) from `image_from_ego`, and return points (K, 2) along the edges."""
    span = np.ptp(corners[:, 0] / np.maximum(corners[:, 2], _NEAR))
    ends = corners[_EDGES + _CROSS if span > _CROSS_ABOVE and colour != LABEL else _EDGES]
    if not view.lens:
        lines = _pixels(view, _cut_off(ends))
        draw_lines(view.image, lines, colour)
        return np.linspace(lines[:, 0], lines[:, 1], 32).reshape(-1, 2)
    curves = _pixels(view, _along(view, ends))
    for curve in curves:
        for run in np.ma.clump_unmasked(np.ma.masked_invalid(curve[:, 0])):
            draw_lines(view.image, curve[None, run], colour)
    return curves.reshape(-1, 2)


def _cut_off(ends: np.ndarray) -> np.ndarray:
    """Return the parts of the edges (E, 2, 3) that lie before the camera."""
    ends = ends[(ends[..., 2] > _NEAR).any(1)]
    others = ends[:, ::-1]
    depth = ends[..., 2:]
    share = np.divide(_NEAR - depth, others[..., 2:] - depth, out=np.zeros_like(depth), where=depth < _NEAR)
    return ends + share * (others - ends)


def _along(view: View, ends: np.ndarray) -> np.ndarray:
    """Return directions (E, K, 3) along the edges (E, 2, 3) in even steps of angle, also beside the lens."""
    distance = np.maximum(_depth(view, ends), 1e-9)[..., None]
    first, last = (_rays(view, ends) / distance).swapaxes(0, 1)
    angle = np.arccos((first * last).sum(1).clip(-1, 1)).clip(1e-6)[:, None, None]
    shares = np.linspace(0, 1, 2 + int(angle.max() / _STEP))[:, None]
    return np.sin(angle * np.hstack([1 - shares, shares])) @ (ends / distance)


def _draw_points(view: View, points: np.ndarray) -> None:
    """Draw points coloured by depth. With a right calibration, the colours change at objects' outlines."""
    scaled = transform(view.image_from_ego, points)
    scaled = scaled[_depth(view, scaled) > 1]
    pixels = _pixels(view, scaled).round()
    seen = is_inside(pixels, view.image.shape[1::-1])
    x, y = pixels[seen].astype(int).T
    view.image[y, x] = _depth_colours(_depth(view, scaled[seen]))


def _depth_colours(metres: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(colormaps["turbo_r"](np.sqrt(metres / _FAR), bytes=True)[..., :3])


def _pixels(view: View, scaled: np.ndarray) -> np.ndarray:
    """Turn points (..., 3) from `image_from_ego` into pixels (..., 2), with NaN outside a lens's angle."""
    if view.lens and view.intrinsic is not None:
        return view.lens.project(_rays(view, scaled), view.intrinsic)
    return scaled[..., :2] / scaled[..., 2:]


def _depth(view: View, scaled: np.ndarray) -> np.ndarray:
    """Return the depth along the axis, or the distance for a lens, which may see sideways and behind."""
    return np.linalg.norm(_rays(view, scaled), axis=-1) if view.lens else scaled[..., 2]


def _rays(view: View, scaled: np.ndarray) -> np.ndarray:
    """Turn points (..., 3) from `image_from_ego` back into the camera's frame."""
    assert view.intrinsic is not None
    return scaled @ np.linalg.inv(view.intrinsic).T
