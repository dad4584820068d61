"""Each sensor has a reader, which reads a sample's recording and prepares that as a field of `Frame`.

A recording's poses are in some common "world" frame: the global one for a dataset, and the caller's own for
`Predictor`. Both prepare their recordings here, so a model gets the same input from either. A reader's
`nothing` is what a model gets of a sensor that has failed.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from flashbev_det.core.batch import Cameras
from flashbev_det.core.geometry import radar
from flashbev_det.core.geometry.frames import affine, move_points, resizing
from flashbev_det.core.geometry.lens import Lens, view_count
from flashbev_det.data.augment.geometric import (
    random_colour_matrix,
    random_colours,
    random_image_warp,
    random_window,
)
from flashbev_det.data.sensors.camera import (
    Undistortion,
    cut_intrinsics,
    cut_nearest,
    fit,
    planes,
    warp_image,
)
from flashbev_det.data.sensors.image_files import open_image
from flashbev_det.data.sensors.jpegs import Encoded, packed, plain_jpeg
from flashbev_det.data.sensors.lidar import Cloud
from flashbev_det.data.sensors.plausibility import check_views
from flashbev_det.data.sensors.radar_sweeps import NEAR, Sweep, compensated, gathered
from flashbev_det.data.tables.clouds import merge_scans, read_scans
from flashbev_det.data.tables.splits import Split
from flashbev_det.data.threads import results_of
from flashbev_det.settings.data import DataSettings

Rng = np.random.Generator | None  # None stands for no augmentation.
Size = tuple[int, int]  # Width and height.

# SimpleBEV pads its lists to so many points a sweep. The padding is zeros, so it lies at the ego origin.
_RADAR_CAPACITY = 700
_LIDAR_CAPACITY = 30_000


@dataclass(frozen=True)
class CameraImage:
    """A camera's image is opened late, because a JPEG decodes faster once its final size is known."""

    open: Callable[..., AbstractContextManager[Any]] | None  # Gives the Pillow image; None if it was dropped.
    intrinsics: np.ndarray  # (3, 3)
    world_from_camera: np.ndarray  # (4, 4)
    lens: Lens | None = None


@dataclass(frozen=True)
class RadarSweeps:
    """These are all radars' sweeps for one frame."""

    sweeps: Sequence[Sweep]
    world_from_ego: np.ndarray  # (4, 4)


