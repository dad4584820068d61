"""What every layout is read into, before it is written as tables."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from flashbev_det.data.calibration import CameraCalibration, Mount
from flashbev_det.data.labelled import Frustum
from flashbev_det.data.radar_points import RadarFormat
from flashbev_det.geometry.boxes import Cuboids
from flashbev_det.geometry.region import Region
from flashbev_det.geometry.rows import Rows

SCAN_GAP = 1_000_000  # The most microseconds between two scans that count as successive.


@dataclass(frozen=True)
class Capture:
    """One sensor's file of one frame."""

    path: Path
    calibration: CameraCalibration | Mount  # The latter is a LiDAR's or a radar's.
    size: tuple[int, int] = (0, 0)  # An image's width and height.
    radar: RadarFormat | None = None  # Only a radar has one.
    velocity: np.ndarray | None = None  # (3,): a radar's own over the ground, along its axes, if it is known

    @property
    def modality(self) -> str:
        if isinstance(self.calibration, CameraCalibration):
            return "camera"
        return "radar" if self.radar else "lidar"

    @property
    def ego_from_sensor(self) -> np.ndarray:
        mount = self.calibration if isinstance(self.calibration, Mount) else self.calibration.mount
        return mount.ego_from_sensor


@dataclass
class RecordedFrame:
    name: str  # It becomes the sample's token.
    origin: str  # The file and line that describe it, for messages.
    captures: dict[str, Capture]  # By sensor. One that dropped this frame is absent.
    scene: str
    split: str = ""
    microseconds: int | None = None  # All frames have a time, or none has. So it is with the pose.
    global_from_ego: np.ndarray | None = None
    sweeps: list["RecordedFrame"] = field(
        default_factory=list
    )  # Unlabelled frames before it, with only scans.

    @property
    def moments(self) -> list["RecordedFrame"]:
        """Its sweeps and then itself."""
        return [*self.sweeps, self]

    @property
    def scan(self) -> Capture | None:
        return next((each for each in self.captures.values() if each.modality == "lidar"), None)

    @property
    def radars(self) -> dict[str, Capture]:
        return {name: each for name, each in self.captures.items() if each.modality == "radar"}


@dataclass(frozen=True)
class LabelledBoxes(Rows):
    frame: np.ndarray  # (M,) str: the name of its frame
    origin: np.ndarray  # (M,) str objects: its file and line, for messages
    category: np.ndarray  # (M,) str
    cuboids: Cuboids  # In the ego frame of its frame. A velocity that is not given is NaN.
    track: np.ndarray  # (M,) str: shared by one object's boxes within a scene and a category, or empty
    visibility: np.ndarray  # (M,) str: nuScenes' token from "1" to "4", or empty

    @staticmethod
    def none() -> "LabelledBoxes":
        text = np.empty(0, str)
        return LabelledBoxes(text, text, text, Cuboids.from_flat(np.empty((0, 9))), text, text)


@dataclass(frozen=True)
class Recordings:
    frames: list[RecordedFrame]  # By scene, and within a scene in the order of time.
    boxes: LabelledBoxes = field(default_factory=LabelledBoxes.none)
    labelled: Region | None = None  # None leaves it to the boxes to show.
    unlabelled: list[Frustum] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # More to keep, by path from the dataset's root.

    @property
    def has_motion(self) -> bool:
        """Whether times and poses tell how the sensors moved from frame to frame."""
        return self.frames[0].microseconds is not None and self.frames[0].global_from_ego is not None
