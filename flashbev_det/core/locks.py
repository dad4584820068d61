"""A lock that ends with its process, on any file system.

`flock` is exact where it works. But a cluster's file system may lack it, or apply it within each node only.
So the holder also touches the lock's file every second, and a file that has gone still is taken over.
filelock has no such heartbeat: without `flock` it fails, or leaves a lock that no other node can break.
"""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 15.0  # Parsing a large table keeps Python from running the heartbeat for several seconds.


class Held(Exception):
    """Another process has the lock."""


@contextmanager
def locked(path: Path, *, listen: bool = True) -> Iterator[None]:
    """Holds the file `path`, and removes it afterwards. Raises `Held` if a live process has it.

    Args:
        listen: Whether to wait for a heartbeat where `flock` cannot tell that the last holder is dead.
    """
    try:
        file, is_new = path.open("xb", buffering=0), True
    except FileExistsError:
        file, is_new = path.open("ab", buffering=0), False
    with file:
        # A forked data worker would keep the lock for a while after its parent was killed.
        os.register_at_fork(after_in_child=file.close)
        host, has_flock = socket.gethostname().encode(), _flock(file)
        try:
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                raise Held  # It changed hands while we opened it.
            is_free = is_new or (has_flock and path.read_bytes() in (b"", host))
        except FileNotFoundError:
            raise Held from None
        if not is_free and listen and has_heartbeat(path):
            raise Held
        with suppress(OSError):  # A full disk is better reported with the name of a real output.
            file.truncate(0)
            file.write(host)
        try:
            with _beating(file):
                yield
        finally:
            with suppress(OSError):
                path.unlink()


def has_heartbeat(path: Path) -> bool:
    """Watches a lock's file for a change, because the clocks of two nodes cannot be compared."""

    def changed_at() -> int:
        with path.open("rb") as file:  # Opening it makes NFS ask the server.
            return os.fstat(file.fileno()).st_mtime_ns

    try:
        first, deadline = changed_at(), time.monotonic() + _SILENT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 10)
            if changed_at() != first:
                return True
    except FileNotFoundError:  # Only a live holder removes it.
        return True
    return False


def _flock(file: BinaryIO) -> bool:
    """False if the file system has no locks, which it reports as ENOSYS, ENOLCK, EOPNOTSUPP or otherwise."""
    try:
        fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Held from None
    except OSError:
        return False
    return True


@contextmanager
def _beating(file: BinaryIO) -> Iterator[None]:
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(_BEAT_SECONDS):
            with suppress(OSError):
                os.utime(file.fileno())

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
