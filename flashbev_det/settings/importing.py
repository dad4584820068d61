"""The settings of `flashbev import`."""

from dataclasses import dataclass
from typing import Any

from flashbev_det.errors import require
from flashbev_det.settings.data import Source
from flashbev_det.settings.schema import key


@dataclass(kw_only=True)
class BinaryScans:
    scan_columns: list[str] | None = key(
        "The columns of a .bin scan; by default x, y, z, intensity and, except for KITTI, ring.", None
    )
    scan_dtype: str | None = key(
        "The type of a .bin scan's numbers; by default float32.",
        None,
        choices=("float16", "float32", "float64"),
    )

    def source(self) -> Source:
        return Source(scan_columns=self.scan_columns, scan_dtype=self.scan_dtype)


@dataclass(kw_only=True)
class Import:
    source: str = key("The folder of your recordings.")
    format: str = key("Its layout.", "folder", choices=("folder", "kitti"))
    val_share: float | None = key(
        "The share of scenes for validation, if the source names no splits; by default 0.2.",
        None,
        limits=(0.01, 0.99),
    )
    lidar_height: float | None = key(
        "For KITTI's layout, the LiDAR's height above the ground; by default as the labels show it.",
        None,
        limits=(0, 100),
    )
    labelled: Any = key(
        "Where objects are labelled: all, cameras or {bearing:[from,to],range:metres}; by default inferred.",
        None,
    )
    empty_frames: bool = key("Whether frames without a box show no object, or else are unlabelled.", False)
    data: BinaryScans

    def __post_init__(self) -> None:
        require(
            self.lidar_height is None or self.format == "kitti",
            "lidar_height is for KITTI's layout: here, the LiDAR's translation in rig.yaml gives its height",
        )
        require(
            not self.empty_frames or self.format == "folder",
            "empty_frames is for the folder format: in KITTI's layout, such a frame has an empty label file",
        )
        self.data.source()  # This checks the columns.
