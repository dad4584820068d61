"""Output sites and neighbour tables are found on the device. The memory needed grows with the sites."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flashbev_ops.backend import blocks
from flashbev_ops.launch import wrap_triton
from flashbev_ops.operators import operator
from flashbev_ops.sparse.kernels.tables import indices_kernel, reach_kernel, table_kernel
from flashbev_ops.sparse.sites import Sites, distinct, key_dtype, marked_indices, sorted_keys
from flashbev_ops.sparse.window import Window

_BLOCK = 256
# Marking cells is several times faster than sorting keys. It is used while the marks, of a byte each, are
# no more than about twice a neighbour table.
_CELLS_PER_SITE = 256


@operator("indices_of")
def indices_of(keys: Tensor, shape: list[int]) -> Tensor:
    """Undo `site_keys`, giving (R, 1 + D) int32."""
    count = keys.shape[0]
    out = keys.new_empty((count, 1 + len(shape)), dtype=torch.int32)
    launch = wrap_triton(indices_kernel, out)[(blocks(count, _BLOCK),)]
    launch(keys.contiguous(), out, count, *_in_3d(shape), len(shape), _BLOCK)
    return out


def reached_keys(sites: Sites, window: Window, shape: tuple[int, ...], capacity: int | None) -> Tensor:
    """Find the keys of the output cells whose window holds a site, sized as by `marked_indices`."""
    volume = sites.batch * math.prod(shape)
    mark = volume <= _CELLS_PER_SITE * sites.indices.shape[0]
    found = reach(sites.indices, sites.batch, list(sites.shape), list(shape), geometry_of(window), mark)
    return marked_indices(found, capacity, volume) if mark else distinct(found, capacity)


@operator("reach")
def reach(
    indices: Tensor, batch: int, shape: list[int], out_shape: list[int], geometry: list[int], mark: bool
) -> Tensor:
    """Return a flag for each output cell if `mark`, and else the outputs' keys, with repeats and padding."""
    count = indices.shape[0]
    volume = batch * math.prod(out_shape)
    if mark:
        out = indices.new_zeros(volume, dtype=torch.int8)
    else:
        most = math.prod(map(blocks, geometry[:3], geometry[3:6]))
        out = indices.new_full((most * count + 1,), volume, dtype=key_dtype(volume))
    sizes = count, batch, *_in_3d(shape), *_in_3d(out_shape)
    launch = wrap_triton(reach_kernel, out)[(blocks(count, _BLOCK),)]
    launch(indices, out, *sizes, *geometry, len(shape), mark, _BLOCK)
    return out


def neighbours(inputs: Sites, outputs: Sites, window: Window) -> Tensor:
    """Return (taps + 1, R') int32: the input row under each output's taps, or -1; and last the patterns."""
    overflow = None if window.submanifold else outputs.overflow
    keys, rows = sorted_keys(inputs)
    layout = inputs.batch, list(outputs.shape), list(inputs.shape), geometry_of(window)
    return neighbour_table(outputs.indices, keys, rows, overflow, *layout, False)


@operator("neighbour_table")
def neighbour_table(
    indices: Tensor,
    keys: Tensor,
    rows: Tensor | None,
    overflow: Tensor | None,
    batch: int,
    shape: list[int],
    keys_shape: list[int],
    geometry: list[int],
    backward: bool,
) -> Tensor:
    """See `table_kernel`. If `backward`, `indices` are a convolution's inputs and `keys` its outputs."""
    count = indices.shape[0]
    is_narrow = bool(batch * math.prod(keys_shape) < 2**30)
    out = indices.new_empty((math.prod(geometry[:3]) + 1, count))
    sizes = count, batch, *_in_3d(shape), keys.shape[0], *_in_3d(keys_shape)
    launch = wrap_triton(table_kernel, out)[(blocks(count, _BLOCK),)]
    settings = *geometry, len(shape), backward, is_narrow, _BLOCK
    launch(indices, keys, rows, overflow, out, *sizes, *settings, num_warps=_BLOCK // 32)
    return out


def geometry_of(window: Window) -> list[int]:
    """Return the kernel's sizes, strides and paddings along z, y and x."""
    kernel, stride, padding, _ = window
    return [*kernel, *stride, *padding] if len(kernel) == 3 else [1, *kernel, 1, *stride, 0, *padding]


def _in_3d(shape: Sequence[int]) -> Sequence[int]:
    return (1, *shape)[-3:]
