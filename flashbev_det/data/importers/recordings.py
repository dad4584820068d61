"""An importer reads its own layout into these recordings. Splitting and writing them is shared."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.region import Region
from flashbev_det.core.geometry.rows import Rows
from flashbev_det.data.sensors.calibration import CameraCalibration, Mount
from flashbev_det.data.sensors.radar import RadarFormat
from flashbev_det.data.tables.expansion import Layers
from flashbev_det.data.tables.index import in_camera_order
from flashbev_det.data.tables.labelled import Frustum

SCAN_GAP = 1_000_000  # The most microseconds between two scans that count as successive.
NO_SPLIT = "-"  # The split of a scene that is kept out of all splits.
ORIGINAL = "original"  # In a dataset that was made from another: the link to that.


@dataclass(frozen=True)
class SensorFile:
    """This is what one sensor recorded in one frame."""

    path: Path
    calibration: CameraCalibration | Mount  # The latter is a LiDAR's or a radar's.
    size: tuple[int, int] = (0, 0)  # An image's width and height.
    radar: RadarFormat | None = None  # Only a radar has one.
    velocity: np.ndarray | None = None  # (3,): a radar's own over the ground, along its axes, if it is known
    # A sensor that is not in step with its frame has a time of its own, and the vehicle's pose (4, 4) then.
    microseconds: int | None = None
    global_from_ego: np.ndarray | None = None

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
    """A frame is one moment, at or near which some of the sensors each recorded a file."""

    name: str  # It becomes the sample's token.
    origin: str  # The file and line that describe it, for messages.
    captures: dict[str, SensorFile]  # By sensor. One that dropped this frame is absent.
    scene: str
    split: str = ""
    microseconds: int | None = None  # All frames have a time, or none has.
    global_from_ego: np.ndarray | None = None  # (4, 4). All frames have a pose, or none has.
    # The frames before this one that are unlabelled or beyond the wanted rate, with only their scans.
    sweeps: list["RecordedFrame"] = field(default_factory=list)
    is_labelled: bool = False  # True if it is known to be, so that it counts even without a box.

    def ego_from(self, capture: SensorFile) -> np.ndarray:
        """Give where a sensor was when it recorded (4, 4), in the ego frame of this frame's own time."""
        if capture.global_from_ego is None:
            return capture.ego_from_sensor
        return np.linalg.inv(self.pose) @ capture.global_from_ego @ capture.ego_from_sensor

    def as_sweep(self) -> list["RecordedFrame"]:
        """Give this frame with only its scans, to precede a later one. The list is empty if it has none."""
        scans = {name: each for name, each in self.captures.items() if each.modality != "camera"}
        return [replace(self, captures=scans, sweeps=[])] if scans else []

    @property
    def pose(self) -> np.ndarray:
        """The tables get this `global_from_ego`. Without a known pose, the global frame is the ego frame."""
        return np.eye(4) if self.global_from_ego is None else self.global_from_ego

    @property
    def moments(self) -> list["RecordedFrame"]:
        """A frame's moments are its sweeps and then itself."""
        return [*self.sweeps, self]

    @property
    def lidars(self) -> dict[str, SensorFile]:
        return {name: each for name, each in self.captures.items() if each.modality == "lidar"}

    @property
    def radars(self) -> dict[str, SensorFile]:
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
    maps: dict[str, Layers] = field(default_factory=dict)  # By scene, in the frame of the poses.
    is_stationary: bool = False  # Whether the rig is declared to stand still.
    lidar_order: list[str] = field(default_factory=list)  # The first LiDAR gives a cloud its frame.
    scan_columns: list[str] | None = None  # Of raw scans, if the format has its own.
    scan_dtype: str | None = None
    is_unpacked: bool = False  # Whether the files were made for this import, and so move into the dataset.
    original: Path | None = None  # The earlier import that has all these frames.
    # Unless it is "known" which frames were recorded together, each is a scene of its own. Their order may
    # then still be that of the recording ("unknown"), or evidently is not ("shuffled").
    scenes: Literal["known", "unknown", "shuffled"] = "known"

    @property
    def moments(self) -> list[RecordedFrame]:
        """These are all frames with their sweeps, in the same order."""
        return [moment for frame in self.frames for moment in frame.moments]

    @property
    def has_motion(self) -> bool:
        """This is true if times and poses tell how the sensors moved from frame to frame."""
        return self.frames[0].microseconds is not None and self.frames[0].global_from_ego is not None


def name_apart(frames: list[RecordedFrame]) -> None:
    """Put its scene's name before that of each frame and sweep, if two scenes share such a name."""
    moments = [moment for frame in frames for moment in frame.moments]
    if len({moment.name for moment in moments}) < len(moments):
        for moment in moments:
            moment.name = f"{moment.scene}-{moment.name}"


def leading_sensor(modalities: dict[str, str]) -> str:
    """Name the sensor whose time and ego frame are a frame's, as a dataset's reader takes them.

    That is the first LiDAR of these sensors, or else the first camera by name, or else a radar.
    """
    lidars = [name for name, modality in modalities.items() if modality == "lidar"]
    cameras = [name for name, modality in modalities.items() if modality == "camera"]
    return [*lidars, *in_camera_order(cameras), *sorted(modalities)][0]
