"""Sensors' mounts and cameras' calibrations are read and checked, from a rig file, a frame file or Python."""

import json
import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import yaml

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import read_text
from flashbev_det.core.geometry.frames import affine, rotation_matrices
from flashbev_det.core.geometry.lens import Lens
from flashbev_det.data.sensors import plausibility as plausible
from flashbev_det.data.sensors.lenses import VIEWS, is_lens_key, lens_fields, read_lens

log = logging.getLogger(__name__)

CAMERA_KEYS = ("intrinsic", "translation", "rotation")  # Those that an entry must have.

_MAX_BYTES = 2**18
_MAX_VALUES = 1_000_000
_MAPPING = yaml.SafeLoader.DEFAULT_MAPPING_TAG


class _TextLoader(yaml.SafeLoader):
    """This loader leaves every value as text, so that a camera may be called `no` or `01`."""

    yaml_implicit_resolvers: ClassVar = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # type: ignore[misc]

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node

    def compose_document(self) -> Any:
        """Refuse aliases of aliases, by which a few lines can stand for billions of values."""

        @cache
        def size(node: yaml.Node) -> int:
            if isinstance(node, yaml.MappingNode):
                return 1 + sum(size(key) + size(value) for key, value in node.value)
            return 1 + sum(map(size, node.value)) if isinstance(node, yaml.SequenceNode) else 1

        document = super().compose_document()
        require(size(document) <= _MAX_VALUES, f"its aliases stand for over {_MAX_VALUES:,} values")
        return document


# This is how coefficients look when they are pasted from a file that OpenCV wrote.
_TextLoader.add_constructor("tag:yaml.org,2002:opencv-matrix", _TextLoader.yaml_constructors[_MAPPING])


def parse_rig_file(path: Path, kind: str = "rig file") -> Any:
    """Parse an existing file, which is JSON if its name ends so. YAML's values all stay text."""
    require(path.stat().st_size <= _MAX_BYTES, f"{path} is over {_MAX_BYTES // 1024} KiB, so it is no {kind}")
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=_unique)
        return yaml.load(text, _TextLoader)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path}: it cannot be parsed: {error}") from error


def _unique(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    """Refuse a repeated key, as from a forgotten dash, which would silently lose a camera."""
    mapping: dict[str, object] = {}
    for key, value in pairs:
        require(key not in mapping, f"the key {key} stands twice in one place")
        mapping[key] = value
    return mapping


@dataclass(frozen=True)
class Mount:
    """A mount is a sensor's pose in the ego frame."""

    translation: np.ndarray  # (3,)
    rotation: np.ndarray  # (4,): w, x, y, z

    @property
    def ego_from_sensor(self) -> np.ndarray:
        return affine(rotation_matrices(self.rotation), self.translation)

    def record(self) -> dict[str, object]:
        """Give its fields in `calibrated_sensor.json`."""
        rotation = self.rotation / np.linalg.norm(self.rotation)
        return {"translation": self.translation.tolist(), "rotation": rotation.tolist()}


@dataclass(frozen=True)
class CameraCalibration:
    """A calibration says how a camera projects, and where it is on the vehicle."""

    intrinsic: np.ndarray  # (3, 3)
    mount: Mount
    lens: Lens | None

    def check_for(self, size: tuple[int, int]) -> str | None:
        """Refuse an image size (width, height) that it cannot belong to, and return any lesser doubt."""
        return plausible.check_camera(self.intrinsic, self.lens, self.mount.ego_from_sensor, size)

    def record(self) -> dict[str, object]:
        """Give its fields in `calibrated_sensor.json`, which are all but the two tokens."""
        return {**self.mount.record(), "camera_intrinsic": self.intrinsic.tolist(), **lens_fields(self.lens)}


def read_mount(entry: Mapping[str, object]) -> Mount:
    """Read `translation` and `rotation`. Here and below, the caller adds the sensor's name to an error."""
    require_keys(entry, CAMERA_KEYS[1:])
    translation = plausible.numbers("translation", entry["translation"], 3)
    rotation = plausible.numbers("rotation", entry["rotation"], 4)
    plausible.check_rotations(rotation[None])
    plausible.check_mounts(translation[None])
    return Mount(translation, rotation)


def read_calibration(entry: Mapping[str, object]) -> CameraCalibration:
    """Read `CAMERA_KEYS` and a lens's keys. Call `check_for` once the size of the images is known."""
    require_keys(entry, CAMERA_KEYS)
    intrinsic = plausible.numbers("intrinsic", entry["intrinsic"], 3, 3)
    return CameraCalibration(intrinsic, read_mount(entry), read_lens(entry))


def require_keys(entry: Mapping[str, object], keys: Collection[str]) -> None:
    missing = [key for key in keys if key not in entry]
    require(not missing, f"it has no {' and no '.join(missing)}")


def refuse_misspelt(keys: Iterable[object], known: Collection[str]) -> None:
    """Refuse a key that is nearly one of the `known` ones, whose absence would change the result."""
    for key in map(str, keys):
        meant = [] if key in known else get_close_matches(key.lower(), known, 1, 0.8)
        require(not meant, f"it has no key {key}; is that meant to be {''.join(meant)}?")


def warn_of_unused(name: str, entry: Mapping[str, object], used: Collection[str] = ("name",)) -> None:
    """Name the keys of a camera's entry that are neither of its calibration nor `used` by the caller."""
    known = (*CAMERA_KEYS, *used)
    others = [str(key) for key, value in entry.items() if key not in known and not is_lens_key(key, value)]
    refuse_misspelt(others, ("distortion", "distortion_coefficients", "distortion_model", VIEWS))
    if others:
        log.warning("Camera %s: %s is not used.", name, ", ".join(others))
