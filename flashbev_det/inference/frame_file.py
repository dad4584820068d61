"""The YAML or JSON file that `flashbev predict frame=` reads."""

import json
import logging
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import yaml
from PIL import Image, ImageOps

from flashbev_det.data.plausible import check_count, check_size, check_undistorted
from flashbev_det.data.scans import ScanLayout, intensity_doubt, read_scan
from flashbev_det.errors import UserError, require
from flashbev_det.inference.camera import Camera, check_total

log = logging.getLogger(__name__)

_MAX_BYTES = 2**18
_KEYS = ("name", "image", "intrinsic", "translation", "rotation")


class _TextLoader(yaml.SafeLoader):
    """Leaves every value as text, so that a camera may be called `no` or `01`."""

    yaml_implicit_resolvers: ClassVar = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # type: ignore[misc]

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node


def read_frame(path: Path) -> tuple[list[Camera], Path | None]:
    """Its cameras, and the scan that it names. That is read later, in a layout that the checkpoint knows."""
    require(path.is_file(), f"frame: {path} is not a file")
    require(
        path.stat().st_size <= _MAX_BYTES, f"{path} is over {_MAX_BYTES // 1024} KiB, so it is no frame file"
    )
    try:
        content = _parse(path)
        require(
            isinstance(content, dict) and len({"cameras", "points"} & set(content)) == 1,
            "it must list `cameras:`, or name a scan as `points:`, and not both",
        )
        cameras = _cameras(path.parent, content["cameras"]) if "cameras" in content else []
        scan = _beside(path.parent, content["points"], "points") if "points" in content else None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return cameras, scan


def read_points(scan: Path, layout: ScanLayout) -> np.ndarray:
    points = read_scan(scan, layout)
    if doubt := intensity_doubt(points):
        log.warning("The scan %s: %s", scan, doubt)
    return points


def _parse(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".json":
            return json.loads(path.read_bytes(), object_pairs_hook=_unique)
        return yaml.load(path.read_bytes(), _TextLoader)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"it cannot be parsed: {error}") from error


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated key, as from a forgotten dash, would silently lose a camera."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        require(key not in mapping, f"the key {key} stands twice in one place")
        mapping[key] = value
    return mapping


def _cameras(folder: Path, entries: Any) -> list[Camera]:
    require(isinstance(entries, list), "cameras must be a list")
    check_count(len(entries))
    with ExitStack() as files:  # All sizes are checked before anything is decoded.
        opened = [_open(folder, number, entry, files) for number, entry in enumerate(entries, 1)]
        check_total([image.size for _, image in opened])
        cameras = []
        for (name, image), entry in zip(opened, entries, strict=True):
            try:
                upright = ImageOps.exif_transpose(image)
            except (OSError, SyntaxError) as error:  # Pillow raises the latter for some broken PNG files.
                raise UserError(f"camera {name}: its image {entry['image']} is damaged: {error}") from error
            cameras.append(Camera(name, upright, *[entry[key] for key in _KEYS[2:]]))
    return cameras


def _open(folder: Path, number: int, entry: Any, files: ExitStack) -> tuple[str, Image.Image]:
    require(isinstance(entry, dict), f"camera {number} must have the keys {', '.join(_KEYS)}")
    name = str(entry["name"]) if isinstance(entry.get("name"), str | int | float) else str(number)
    try:
        missing = [key for key in _KEYS[1:] if key not in entry]
        require(not missing, f"it has no {' and no '.join(missing)}")
        check_undistorted(entry)
        image = files.enter_context(
            Image.open(_beside(folder, entry["image"], "image"), formats=["JPEG", "PNG"])
        )
        check_size(image.size)
    except Image.UnidentifiedImageError:
        raise UserError(f"camera {name}: {entry['image']} is neither a JPEG nor a PNG file") from None
    except (UserError, OSError, Image.DecompressionBombError) as error:
        raise UserError(f"camera {name}: {error}") from error
    if others := [str(key) for key in entry if key not in _KEYS]:
        log.warning("Camera %s: %s is not used.", name, ", ".join(others))
    return name, image


def _beside(folder: Path, file: object, key: str) -> Path:
    require(isinstance(file, str), f"{key} must be a file's path")
    path = folder / Path(str(file).replace("\\", "/")).expanduser()  # As written on Windows, too.
    require(path.is_file(), f"{path} is not a file")
    return path
