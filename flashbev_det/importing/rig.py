"""The sensors of the folder format: `rig.yaml`, and the files in each sensor's folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flashbev_det.data.calibration import read_calibration, read_mount, warn_of_unused
from flashbev_det.data.plausible import check_count
from flashbev_det.data.rig_file import parse_rig_file
from flashbev_det.errors import UserError, require
from flashbev_det.importing.recordings import Capture
from flashbev_det.importing.sensor_files import IMAGES, SCANS, files_by_frame, image_size

log = logging.getLogger(__name__)

_AT_ORIGIN = {"translation": [0, 0, 0], "rotation": [1, 0, 0, 0]}
_NO_VALUE = (None, "", "null", "~")  # The file's values all stay text.

Captures = dict[str, Capture]  # By frame.


def read_rig(source: Path) -> dict[str, Captures]:
    """By sensor. A single LiDAR needs no `rig.yaml`: its frame is then the ego frame."""
    path, folders = source / "rig.yaml", _sensor_folders(source)
    scanned = [name for name, endings in folders.items() if endings == SCANS]
    if path.is_file():
        content = parse_rig_file(path)
    else:
        is_kitti = any((source / name).is_dir() for name in ("label_2", "training/calib"))
        hint = "; flashbev import takes KITTI's layout with format=kitti" if is_kitti else ""
        require(
            len(folders) == len(scanned) == 1 and not hint,
            f"{source} has no rig.yaml, which only a single folder of scans can do without{hint}",
        )
        content = {"lidar": {}}

    with _blamed(path):
        require(isinstance(content, dict), "it must have `cameras:`, `lidar:` or both")
        cameras, lidar = (
            None if content.get(key) in _NO_VALUE else content[key] for key in ("cameras", "lidar")
        )
        require(cameras or lidar is not None, "it must have `cameras:`, `lidar:` or both")
        require(isinstance(cameras or [], list), "cameras must be a list")
        if cameras:
            check_count(len(cameras))
        sensors: dict[str, Captures] = {}
        for number, entry in enumerate(cameras or [], 1):
            name = _name(entry, f"camera {number}", sensors)
            with _blamed(f"camera {name}"):
                sensors[name] = _images(source / name, entry)
        if lidar is not None:
            require(isinstance(lidar, dict), "lidar must be one sensor, with name, translation and rotation")
            name = _name({"name": scanned[0]} | lidar if len(scanned) == 1 else lidar, "lidar", sensors)
            with _blamed("lidar"):
                sensors[name] = _scans(source / name, lidar)
    if unused := [name for name in folders if name not in sensors]:
        log.warning("%s names no sensor %s, so those files are left out.", path, ", ".join(unused))
    return sensors


def _sensor_folders(source: Path) -> dict[str, tuple[str, ...]]:
    """The folders that hold images or scans, with the endings of that kind."""
    found: dict[str, tuple[str, ...]] = {}
    for folder in sorted(source.iterdir()):
        if folder.is_dir() and not folder.name.startswith("."):
            for endings in (IMAGES, SCANS):
                if any(file.name.lower().endswith(endings) for file in folder.glob("[!.]*")):
                    found[folder.name] = endings
    return found


def _name(entry: Any, sensor: str, taken: dict[str, Captures]) -> str:
    name = entry.get("name") if isinstance(entry, dict) else None
    require(
        isinstance(name, str) and name not in ("", ".", "..") and not {"/", "\\", "\0"} & set(name),
        f"{sensor} needs a name, which is that of its folder beside this file",
    )
    require(name not in taken, f"two sensors are called {name}")
    return str(name)


def _images(folder: Path, entry: dict[str, Any]) -> Captures:
    calibration, files = read_calibration(entry), _files(folder, IMAGES)
    warn_of_unused(folder.name, entry)
    first = next(iter(files.values()))
    size = image_size(first)
    calibration.check_for(size)  # Any lesser doubt is noted when the tables are read.
    for path in files.values():
        width, height = image_size(path)
        require(
            (width, height) == size,
            f"{path} is {width} x {height} and {first.name} is {size[0]} x {size[1]}, "
            "but an intrinsic belongs to one size",
        )
    return {frame: Capture(path, calibration, size) for frame, path in files.items()}


def _scans(folder: Path, entry: dict[str, Any]) -> Captures:
    others = [str(key) for key in entry if key not in ("name", *_AT_ORIGIN)]
    if others and set(_AT_ORIGIN) <= set(entry):
        log.warning("The lidar's %s is not used.", ", ".join(others))
    # Beside a key that we do not know, a missing pose is more likely misspelt than meant as the origin.
    mount = read_mount(entry if others else _AT_ORIGIN | entry)
    return {frame: Capture(path, mount) for frame, path in _files(folder, SCANS).items()}


def _files(folder: Path, endings: tuple[str, ...]) -> dict[str, Path]:
    files = files_by_frame(folder, endings)
    require(files, f"{folder} must be a folder with its files, which end in {', '.join(endings)}")
    return files


@contextmanager
def _blamed(owner: object) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{owner}: {error}") from None
