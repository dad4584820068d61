"""A frame file names one frame's images and scans, with their calibration, in YAML or JSON."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from flashbev_det.core.errors import UserError, blamed, require
from flashbev_det.core.geometry.frames import move_points, transform
from flashbev_det.data.sensors.calibration import (
    CAMERA_KEYS,
    parse_rig_file,
    read_mount,
    require_keys,
    warn_of_unused,
)
from flashbev_det.data.sensors.intensity import intensity_gain, scale_of
from flashbev_det.data.sensors.lenses import VIEWS, lens_fields, read_lens
from flashbev_det.data.sensors.lidar import ScanLayout, read_scan
from flashbev_det.data.sensors.plausibility import check_count, check_size
from flashbev_det.data.sensors.radar import FORMAT_KEYS, read_format, warn_of_unused_fields
from flashbev_det.data.tables.clouds import lidar_gains
from flashbev_det.inference.inputs import Camera, Radar, check_total

log = logging.getLogger(__name__)

_KEYS = ("name", "image", *CAMERA_KEYS)
_SENSORS = ("cameras", "points", "radars")
_MOUNTED = ("file", "translation", "rotation")
_RADAR_OPTIONS = ("age", "ego_velocity", *FORMAT_KEYS)


@dataclass(frozen=True)
class PointSensors:
    """These are the LiDARs and the radars of a frame file."""

    # Each LiDAR's file and its `ego_from_lidar` (4, 4). They are read later, in the checkpoint's layout.
    scans: Sequence[tuple[Path, np.ndarray]] = ()
    radars: list[Radar] | None = None

    @property
    def ego_from_lidar(self) -> np.ndarray:
        """This is the first LiDAR's pose (4, 4), which is that of the whole cloud."""
        return self.scans[0][1] if self.scans else np.eye(4)

    def read_cloud(self, layout: ScanLayout, intensity_scale: float | None) -> np.ndarray:
        """Merge the scans (P, 5) as a dataset does, with intensities on the scale that a model learned."""
        clouds = [read_scan(path, layout) for path, _ in self.scans]
        gains = lidar_gains([scale_of(cloud[:, 3]) for cloud in clouds])
        for cloud, gain, (_, mount) in zip(clouds, gains, self.scans, strict=True):
            move_points(np.linalg.solve(self.ego_from_lidar, mount), cloud)
            cloud[:, 3] *= gain
        points = np.concatenate(clouds)
        points[:, 3] *= intensity_gain(points[:, 3], intensity_scale, self.scans[0][0])
        return points

    def in_ego_frame(self, points: np.ndarray) -> np.ndarray:
        """Move the cloud's points (P, 5) out of the first LiDAR's frame."""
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
        scans = _scans(folder, content["points"]) if "points" in content else []
        radars = _radars(folder, content["radars"]) if "radars" in content else None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return cameras, PointSensors(scans, radars)


def _scans(folder: Path, entries: object) -> list[tuple[Path, np.ndarray]]:
    """Read one LiDAR's entry or a list of them. Each is a file's path, or has one beside its mount."""
    scans = []
    for entry in entries if isinstance(entries, list) and entries else [entries]:
        if not isinstance(entry, dict):
            scans.append((_beside(folder, entry, "points"), np.eye(4)))
            continue
        with blamed("points"):
            require_keys(entry, _MOUNTED)
            scans.append((_beside(folder, entry["file"], "file"), read_mount(entry).ego_from_sensor))
    return scans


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
