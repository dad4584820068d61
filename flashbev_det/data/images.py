"""From images to a network's input. Pixel centres are at integers, and sizes are (width, height)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from flashbev_det.data.resizing import resized
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.frames import affine, resizing


def fit(source: tuple[int, int], target: tuple[int, int], crop_top: float) -> np.ndarray:
    """(3, 3) target_from_source: shrink until the image just covers `target`, and cut off the rest.

    The cut is even on the left and right, and takes the share `crop_top` of the spare rows from the top.
    """
    covering = np.round(np.multiply(source, np.divide(target, source).max()))
    cut = np.round((covering - target) * (0.5, crop_top))
    return affine(np.eye(2), -cut) @ resizing(covering / source)


def warp_image(image: Image.Image, target: tuple[int, int], target_from_source: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 RGB, black where the source does not reach."""
    # Warping alone would alias, so a filtered resize does the scaling first.
    size = _scaled(image.size, np.linalg.norm(target_from_source[:2, :2], axis=0))
    rest = target_from_source @ np.linalg.inv(resizing(np.divide(size, image.size)))
    left, top = corner = np.round(-rest[:2, 2]).astype(int)
    is_cut = np.abs(rest - affine(np.eye(2), -corner)).max() < 1e-9
    if is_cut and (corner >= 0).all() and (corner + target <= size).all():  # As always without augmentation.
        return resized(image, size, range(top, top + target[1]))[:, left : left + target[0]]
    return cv2.warpAffine(resized(image, size), rest[:2], target, flags=cv2.INTER_LINEAR)


def shrunk(image: Image.Image, scale: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 RGB, filtered to `scale` (2,) times its width and height, in whole pixels."""
    return resized(image, _scaled(image.size, scale))


def _scaled(size: tuple[int, int], scale: np.ndarray) -> tuple[int, int]:
    width, height = np.round(scale * size).astype(int).tolist()
    return width, height


def planes(images: Sequence[np.ndarray]) -> np.ndarray:
    """From N images (H, W, 3) to (N, 3, H, W). OpenCV does it ten times as fast as NumPy or torch."""
    stacked = np.empty((len(images), 3, *images[0].shape[:2]), np.uint8)
    for image, own in zip(images, stacked, strict=True):
        cv2.split(image, list(own))
    return stacked


def cut_nearest(
    image: Image.Image, size: np.ndarray, corner: np.ndarray, target: tuple[int, int]
) -> np.ndarray:
    """SimpleBEV's way: resize by nearest neighbour, then cut `target` from `corner` on, padded with black."""
    small = image.convert("RGB").resize(size.tolist(), Image.Resampling.NEAREST)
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
