"""From images to a network's input. Pixel centres are at integers, and sizes are (width, height)."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from flashbev_det.errors import UserError, require
from flashbev_det.geometry.frames import affine, resizing


def fit(source: tuple[int, int], target: tuple[int, int], crop_top: float) -> np.ndarray:
    """(3, 3) target_from_source: shrink until the image just covers `target`, and cut off the rest.

    The cut is even on the left and right, and takes the share `crop_top` of the spare rows from the top.
    """
    resized = np.round(np.multiply(source, np.divide(target, source).max()))
    cut = np.round((resized - target) * (0.5, crop_top))
    return affine(np.eye(2), -cut) @ resizing(resized / source)


def warp_image(image: Image.Image, target: tuple[int, int], target_from_source: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 RGB, black where the source does not reach."""
    # Warping alone would alias, so a filtered resize does the scaling first.
    source = image.size
    resized = shrunk(image, np.linalg.norm(target_from_source[:2, :2], axis=0))
    rest = target_from_source @ np.linalg.inv(resizing(np.divide(resized.shape[1::-1], source)))
    return cv2.warpAffine(resized, rest[:2], target, flags=cv2.INTER_LINEAR)


def shrunk(image: Image.Image, scale: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 RGB, filtered to `scale` (2,) times its width and height, in whole pixels."""
    width, height = np.round(scale * image.size).astype(int).tolist()
    draft = image.draft("RGB", (width, height))  # A JPEG decodes faster at a half, quarter or eighth.
    return np.asarray(
        image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR, draft and draft[1])
    )


def cut_nearest(
    image: Image.Image, resized: np.ndarray, corner: np.ndarray, target: tuple[int, int]
) -> np.ndarray:
    """SimpleBEV's way: resize by nearest neighbour, then cut `target` from `corner` on, padded with black."""
    small = image.convert("RGB").resize(resized.tolist(), Image.Resampling.NEAREST)
    return np.asarray(small.crop((*corner.tolist(), *(corner + target).tolist())))


def cut_intrinsics(intrinsics: np.ndarray, scale: np.ndarray, corner: np.ndarray) -> np.ndarray:
    """Those after `cut_nearest`, which as published get no half-pixel term and lose their skew."""
    intrinsics = affine(np.diag(scale), -corner) @ intrinsics
    intrinsics[0, 1] = 0
    return intrinsics


@contextmanager
def open_image(path: Path, source: tuple[int, int]) -> Iterator[Image.Image]:
    """Names the file if it is not of the size `source`, or fails to decode within the block."""
    try:
        with Image.open(path) as image:
            require(
                image.size == source,
                f"the image {path} is {image.width} x {image.height}, "
                f"but its calibration is for {source[0]} x {source[1]}",
            )
            yield image
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(
            f"the image {path} cannot be read ({error}); flashbev check lists such files"
        ) from error
