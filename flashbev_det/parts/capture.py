"""Training and the tuned mode capture CUDA graphs, and compiled code is kept between starts."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import flashbev_ops
from flashbev_det.data.cache import kept_folder

Outputs = TypeVar("Outputs")

# By GPU. All captures share them, since each stream keeps memory of its own.
_SIDE_STREAMS: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


def capture(call: Callable[[], Outputs], warm_ups: int = 2) -> tuple[torch.cuda.CUDAGraph, Outputs]:
    """Capture `call` on the current GPU. Return the graph, and the tensors that each replay overwrites."""
    # Compilation, tuning and first allocations cannot happen inside a capture.
    for _ in range(warm_ups):
        call()
    graph = torch.cuda.CUDAGraph()
    # torch's default stream for captures belongs to the GPU of the process's first capture. The mode lets a
    # data loader's pinning thread call CUDA meanwhile.
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        try:
            return graph, call()
        finally:  # After an error too, since a capture cannot end while another stream is a part of it.
            _join(_SIDE_STREAMS[torch.cuda.current_device()])


def side_by_side(calls: Sequence[Callable[[], Outputs]], inputs: object) -> list[Outputs]:
    """Make independent calls, which within `capture` run at the same time.

    One call's small kernels then fill the gaps of another's, in the backward pass too. Eagerly that would
    gain nothing, since the host launches one call after the other.

    Args:
        inputs: Every tensor that the calls read, in tuples, lists and dictionaries. The calls must not change
            those, nor share any other state, such as the tables of `Sites`.
    """
    shared = [] if torch.compiler.is_compiling() or len(calls) < 2 else _on_gpu(inputs)
    if not (shared and torch.cuda.is_current_stream_capturing()):
        return [call() for call in calls]
    usual = torch.cuda.current_stream()
    known = _SIDE_STREAMS[torch.cuda.current_device()]
    known += [torch.cuda.Stream() for _ in calls[1 + len(known) :]]
    streams = known[: len(calls) - 1]
    for stream in streams:
        stream.wait_stream(usual)
        for tensor in shared:  # Else its own stream could reuse its memory while this one reads it.
            tensor.record_stream(stream)
    results = []
    for call, stream in zip(calls, (usual, *streams), strict=True):
        with torch.cuda.stream(stream):
            results.append(call())
    _join(streams)
    for tensor in _on_gpu(results[1:]):
        tensor.record_stream(usual)
    return results


def _join(streams: Sequence[torch.cuda.Stream]) -> None:
    """Let the current stream wait for those of `streams` that are a part of its capture."""
    usual = torch.cuda.current_stream()
    for stream in streams:
        with torch.cuda.stream(stream):
            if torch.cuda.is_current_stream_capturing():
                usual.wait_stream(stream)


def _on_gpu(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_cuda]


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
