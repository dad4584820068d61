"""The files that rosbags does not open are read here, record by record.

A recorder writes a bag's index last, so a power loss leaves none, though each message before it is whole.
rosbags also refuses an MCAP file that holds anything but ROS 2's messages.
"""

import io
import struct
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import apsw
from backports.zstd import ZstdError
from rosbags import rosbag1, rosbag2
from rosbags.rosbag1.reader import Header, RecordType, decompressors, normalize, read_bytes, read_uint32
from rosbags.rosbag2.storage_mcap import decompress, read_exact, read_string
from rosbags.serde import SerdeError
from rosbags.typesys.msg import normalize_msgtype

from flashbev_det.core.errors import UserError, require
from flashbev_det.data.importers.rosbag import sqlite

# What the readers and their decompressors raise on a damaged file.
DAMAGE = (
    *(rosbag1.ReaderError, rosbag2.ReaderError, SerdeError, apsw.Error, ZstdError, struct.error),
    *(ValueError, LookupError, TypeError, AssertionError, RuntimeError, EOFError, OverflowError, OSError),
)

_ROS1_MAGIC = b"#ROSBAG V2.0\n"
_MCAP_MAGIC = b"\x89MCAP0\r\n"
_SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _DATA_END = 3, 4, 5, 6, 15  # MCAP's opcodes.
_BLOCK = 2**20


class RawMessage(NamedTuple):
    topic: str
    kind: str  # Its type, as ROS 2 names it.
    is_ros1: bool
    nanoseconds: int  # When it was logged.
    data: bytes


class CutOff(Exception):
    """The file ends early, and all its whole messages have been given. The text says what is left unread."""


def read_unindexed(path: Path) -> Iterator[RawMessage]:
    """Yield the messages of a file of any of the three formats, and then raise `CutOff` if it ends early."""
    with path.open("rb") as file:
        magic = file.read(len(sqlite.MAGIC))
        end = _written_size(file)
        if magic == sqlite.MAGIC:
            rows = sqlite.logged_rows(path) if sqlite.has_log(path) else sqlite.recovered_rows(file, end)
            yield from (RawMessage(topic, kind, False, logged, data) for topic, kind, logged, data in rows)
            raise CutOff
        is_ros1 = magic.startswith(_ROS1_MAGIC)
        # A recorder that has just begun its next file leaves an empty one.
        require(is_ros1 or magic.startswith(_MCAP_MAGIC) or not end, f"{path} is no ROS bag or MCAP file")
        file.seek(len(_ROS1_MAGIC if is_ros1 else _MCAP_MAGIC))
        try:
            if is_ros1:
                yield from _ros1_messages(file, end, {})
            elif (yield from _McapRecords().messages(file, end)):
                return
        except DAMAGE:
            pass
        unread = (end - file.tell()) // _BLOCK
        raise CutOff(f" Its last {unread} MiB are damaged." if unread > 0 else "")


def _written_size(file: BinaryIO) -> int:
    """Give a file's size without the zeros at its end, which a disk had reserved but not yet filled."""
    end = file.seek(0, io.SEEK_END)
    while end:
        start = file.seek(max(end - _BLOCK, 0))
        if filled := len(file.read(end - start).rstrip(b"\0")):
            return start + filled
        end = start
    return 0


def _ros1_messages(file: BinaryIO, end: int, topics: dict[int, tuple[str, str]]) -> Iterator[RawMessage]:
    """Yield the messages of a ROS 1 bag or chunk. `topics` collects each connection's topic and type."""
    while file.tell() < end:
        header = Header.read(file)
        kind = header.get_uint8("op")
        if "encryptor" in header:
            raise UserError("an encrypted bag cannot be read")
        if kind == RecordType.CONNECTION:
            name = normalize_msgtype(Header.read(file).get_string("type"))
            topics[header.get_uint32("conn")] = normalize(header.get_string("topic")), name
            continue
        size = read_uint32(file)
        if kind == RecordType.CHUNK and header.get_string("compression") == "none":
            continue  # Its records follow as they are, even if its size was never filled in.
        if file.tell() + size > end:
            return
        data = read_bytes(file, size)
        if kind == RecordType.CHUNK:
            records = decompressors[header.get_string("compression")](data)
            yield from _ros1_messages(io.BytesIO(records), len(records), topics)
        elif kind == RecordType.MSGDATA:
            yield RawMessage(*topics[header.get_uint32("conn")], True, header.get_time("time"), data)


class _McapRecords:
    """An MCAP file's schemas and channels are kept here, since its later records refer to them."""

    def __init__(self) -> None:
        self.schemas: dict[int, str] = {}
        self.channels: dict[int, tuple[str, str, bool]] = {}  # The start of a `RawMessage`.

    def messages(self, file: BinaryIO, end: int) -> Generator[RawMessage, None, bool]:
        """Yield the messages of the file or of a chunk, and return whether the file's data ended properly."""
        while file.tell() < end:
            opcode, size = struct.unpack("<BQ", read_exact(file, 9))
            if opcode == _DATA_END:
                return True
            if opcode == _CHUNK:
                *_, plain_size, checksum = struct.unpack("<QQQI", read_exact(file, 28))
                compression = read_string(file)
                (size,) = struct.unpack("<Q", read_exact(file, 8))
                if not compression and file.tell() + size > end:
                    continue  # Its first records are whole.
            if not opcode or file.tell() + size > end:
                break
            content = read_exact(file, size)
            if opcode == _CHUNK:
                records = decompress(content, compression, plain_size, checksum)
                yield from self.messages(io.BytesIO(records), len(records))
            elif opcode == _MESSAGE:
                channel, _, logged, _ = struct.unpack_from("<HIQQ", content)
                yield RawMessage(*self.channels[channel], logged, content[22:])
            elif opcode in (_SCHEMA, _CHANNEL):
                self._define(opcode, io.BytesIO(content))
        return False

    def _define(self, opcode: int, record: BinaryIO) -> None:
        (number,) = struct.unpack("<H", record.read(2))
        if opcode == _SCHEMA:
            self.schemas[number] = read_string(record)
            return
        (schema,) = struct.unpack("<H", record.read(2))
        topic = read_string(record)
        encoding = read_string(record)
        name = self.schemas.get(schema, "")
        if encoding in ("ros1", "cdr") and "/" in name:
            self.channels[number] = topic, normalize_msgtype(name), encoding == "ros1"
        else:  # It keeps its encoding's name, by which a file without any of ROS's messages is refused.
            self.channels[number] = topic, f"{name} in {encoding}", False
