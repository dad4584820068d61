"""A scene is drawn from above, with x up and y to the left."""

import cv2
import numpy as np
from matplotlib import colormaps

from flashbev_det.core.geometry.frames import affine
from flashbev_det.core.geometry.radar import GROUND_VELOCITY
from flashbev_det.viz.scene import ClassMap, Raster, Scene
from flashbev_det.viz.style import (
    GUIDE,
    LABEL,
    PANEL,
    RADAR,
    TEXT,
    blank,
    class_colour,
    draw_caption,
    draw_lines,
    draw_rings,
    draw_tags,
)

_BOTH = (235, 238, 242)
_ONLY_PREDICTED = (64, 190, 255)
_ONLY_LABELLED = (255, 140, 60)
_UNLABELLED = (58, 36, 36)
_UNLABELLED_TEXT = (205, 130, 130)
_RING_STEP = 10  # Metres.
_TAIL = 0.5  # Seconds: a radar point's line leads to where its radial velocity takes it in this time.


def draw_above(scene: Scene, side: int) -> list[np.ndarray]:
    """Draw a square for each of the boxes, the masks, the class maps and the heat map that the scene has."""
    scale = side / (2 * scene.radius)
    pixel_from_ego = affine(np.array([[0, -scale], [-scale, 0]]), (side - 1) / 2)

    def raster(values: Raster | None) -> np.ndarray:
        if values is None:
            return np.zeros((side, side), np.float32)
        pixel_from_cell = pixel_from_ego[:2] @ np.vstack([values.ego_from_cell, [0, 0, 1]])
        return cv2.warpAffine(
            values.values.T.astype(np.float32), pixel_from_cell, (side, side), flags=cv2.INTER_NEAREST
        )

    panels = []
    if scene.has_plan:
        panel = _with_guides(_ground(scene, side, scale), scene, scale)
        _draw_boxes(panel, scene, pixel_from_ego)
        panels.append(panel)
    for name, mask in scene.predicted_masks.items():
        predicted = raster(mask) > 0.5
        labelled = raster(scene.labelled_masks.get(name)) > 0.5
        colours = np.array([PANEL, _ONLY_PREDICTED, _ONLY_LABELLED, _BOTH], np.uint8)
        panels.append(_with_guides(colours[predicted + 2 * labelled], scene, scale))
        key = [("both", _BOTH), ("predicted", _ONLY_PREDICTED), ("labelled", _ONLY_LABELLED)]
        draw_caption(
            panels[-1], [(f"{name.capitalize()} mask", TEXT), *(key if scene.labelled_masks else [])]
        )
    for each in scene.class_maps:
        colours = _from_above(each)
        ego_from_cell = each.ego_from_voxel[:2, [0, 1, 3]]
        channels = [raster(Raster(colours[..., channel], ego_from_cell)) for channel in range(3)]
        panels.append(_with_guides(np.maximum(np.dstack(channels), PANEL).astype(np.uint8), scene, scale))
        shown = [entry for number, entry in enumerate(each.key.items()) if number in each.classes]
        draw_caption(panels[-1], [(f"{each.kind.capitalize()} {each.name}", TEXT), *shown], size=11)
    if scene.heat:
        heat = np.sqrt(raster(scene.heat))  # So that weak scores show.
        panels.append(
            _with_guides(
                np.maximum(colormaps["inferno"](heat, bytes=True)[..., :3], PANEL).astype(np.uint8),
                scene,
                scale,
            )
        )
        draw_caption(panels[-1], [("Heat map", TEXT)])
    return panels


def _from_above(voxels: ClassMap) -> np.ndarray:
    """Give the colour (X, Y, 3) of each column's highest voxel, which is the darker the lower it is."""
    colours = voxels.colours
    layers = colours.shape[2]
    top = layers - 1 - colours[:, :, ::-1, 3].argmax(2)
    highest = np.take_along_axis(colours, top[..., None, None], 2)[:, :, 0, :3]
    return highest * (0.7 + 0.3 * (top[..., None] + 1) / layers)


def _ground(scene: Scene, side: int, scale: float) -> np.ndarray:
    """Give an empty panel, tinted where objects are not labelled."""
    panel = blank(side, side)
    if scene.coverage is not None:
        metres = ((side - 1) / 2 - np.arange(side)) / scale
        places = np.stack(np.meshgrid(metres, metres, indexing="ij"), -1)
        panel[~scene.coverage.from_above(places)] = _UNLABELLED
    return panel


def _with_guides(panel: np.ndarray, scene: Scene, scale: float) -> np.ndarray:
    """Add rings every ten metres and a mark at the origin, behind whatever is brighter."""
    guides = np.zeros_like(panel)
    middle = (len(panel) - 1) / 2
    angles = np.linspace(0, 2 * np.pi, 181)
    radii = scale * np.arange(_RING_STEP, scene.radius + 1, _RING_STEP)
    draw_lines(
        guides, middle + radii[:, None, None] * np.column_stack([np.cos(angles), np.sin(angles)]), GUIDE
    )
    draw_lines(guides, middle + np.array([[(-4, 5), (0, -6), (4, 5), (0, 2), (-4, 5)]]), TEXT)
    return np.maximum(panel, guides)


def _draw_boxes(panel: np.ndarray, scene: Scene, pixel_from_ego: np.ndarray) -> None:
    def pixels(points: np.ndarray) -> np.ndarray:
        return points[..., :2] @ pixel_from_ego[:2, :2].T + pixel_from_ego[:2, 2]

    if scene.points is not None:
        dots = pixels(scene.points).round()
        x, y = dots[((dots >= 0) & (dots < len(panel))).all(1)].astype(int).T
        panel[y, x] = (92, 100, 116)
    if scene.radar is not None:
        starts = scene.radar[:, :2]
        tails = np.stack([starts, starts + _TAIL * scene.radar[:, GROUND_VELOCITY]], axis=1)
        draw_lines(panel, pixels(tails), RADAR)
        draw_rings(panel, pixels(starts), RADAR, radius=1)
    for objects in filter(None, (scene.labelled, scene.predicted)):
        plain = objects is scene.labelled and scene.predicted is not None
        for roof, label in zip(pixels(objects.cuboids.corners()[:, :4]), objects.labels, strict=True):
            nose = (roof[0] + roof[3]) / 2  # A line from the centre to it shows the heading.
            draw_lines(
                panel, np.array([[roof.mean(0), nose, *roof, nose]]), LABEL if plain else class_colour(label)
            )
    if (tagged := scene.predicted or scene.labelled) and tagged.tags:
        roofs = pixels(tagged.cuboids.corners()[:, :4])
        order = np.argsort(np.linalg.norm(tagged.cuboids.centre[:, :2], axis=1))
        draw_tags(panel, [(tagged.tags[row], roofs[row]) for row in order])
    key = [] if scene.radar is None else [("radar", RADAR)]
    key += [] if scene.coverage is None else [("not labelled", _UNLABELLED_TEXT)]
    draw_caption(panel, [("Boxes", TEXT), (f"rings every {_RING_STEP} m", (150, 156, 168)), *key])
