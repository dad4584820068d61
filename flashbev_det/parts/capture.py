"""Training and the tuned mode capture CUDA graphs, and compiled code is kept between starts."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch

import flashbev_ops
from flashbev_det.data.cache import kept_folder

Outputs = TypeVar("Outputs")


def capture(call: Callable[[], Outputs], warm_ups: int = 2) -> tuple[torch.cuda.CUDAGraph, Outputs]:
    """Capture `call` on the current GPU. Return the graph, and the tensors that each replay overwrites."""
    # Compilation, tuning and first allocations cannot happen inside a capture.
    for _ in range(warm_ups):
        call()
    graph = torch.cuda.CUDAGraph()
    # torch's default stream for captures belongs to the GPU of the process's first capture. The mode lets a
    # data loader's pinning thread call CUDA meanwhile.
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        return graph, call()


@contextmanager
def keeping_compiled() -> Iterator[None]:
    """Within the block, Inductor and Triton use our cache, unless the user has chosen a folder for them.

    torch's own folder does not outlast a reboot.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir
    from triton import knobs

    folder = kept_folder("compiled", _ops_version()).absolute()
    with suppress(OSError):  # Where the cache cannot be written, torch's folder serves.
        folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as restore:
        # torch sets its variable itself, so only the value tells whether the user did.
        if os.access(folder, os.W_OK) and cache_dir() == default_cache_dir():
            restore.callback(os.environ.update, TORCHINDUCTOR_CACHE_DIR=cache_dir())
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
            # Left to torch, this one differs between a first and a second start, which then builds again.
            if "TRITON_CACHE_DIR" not in os.environ:
                restore.callback(os.environ.pop, "TRITON_CACHE_DIR")
                os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
        # A kernel's cache key names the version of `ptxas`. Inductor would switch its workers to torch's own
        # after this process has noted Triton's, so a later start would miss the kernels that they built.
        if "TRITON_PTXAS_PATH" not in os.environ:
            os.environ["TRITON_PTXAS_PATH"] = knobs.nvidia.ptxas.path
            restore.callback(os.environ.pop, "TRITON_PTXAS_PATH")
        yield


@cache
def _ops_version() -> str:
    """Hash the ops' source. torch's keys cover our kernels, but not the Python that launches them."""
    sources = sorted(Path(flashbev_ops.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
