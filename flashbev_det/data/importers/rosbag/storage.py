"""A bag's files are found, and their messages are read in the order in which they were logged."""

import logging
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from backports import zstd
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore
from tqdm import tqdm

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import writing
from flashbev_det.data.importers.names import in_natural_order
from flashbev_det.data.importers.rosbag.sqlite import is_unfinished
from flashbev_det.data.importers.rosbag.unindexed import DAMAGE, CutOff, RawMessage, read_unindexed

log = logging.getLogger(__name__)

CLOUD = "sensor_msgs/msg/PointCloud2"
IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
ODOMETRY = "nav_msgs/msg/Odometry"
TRANSFORMS = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")

Message = Any  # rosbags makes a class for each type of message as it runs.

_TYPES = (CLOUD, IMAGE, COMPRESSED_IMAGE, CAMERA_INFO, ODOMETRY, *TRANSFORMS)
_ENDINGS = (".bag", ".bag.active", ".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_METADATA = "metadata.yaml"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def find_bags(source: Path) -> list[Path]:
    """List the bags that `source` is or holds. A bag is a file, or a folder that ROS 2 has finished."""
    source = source.parent if source.name == _METADATA else source
    if not source.is_dir():
        return [source] if source.name.lower().endswith(_ENDINGS) else []
    if _is_ros2_folder(source):
        return [source]
    folders = [path for path in _entries(source) if path.is_dir()]
    inner = [bag for each in folders for bag in ([each] if _is_ros2_folder(each) else _files(each))]
    return _files(source) + inner


def _is_ros2_folder(folder: Path) -> bool:
    return (folder / _METADATA).is_file() and any([*folder.glob("*.db3*"), *folder.glob("*.mcap*")])


def _entries(folder: Path) -> list[Path]:
    return [folder / name for name in in_natural_order(path.name for path in folder.glob("[!.]*"))]


def _files(folder: Path) -> list[Path]:
    """List a folder's bags. A recorder that died while it compressed one has left the whole file too."""
    files = [path for path in _entries(folder) if path.name.lower().endswith(_ENDINGS) and path.is_file()]
    return [path for path in files if path.with_suffix("") not in files]


def _decompressed(path: Path, scratch: Path) -> Path:
    """Unpack a file that ROS 2 has compressed as a whole, as far as it goes."""
    plain = Path(tempfile.mkdtemp(dir=scratch), path.stem)
    up_to_a_cut = suppress(EOFError, zstd.ZstdError)
    with writing(plain), zstd.open(path) as source, plain.open("wb") as target, up_to_a_cut:
        shutil.copyfileobj(source, target)
    return plain


class Bag:
    """A bag is read by its index if rosbags opens it, and otherwise from its start, as far as it goes."""

    def __init__(self, path: Path, reader: rosbag1.Reader | rosbag2.Reader | None) -> None:
        self.path = path
        self.is_cut_off = False  # This is known once it has been read.
        self.other_topics: dict[str, str] = {}  # So are the types of the topics that we do not read.
        self._reader = reader

    @staticmethod
    def open(path: Path, stack: ExitStack, scratch: Path) -> list["Bag"]:
        """Open a bag until `stack` closes. A ROS 2 folder that is damaged gives each of its files."""
        if path.suffix == ".zstd":
            return Bag.open(_decompressed(path, scratch), stack, scratch)
        databases = [each for each in (_files(path) if path.is_dir() else [path]) if each.suffix == ".db3"]
        if not any(map(is_unfinished, databases)):  # rosbags would open it, and overlook or falsify rows.
            try:
                is_ros1 = path.name.lower().endswith(_ENDINGS[:2])
                reader = rosbag1.Reader(path) if is_ros1 else rosbag2.Reader(path)
                stack.enter_context(reader)
                return [Bag(path, reader)]
            except DAMAGE as error:
                require(not path.is_dir() or _files(path), f"{path} cannot be read: {error}")
        if path.is_dir():
            return [bag for file in _files(path) for bag in Bag.open(file, stack, scratch)]
        return [Bag(path, None)]

    @property
    def name(self) -> str:
        name = self.path.resolve().name if self.path.is_dir() else self.path.name
        return next((name[: -len(each)] for each in _ENDINGS if name.lower().endswith(each)), name)

    def messages(self, task: str, topics: Collection[str] | None = None) -> Iterator[RawMessage]:
        """Yield the messages of these `topics`, or else of all types that we read, under a progress bar."""

        def is_wanted(topic: str, kind: str) -> bool:
            if kind not in _TYPES:
                self.other_topics[topic] = kind
            return kind in _TYPES and (topics is None or topic in topics)

        reader = self._reader
        count = None
        if reader is None:
            found = (each for each in read_unindexed(self.path) if is_wanted(each.topic, each.kind))
        elif wanted := [each for each in reader.connections if is_wanted(each.topic, each.msgtype)]:
            count = sum(each.msgcount for each in wanted)
            is_ros1 = isinstance(reader, rosbag1.Reader)
            found = (
                RawMessage(c.topic, c.msgtype, is_ros1, time, data)
                for c, time, data in reader.messages(wanted)
            )
        else:
            return
        try:
            yield from tqdm(found, f"{task} {self.name}", count, unit="message", disable=None)
        except CutOff as cut:
            if not self.is_cut_off:
                log.warning(
                    "%s was cut off, as by a power loss. Its whole frames are taken.%s", self.path, cut
                )
            self.is_cut_off = True
        except DAMAGE as error:
            raise UserError(f"{self.path} cannot be read: {error}") from error


def decode(raw: RawMessage) -> Message:
    """Deserialize a message. The types that we read have not changed between the releases of either ROS."""
    types = _types(raw.is_ros1)
    try:
        if raw.is_ros1:
            return types.deserialize_ros1(raw.data, raw.kind)
        # Only a finished bag says that its messages are compressed one by one.
        is_compressed = raw.data[:4] == _ZSTD_MAGIC
        return types.deserialize_cdr(zstd.decompress(raw.data) if is_compressed else raw.data, raw.kind)
    except DAMAGE as error:
        raise UserError(f"a message is damaged, or is no standard {raw.kind}") from error


@cache
def _types(is_ros1: bool) -> Typestore:
    types = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    for name in set(TRANSFORMS) - set(types.types):
        types.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", name))
    return types
