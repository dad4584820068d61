"""One camera's image and calibration, checked."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from flashbev_det.data.plausible import (
    camera_doubt,
    check_intrinsic,
    check_mounts,
    check_rotations,
    check_size,
)
from flashbev_det.errors import UserError, require
from flashbev_det.geometry.frames import affine, rotation_matrices

log = logging.getLogger(__name__)

_MAX_PIXELS = 2**28  # Of all cameras together.


class Camera:
    """A pinhole camera without distortion. Its frame has x right, y down and z forward.

    Args:
        name: For messages and pictures.
        image: A Pillow image, or uint8 (H, W), (H, W, 3) RGB or (H, W, 4) RGBA.
        intrinsic: 3 x 3 rows, in pixels of this very image.
        translation: The camera's position in the ego frame (x forward, y left, z up), in metres.
        rotation: From the camera's frame to the ego frame, as a unit quaternion (w, x, y, z).
    """

    def __init__(
        self,
        name: str,
        image: Image.Image | ArrayLike,
        intrinsic: ArrayLike,
        translation: ArrayLike,
        rotation: ArrayLike,
    ) -> None:
        try:
            self.name, self.image = name, _as_rgb(image)
            self.intrinsic = _numbers("intrinsic", intrinsic, 3, 3)
            check_intrinsic(self.intrinsic, self.image.size)
            self.ego_from_camera = _pose(
                _numbers("translation", translation, 3), _numbers("rotation", rotation, 4)
            )
        except (UserError, OSError) as error:  # Pillow decodes a file only now.
            raise UserError(f"camera {name}: {error}") from None
        if doubt := camera_doubt(self.intrinsic, self.image.size, self.ego_from_camera):
            log.warning("Camera %s: %s", name, doubt)


def check_total(sizes: Sequence[tuple[int, int]]) -> None:
    pixels = sum(width * height for width, height in sizes)
    require(pixels <= _MAX_PIXELS, f"the images have {pixels:,} pixels in all; the limit is {_MAX_PIXELS:,}")


def _as_rgb(image: Image.Image | ArrayLike) -> Image.Image:
    if not isinstance(image, Image.Image):
        pixels = np.asarray(image)
        require(
            pixels.dtype == np.uint8 and pixels.ndim >= 2 and pixels.shape[2:] in ((), (1,), (3,), (4,)),
            f"the image must be uint8 (H, W), (H, W, 3) or (H, W, 4), not {pixels.dtype} {pixels.shape}",
        )
        check_size((pixels.shape[1], pixels.shape[0]))
        return Image.fromarray(pixels.squeeze()).convert("RGB")
    check_size(image.size)
    require(image.mode not in ("F", "I"), f"the image must have 8 or 16 bits, not Pillow's mode {image.mode}")
    if image.mode.startswith("I;16"):  # Pillow would clip 16 bits at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")


def _numbers(key: str, values: object, *shape: int) -> np.ndarray:
    """Text counts, since YAML takes 1e3 for text."""

    def parse(value: object, shape: Sequence[int]) -> object:
        if not shape and not isinstance(value, bool):
            return float(value)  # type: ignore[arg-type]
        if not shape or isinstance(value, str | dict) or len(value) != shape[0]:  # type: ignore[arg-type]
            raise ValueError
        return [parse(each, shape[1:]) for each in value]  # type: ignore[attr-defined]

    try:
        numbers = np.array(parse(values, shape))
    except (TypeError, ValueError, OverflowError):
        numbers = np.array(np.nan)
    require(np.isfinite(numbers).all(), f"{key} must be {' rows of '.join(map(str, shape))} finite numbers")
    return numbers


def _pose(translation: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    check_rotations(rotation[None])
    check_mounts(translation[None])
    return affine(rotation_matrices(rotation), translation)
