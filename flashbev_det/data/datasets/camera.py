"""Images and labels in the ego frame."""

import numpy as np
import torch

from flashbev_det.data.augment import random_ego_warp, random_image_warp
from flashbev_det.data.datasets.base import SplitDataset, item_rng
from flashbev_det.data.images import fit, open_image, warp_image
from flashbev_det.data.masks import vehicle_masks
from flashbev_det.data.settings import CameraSettings
from flashbev_det.geometry.batch import CameraBatch, Labels


class CameraDataset(SplitDataset[CameraSettings]):
    def __getitem__(self, sample: int) -> CameraBatch:
        frames, ranges, rng = self.split.keyframes, self.settings.augmentation, item_rng()
        ego_from_global = np.linalg.inv(frames.global_from_ego[sample])
        if self.augment:
            ego_from_global = random_ego_warp(ranges, rng) @ ego_from_global

        height, width = self.settings.image_size
        images, warps = [], []
        for file, size in zip(frames.image_file[sample], frames.image_size[sample].tolist(), strict=True):
            warp = fit(tuple(size), (width, height), self.settings.crop_top)
            if self.augment:
                warp = random_image_warp(ranges, (width, height), rng) @ warp
            with open_image(self.split.root / file.decode(), tuple(size)) as image:
                images.append(warp_image(image, (width, height), warp))
            warps.append(warp)
        camera_from_ego = np.linalg.inv(ego_from_global @ frames.global_from_camera[sample])
        image_from_ego = np.stack(warps) @ frames.intrinsics[sample] @ camera_from_ego[:, :3]
        return CameraBatch(
            images=torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2),
            image_from_ego=torch.from_numpy(image_from_ego).float(),
            samples=torch.tensor(sample),
            labels=self.labels(sample, ego_from_global),
        )

    def labels(self, sample: int, ego_from_global: np.ndarray) -> Labels:
        annotations = self.annotations(sample)
        boxes, vehicles = annotations.boxes, annotations.is_vehicle
        cuboids = boxes.cuboids.moved(ego_from_global)
        vehicle, valid = vehicle_masks(cuboids[vehicles], annotations.is_hidden[vehicles], self.grid)
        detectable = (boxes.label >= 0) & (boxes.points != 0)
        arrays = cuboids[detectable].flat().astype(np.float32), boxes.label[detectable], vehicle, valid
        return Labels(*map(torch.from_numpy, arrays))
