"""The `data` config group, typed. The files in configs/data describe each key.

A key's default here is what checkpoints that were written without it mean.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flashbev_det.classes import parse_classes
from flashbev_det.data.root import Index, open_dataset
from flashbev_det.errors import parse_settings, require


@dataclass
class _Ranges:
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            limit = 0.9 if name.endswith("zoom") else 180
            require(0 <= value <= limit, f"data.augmentation.{name} must be from 0 to {limit}, not {value}")


@dataclass
class WorldAugmentation(_Ranges):
    bev_zoom: float
    bev_shift: float
    bev_rotation: float
    bev_flip: bool


@dataclass
class CameraAugmentation(WorldAugmentation):
    image_zoom: float
    image_shift: float
    image_rotation: float
    image_flip: bool


@dataclass
class SimpleBEVAugmentation(_Ranges):
    image_zoom: float
    image_shift: float
    image_flip: bool
    bev_flip: bool
    any_reference: bool


@dataclass
class LidarAugmentation(WorldAugmentation):
    paste: int


@dataclass(kw_only=True)
class SourceSettings:
    """Which data, whatever is done with it."""

    root: str
    version: str | None
    split: Any = None
    classes: Any = None
    cameras: list[str] | None = None

    def __post_init__(self) -> None:
        self.split = _split("split", self.split)
        parse_classes(self.classes)

    def open(self, preferred: str | None = None) -> Index:
        classes = parse_classes(self.classes)
        return open_dataset(self.root, self.version, preferred, cameras=self.cameras, classes=classes)


def _split(key: str, value: object) -> str | list[str] | None:
    """Hydra makes a number of a name such as 2024."""
    require(not isinstance(value, dict) and value != [], f"data.{key} must be a split's name, or list scenes")
    if isinstance(value, list):
        return list(map(str, value))
    return None if value is None else str(value)


@dataclass(kw_only=True)
class DataSettings(SourceSettings):
    pipeline: str = "camera"
    train_split: Any
    batch_size: int
    num_workers: int
    balance: bool = False
    augment: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self.train_split = _split("train_split", self.train_split)
        require(self.batch_size >= 1, f"data.batch_size must be at least 1, not {self.batch_size}")
        require(self.num_workers >= 0, f"data.num_workers must be at least 0, not {self.num_workers}")


@dataclass(kw_only=True)
class ImageSettings(DataSettings):
    image_size: list[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            len(self.image_size) == 2
            and all(32 <= side <= 4096 and side % 16 == 0 for side in self.image_size),
            f"data.image_size must be [height, width], in 16s from 32 to 4096, not {self.image_size}",
        )


@dataclass(kw_only=True)
class CameraSettings(ImageSettings):
    crop_top: float
    augmentation: CameraAugmentation

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.crop_top <= 1, f"data.crop_top must be from 0 to 1, not {self.crop_top}")


@dataclass(kw_only=True)
class SimpleBEVSettings(ImageSettings):
    augmentation: SimpleBEVAugmentation


@dataclass(kw_only=True)
class LidarSettings(DataSettings):
    sweeps: int
    augmentation: LidarAugmentation

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.sweeps <= 40, f"data.sweeps must be from 1 to 40, not {self.sweeps}")


_PIPELINES: dict[str, type[DataSettings]] = {
    "camera": CameraSettings,
    "simplebev": SimpleBEVSettings,
    "lidar": LidarSettings,
}


def parse_data(config: Mapping[str, Any]) -> DataSettings:
    name = str(config.get("pipeline", DataSettings.pipeline))
    require(name in _PIPELINES, f"data.pipeline must be one of {', '.join(_PIPELINES)}, not {name}")
    return parse_settings(_PIPELINES[name], config, "data")
