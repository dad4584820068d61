"""One camera's image and calibration, checked."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from flashbev_det.data.calibration import read_calibration
from flashbev_det.data.plausible import check_size
from flashbev_det.errors import UserError, require

log = logging.getLogger(__name__)

_MAX_PIXELS = 2**28  # Of all cameras together.


class Camera:
    """An image as it was recorded, and its calibration. The camera's frame has x right, y down and z forward.

    Args:
        name: For messages and pictures.
        image: A Pillow image, or uint8 (H, W), (H, W, 3) RGB or (H, W, 4) RGBA.
        intrinsic: 3 x 3 rows, in pixels of this very image.
        translation: The camera's position in the ego frame (x forward, y left, z up), in metres.
        rotation: From the camera's frame to the ego frame, as a unit quaternion (w, x, y, z).
        distortion: OpenCV's coefficients: 4, 5, 8, 12 or 14 of its pinhole model, or 4 of a fisheye.
        distortion_model: "pinhole", which is the default, or "fisheye".
        pinhole_views: The ideal cameras that a model gets in place of this one, each with any of `yaw`,
            `pitch` and `field` in degrees. By default there is one, with this camera's axis and intrinsic.
    """

    def __init__(
        self,
        name: str,
        image: Image.Image | ArrayLike,
        intrinsic: ArrayLike,
        translation: ArrayLike,
        rotation: ArrayLike,
        *,
        distortion: ArrayLike | None = None,
        distortion_model: str | None = None,
        pinhole_views: Sequence[Mapping[str, float]] | None = None,
    ) -> None:
        lens = {
            "distortion": distortion,
            "distortion_model": distortion_model,
            "pinhole_views": pinhole_views,
        }
        try:
            self.name, self.image = name, _as_rgb(image)
            calibration = read_calibration(
                {"intrinsic": intrinsic, "translation": translation, "rotation": rotation, **lens}
            )
            doubt = calibration.check_for(self.image.size)
        except (UserError, OSError) as error:  # Pillow decodes a file only now.
            raise UserError(f"camera {name}: {error}") from None
        self.intrinsic, self.lens = calibration.intrinsic, calibration.lens
        self.ego_from_camera = calibration.mount.ego_from_sensor
        if doubt:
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
