"""The exporters share their input, and how they name, level and undistort a sample's recordings."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from flashbev_det.core.geometry.frames import move_points
from flashbev_det.data.importers.recordings import LabelledBoxes
from flashbev_det.data.sensors.camera import pinhole_images
from flashbev_det.data.sensors.image_files import open_image
from flashbev_det.data.sensors.intensity import scale_of
from flashbev_det.data.tables.splits import Split

DECIMALS = 6  # Of metres and radians.

_ENCODING: dict[str, dict[str, int]] = {"JPEG": {"quality": 95}, "PNG": {"compress_level": 1}}


@dataclass(frozen=True)
class IdealImage:
    """This is an image without a lens's distortion, which labelling tools know nothing of."""

    name: str
    content: bytes  # Of its file.
    size: tuple[int, int]
    intrinsic: np.ndarray  # (3, 3)
    ego_from_camera: np.ndarray  # (4, 4), with the ego frame at the sample's time


@dataclass(frozen=True)
class LabelledSamples:
    """These are some samples of a split, with the boxes to write for them."""

    split: Split
    samples: list[int]  # By scene, and within a scene in the order of time.
    boxes: LabelledBoxes

    def name(self, sample: int) -> str:
        return str(self.split.keyframes.token[sample])

    def boxes_of(self, sample: int) -> LabelledBoxes:
        return self.boxes[np.array(self._rows[self.name(sample)], int)]

    def ego_from_lidar(self, sample: int) -> np.ndarray:
        """Give the first LiDAR's pose (4, 4) in the sample's ego frame."""
        frames = self.split.keyframes
        global_from_lidar = self.split.scans.global_from_lidar[frames.scan[sample]]
        return np.linalg.inv(frames.global_from_ego[sample]) @ global_from_lidar

    def cloud(self, sample: int, ego_from_cloud: np.ndarray, top_intensity: float) -> np.ndarray:
        """Give all LiDARs' points (P, 4) in another frame, with intensities up to `top_intensity`."""
        points = self.split.read_scan(sample)[:, :4]
        move_points(np.linalg.inv(ego_from_cloud) @ self.ego_from_lidar(sample), points)
        points[:, 3] *= top_intensity / self._intensity_scale
        return points.astype("<f4")

    def images(self, sample: int, camera: int, encoding: str) -> Iterator[IdealImage]:
        """Yield a camera's image as "JPEG" or "PNG", if it recorded one, or else its lens's pinhole views."""
        frames = self.split.keyframes
        path = self.split.root / frames.image_file[sample, camera].decode()
        if not path.is_file() or frames.lens_fault[sample, camera]:
            return
        name = self.split.cameras[camera]
        intrinsic = frames.intrinsics[sample, camera]
        pose = np.linalg.inv(frames.global_from_ego[sample]) @ frames.global_from_camera[sample, camera]
        with open_image(path, tuple(frames.image_size[sample, camera].tolist())) as image:
            if not (lens := frames.lenses(sample)[camera]):
                content = path.read_bytes() if image.format == encoding else _encoded(image, encoding)
                yield IdealImage(name, content, image.size, intrinsic, pose)
                return
            views = pinhole_images(image.convert("RGB"), intrinsic, lens)
        for number, (pixels, pinhole, camera_from_view) in enumerate(views, 1):
            ego_from_view = pose.copy()
            ego_from_view[:3, :3] = pose[:3, :3] @ camera_from_view
            content = _encoded(Image.fromarray(pixels), encoding)
            own_name = f"{name}_{number}" if len(views) > 1 else name
            yield IdealImage(own_name, content, image.size, pinhole, ego_from_view)

    @cached_property
    def _rows(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, frame in enumerate(self.boxes.frame.tolist()):
            rows[frame].append(row)
        return rows

    @cached_property
    def _intensity_scale(self) -> float:
        scans = (self.split.read_scan(sample) for sample in self.samples if self.split.has_scan[sample])
        return next(filter(None, (scale_of(scan[:, 3]) for scan in scans)), 1.0)


def file_names(names: Sequence[str], *, ordered: bool = False) -> list[str]:
    """Give names that any file system and a URL can hold. They are numbered if they would be alike.

    If they are `ordered`, they are also numbered unless they sort in their own order.
    """
    safe = [re.sub(r"[^\w.-]|^\.|^$", "_", name) for name in names]
    if len({name.casefold() for name in safe}) == len(safe) and not (ordered and safe != sorted(safe)):
        return safe
    return [f"{number:0{len(str(len(safe)))}d}_{name}" for number, name in enumerate(safe)]


def rounded(values: np.ndarray, decimals: int = DECIMALS) -> list[float]:
    """List the values for a text file, without the noise in their last digits and without -0."""
    return (values.round(decimals) + 0.0).ravel().tolist()


def add_file(path: Path, content: str | bytes) -> None:
    """Write a file into a folder that is new, and that nobody sees before it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def _encoded(image: Image.Image, encoding: str) -> bytes:
    image.convert("RGB").save(content := io.BytesIO(), encoding, **_ENCODING[encoding])
    return content.getvalue()
