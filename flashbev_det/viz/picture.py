"""A whole scene is laid out as one picture."""

import numpy as np
from PIL import Image

from flashbev_det.viz.above import draw_above
from flashbev_det.viz.cameras import draw_cameras, draw_depths
from flashbev_det.viz.scene import Scene
from flashbev_det.viz.style import BACKGROUND, LABEL, TEXT, blank, class_colour, draw_caption

_WIDTH = 1440
_GAP = 4


def draw_scene(scene: Scene) -> Image.Image:
    """Draw a title, the cameras and their depths, the views from above, and a key to the colours."""
    title = blank(_WIDTH, 28, BACKGROUND)
    key = blank(_WIDTH, 24 * (1 + len(scene.classes) // 11), BACKGROUND)
    draw_caption(title, [(scene.title, TEXT)], size=15)
    compared = [("labels are white", LABEL)] if scene.predicted and scene.labelled else []
    if scene.predicted or scene.labelled:
        draw_caption(key, [*((name, class_colour(n)) for n, name in enumerate(scene.classes)), *compared])

    count = scene.has_plan + len(scene.predicted_masks) + len(scene.class_maps) + bool(scene.heat)
    columns = min(max(count, 1), 4)
    side = _WIDTH // max(columns, 2)
    above = blank(_WIDTH, -(-count // columns) * side + _GAP, BACKGROUND)
    for number, panel in enumerate(draw_above(scene, side - _GAP)):
        top = _GAP + number // columns * side
        left = (_WIDTH - columns * side + _GAP) // 2 + number % columns * side
        above[top : top + len(panel), left : left + len(panel)] = panel
    cameras = [draw_cameras(scene, _WIDTH)] if scene.views else []
    depths = [draw_depths(scene, _WIDTH)] if scene.views and scene.depth is not None else []
    return Image.fromarray(np.concatenate([title, *cameras, *depths, above, key]))
