"""The `data` config group, typed. configs/data/nuscenes.yaml describes each key."""

from dataclasses import dataclass

from flashbev_det.errors import require


@dataclass
class Augmentation:
    image_zoom: float
    image_shift: float
    image_rotation: float
    image_flip: bool
    bev_zoom: float
    bev_shift: float
    bev_rotation: float
    bev_flip: bool

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            limit = 0.9 if name.endswith("zoom") else 180
            require(0 <= value <= limit, f"data.augmentation.{name} must be from 0 to {limit}, not {value}")


@dataclass
class DataSettings:
    root: str
    version: str | None
    train_split: str | None
    split: str | None
    image_size: list[int]
    crop_top: float
    batch_size: int
    num_workers: int
    augment: bool
    augmentation: Augmentation

    def __post_init__(self) -> None:
        require(
            len(self.image_size) == 2
            and all(32 <= side <= 4096 and side % 16 == 0 for side in self.image_size),
            f"data.image_size must be [height, width], in 16s from 32 to 4096, not {self.image_size}",
        )
        require(0 <= self.crop_top <= 1, f"data.crop_top must be from 0 to 1, not {self.crop_top}")
        require(self.batch_size >= 1, f"data.batch_size must be at least 1, not {self.batch_size}")
        require(self.num_workers >= 0, f"data.num_workers must be at least 0, not {self.num_workers}")
