"""A caller describes each camera and radar by a class here, which checks what it is given."""

import logging
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.geometry.radar import AGE
from flashbev_det.data.sensors.calibration import read_calibration, read_mount
from flashbev_det.data.sensors.plausibility import check_size, numbers
from flashbev_det.data.sensors.radar import MAX_AGE, as_points, needs_own_velocity, read_format, read_sweep
from flashbev_det.data.sensors.radar_sweeps import Sweep

log = logging.getLogger(__name__)

_MAX_PIXELS = 2**28  # Of all cameras together.


class Camera:
    """This is an image as recorded, with its calibration. Its frame has x right, y down and z forward.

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
            self.image = _as_rgb(image)
            calibration = read_calibration(
                {"intrinsic": intrinsic, "translation": translation, "rotation": rotation, **lens}
            )
            doubt = calibration.check_for(self.image.size)
        except (UserError, OSError) as error:  # Pillow decodes a file only now.
            raise UserError(f"camera {name}: {error}") from None
        self.name = name
        self.intrinsic = calibration.intrinsic
        self.lens = calibration.lens
        self.ego_from_camera = calibration.mount.ego_from_sensor
        if doubt:
            log.warning("Camera %s: %s", name, doubt)


class Radar:
    """This is a sweep as recorded, with the radar's pose. Its frame has x forward, y left and z up.

    Args:
        name: For messages.
        points: A scan file, or rows of x, y, z, rcs, vx_comp and vy_comp, or of all 18 fields of nuScenes.
            That velocity is the radial one over the ground, as a vector.
        translation: The radar's position in the ego frame, in metres. For an earlier sweep, this and the
            next are where the radar was then, as seen from the present ego frame.
        rotation: From the radar's frame to the ego frame, as a unit quaternion (w, x, y, z).
        age: Seconds from the sweep to the frame.
        ego_velocity: The radar's velocity over the ground along the ego frame's x, y and z, which is taken
            out of a file's radial velocities. A file without velocities over the ground needs it, unless
            the model estimates it. A fixed radar's is (0, 0, 0).
        columns: The names of a file's columns, if it has none.
        dtype: The type of a file's bare numbers; by default float32.
        radial_velocity: What a file's radial velocity is: "relative" to the radar, which is the default,
            "reversed" if it is positive towards the radar, or "compensated" for the radar's motion already.
    """

    def __init__(
        self,
        name: str,
        points: str | PathLike[str] | ArrayLike,
        translation: ArrayLike,
        rotation: ArrayLike,
        *,
        age: float = 0.0,
        ego_velocity: ArrayLike | None = None,
        columns: Sequence[str] | None = None,
        dtype: str | None = None,
        radial_velocity: str | None = None,
    ) -> None:
        try:
            mount = read_mount({"translation": translation, "rotation": rotation})
            seconds = float(numbers("age", age))
            require(abs(seconds) <= MAX_AGE, f"age must be in seconds, and within {MAX_AGE}, not {age}")
            if isinstance(points, str | PathLike):
                stated = read_format({"columns": columns, "dtype": dtype, "radial_velocity": radial_velocity})
                velocity = np.zeros(3) if ego_velocity is None else numbers("ego_velocity", ego_velocity, 3)
                self.points = read_sweep(Path(points), stated, velocity @ mount.ego_from_sensor[:3, :3])
                self.lacks_motion = ego_velocity is None and needs_own_velocity(Path(points), stated)
            else:
                self.lacks_motion = False
                self.points = as_points(points)
        except UserError as error:
            raise UserError(f"radar {name}: {error}") from None
        self.points[:, AGE] += seconds
        self.name = name
        self.ego_from_radar = mount.ego_from_sensor


RadarInput = Sequence[Radar] | ArrayLike


def as_sweeps(radar: RadarInput) -> list[Sweep]:
    """Convert a list of `Radar`, or one array of points in the ego frame."""
    if isinstance(radar, list | tuple) and all(isinstance(each, Radar) for each in radar):
        return [Sweep(each.points, each.ego_from_radar) for each in radar]
    try:
        return [Sweep(as_points(radar), None)]  # type: ignore[arg-type]
    except UserError as error:
        raise UserError(f"radar must be a list of Radar, or an array in the ego frame: {error}") from None


def require_ground_velocities(radar: RadarInput) -> None:
    """Refuse a radar whose velocities are relative to a motion that nobody has stated."""
    for each in radar if isinstance(radar, list | tuple) else ():
        if isinstance(each, Radar) and each.lacks_motion:
            raise UserError(
                f"radar {each.name}: its velocities are relative to itself, so give its ego_velocity. "
                "That is [0, 0, 0] for a fixed radar, or for a model that learned them as they were measured"
            )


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
