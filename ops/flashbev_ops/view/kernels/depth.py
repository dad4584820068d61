"""The forward and backward kernels share these Triton functions for the depth weights.

`volume` describes one sample's (N, D, H, W) weights as (pointer, strides, bins), where `bins` is D, the first
bin's depth and the bins per metre. A weight is one number for all of a sample's channels, so the thread that
computes a voxel's geometry also reads it, and folds it into the taps' weights.

Loads and atomics are flattened, because Triton 3.6 lays a scattered 2D access out by columns, and would
transpose its operands through shared memory.
"""

import triton
import triton.language as tl

from flashbev_ops.view.kernels.geometry import window


@triton.jit
def depth_window(bins: tl.tuple, distance: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Return the first of the two bins around a depth, both linear weights, and whether to touch them.

    It must not take the weights' pointer. Its result leads to an atomic's address, so `torch.compile` would
    conclude that the kernel writes to the weights.
    """
    count, near, per_metre = bins
    first, nearer, farther = window(tl.where(wanted, (distance - near) * per_metre, -1.0), count)
    return first.to(tl.int64), nearer, farther, nearer + farther > 0


@triton.jit
def _load(source: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(tl.ravel(source), tl.ravel(wanted), 0.0).to(tl.float32).reshape(source.shape)


@triton.jit
def _add(target: tl.tensor, value: tl.tensor, wanted: tl.tensor) -> None:
    value = tl.ravel(value).to(target.dtype.element_ty)
    tl.atomic_add(tl.ravel(target), value, tl.ravel(wanted), sem="relaxed")


@triton.jit
def read_depth(
    volume: tl.tuple, camera: tl.tensor, row: tl.tensor, column: tl.tensor, bins: tl.tuple
) -> tl.tensor:
    """Return a pixel's weight between the two `bins` that `depth_window` found."""
    stride_n, stride_d, stride_h, stride_w = volume[1]
    first, nearer, farther, wanted = bins
    source = volume[0] + camera.to(tl.int64) * stride_n + first * stride_d
    source += row.to(tl.int64) * stride_h + column.to(tl.int64) * stride_w
    return nearer * _load(source, wanted) + farther * _load(source + stride_d, wanted)


@triton.jit
def add_to_depth(target: tl.tensor, stride_d: tl.tensor, bins: tl.tuple, value: tl.tensor) -> None:
    """Share `value` between the two `bins` of the pixels whose first bin `target` points at."""
    first, nearer, farther, wanted = bins
    target += first * stride_d
    _add(target, value * nearer, wanted)
    _add(target + stride_d, value * farther, wanted)
