"""How a data worker starts."""

import os
import signal
import threading

import cv2
from lightning_fabric.utilities.seed import pl_worker_init_function


def start_worker(number: int) -> None:
    """Seed it apart from other processes' workers, and let only its own parent end it with SIGTERM.

    A scheduler signals every process of a job. A worker that died of that would stop the run before it saves.
    """
    pl_worker_init_function(number)
    # The workers already fill the cores, and OpenCV would give each one a spinning thread for every core.
    cv2.setNumThreads(0)
    if hasattr(signal, "sigwaitinfo"):  # Linux.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_told, args=(os.getppid(),), daemon=True).start()


def _exit_when_told(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
