"""Point clouds and boxes in the keyframe's LiDAR frame."""

from functools import cached_property

import numpy as np
import torch

from flashbev_det.data.augment import random_ego_warp
from flashbev_det.data.datasets.base import SplitDataset, item_rng
from flashbev_det.data.pasting import LabelledCloud, ObjectBank
from flashbev_det.data.scans import read_cloud, shuffled
from flashbev_det.data.settings import LidarSettings
from flashbev_det.data.splits import Split
from flashbev_det.geometry.batch import BoxLabels, LidarBatch
from flashbev_det.geometry.boxes import Cuboids
from flashbev_ops import BEVGrid


class LidarDataset(SplitDataset[LidarSettings]):
    sensor = "lidar"

    def __init__(self, split: Split, settings: LidarSettings, grid: BEVGrid, *, augment: bool) -> None:
        super().__init__(split, settings, grid, augment=augment)
        self.bank = None
        if augment and settings.augmentation.paste:
            sources = settings.sweeps, split.keyframes.scan, split.scans, split.annotations
            self.bank = ObjectBank(
                self.cloud, len(self), len(split.classes.names), sources, settings.num_workers
            )

    @cached_property
    def global_from_grid(self) -> np.ndarray:
        return self.split.scans.global_from_lidar[self.split.keyframes.scan]

    def __getitem__(self, sample: int) -> LidarBatch:
        cloud, rng = self.cloud(sample), item_rng()
        if self.bank:
            cloud = self.bank.paste(cloud, self.settings.augmentation.paste, rng)
        points, boxes = shuffled(cloud.points, rng if self.augment else None), cloud.boxes
        if self.augment:
            warp = random_ego_warp(self.settings.augmentation, rng, normal=True)
            points[:, :3] = points[:, :3] @ warp[:3, :3].T + warp[:3, 3]
            boxes = Cuboids.from_flat(boxes).moved(warp).flat()
        low, high, _ = np.transpose([self.grid.x, self.grid.y, self.grid.z])
        inside = ((boxes[:, :3] >= low) & (boxes[:, :3] <= high)).all(1)
        labels = BoxLabels(torch.from_numpy(boxes[inside]).float(), torch.from_numpy(cloud.classes[inside]))
        return LidarBatch(torch.from_numpy(points), torch.tensor(sample), labels)

    def cloud(self, sample: int) -> LabelledCloud:
        """The sample as recorded, with the boxes that hold a point of the keyframe's scan."""
        split, scan, annotations = self.split, self.split.keyframes.scan[sample], self.annotations(sample)
        boxes = annotations.boxes[(annotations.boxes.label >= 0) & (annotations.lidar_points != 0)]
        cuboids = boxes.cuboids.moved(np.linalg.inv(split.scans.global_from_lidar[scan]))
        points = read_cloud(split.root, split.scans[split.scans.history(scan, self.settings.sweeps)])
        return LabelledCloud(points, cuboids.flat(), boxes.label)
