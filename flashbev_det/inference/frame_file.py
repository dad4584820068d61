"""A frame file names one frame's images and scans, with their calibration, in YAML or JSON."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.geometry.frames import transform
from flashbev_det.data.sensors.calibration import (
    CAMERA_KEYS,
    parse_rig_file,
    read_mount,
    require_keys,
    warn_of_unused,
)
from flashbev_det.data.sensors.intensity import intensity_gain
from flashbev_det.data.sensors.lenses import VIEWS, lens_fields, read_lens
from flashbev_det.data.sensors.lidar import ScanLayout, read_scan
from flashbev_det.data.sensors.plausibility import check_count, check_size
from flashbev_det.data.sensors.radar import FORMAT_KEYS, read_format, warn_of_unused_fields
from flashbev_det.inference.inputs import Camera, Radar, check_total

log = logging.getLogger(__name__)

_KEYS = ("name", "image", *CAMERA_KEYS)
_SENSORS = ("cameras", "points", "radars")
_MOUNTED = ("file", "translation", "rotation")
_RADAR_OPTIONS = ("age", "ego_velocity", *FORMAT_KEYS)


@dataclass(frozen=True)
class PointSensors:
    """These are the LiDAR and the radars of a frame file."""

    scan: Path | None  # It is read later, in a layout that the checkpoint knows.
    ego_from_lidar: np.ndarray | None  # (4, 4); None if the scan is in the ego frame
    radars: list[Radar] | None

    def in_ego_frame(self, points: np.ndarray) -> np.ndarray:
        """Move the scan's points (P, 5) out of the LiDAR's frame."""
        if self.ego_from_lidar is None:
            return points
        return np.column_stack([transform(self.ego_from_lidar, points[:, :3]), points[:, 3:]])


def read_frame(path: Path) -> tuple[list[Camera], PointSensors]:
    require(path.is_file(), f"frame: {path} is not a file")
    content = parse_rig_file(path, "frame file")
    folder = path.parent
    try:
        require(
            isinstance(content, dict) and set(_SENSORS) & set(content),
            "it must list `cameras:` or `radars:`, or name a scan as `points:`",
        )
        if others := [str(key) for key in content if key not in _SENSORS]:
            log.warning(
                "%s: %s is not used; the sensors are %s.", path, ", ".join(others), ", ".join(_SENSORS)
            )
        cameras = _cameras(folder, content["cameras"]) if "cameras" in content else []
        scan, mount = _scan(folder, content["points"]) if "points" in content else (None, None)
        radars = _radars(folder, content["radars"]) if "radars" in content else None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return cameras, PointSensors(scan, mount, radars)


def read_points(scan: Path, layout: ScanLayout, intensity_scale: float | None) -> np.ndarray:
    """Read a scan, with its intensities on the scale that a model has learned."""
    points = read_scan(scan, layout)
    points[:, 3] *= intensity_gain(points[:, 3], intensity_scale, scan)
    return points


def _scan(folder: Path, entry: object) -> tuple[Path, np.ndarray | None]:
    """Return the scan's path and any mount. `entry` is a file's path, or has one beside the mount."""
    if not isinstance(entry, dict):
        return _beside(folder, entry, "points"), None
    try:
        require_keys(entry, _MOUNTED)
        return _beside(folder, entry["file"], "file"), read_mount(entry).ego_from_sensor
    except UserError as error:
        raise UserError(f"points: {error}") from None


def _radars(folder: Path, entries: Any) -> list[Radar]:
    require(isinstance(entries, list), "radars must be a list")
    keys = ("name", *_MOUNTED, *_RADAR_OPTIONS)
    radars = []
    for number, entry in enumerate(entries, 1):
        require(isinstance(entry, dict), f"radar {number} must have the keys {', '.join(_MOUNTED)}")
        name = str(entry.get("name", number))
        try:
            require_keys(entry, _MOUNTED)
            others = [str(key) for key in entry if key not in keys]
            require(not others, f"its keys may be {', '.join(keys)}, but not {', '.join(others)}")
            file = _beside(folder, entry["file"], "file")
        except UserError as error:
            raise UserError(f"radar {name}: {error}") from None
        options = {key: entry[key] for key in _RADAR_OPTIONS if key in entry}
        radars.append(Radar(name, file, entry["translation"], entry["rotation"], **options))
        warn_of_unused_fields(file, read_format(entry))
    return radars


def _cameras(folder: Path, entries: Any) -> list[Camera]:
    require(isinstance(entries, list), "cameras must be a list")
    check_count(len(entries))
    with ExitStack() as files:  # All sizes are checked before anything is decoded.
        opened = [_open(folder, number, entry, files) for number, entry in enumerate(entries, 1)]
        check_total([image.size for _, image, _ in opened])
        cameras = []
        for (name, image, lens), entry in zip(opened, entries, strict=True):
            try:
                upright = ImageOps.exif_transpose(image)
            except (OSError, SyntaxError) as error:  # Pillow raises the latter for some broken PNG files.
                raise UserError(f"camera {name}: its image {entry['image']} is damaged: {error}") from error
            camera = Camera(
                name,
                upright,
                *[entry[key] for key in CAMERA_KEYS],
                distortion=lens.get("camera_distortion"),
                distortion_model=lens.get("distortion_model"),
                pinhole_views=lens.get(VIEWS),
            )
            cameras.append(camera)
    return cameras


def _open(folder: Path, number: int, entry: Any, files: ExitStack) -> tuple[str, Image.Image, dict[str, Any]]:
    """Return a camera's name, its image before decoding, and its lens in the usual keys."""
    require(isinstance(entry, dict), f"camera {number} must have the keys {', '.join(_KEYS)}")
    name = str(entry["name"]) if isinstance(entry.get("name"), str | int | float) else str(number)
    try:
        require_keys(entry, _KEYS[1:])
        lens = lens_fields(read_lens(entry))
        image = files.enter_context(
            Image.open(_beside(folder, entry["image"], "image"), formats=["JPEG", "PNG"])
        )
        check_size(image.size)
    except Image.UnidentifiedImageError:
        raise UserError(f"camera {name}: {entry['image']} is neither a JPEG nor a PNG file") from None
    except (UserError, OSError, Image.DecompressionBombError) as error:
        raise UserError(f"camera {name}: {error}") from error
    warn_of_unused(name, entry, _KEYS)
    return name, image, lens


def _beside(folder: Path, file: object, key: str) -> Path:
    require(isinstance(file, str), f"{key} must be a file's path")
    path = folder / Path(str(file).replace("\\", "/")).expanduser()  # As written on Windows, too.
    require(path.is_file(), f"{path} is not a file")
    return path
