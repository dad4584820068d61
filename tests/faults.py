"""What disks and clusters do to a program."""

import multiprocessing
import os
import resource
import signal
from contextlib import contextmanager


@contextmanager
def file_size_limit(size):
    """As `ulimit -f`. As on a full disk, the write that crosses it is cut short, and the next fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(function):
    """Calls it in a forked process, where it must reach `die`."""
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
