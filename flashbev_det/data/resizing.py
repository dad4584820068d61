"""Shrinking an image with Pillow's bilinear filter, which widens with the scale and so does not alias."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

# With these instructions torch has the same filter, several times as fast. Without them it is the slower one.
_TORCH_IS_FASTER = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def resized(image: Image.Image, size: tuple[int, int], rows: range | None = None) -> np.ndarray:
    """(H, W, 3) uint8 RGB: `image` at `size` (width, height). With `rows`, only those of the result."""
    rows = range(size[1]) if rows is None else rows
    draft = image.draft("RGB", size)  # A JPEG decodes faster at a half, quarter or eighth.
    image.load()
    image = image if image.mode == "RGB" else image.convert("RGB")
    if draft and draft[1][2:] != image.size:  # The picture ends within a pixel, which only Pillow can heed.
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR, draft[1]))[rows.start : rows.stop]

    # Both images divide into this many bands of whole rows. A run of bands can be resized by itself with the
    # same weights, if the filter has room on each side: a row of whichever image is coarser.
    bands = math.gcd(image.height, size[1])
    before, after = image.height // bands, size[1] // bands
    room = math.ceil(after / before)
    first = max((rows.start - room) // after, 0)
    end = min(math.ceil((rows.stop + room) / after), bands)
    if end - first < bands:
        image = image.crop((0, first * before, image.width, end * before))
    pixels = _filtered(image, size[0], (end - first) * after)
    return pixels[rows.start - first * after : rows.stop - first * after]


def _filtered(image: Image.Image, width: int, height: int) -> np.ndarray:
    if image.size == (width, height):
        return np.asarray(image)
    if not _TORCH_IS_FASTER:
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    return F.interpolate(pixels, (height, width), mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()
