"""A first pass over the bags notes each topic's times and the transforms, and keeps no sensor's data."""

import sys
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from flashbev_det.core.errors import UserError, blamed, require
from flashbev_det.data.importers.rosbag import messages
from flashbev_det.data.importers.rosbag.cameras import CameraInfo
from flashbev_det.data.importers.rosbag.storage import (
    CAMERA_INFO,
    CLOUD,
    ODOMETRY,
    TRANSFORMS,
    Bag,
    Message,
    decode,
)
from flashbev_det.data.importers.rosbag.transforms import FrameTree, Link, frame_name, stamp_of
from flashbev_det.data.importers.rosbag.unindexed import RawMessage

_SEAM = 2_000_000  # The most microseconds between two files of one drive.
_SAMPLED_POINTS = 5000

Key = TypeVar("Key")
Part = TypeVar("Part", "Topic", Link)


@dataclass
class Topic:
    """A topic of clouds or of images has its messages numbered through the whole drive."""

    name: str
    is_cloud: bool
    frame: str = ""
    stamps: array = field(default_factory=lambda: array("q"))  # Microseconds, from the headers.
    logged: array = field(default_factory=lambda: array("q"))  # Microseconds, by the recorder's clock.
    faults: dict[int, str] = field(default_factory=dict)  # By a message's number, why it cannot be used.

    fields: tuple[str, ...] = ()  # A cloud's.
    points: int = 0  # The most in one cloud.
    samples: list[np.ndarray] = field(default_factory=list)  # Some points (P, 3) of a few clouds.

    encoding: str = ""  # An image's.
    size: tuple[int, int] = (0, 0)
    ending: str = ".npy"  # Of its files.

    def add(self, raw: RawMessage, logged: int) -> None:
        number = len(self.stamps)
        self.logged.append(logged)
        self.stamps.append(logged)  # It stays if even the header cannot be read.
        try:
            message = decode(raw)
            self.stamps[number] = stamp_of(message)
            self.frame = self.frame or frame_name(message.header.frame_id)
            if self.is_cloud:
                self._add_cloud(message, number)
            else:
                self._add_image(message)
        except UserError as error:
            self.faults[number] = sys.intern(str(error))

    def _add_cloud(self, cloud: Message, number: int) -> None:
        messages.check_cloud(cloud)
        self.points = max(self.points, cloud.width * cloud.height)
        self.fields = self.fields or tuple(each.name.lower() for each in cloud.fields)
        if number.bit_count() <= 1:  # These are ever rarer, and do not depend on the rate of the frames.
            points = messages.lidar_points(cloud)
            self.samples.append(points[:: len(points) // _SAMPLED_POINTS | 1, :3].copy())

    def _add_image(self, image: Message) -> None:
        self.encoding = self.encoding or messages.encoding_of(image)
        size, ending = messages.image_format(image)
        if not any(self.size):
            self.size = size
            self.ending = ending
        first, later = (f"{width} x {height}" for width, height in (self.size, size))
        require(size == self.size, f"its images are {first} at first, and later {later}")

    def extend(self, later: "Topic") -> None:
        self.faults |= {len(self.stamps) + number: fault for number, fault in later.faults.items()}
        self.stamps.extend(later.stamps)
        self.logged.extend(later.logged)
        if later.size != self.size:
            numbers = range(len(self.stamps) - len(later.stamps), len(self.stamps))
            self.faults |= dict.fromkeys(numbers, "its images have another size in a later file")

    @property
    def sound(self) -> np.ndarray:
        """These are the numbers of the messages that can be used."""
        return np.delete(np.arange(len(self.stamps)), list(self.faults))

    @property
    def fault(self) -> str:
        """This says why the topic cannot be read, unless most of its messages can."""
        return next(iter(self.faults.values())) if 2 * len(self.faults) >= len(self.stamps) else ""

    @property
    def has_stamps(self) -> bool:
        """This is false if the driver leaves its headers' times at zero, or never advances them."""
        return any(self.stamps) and 2 * len(set(self.stamps)) > len(self.stamps)

    @property
    def lag(self) -> int:
        """The lag is the usual number of microseconds from a message's stamp until it was logged."""
        return int(np.median(np.subtract(self.logged, self.stamps)))


@dataclass
class Drive:
    """A drive is one continuous recording, which may be spread over several bags. All is by topic."""

    bags: list[Bag]
    sensors: dict[str, Topic] = field(default_factory=dict)
    infos: dict[str, CameraInfo] = field(default_factory=dict)
    odometry: dict[str, Link] = field(default_factory=dict)
    tree: FrameTree = field(default_factory=FrameTree)

    @staticmethod
    def of(bag: Bag) -> "Drive":
        drive = Drive([bag])
        for raw in bag.messages("Surveying"):
            with blamed(f"{bag.path}: {raw.topic}"):
                drive._add(raw)
        return drive

    def _add(self, raw: RawMessage) -> None:
        logged = raw.nanoseconds // 1000
        if raw.kind in TRANSFORMS:
            self.tree.add(decode(raw), logged, is_latched=raw.topic.endswith("tf_static"))
        elif raw.kind == ODOMETRY:
            message = decode(raw)
            ends = frame_name(message.header.frame_id), frame_name(message.child_frame_id)
            link = self.odometry.setdefault(raw.topic, Link(*ends))
            link.add(stamp_of(message), logged, message.pose.pose.position, message.pose.pose.orientation)
        elif raw.kind == CAMERA_INFO:
            if raw.topic not in self.infos and (info := CameraInfo.of(decode(raw))):
                self.infos[raw.topic] = info
        else:
            if raw.topic not in self.sensors:
                self.sensors[raw.topic] = Topic(raw.topic, raw.kind == CLOUD)
            self.sensors[raw.topic].add(raw, logged)

    @property
    def other_topics(self) -> dict[str, str]:
        """These are the types of the topics that we do not read."""
        return {topic: kind for bag in self.bags for topic, kind in bag.other_topics.items()}

    @property
    def span(self) -> tuple[float, float]:
        """These are the first and the last microsecond at which a sensor or else a pose was logged."""
        times = [
            time
            for each in self.sensors.values()
            if each.logged
            for time in (each.logged[0], each.logged[-1])
        ]
        links = [each for each in (*self.tree.links.values(), *self.odometry.values()) if not each.is_latched]
        times = times or [each.rows[row] + each.lag for each in links for row in (0, -8)]
        return (min(times), max(times)) if times else (-np.inf, np.inf)

    def is_continued_by(self, other: "Drive") -> bool:
        """Tell whether a recorder went on in that bag, or another one logged other sensors meanwhile."""
        start, end = self.span
        other_start, other_end = other.span
        if self.sensors.keys() & other.sensors.keys():
            own_end = max(
                self.sensors[name].logged[-1] for name in self.sensors.keys() & other.sensors.keys()
            )
            return other_start > start and abs(other_start - own_end) <= _SEAM
        return other_start <= end + _SEAM and start <= other_end

    def extend(self, later: "Drive") -> None:
        self.bags += later.bags
        self.infos = later.infos | self.infos
        _join(self.sensors, later.sensors)
        _join(self.odometry, later.odometry)
        _join(self.tree.links, later.tree.links)


def _join(earlier: dict[Key, Part], later: dict[Key, Part]) -> None:
    for key, part in later.items():
        if earlier.setdefault(key, part) is not part:
            earlier[key].extend(part)


def survey(bags: Iterable[Bag]) -> list[Drive]:
    """Read the bags once, and join those that belong to one drive."""
    drives: list[Drive] = []
    for part in map(Drive.of, bags):
        if drive := next((each for each in reversed(drives) if each.is_continued_by(part)), None):
            drive.extend(part)
        else:
            drives.append(part)
    return drives
