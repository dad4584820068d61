"""Images and labels exactly as SimpleBEV's published weights expect them."""

import numpy as np
import torch

from flashbev_det.data.datasets.base import SplitDataset, item_rng
from flashbev_det.data.images import load_nearest
from flashbev_det.data.masks import instance_maps, vehicle_masks
from flashbev_det.data.settings import SimpleBEVSettings
from flashbev_det.geometry.batch import MaskLabels, SimpleBEVBatch
from flashbev_det.geometry.frames import affine

_GRID_FROM_OPTICAL = np.eye(4)[[2, 0, 1, 3]]


class SimpleBEVDataset(SplitDataset[SimpleBEVSettings]):
    """The grid follows a reference camera, tilt included. The car's motion between sensors is ignored."""

    has_boxes = False

    def __getitem__(self, sample: int) -> SimpleBEVBatch:
        frames, ranges, rng = self.split.keyframes, self.settings.augmentation, item_rng()
        # The published training never draws this one camera.
        choices = [
            place for place, camera in enumerate(self.split.cameras) if camera != "CAM_FRONT_LEFT"
        ] or [0]
        reference = rng.choice(choices) if self.augment and ranges.any_reference else 0
        camera_from_ego = np.linalg.inv(frames.ego_from_camera[sample])
        grid_from_ego = _GRID_FROM_OPTICAL @ camera_from_ego[reference]

        height, width = self.settings.image_size
        images, warps = [], []
        for file, size in zip(frames.image_file[sample], frames.image_size[sample].tolist(), strict=True):
            resized, corner = self._resize_and_corner(np.array([width, height]), rng)
            path = self.split.root / file.decode()
            images.append(load_nearest(path, tuple(size), resized, corner, (width, height)))
            warps.append(affine(np.diag(resized / size), -corner))  # With no half-pixel term.
        intrinsics = np.stack(warps) @ frames.intrinsics[sample]
        intrinsics[:, 0, 1] = 0
        image_from_grid = intrinsics @ (camera_from_ego @ np.linalg.inv(grid_from_ego))[:, :3]
        return SimpleBEVBatch(
            images=torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2),
            image_from_ego=torch.from_numpy(image_from_grid).float(),
            samples=torch.tensor(sample),
            labels=self._labels(sample, grid_from_ego @ np.linalg.inv(frames.global_from_ego[sample])),
            mirrored=torch.from_numpy(rng.random(len(images)) < 0.5 * (self.augment and ranges.image_flip)),
            flipped=torch.from_numpy(rng.random(2) < 0.5 * (self.augment and ranges.bev_flip)),
        )

    def _resize_and_corner(self, size: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The size to resize an image to, and where in that the cut of `size` begins."""
        if not self.augment:
            return size, np.zeros(2, int)
        ranges = self.settings.augmentation
        resized = (size * rng.uniform(1 - ranges.image_zoom, 1 + ranges.image_zoom)).astype(int)
        reach = int(ranges.image_shift * size.min())
        return resized, ((resized - size) / 2).astype(int) + rng.integers(-reach, reach + 1, 2)

    def _labels(self, sample: int, grid_from_global: np.ndarray) -> MaskLabels:
        annotations = self.annotations(sample)
        annotations = annotations[annotations.is_vehicle]
        vehicles = annotations.boxes.cuboids.moved(grid_from_global)
        maps = *vehicle_masks(vehicles, annotations.is_hidden, self.grid), *instance_maps(vehicles, self.grid)
        return MaskLabels(*map(torch.from_numpy, maps))
