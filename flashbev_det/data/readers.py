"""One reader for each sensor. It reads a sample's recording, and prepares that as a field of `Frame`.

A recording's poses are in some common "world" frame: the global one for a dataset, and the caller's own for
`Predictor`. Both prepare their recordings here, so a model gets the same input from either.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from flashbev_det.data.augment import random_image_warp, random_window
from flashbev_det.data.images import cut_intrinsics, cut_nearest, fit, open_image, warp_image
from flashbev_det.data.plausible import check_views
from flashbev_det.data.scans import read_cloud
from flashbev_det.data.splits import Split
from flashbev_det.data.undistortion import Undistortion
from flashbev_det.geometry.batch import Cameras
from flashbev_det.geometry.frames import affine, resizing
from flashbev_det.geometry.lens import Lens, view_count
from flashbev_det.settings.data import DataSettings

Rng = np.random.Generator | None  # None stands for no augmentation.
Size = tuple[int, int]  # Width and height.


@dataclass(frozen=True)
class Shot:
    """One camera's image. It is opened late, because a JPEG decodes faster once its final size is known."""

    open: Callable[..., AbstractContextManager[Any]] | None  # Gives the Pillow image; None if it was dropped.
    intrinsics: np.ndarray  # (3, 3)
    world_from_camera: np.ndarray  # (4, 4)
    lens: Lens | None = None


@dataclass(frozen=True)
class Cloud:
    points: np.ndarray  # (P, 5) float32: x, y and z in the LiDAR's frame, intensity, and age in seconds
    world_from_lidar: np.ndarray  # (4, 4)


@dataclass(frozen=True)
class CameraReader:
    settings: DataSettings

    def read(self, split: Split, sample: int) -> list[Shot]:
        frames = split.keyframes
        poses = frames.global_from_camera[sample]
        if self.settings.static_calibration:
            poses = frames.global_from_ego[sample] @ frames.ego_from_camera[sample]
        files = zip(frames.image_file[sample], frames.image_size[sample].tolist(), strict=True)
        openers = [
            partial(open_image, split.root / file.decode(), tuple(size)) if file else None
            for file, size in files
        ]
        return list(map(Shot, openers, frames.intrinsics[sample], poses, frames.lenses(sample)))

    def prepare(self, shots: Sequence[Shot], grid_from_world: np.ndarray, rng: Rng = None) -> Cameras:
        """A camera with a lens gives one image for each of its pinhole views."""
        check_views([shot.lens for shot in shots])
        views = [self._view(shot, number, rng) for shot in shots for number in range(view_count(shot.lens))]
        images, intrinsics, poses = map(np.stack, zip(*views, strict=True))
        camera_from_grid = np.linalg.inv(grid_from_world @ poses)
        ranges, mirrored = self.settings.augmentation, None
        if rng and ranges.image_flip and ranges.undo_flips:
            mirrored = torch.from_numpy(rng.random(len(views)) < 0.5)
        projections = torch.from_numpy(intrinsics @ camera_from_grid[:, :3]).float()
        return Cameras(torch.from_numpy(images).permute(0, 3, 1, 2), projections, mirrored)

    def _view(self, shot: Shot, number: int, rng: Rng) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The encoder's input (H, W, 3), and the intrinsics and the pose that belong to it."""
        assert self.settings.image_size is not None
        (height, width), pose = self.settings.image_size, shot.world_from_camera
        if shot.open is None:  # It keeps its place in the batch, but a matrix of zeros sees no voxel.
            return np.zeros((height, width, 3), np.uint8), np.zeros((3, 3)), pose
        with shot.open() as image:
            intrinsics, undistortion = shot.intrinsics, None
            if shot.lens:
                intrinsics, camera_from_view = shot.lens.pinholes(shot.intrinsics, image.size)[number]
                undistortion = Undistortion(shot.lens, shot.intrinsics, intrinsics, camera_from_view)
                pose = pose @ affine(camera_from_view, 0)
            resize = self._stretched if self.settings.resize == "nearest" else self._cropped
            return *resize(image, (width, height), intrinsics, undistortion, rng), pose

    def _cropped(
        self, image: Image, size: Size, intrinsics: np.ndarray, undistortion: Undistortion | None, rng: Rng
    ) -> tuple[np.ndarray, np.ndarray]:
        warp = fit(image.size, size, self.settings.crop_top or 0)
        if rng:
            warp = random_image_warp(self.settings.augmentation, size, rng) @ warp
        return (undistortion.warp if undistortion else warp_image)(image, size, warp), warp @ intrinsics

    def _stretched(
        self, image: Image, size: Size, intrinsics: np.ndarray, undistortion: Undistortion | None, rng: Rng
    ) -> tuple[np.ndarray, np.ndarray]:
        whole = [np.array(size), np.zeros(2, int)]
        resized, corner = random_window(self.settings.augmentation, whole[0], rng) if rng else whole
        scale = resized / image.size
        if undistortion:
            pixels = undistortion.warp(
                image, size, affine(np.eye(2), -corner) @ resizing(scale), nearest=True
            )
        else:
            pixels = cut_nearest(image, resized, corner, size)
        return pixels, cut_intrinsics(intrinsics, scale, corner)


@dataclass(frozen=True)
class LidarReader:
    settings: DataSettings

    def read(self, split: Split, sample: int) -> Cloud:
        scans = split.scans[split.scans.history(split.keyframes.scan[sample], self.settings.sweeps or 1)]
        return Cloud(read_cloud(split.root, scans, split.scan_layout), scans.global_from_lidar[0])

    def prepare(self, cloud: Cloud, grid_from_world: np.ndarray, rng: Rng = None) -> torch.Tensor:
        """Shuffles the points, because a voxel keeps its first ones and VoxelNeXt expects a random choice."""
        order = (rng or np.random.default_rng(0)).permutation(len(cloud.points))
        points, grid_from_lidar = cloud.points.take(order, axis=0), grid_from_world @ cloud.world_from_lidar
        if not np.allclose(grid_from_lidar, np.eye(4), rtol=0, atol=1e-9):
            points[:, :3] = points[:, :3] @ grid_from_lidar[:3, :3].T + grid_from_lidar[:3, 3]
        return torch.from_numpy(points)


READERS: dict[str, type] = {"cameras": CameraReader, "lidar": LidarReader}  # By the fields of `Frame`.
