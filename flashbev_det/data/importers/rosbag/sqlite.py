"""The rows of a ROS 2 bag's database are recovered after its recorder has died.

SQLite finds rows through a tree of pages, whose upper ones may lie after a cut. Then it gives none of them,
or fills some with zeros. So the tree's leaves are read here, by https://www.sqlite.org/fileformat2.html.
"""

import struct
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import BinaryIO, cast

import apsw

MAGIC = b"SQLite format 3\0"

_HEADER = struct.Struct(">16xH2xB7xI68x")  # A page's size, its reserved bytes, and the number of pages.
_TABLE_LEAF = b"\x0d"
_INTEGER_SIZES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0)  # By serial type. Larger types are bytes and texts.

Row = tuple[str, str, int, bytes]  # A message's topic, its type, the nanosecond of its logging, and its data.
Value = int | str | bytes


def has_log(path: Path) -> bool:
    """Tell whether a database has rows in its write-ahead log, which SQLite moves when it closes the file."""
    log = path.with_name(f"{path.name}-wal")
    return log.is_file() and log.stat().st_size > 0


def is_unfinished(path: Path) -> bool:
    """Tell whether a database has a write-ahead log, another size than it states, or an empty last page."""
    with path.open("rb") as file:
        size, _, count = _geometry(file)
        file.seek(max(count - 1, 0) * size)
        last = file.read(size + 1)
    return has_log(path) or len(last) != size or not any(last)


def logged_rows(path: Path) -> Iterator[Row]:
    """Yield the messages of a database and of its write-ahead log."""
    query = "SELECT name, type, timestamp, data FROM messages CROSS JOIN topics ON topics.id = topic_id"
    with closing(apsw.Connection(str(path), apsw.SQLITE_OPEN_READONLY)) as database:
        yield from database.execute(query)


def recovered_rows(file: BinaryIO, end: int) -> Iterator[Row]:
    """Yield each message that lies wholly within the first `end` bytes."""
    pages = _Pages(file, end)
    topics: dict[Value, tuple[str, str]] = {}
    for number, row in pages.rows(whole=False):
        if row[3:4] == ["cdr"]:  # The columns are id, name, type and serialization_format.
            topics[number] = cast(tuple[str, str], tuple(row[1:3]))
    for _, row in pages.rows(whole=True):
        match row:
            case [_, int(topic), int(logged), bytes(data)] if topic in topics:
                yield *topics[topic], logged, data


def _geometry(file: BinaryIO) -> tuple[int, int, int]:
    """Give the bytes of a page, those of them that hold data, and the stated number of pages."""
    file.seek(0)
    size, reserved, count = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    size = size if size > 1 else 2**16
    return size, size - reserved, count


class _Pages:
    """These are the whole pages among a database's first `end` bytes. They are numbered from 1."""

    def __init__(self, file: BinaryIO, end: int) -> None:
        self._file = file
        self._size, self._usable, _ = _geometry(file)
        self._count = end // self._size
        # The first page lists the tables.
        self._leaves = [page for page in range(2, self._count + 1) if self._read(page, 1) == _TABLE_LEAF]

    def rows(self, *, whole: bool) -> Iterator[tuple[int, list[Value]]]:
        """Yield the rows of all tables with their ids: the `whole` ones, or else each as far as its leaf."""
        for leaf in self._leaves:
            page = self._read(leaf, self._usable)
            (cells,) = struct.unpack_from(">H", page, 3)
            for place in struct.unpack_from(f">{cells}H", page, 8):
                size, place = _varint(page, place)
                number, place = _varint(page, place)
                end = place + self._in_leaf(size)
                record = page[place:end]
                if whole:
                    record += self._overflow(int.from_bytes(page[end : end + 4], "big"), size - len(record))
                if len(record) == size or not whole:
                    yield number, _values(record)

    def _read(self, page: int, size: int) -> bytes:
        self._file.seek((page - 1) * self._size)
        return self._file.read(size)

    def _in_leaf(self, size: int) -> int:
        """Count the bytes of a record that its leaf holds. The rest is in a chain of overflow pages."""
        most = self._usable - 35
        least = (self._usable - 12) * 32 // 255 - 23
        filling = least + (size - least) % (self._usable - 4)
        return size if size <= most else filling if filling <= most else least

    def _overflow(self, page: int, size: int) -> bytes:
        """Read up to `size` bytes of the chain that begins at `page`."""
        content = bytearray()
        while len(content) < min(size, self._count * self._size) and 1 < page <= self._count:
            link = self._read(page, self._usable)
            content += link[4:]
            page = int.from_bytes(link[:4], "big")
        return bytes(content[:size])


def _values(record: bytes) -> list[Value]:
    """Decode a row. Its id's column is stored as NULL, which becomes 0."""
    start, place = _varint(record, 0)
    header_end = start
    values: list[Value] = []
    while place < header_end:
        kind, place = _varint(record, place)
        size = _INTEGER_SIZES[kind] if kind < len(_INTEGER_SIZES) else (kind - 12) // 2
        content = record[start : start + size]
        start += size
        if kind < len(_INTEGER_SIZES):
            values.append(1 if kind == 9 else int.from_bytes(content, "big", signed=True))
        else:
            values.append(content.decode(errors="replace") if kind % 2 else content)
    return values


def _varint(content: bytes, place: int) -> tuple[int, int]:
    """Give the number that begins at `place`, with seven bits in each byte, and the place after it."""
    number = 0
    while content[place] & 0x80:
        number = (number | content[place] & 0x7F) << 7
        place += 1
    return number | content[place], place + 1
