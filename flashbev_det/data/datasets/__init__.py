"""One dataset for each `data.pipeline`. An item is its batch without the first axis."""

from flashbev_det.data.datasets.base import SplitDataset, collate
from flashbev_det.data.datasets.camera import CameraDataset
from flashbev_det.data.datasets.lidar import LidarDataset
from flashbev_det.data.datasets.simplebev import SimpleBEVDataset

DATASETS: dict[str, type[SplitDataset]] = {
    "camera": CameraDataset,
    "simplebev": SimpleBEVDataset,
    "lidar": LidarDataset,
}

__all__ = ["DATASETS", "CameraDataset", "LidarDataset", "SimpleBEVDataset", "SplitDataset", "collate"]
