"""From an image file to the network's input. Pixel centres are at integers, and sizes are (width, height)."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from flashbev_det.errors import UserError, require
from flashbev_det.geometry.frames import affine


def fit(source: tuple[int, int], target: tuple[int, int], crop_top: float) -> np.ndarray:
    """(3, 3) target_from_source: shrink until the image just covers `target`, and cut off the rest.

    The cut is even on the left and right, and takes the share `crop_top` of the spare rows from the top.
    """
    resized = np.round(np.multiply(source, np.divide(target, source).max()))
    cut = np.round((resized - target) * (0.5, crop_top))
    return affine(np.eye(2), -cut) @ _resizing(source, resized)


def load_image(
    path: Path, source: tuple[int, int], target: tuple[int, int], target_from_source: np.ndarray
) -> np.ndarray:
    """(H, W, 3) uint8 RGB, black where the source does not reach."""
    # Warping alone would alias, so a filtered resize does the scaling first.
    width, height = np.round(np.linalg.norm(target_from_source[:2, :2], axis=0) * source).astype(int).tolist()
    try:
        with Image.open(path) as image:
            require(
                image.size == source,
                f"the image {path} is {image.width} x {image.height}, "
                f"but its calibration is for {source[0]} x {source[1]}",
            )
            draft = image.draft("RGB", (width, height))  # A JPEG decodes faster at a half, quarter or eighth.
            resized = image.convert("RGB").resize(
                (width, height), Image.Resampling.BILINEAR, draft and draft[1]
            )
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"the image {path} cannot be read: {error}") from error
    rest = target_from_source @ np.linalg.inv(_resizing(source, np.array([width, height])))
    return cv2.warpAffine(np.asarray(resized), rest[:2], target, flags=cv2.INTER_LINEAR)


def _resizing(source: tuple[int, int], resized: np.ndarray) -> np.ndarray:
    scale = resized / source
    return affine(np.diag(scale), (scale - 1) / 2)
