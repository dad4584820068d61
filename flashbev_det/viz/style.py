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

BACKGROUND = (16, 18, 22)
PANEL = (27, 30, 37)
GUIDE = (62, 68, 80)
TEXT = (228, 231, 236)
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
_TAG_FONT = 10  # Pixels of a tag's letters.
_TAG_HEIGHT = 12  # Pixels of a tag.
_GOLDEN = (5**0.5 - 1) / 2  # Steps of this share of the hue circle keep successive identities far apart.


def class_colour(label: int) -> Colour:
    return _CLASSES[label % len(_CLASSES)]


def blank(width: int, height: int, colour: Colour = PANEL) -> np.ndarray:
    return np.full((height, width, 3), colour, np.uint8)


def draw_lines(image: np.ndarray, paths: np.ndarray, colour: Colour, width: int = 1) -> None:
    """Draw paths (K, points, 2), which are in pixels."""
    fixed = (np.clip(paths, -1e6, 1e6) * 2**_FRACTION).round().astype(np.int32)
    cv2.polylines(image, list(fixed), False, colour, width, cv2.LINE_AA, _FRACTION)


def draw_rings(image: np.ndarray, centres: np.ndarray, colour: Colour, radius: int) -> None:
    """Draw a ring around each pixel (P, 2). Those that are NaN or off the image are left out."""
    is_seen = ((centres >= 0) & (centres < image.shape[1::-1])).all(1)
    for x, y in centres[is_seen].round().astype(int).tolist():
        cv2.circle(image, (x, y), radius, colour, 1, cv2.LINE_AA)


def draw_caption(
    image: np.ndarray, parts: list[tuple[str, Colour]], *, left: int = 0, size: int = 14
) -> None:
    """Write words in the top left corner, on a dark band, wrapped at the image's edge."""
    canvas = Image.fromarray(image)
    letters = font(size)
    pen = ImageDraw.Draw(canvas, "RGBA")
    x = left
    y = 0
    for text, colour in parts:
        text = " ".join(text.split())[:200]
        width = round(letters.getlength(text)) + size
        if x > left and x + width > canvas.width:
            x = left
            y = y + 2 * size - 4
        pen.rectangle((x, y, x + width - 1, y + 2 * size - 5), fill=(*BACKGROUND, 190))
        pen.text((x + size // 2, y + size - 2), text, colour, letters, anchor="lm")
        x += width
    image[:] = canvas


@cache
def font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(font_manager.findfont("DejaVu Sans")), size)


def tag_colour(tag: Tag) -> Colour:
    if isinstance(tag, str):
        return TEXT
    red, green, blue = colorsys.hsv_to_rgb(tag * _GOLDEN % 1, 0.6, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_tags(image: np.ndarray, outlines: Iterable[tuple[Tag | None, np.ndarray]]) -> None:
    """Draw each box's tag beside the points (K, 2) of its outline. The nearest box comes first.

    A tag goes above the visible part of its box, or else below it. It never covers an earlier
    tag, so in a crowd the farthest boxes go without.
    """
    canvas = Image.fromarray(image)
    size = np.array(image.shape[1::-1])
    pen = ImageDraw.Draw(canvas)
    taken = np.zeros(image.shape[:2], bool)
    for tag, outline in outlines:
        visible = outline[is_inside(outline, canvas.size)]
        if tag is None or not len(visible):
            continue
        low = visible.min(0)
        high = visible.max(0)
        width = round(font(_TAG_FONT).getlength(str(tag))) + 4
        left = (low[0] + high[0] - width) / 2
        places = [(left, low[1] - _TAG_HEIGHT - 1), (left, high[1] + 2)]
        for x, y in np.clip(places, 0, (size - (width, _TAG_HEIGHT)).clip(0)).round().astype(int).tolist():
            if not (area := taken[y : y + _TAG_HEIGHT, x : x + width]).any():
                area[:] = True
                pen.rectangle((x, y, x + width - 1, y + _TAG_HEIGHT - 1), fill=tag_colour(tag))
                pen.text((x + 2, y + _TAG_HEIGHT // 2), str(tag), BACKGROUND, font(_TAG_FONT), anchor="lm")
                break
    image[:] = canvas
