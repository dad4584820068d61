"""One camera's calibration, checked, as a frame file, a rig file or a Python caller gives it."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flashbev_det.data import plausible
from flashbev_det.data.lenses import is_lens_key, lens_fields, read_lens
from flashbev_det.errors import require
from flashbev_det.geometry.frames import affine, rotation_matrices
from flashbev_det.geometry.lens import Lens

log = logging.getLogger(__name__)

CAMERA_KEYS = ("intrinsic", "translation", "rotation")  # Those that an entry must have.


@dataclass(frozen=True)
class Mount:
    """A sensor's pose in the ego frame."""

    translation: np.ndarray  # (3,)
    rotation: np.ndarray  # (4,): w, x, y, z

    @property
    def ego_from_sensor(self) -> np.ndarray:
        return affine(rotation_matrices(self.rotation), self.translation)

    def record(self) -> dict[str, Any]:
        """Its fields in `calibrated_sensor.json`."""
        rotation = self.rotation / np.linalg.norm(self.rotation)
        return {"translation": self.translation.tolist(), "rotation": rotation.tolist()}


@dataclass(frozen=True)
class CameraCalibration:
    intrinsic: np.ndarray  # (3, 3)
    mount: Mount
    lens: Lens | None

    def check_for(self, size: tuple[int, int]) -> str | None:
        """Refuses an image size (width, height) that it cannot belong to, and returns any lesser doubt."""
        return plausible.check_camera(self.intrinsic, self.lens, self.mount.ego_from_sensor, size)

    def record(self) -> dict[str, Any]:
        """Its fields in `calibrated_sensor.json`, which are all but the two tokens."""
        return {**self.mount.record(), "camera_intrinsic": self.intrinsic.tolist(), **lens_fields(self.lens)}


def read_mount(entry: Mapping[Any, Any]) -> Mount:
    """From `translation` and `rotation`. Here and below, the caller adds the sensor's name to an error."""
    require_keys(entry, CAMERA_KEYS[1:])
    translation = plausible.numbers("translation", entry["translation"], 3)
    rotation = plausible.numbers("rotation", entry["rotation"], 4)
    plausible.check_rotations(rotation[None])
    plausible.check_mounts(translation[None])
    return Mount(translation, rotation)


def read_calibration(entry: Mapping[Any, Any]) -> CameraCalibration:
    """From `CAMERA_KEYS` and a lens's keys. Call `check_for` once the size of the images is known."""
    require_keys(entry, CAMERA_KEYS)
    intrinsic = plausible.numbers("intrinsic", entry["intrinsic"], 3, 3)
    return CameraCalibration(intrinsic, read_mount(entry), read_lens(entry))


def require_keys(entry: Mapping[Any, Any], keys: Collection[str]) -> None:
    missing = [key for key in keys if key not in entry]
    require(not missing, f"it has no {' and no '.join(missing)}")


def warn_of_unused(name: str, entry: Mapping[Any, Any], used: Collection[str] = ("name",)) -> None:
    """Names the keys of a camera's entry that are neither of its calibration nor `used` by the caller."""
    known = (*CAMERA_KEYS, *used)
    if others := [
        str(key) for key, value in entry.items() if key not in known and not is_lens_key(key, value)
    ]:
        log.warning("Camera %s: %s is not used.", name, ", ".join(others))
