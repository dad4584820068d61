"""Tags that say which object a box is, so that the eye can follow it through a film."""

import colorsys
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

from flashbev_det.geometry.lens import is_inside
from flashbev_det.viz.scene import Tag
from flashbev_det.viz.style import BACKGROUND, TEXT, Colour, font

_SIZE, _HEIGHT = 10, 12  # Pixels of the letters and of a tag.
_GOLDEN = (5**0.5 - 1) / 2  # Steps of this share of the hue circle keep successive identities far apart.


def tag_colour(tag: Tag) -> Colour:
    if isinstance(tag, str):
        return TEXT
    red, green, blue = colorsys.hsv_to_rgb(tag * _GOLDEN % 1, 0.6, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_tags(image: np.ndarray, outlines: Iterable[tuple[Tag | None, np.ndarray]]) -> None:
    """Takes each box's tag and points (K, 2) of its outline, nearest box first.

    A tag goes above the visible part of its box, or else below or beside it. It never covers an earlier
    tag, so in a crowd the farthest boxes go without.
    """
    canvas, size = Image.fromarray(image), np.array(image.shape[1::-1])
    pen, taken = ImageDraw.Draw(canvas), np.zeros(image.shape[:2], bool)
    for tag, outline in outlines:
        visible = outline[is_inside(outline, canvas.size)]
        if tag is None or not len(visible):
            continue
        low, high, width = visible.min(0), visible.max(0), round(font(_SIZE).getlength(str(tag))) + 4
        left, top = (low + high - (width, _HEIGHT)) / 2
        places = [
            (left, low[1] - _HEIGHT - 1),
            (left, high[1] + 2),
            (high[0] + 2, top),
            (low[0] - width - 1, top),
        ]
        for x, y in np.clip(places, 0, (size - (width, _HEIGHT)).clip(0)).round().astype(int).tolist():
            if not (area := taken[y : y + _HEIGHT, x : x + width]).any():
                area[:] = True
                pen.rectangle((x, y, x + width - 1, y + _HEIGHT - 1), fill=tag_colour(tag))
                pen.text((x + 2, y + _HEIGHT // 2), str(tag), BACKGROUND, font(_SIZE), anchor="lm")
                break
    image[:] = canvas
