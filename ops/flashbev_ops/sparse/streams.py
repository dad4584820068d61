"""Sites and neighbours are found on a second CUDA stream, beside the products of the layers before.

They depend only on earlier sites. On the caller's stream, reading a count would wait for all those products,
and the GPU would then idle while the host launches the next ones. In a CUDA graph the stream is a branch.
"""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from flashbev_ops.operators import is_traced
from flashbev_ops.sparse.sites import Sites, sorted_keys

Found = tuple[Sites | None, Tensor]

# With fewer, the products are over before the host has launched the next layer. Float32's take longer.
_FEWEST_SITES = 2**18
_FEWEST_IN_FLOAT32 = 2**16


def beside_products(find: Callable[[], Found], sites: Sites, reads_count: bool, dtype: torch.dtype) -> Found:
    """Return `find()`, ready for the current stream. It may read only `sites`, and those they came from."""
    indices = sites.indices
    if is_traced(indices) or not indices.is_cuda:
        return find()
    is_captured = torch.cuda.is_current_stream_capturing()
    device = indices.get_device()
    # Changing streams costs the host, so an eager chain of layers does it at its start and then only to read.
    fewest = _FEWEST_IN_FLOAT32 if reads_count and dtype == torch.float32 else _FEWEST_SITES
    is_worthwhile = indices.shape[0] >= fewest if sites._stream is None else reads_count
    if not (is_captured or is_worthwhile) or device != torch.cuda.current_device():
        return find()
    own, second, done = _streams(device, torch._C._cuda_getCurrentRawStream(device))
    torch.cuda.set_stream(second)
    try:
        # Waiting once brings in sites from elsewhere, and makes the stream a part of the caller's capture.
        if sites._stream != second.cuda_stream or is_captured != torch.cuda.is_current_stream_capturing():
            second.wait_stream(own)
        was_sorted = sites._sorted is not None
        outputs, table = find()
    finally:
        torch.cuda.set_stream(own)
        done.record(second)
        done.wait(own)
    made = [table, *(() if was_sorted else sorted_keys(sites))]
    if outputs is not None:
        made += [outputs.indices, outputs.overflow, *sorted_keys(outputs)]
        outputs._stream = second.cuda_stream
    sites._stream = second.cuda_stream
    for tensor in made:  # Else the second stream could reuse its memory while a product still reads it.
        if tensor is not None:
            tensor.record_stream(own)
    return outputs, table


@lru_cache(64)
def _streams(device: int, handle: int) -> tuple[torch.cuda.Stream, torch.cuda.Stream, torch.cuda.Event]:
    """Return the current stream, of that `handle`, and a second one, which goes first as the host waits."""
    return torch.cuda.current_stream(device), torch.cuda.Stream(device, priority=-1), torch.cuda.Event()
