"""Occ3D labels each keyframe with voxels in the vehicle's frame. Its files are read and written here."""

import io
import zlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.geometry.frames import from_indices

SHAPE = (200, 200, 16)
VOXEL = 0.4  # Metres.
EGO_FROM_VOXEL = from_indices((-40, -40, -1), [VOXEL] * 3)
CLASSES = (
    *("others", "barrier", "bicycle", "bus", "car", "construction_vehicle", "motorcycle", "pedestrian"),
    *("traffic_cone", "trailer", "truck", "driveable_surface", "other_flat", "sidewalk", "terrain"),
    *("manmade", "vegetation", "free"),
)
FREE = CLASSES.index("free")
UNKNOWN = 255  # The class of a voxel that lies outside the labels.
FOLDER = "gts"  # Where a dataset's root has the labels, unless `data.occupancy` names another folder.

_NUDGE = 1e-3  # Of a voxel. Without it, float noise would decide for a centre on the face between two.


def labels_file(root: Path, folder: str | None, scene: str, token: str) -> Path:
    """Name a sample's file. `folder` is `data.occupancy`, which has the scenes or else Occ3D's `FOLDER`."""
    labels = root if folder is None else Path(folder).expanduser()
    if folder is None or (labels / FOLDER).is_dir():
        labels /= FOLDER
    return labels / scene / token / "labels.npz"


def require_labels(path: Path) -> None:
    require(
        path.is_file(),
        f"the model learns occupancy, but {path} is missing: data.occupancy= names the folder of Occ3D's "
        "labels, and flashbev generate writes them with occupancy=true",
    )


def read_labels(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read each voxel's class (X, Y, Z), and whether a camera sees it."""
    require_labels(path)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            classes, visible = arrays["semantics"], arrays["mask_camera"]
    except (BadZipFile, EOFError, KeyError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is no file of Occ3D's labels: {error}") from None
    require(
        classes.shape == visible.shape == SHAPE,
        f"{path} must have {SHAPE} voxels, but has {classes.shape} and a mask of {visible.shape}",
    )
    require(
        classes.dtype.kind in "iu" and classes.min() >= 0 and classes.max() <= FREE,
        f"{path} must have whole numbers from 0 to {FREE} as its semantics",
    )
    return classes.astype(np.uint8, copy=False), visible.astype(bool)


def encode_labels(classes: np.ndarray, by_cameras: np.ndarray, by_lidar: np.ndarray) -> bytes:
    """Give the file of each voxel's class, and of whether the sensors see it."""
    semantics, camera, lidar = [each.astype(np.uint8) for each in (classes, by_cameras, by_lidar)]
    np.savez_compressed(content := io.BytesIO(), semantics=semantics, mask_lidar=lidar, mask_camera=camera)
    return content.getvalue()


def resampled(
    classes: np.ndarray, visible: np.ndarray, ego_from_voxel: np.ndarray, shape: tuple[int, int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Give other voxels the labels at their centres. Beyond those they are `UNKNOWN`, and not visible."""
    label_from_voxel = np.linalg.inv(EGO_FROM_VOXEL) @ ego_from_voxel
    padded = np.add(SHAPE, 2)
    indices = np.indices(shape, np.float32, sparse=True)
    flat = np.zeros((1, 1, 1), np.int32)
    for (*slopes, offset), size in zip(label_from_voxel[:3].tolist(), padded.tolist(), strict=True):
        # Without a tilt most slopes are zero, and the sum stays a plane or a line of voxels.
        place = sum(slope * index for slope, index in zip(slopes, indices, strict=True) if abs(slope) > 1e-9)
        flat = flat * size + np.clip(place + (offset + 1.5 + _NUDGE), 0, size - 1).astype(np.int32)
    return np.pad(classes, 1, constant_values=UNKNOWN).take(flat), np.pad(visible, 1).take(flat)
