"""Every layout is read into these recordings, whose frames, scenes and classes are named as people write
them.

In a sensor's folder, each is named after its frame.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.region import Region
from flashbev_det.core.geometry.rows import Rows
from flashbev_det.data.sensors.calibration import CameraCalibration, Mount
from flashbev_det.data.sensors.radar import RadarFormat
from flashbev_det.data.tables.labelled import Frustum

_NUMBER = re.compile(r"(\d+(?:\.\d+)?)")


def in_natural_order(names: Iterable[str]) -> list[str]:
    """With frame9 before frame10."""

    def parts(name: str) -> list[object]:
        return [Decimal(part) if place % 2 else part for place, part in enumerate(_NUMBER.split(name))]

    return sorted(names, key=lambda name: (parts(name), name))


def plain(name: str) -> str:
    """What is left of a name in a spreadsheet, which takes 007 and 7.0 for the number 7."""
    if re.fullmatch(r"\d+([.,]\d+)?", name):
        return f"{Decimal(name.replace(',', '.')).normalize():f}"
    return " ".join(unicodedata.normalize("NFC", name).split())  # A Mac stores a name's accents apart.


class FrameNames:
    """Finds the frame that a table's cell means."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)
        self.by_plain: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self.names):
            self.by_plain[plain(name)].append(name)

    def find(self, cell: str, origin: str) -> str:
        if cell in self.names:
            return cell
        readings = {plain(cell)}
        if re.fullmatch(r"[1-9]\d{0,2}([., ]\d{3})+", cell):  # Its marks may part thousands.
            readings.add(re.sub("[., ]", "", cell))
        found = sorted(name for reading in readings for name in self.by_plain.get(reading, ()))
        require(len(found) < 2, f"{origin}: the frame {cell} could be {' or '.join(found)}; write it in full")
        if found:
            return found[0]
        advice = f"a frame is a file's name without its ending, such as {min(self.names)}"
        if re.fullmatch(r"\d[.,]\d+[eE]\+?\d+", cell):
            advice = "a spreadsheet has rounded it, so format that column as text"
        raise UserError(f"{origin}: no sensor has a file of the frame {cell}; {advice}")


def check_spellings(kind: str, names: ArrayLike, origins: Sequence[str] | np.ndarray) -> None:
    """`Car` beside `car` would silently become two classes, and likewise two scenes."""
    distinct, rows = np.unique(names, return_index=True)
    first: dict[str, str] = {}
    for row, name in sorted(zip(rows.tolist(), distinct.tolist(), strict=True)):
        bare = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(".")
        other = first.setdefault(bare, name)
        require(other == name, f"{origins[row]}: the {kind} {name} is also written {other}; spell it one way")


IMAGES = (".jpg", ".jpeg", ".png")
SCANS = (".pcd.bin", ".pcd", ".ply", ".npy", ".bin")


def entry_of(folder: Path, *names: str) -> Path | None:
    """Find the entry that has one of these names in any case, since Windows and macOS tell none apart."""
    wanted = [name.lower() for name in names]
    found = sorted(path for path in folder.glob("*") if path.name.lower() in wanted)
    require(len(found) < 2, f"{folder} has {' and '.join(path.name for path in found)}; keep one")
    return found[0] if found else None


def files_by_frame(folder: Path, endings: tuple[str, ...]) -> dict[str, Path]:
    """Empty if there is no such folder. Hidden files, such as a Mac's `._1.jpg`, are skipped."""
    found: dict[str, Path] = {}
    for name in sorted(os.listdir(folder)) if folder.is_dir() else ():  # noqa: PTH208
        ending = next((each for each in endings if name.lower().endswith(each)), None)
        if ending and not name.startswith("."):
            frame, path = name[: -len(ending)], folder / name
            require(frame not in found, f"{found.get(frame)} and {name} are of the same frame; keep one")
            require(
                not re.search(r"[\\\ud800-\udfff]", name),
                f"{path} has a backslash in its name, or bytes that are no UTF-8: rename it",
            )
            found[frame] = path
    return found


def image_size(path: Path) -> tuple[int, int]:
    """Its width and height, from the header. A link cannot mend an image that datasets would misread."""
    try:
        with Image.open(path, formats=["JPEG", "PNG"]) as image:
            size, mode = image.size, image.mode
            # Without this condition, Pillow would decode every PNG file to look for late metadata.
            turn = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} is neither a JPEG nor a PNG file") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"the image {path} cannot be read: {error}") from error
    require(not mode.startswith("I"), f"the image {path} has 16 bits of grey: save it with 8")
    require(
        turn not in range(2, 9),
        f"the image {path} is turned by its EXIF orientation: save it as it was calibrated, without that tag",
    )
    return size


SCAN_GAP = 1_000_000  # The most microseconds between two scans that count as successive.


@dataclass(frozen=True)
class SensorFile:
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
    captures: dict[str, SensorFile]  # By sensor. One that dropped this frame is absent.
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
    def scan(self) -> SensorFile | None:
        return next((each for each in self.captures.values() if each.modality == "lidar"), None)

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
    is_stationary: bool = False  # Whether the rig is declared to stand still.

    @property
    def has_motion(self) -> bool:
        """Whether times and poses tell how the sensors moved from frame to frame."""
        return self.frames[0].microseconds is not None and self.frames[0].global_from_ego is not None
