"""Images and labels exactly as SimpleBEV's published weights expect them."""

from functools import cached_property

import numpy as np
import torch

from flashbev_det.data.datasets.base import SplitDataset, item_rng
from flashbev_det.data.images import cut_nearest, open_image
from flashbev_det.data.masks import instance_maps, vehicle_masks
from flashbev_det.data.settings import SimpleBEVSettings
from flashbev_det.geometry.batch import MaskLabels, SimpleBEVBatch

GRID_FROM_OPTICAL = np.eye(4)[[2, 0, 1, 3]]


class SimpleBEVDataset(SplitDataset[SimpleBEVSettings]):
    """The grid follows a reference camera, tilt included. The car's motion between sensors is ignored."""

    has_boxes = False

    @cached_property
    def global_from_grid(self) -> np.ndarray:
        frames = self.split.keyframes
        return frames.global_from_ego @ frames.ego_from_camera[:, 0] @ GRID_FROM_OPTICAL.T

    def __getitem__(self, sample: int) -> SimpleBEVBatch:
        frames, ranges, rng = self.split.keyframes, self.settings.augmentation, item_rng()
        # The published training never draws this one camera.
        choices = [
            place for place, camera in enumerate(self.split.cameras) if camera != "CAM_FRONT_LEFT"
        ] or [0]
        reference = rng.choice(choices) if self.augment and ranges.any_reference else 0
        camera_from_ego = np.linalg.inv(frames.ego_from_camera[sample])
        grid_from_ego = GRID_FROM_OPTICAL @ camera_from_ego[reference]

        height, width = self.settings.image_size
        cuts = []
        for place, (file, size) in enumerate(
            zip(frames.image_file[sample], frames.image_size[sample], strict=True)
        ):
            window = self._resize_and_corner(np.array([width, height]), rng)
            with open_image(self.split.root / file.decode(), tuple(size.tolist())) as image:
                cuts.append(cut_nearest(image, frames.intrinsics[sample, place], *window, (width, height)))
        images, intrinsics = map(np.stack, zip(*cuts, strict=True))
        image_from_grid = intrinsics @ (camera_from_ego @ np.linalg.inv(grid_from_ego))[:, :3]
        return SimpleBEVBatch(
            images=torch.from_numpy(images).permute(0, 3, 1, 2),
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