@dataclass(frozen=True)
class CameraReader:
    """This reader gives a model its images, with the matrices that project the grid into them."""

    settings: DataSettings
    leaves_jpegs: bool = False  # Whether the images that a GPU can decode are left to it.

    def read(self, split: Split, sample: int) -> list[CameraImage]:
        frames = split.keyframes
        poses = frames.global_from_camera[sample]
        if self.settings.static_calibration:
            poses = frames.global_from_ego[sample] @ frames.ego_from_camera[sample]
        files = zip(frames.image_file[sample], frames.image_size[sample].tolist(), strict=True)
        openers = [
            partial(open_image, split.root / file.decode(), tuple(size)) if file else None
            for file, size in files
        ]
        cameras = list(map(CameraImage, openers, frames.intrinsics[sample], poses, frames.lenses(sample)))
        spare = split.most_views - sum(view_count(camera.lens) for camera in cameras)  # Of joined datasets.
        return cameras + [CameraImage(None, np.eye(3), frames.global_from_ego[sample])] * spare

    def prepare(
        self, cameras: Sequence[CameraImage], grid_from_world: np.ndarray, rng: Rng = None
    ) -> Cameras:
        """Resize and augment the images. A camera with a lens gives one for each of its pinhole views."""
        check_views([camera.lens for camera in cameras])
        in_mirror = bool(rng and np.linalg.det(grid_from_world) < 0)
        calls = [
            partial(self._view, camera, number, rng, in_mirror)
            for camera in cameras
            for number in range(view_count(camera.lens))
        ]
        views = [call() for call in calls] if rng else results_of(calls)  # Random numbers are drawn in turn.
        images, intrinsics, poses = zip(*views, strict=True)
        camera_from_grid = np.linalg.inv(grid_from_world @ np.stack(poses))
        ranges = self.settings.augmentation
        mirrored = None
        if rng and ranges.image_flip and ranges.undo_flips:
            mirrored = torch.from_numpy(rng.random(len(views)) < 0.5)
        projections = torch.from_numpy(np.stack(intrinsics) @ camera_from_grid[:, :3]).float()
        if not self.leaves_jpegs:
            return Cameras(torch.from_numpy(planes(images)), projections, mirrored)
        decoded = [image for image in images if not isinstance(image, Encoded)]
        pixels = planes(decoded) if decoded else np.empty((0, 3, *self._size[::-1]), np.uint8)
        jpegs = packed([image if isinstance(image, Encoded) else Encoded() for image in images])
        return Cameras(torch.from_numpy(pixels), projections, mirrored, jpegs)

    def nothing(self) -> Cameras:
        return self.prepare([CameraImage(None, np.eye(3), np.eye(4))], np.eye(4))

    @property
    def _size(self) -> Size:
        assert self.settings.image_size is not None
        height, width = self.settings.image_size
        return width, height

    def _view(
        self, camera: CameraImage, number: int, rng: Rng, in_mirror: bool
    ) -> tuple[np.ndarray | Encoded, np.ndarray, np.ndarray]:
        """Give the encoder's input (H, W, 3), and the intrinsics and the pose that belong to it."""
        ranges = self.settings.augmentation
        size = self._size
        pose = camera.world_from_camera
        if camera.open is None:  # It keeps its place in the batch, but a matrix of zeros sees no voxel.
            return np.zeros((*size[::-1], 3), np.uint8), np.zeros((3, 3)), pose
        with camera.open() as image:
            intrinsics = camera.intrinsics
            undistortion = None
            if camera.lens:
                intrinsics, camera_from_view = camera.lens.pinholes(camera.intrinsics, image.size)[number]
                undistortion = Undistortion(camera.lens, camera.intrinsics, intrinsics, camera_from_view)
                pose = pose @ affine(camera_from_view, 0)
            if self.settings.resize == "nearest":
                pixels, intrinsics = self._stretched(image, size, intrinsics, undistortion, rng)
            else:
                warp = fit(image.size, size, self.settings.crop_top or 0)
                if rng:
                    warp = random_image_warp(ranges, size, rng, in_mirror) @ warp
                intrinsics = warp @ intrinsics
                if self.leaves_jpegs and not undistortion and (file := plain_jpeg(image)):
                    colours = random_colour_matrix(ranges, rng) if rng else np.eye(3, 4)
                    return Encoded(file, np.linalg.inv(warp)[:2], colours), intrinsics, pose
                pixels = (undistortion.warp if undistortion else warp_image)(image, size, warp)
        return random_colours(ranges, pixels, rng) if rng else pixels, intrinsics, pose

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
    """This reader gives a model the LiDARs' points (P, 5), in the grid's frame."""

    settings: DataSettings

    def read(self, split: Split, sample: int) -> Cloud:
        scans = split.scans[split.scans.history(split.keyframes.scan[sample], self.settings.sweeps or 1)]
        recorded = read_scans(split.root, scans, split.scan_layout)
        points = merge_scans(scans, recorded, NEAR["simplebev"] if self._as_simplebev else None)
        keyframe = merge_scans(scans[: scans.lidar_count], recorded[: scans.lidar_count])
        return Cloud(points, scans.global_from_lidar[0], split.keyframes.global_from_ego[sample], keyframe)

    def prepare(self, cloud: Cloud, grid_from_world: np.ndarray, rng: Rng = None) -> torch.Tensor:
        """Shuffle the points, because a voxel keeps its first ones and VoxelNeXt expects a random choice."""
        order = (rng or np.random.default_rng(0)).permutation(len(cloud.points))
        points = cloud.points.take(order, axis=0)
        grid_from_lidar = grid_from_world @ cloud.world_from_lidar
        if not np.allclose(grid_from_lidar, np.eye(4), rtol=0, atol=1e-9):
            move_points(grid_from_lidar, points)
        if self._as_simplebev and len(points) < _LIDAR_CAPACITY * (self.settings.sweeps or 1):
            world_from_ego = cloud.world_from_lidar if cloud.world_from_ego is None else cloud.world_from_ego
            points = _with_origin(points, grid_from_world @ world_from_ego)
        return torch.from_numpy(points)

    def nothing(self) -> torch.Tensor:
        return torch.zeros(0, 5)

    @property
    def _as_simplebev(self) -> bool:
        return self.settings.point_rules == "simplebev"


@dataclass(frozen=True)
class RadarReader:
    """This reader gives a model the radars' points (P, 19), in the grid's frame."""

    settings: DataSettings

    def read(self, split: Split, sample: int) -> RadarSweeps:
        frames = split.keyframes
        radars = split.radars
        world_from_ego = frames.global_from_ego[sample]
        now = frames.timestamp[sample]
        world_from_global = np.eye(4)
        if self.settings.static_calibration:  # The first radar's moment is taken for the sample's.
            row = radars.find(frames.token[sample])
            world_from_global = world_from_ego @ np.linalg.inv(radars.global_from_ego[row])
            now = radars.timestamp[row]
        sweeps = split.read_sweeps(sample, self.settings.radar_sweeps or 1, now, world_from_global)
        return RadarSweeps(sweeps, world_from_ego)

    def prepare(self, recorded: RadarSweeps, grid_from_world: np.ndarray, rng: Rng = None) -> torch.Tensor:
        """Gather the points, and in training shuffle them, since SimpleBEV keeps one for each cell."""
        settings = self.settings
        rules = self.settings.point_rules or "own"
        sweeps = recorded.sweeps
        if settings.radar_span:
            sweeps = [compensated(sweep, recorded.world_from_ego, settings.radar_span) for sweep in sweeps]
        points = gathered(sweeps, grid_from_world, settings.radar_filters is not False, rules)
        if rng:
            points = rng.permutation(points)
        if rules == "simplebev" and len(points) < _RADAR_CAPACITY * (settings.radar_sweeps or 1):
            points = _with_origin(points, grid_from_world @ recorded.world_from_ego)
        return torch.from_numpy(points).float()

    def nothing(self) -> torch.Tensor:
        return torch.zeros(0, len(radar.COLUMNS))


def _with_origin(points: np.ndarray, grid_from_ego: np.ndarray) -> np.ndarray:
    """Append one point that stands for all of SimpleBEV's padding. As the last, it wins its cell."""
    padded = np.pad(points, [(0, 1), (0, 0)])
    padded[-1, :3] = grid_from_ego[:3, 3]
    return padded


# By the fields of `Frame`.
READERS: dict[str, type] = {"cameras": CameraReader, "lidar": LidarReader, "radar": RadarReader}
