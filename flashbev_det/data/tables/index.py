"""A dataset is held as flat arrays, which data workers share without copying."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from flashbev_det.core.geometry.boxes import WorldBoxes
from flashbev_det.core.geometry.lens import Lens
from flashbev_det.core.geometry.rows import Rows

CAMERAS = ("CAM_FRONT", "CAM_FRONT_LEFT", "CAM_FRONT_RIGHT", "CAM_BACK_LEFT", "CAM_BACK", "CAM_BACK_RIGHT")
LIDAR = "LIDAR_TOP"
RADARS = ("RADAR_FRONT", "RADAR_FRONT_LEFT", "RADAR_FRONT_RIGHT", "RADAR_BACK_LEFT", "RADAR_BACK_RIGHT")
SYNTHETIC_VEHICLE = "synthetic"  # How a generated world's logs name their vehicle.


@dataclass(frozen=True)
class Keyframes(Rows):
    """These are the S samples, in the order of their scenes and times. Each has N cameras."""

    token: np.ndarray  # (S,) str
    scene: np.ndarray  # (S,) str: the scene's name
    timestamp: np.ndarray  # (S,) microseconds
    previous: np.ndarray  # (S,): the preceding keyframe's row, or -1
    global_from_ego: np.ndarray  # (S, 4, 4), at the LiDAR's time; else the first camera's or a radar's
    image_file: np.ndarray  # (S, N) UTF-8, from the root; empty for a dropped frame
    image_size: np.ndarray  # (S, N, 2): the width and height that the intrinsics belong to
    intrinsics: np.ndarray  # (S, N, 3, 3)
    global_from_camera: np.ndarray  # (S, N, 4, 4), each at its camera's own time
    ego_from_camera: np.ndarray  # (S, N, 4, 4)
    lens: np.ndarray  # (S, N): what `lens_text` gives
    lens_fault: np.ndarray  # (S, N) UTF-8: why the image cannot be used with its calibration, or empty
    scan: np.ndarray  # (S,): the row of its scan, if the dataset has any

    def with_cameras(self, chosen: list[int]) -> "Keyframes":
        images = ("image_file", "image_size", "intrinsics", "lens", "lens_fault")
        fields = (*images, "global_from_camera", "ego_from_camera")
        return replace(self, **{name: getattr(self, name)[:, chosen] for name in fields})

    def lenses(self, sample: int) -> list[Lens | None]:
        return [msgspec.json.decode(text, type=Lens) if text else None for text in self.lens[sample].tolist()]


def in_camera_order(names: Collection[str]) -> list[str]:
    """List those of `CAMERAS` in that order, and then any others by name."""
    return [name for name in CAMERAS if name in names] + sorted(set(names) - set(CAMERAS))


def lens_text(lens: Lens | None) -> bytes:
    """Encode a lens as JSON. An ideal camera's is empty, so that it takes one byte for an image."""
    return msgspec.json.encode(lens) if lens else b""


@dataclass(frozen=True)
class Scans(Rows):
    """These are the L scans of all LiDARs: their keyframes, and the sweeps between those."""

    file: np.ndarray  # (L,) UTF-8, from the root; empty for a dropped scan
    previous: np.ndarray  # (L,): the preceding scan's row, or its own if there is none
    timestamp: np.ndarray  # (L,) microseconds
    global_from_lidar: np.ndarray  # (L, 4, 4)
    partners: np.ndarray  # (L, K - 1): for a keyframe of the first of K LiDARs, the others' rows

    @property
    def lidar_count(self) -> int:
        return 1 + self.partners.shape[1]

    def with_blanks(self, timestamp: np.ndarray, global_from_lidar: np.ndarray) -> "Scans":
        """Append scans that have no file and no predecessor, and are their own partners."""
        own = len(self) + np.arange(len(timestamp))
        partners = np.repeat(own[:, None], self.lidar_count - 1, axis=1)
        return self + Scans(np.full(len(own), b""), own, timestamp, global_from_lidar, partners)

    def is_recorded(self, rows: np.ndarray) -> np.ndarray:
        """Tell whether any of the LiDARs recorded each of the keyframes that have these `rows`."""
        return (self.file[self.history(rows, 1)] != b"").any(-1)

    def history(self, rows: np.ndarray, length: int) -> np.ndarray:
        """List (..., length * K) the `rows` and their partners, then the scans before those, and so on.

        A short history repeats its oldest scan. A partner that recorded nothing has an empty file.
        """
        chain = [np.concatenate([np.expand_dims(rows, -1), self.partners[rows]], axis=-1)]
        for _ in range(length - 1):
            chain.append(self.previous[chain[-1]])
        return np.concatenate(chain, axis=-1)


@dataclass(frozen=True)
class Annotations(Rows):
    """The M annotations are sorted by keyframe, and within one are in the order of their table."""

    boxes: WorldBoxes
    category: np.ndarray  # (M,): a position in the dataset's categories
    instance: np.ndarray  # (M,): a number that all boxes of one object share
    is_hidden: np.ndarray  # (M,): less than 40% visible
    lidar_points: np.ndarray  # (M,); negative if unknown
    radar_points: np.ndarray  # (M,); 0 without a radar
    visibility: np.ndarray  # (M,): the most percent of the object that its level allows to be seen, or -1


@dataclass(frozen=True)
class Contents:
    """This is all that we take from the tables. Boxes have no label yet, since a run chooses its classes."""

    synthetic: np.ndarray  # () bool
    cameras: np.ndarray  # (N,) str: those of `CAMERAS` in that order, then any others by name
    categories: np.ndarray  # str
    remarks: np.ndarray  # str: what was left out or assumed, in sentences
    keyframes: Keyframes
    scans: Scans
    annotations: Annotations


@dataclass(frozen=True)
class RadarFiles(Rows):
    """These are the L sweeps of all radars. The last has no file, so that the row -1 is one not recorded."""

    file: np.ndarray  # (L,) UTF-8, from the root
    previous: np.ndarray  # (L,): the row of that radar's sweep before, or -1
    timestamp: np.ndarray  # (L,) microseconds
    global_from_radar: np.ndarray  # (L, 4, 4)


@dataclass(frozen=True)
class Radars:
    """This is the index of R radars, for the S samples in which any of them recorded."""

    channels: np.ndarray  # (R,) str: those of `RADARS` in that order, then any others by name
    remarks: np.ndarray  # str
    token: np.ndarray  # (S,) str, sorted: the samples that have a radar's record
    latest: np.ndarray  # (S + 1, R): each radar's row in `sweeps`, or -1. The last row is of other samples.
    global_from_ego: np.ndarray  # (S + 1, 4, 4), at the time of the sample's first radar
    timestamp: np.ndarray  # (S + 1,): that time
    sweeps: RadarFiles

    def find(self, tokens: np.ndarray) -> np.ndarray:
        """Find each sample's row, or -1."""
        if not len(self.token):
            return np.full(np.shape(tokens), -1)
        rows = np.searchsorted(self.token, tokens).clip(max=len(self.token) - 1)
        return np.where(self.token[rows] == tokens, rows, -1)

    def history(self, tokens: np.ndarray, length: int) -> np.ndarray:
        """List the samples' sweeps (..., length, R), newest first. A short history ends in -1."""
        chain = [self.latest[self.find(tokens)]]
        for _ in range(length - 1):
            chain.append(self.sweeps.previous[chain[-1]])
        return np.stack(chain, axis=-2)
