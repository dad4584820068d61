"""Pictures share these colours, lines, text and tags."""

import colorsys
from collections.abc import Iterable
from functools import cache

import cv2
import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from flashbev_det.core.geometry.lens import is_inside
from flashbev_det.viz.scene import Tag

Colour = tuple[int, int, int]

BACKGROUND, PANEL, GUIDE, TEXT = (16, 18, 22), (27, 30, 37), (62, 68, 80), (228, 231, 236)
LABEL = (255, 255, 255)  # Of a label, when predictions have the classes' colours.
RADAR = (255, 60, 160)
_CLASSES = (
    (64, 190, 255),
    (255, 170, 40),
    (205, 125, 70),
    (255, 235, 70),
    (175, 130, 255),
    (60, 225, 200),
    (255, 110, 220),
    (190, 240, 90),
    (70, 230, 100),
    (255, 85, 75),
)
_FRACTION = 4  # Bits below a pixel, in the coordinates that OpenCV draws at.


def class_colour(label: int) -> Colour:
    return _CLASSES[label % len(_CLASSES)]


def blank(width: int, height: int, colour: Colour = PANEL) -> np.ndarray:
    return np.full((height, width, 3), colour, np.uint8)


def draw_lines(image: np.ndarray, paths: np.ndarray, colour: Colour, width: int = 1) -> None:
    """Paths (K, points, 2) in pixels."""
    fixed = (np.clip(paths, -1e6, 1e6) * 2**_FRACTION).round().astype(np.int32)
    cv2.polylines(image, list(fixed), False, colour, width, cv2.LINE_AA, _FRACTION)


def draw_rings(image: np.ndarray, centres: np.ndarray, colour: Colour, radius: int) -> None:
    """Around the pixels (P, 2). Those that are NaN or off the image are left out."""
    for x, y in (
        centres[((centres >= 0) & (centres < image.shape[1::-1])).all(1)].round().astype(int).tolist()
    ):
        cv2.circle(image, (x, y), radius, colour, 1, cv2.LINE_AA)


def draw_caption(
    image: np.ndarray, parts: list[tuple[str, Colour]], *, left: int = 0, size: int = 14
) -> None:
    """Words in the top left corner, on a dark band, wrapped at the image's edge."""
    canvas, letters = Image.fromarray(image), font(size)
    pen, x, y = ImageDraw.Draw(canvas, "RGBA"), left, 0
    for text, colour in parts:
        text = " ".join(text.split())[:200]
        width = round(letters.getlength(text)) + size
        if x > left and x + width > canvas.width:
            x, y = left, y + 2 * size - 4
        pen.rectangle((x, y, x + width - 1, y + 2 * size - 5), fill=(*BACKGROUND, 190))
        pen.text((x + size // 2, y + size - 2), text, colour, letters, anchor="lm")
        x += width
    image[:] = canvas


@cache
def font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(font_manager.findfont("DejaVu Sans")), size)


_SIZE, _HEIGHT = 10, 12  # Pixels of the letters and of a tag.
_GOLDEN = (5**0.5 - 1) / 2  # Steps of this share of the hue circle keep successive identities far apart.


def tag_colour(tag: Tag) -> Colour:
    if isinstance(tag, str):
        return TEXT
    red, green, blue = colorsys.hsv_to_rgb(tag * _GOLDEN % 1, 0.6, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_tags(image: np.ndarray, outlines: Iterable[tuple[Tag | None, np.ndarray]]) -> None:
    """Takes each box's tag and points (K, 2) of its outline, nearest box first.

    A tag goes above the visible part of its box, or else below it. It never covers an earlier
    tag, so in a crowd the farthest boxes go without.
    """
    canvas, size = Image.fromarray(image), np.array(image.shape[1::-1])
    pen, taken = ImageDraw.Draw(canvas), np.zeros(image.shape[:2], bool)
    for tag, outline in outlines:
        visible = outline[is_inside(outline, canvas.size)]
        if tag is None or not len(visible):
            continue
        low, high, width = visible.min(0), visible.max(0), round(font(_SIZE).getlength(str(tag))) + 4
        left = (low[0] + high[0] - width) / 2
        places = [(left, low[1] - _HEIGHT - 1), (left, high[1] + 2)]
        for x, y in np.clip(places, 0, (size - (width, _HEIGHT)).clip(0)).round().astype(int).tolist():
            if not (area := taken[y : y + _HEIGHT, x : x + width]).any():
                area[:] = True
                pen.rectangle((x, y, x + width - 1, y + _HEIGHT - 1), fill=tag_colour(tag))
                pen.text((x + 2, y + _HEIGHT // 2), str(tag), BACKGROUND, font(_SIZE), anchor="lm")
                break
    image[:] = canvas
