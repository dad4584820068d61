"""These Triton kernels train a norm. Each pass sums over the rows, joins those sums, and writes its result.

The values are (G, R, C): G groups of R rows, each group with statistics of its own. A program takes one block
of channels of one group, and every nth block of its rows. No atomics are needed, so every run agrees.

`moments` is (G, 3, C): the mean, the inverse standard deviation, and a row's weight in those two.
The kernels that sum go through the rows backwards, so each kernel begins with what is still in the L2 cache.
"""

import triton
import triton.language as tl


@triton.jit
def _channels(C: tl.tensor, BLOCK_C: tl.constexpr) -> tl.tuple:
    channel = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    return channel, channel < C


@triton.jit
def _tile(
    block: tl.tensor,
    mask: tl.tensor,
    R: tl.tensor,
    C: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tl.tuple:
    """Return a tile's offsets, which of them exist, and which of those count."""
    channel, has_channel = _channels(C, BLOCK_C)
    row = block * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    exists = (row < R) & has_channel
    counts = exists
    if mask is not None:
        counts &= tl.load(mask + row, row < R, 0) != 0
    return (tl.program_id(2).to(tl.int64) * R + row) * C + channel, exists, counts


@triton.jit
def _affine(
    moments: tl.tensor, scale: tl.tensor, shift: tl.tensor, C: tl.tensor, BLOCK_C: tl.constexpr
) -> tl.tuple:
    """Return the mean, the inverse deviation, the factor of the centred values, and their shift."""
    channel, has_channel = _channels(C, BLOCK_C)
    own = moments + tl.program_id(2) * 3 * C + channel
    mean, inverse = tl.load(own, has_channel, 0.0), tl.load(own + C, has_channel, 0.0)
    factor, added = inverse, tl.zeros((BLOCK_C,), tl.float32)
    if scale is not None:
        factor *= tl.load(scale + channel, has_channel, 0.0).to(tl.float32)
    if shift is not None:
        added = tl.load(shift + channel, has_channel, 0.0).to(tl.float32)
    return mean, inverse, factor, added


@triton.jit
def _before_activation(
    values: tl.tensor, residual: tl.tensor, offset: tl.tensor, counts: tl.tensor, affine: tl.tuple
) -> tl.tuple:
    """Return the centred values and the activation's input. Both passes round these alike."""
    centred = tl.load(values + offset, counts, 0.0).to(tl.float32) - affine[0]
    normed = tl.fma(centred, affine[2], affine[3])
    if residual is not None:
        normed += tl.load(residual + offset, counts, 0.0).to(tl.float32)
    return centred, normed


@triton.jit
def _gaussian_share(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def _through_activation(grad: tl.tensor, x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        grad = tl.where(x <= 0, 0.0, grad)
    if ACTIVATION == "gelu":
        grad *= _gaussian_share(x) + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return grad


@triton.jit
def _store_sums(sums: tl.tensor, tiles: tl.tuple, C: tl.tensor, BLOCK_C: tl.constexpr) -> None:
    """Add up each tile's rows, as this program's entry of `sums` (G, programs, tiles, C)."""
    channel, has_channel = _channels(C, BLOCK_C)
    own = sums + (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * len(tiles) * C + channel
    for number in tl.static_range(len(tiles)):
        tl.store(own + number * C, tl.sum(tiles[number], 0), has_channel)


@triton.jit
def _joined(
    sums: tl.tensor, P: tl.tensor, C: tl.tensor, N: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr
) -> tl.tuple:
    """Add up the P programs' entries of `sums` (G, P, N, C), and return the N totals."""
    channel, has_channel = _channels(C, BLOCK_C)
    tiles: tl.tuple = ()
    for _ in tl.static_range(N):
        tiles += (tl.zeros((BLOCK_P, BLOCK_C), tl.float32),)
    for first in range(0, P, BLOCK_P):
        program = first + tl.arange(0, BLOCK_P)[:, None]
        own = sums + (tl.program_id(2) * P + program) * N * C + channel
        added: tl.tuple = ()
        for number in tl.static_range(N):
            added += (tiles[number] + tl.load(own + number * C, (program < P) & has_channel, 0.0),)
        tiles = added
    totals: tl.tuple = ()
    for number in tl.static_range(N):
        totals += (tl.sum(tiles[number], 0),)
    return totals


@triton.jit
def _origin(
    values: tl.tensor, mask: tl.tensor, R: tl.tensor, C: tl.tensor, BLOCK_C: tl.constexpr
) -> tl.tensor:
    """Return the first row. The sums are taken around it, so a large mean does not drown the variance."""
    channel, counts = _channels(C, BLOCK_C)
    if mask is not None:
        counts &= tl.load(mask) != 0
    return tl.load(values + tl.program_id(2).to(tl.int64) * R * C + channel, counts, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["R"])
def norm_sums_kernel(
    values: tl.tensor,
    mask: tl.tensor,  # (R,) or None
    sums: tl.tensor,  # (G, programs, 3, C): of the values, of their squares, and of the rows that count
    R: tl.tensor, C: tl.tensor, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    origin = _origin(values, mask, R, C, BLOCK_C)
    total, squares = tl.zeros((BLOCK_R, BLOCK_C), tl.float32), tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    count = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    blocks = tl.cdiv(R, BLOCK_R)
    for turn in range(tl.program_id(1), blocks, tl.num_programs(1)):
        offset, _, counts = _tile(blocks - 1 - turn, mask, R, C, BLOCK_R, BLOCK_C)
        value = tl.where(counts, tl.load(values + offset, counts, 0.0).to(tl.float32) - origin, 0.0)
        total += value
        squares += value * value
        count += counts.to(tl.float32)
    _store_sums(sums, (total, squares, count), C, BLOCK_C)


@triton.jit(do_not_specialize=["R", "P"])
def norm_moments_kernel(
    values: tl.tensor, mask: tl.tensor, sums: tl.tensor, moments: tl.tensor,
    running_mean: tl.tensor, running_variance: tl.tensor, calls: tl.tensor,  # As in `NormState`.
    R: tl.tensor, P: tl.tensor, C: tl.tensor,
    EPS: tl.constexpr, MOMENTUM: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    channel, has_channel = _channels(C, BLOCK_C)
    total, squares, count = _joined(sums, P, C, 3, BLOCK_P, BLOCK_C)
    weight = 1 / tl.maximum(count, 1.0)
    mean = total * weight
    variance = tl.maximum(squares * weight - mean * mean, 0.0, propagate_nan=tl.PropagateNan.ALL)
    mean += _origin(values, mask, R, C, BLOCK_C)
    if running_mean is not None:
        usual_mean = tl.load(running_mean + channel, has_channel, 0.0).to(tl.float32)
        usual_variance = tl.load(running_variance + channel, has_channel, 1.0).to(tl.float32)
        unbiased = variance * count / tl.maximum(count - 1, 1.0)
        is_known = count > 1
        tl.store(running_mean + channel, usual_mean + MOMENTUM * (mean - usual_mean), has_channel & is_known)
        following = usual_variance + MOMENTUM * (unbiased - usual_variance)
        tl.store(running_variance + channel, following, has_channel & is_known)
        mean, variance = tl.where(is_known, mean, usual_mean), tl.where(is_known, variance, usual_variance)
        weight = tl.where(is_known, weight, 0.0)
    if calls is not None:
        tl.atomic_add(calls, 1, tl.program_id(0) == 0, sem="relaxed")
    own = moments + tl.program_id(2) * 3 * C + channel
    tl.store(own, mean, has_channel)
    tl.store(own + C, 1 / tl.sqrt_rn(variance + EPS), has_channel)
    tl.store(own + 2 * C, weight, has_channel)


@triton.jit(do_not_specialize=["R"])
def normalize_kernel(
    values: tl.tensor, mask: tl.tensor, moments: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    residual: tl.tensor, out: tl.tensor,
    R: tl.tensor, C: tl.tensor, ACTIVATION: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    affine = _affine(moments, scale, shift, C, BLOCK_C)
    for block in range(tl.program_id(1), tl.cdiv(R, BLOCK_R), tl.num_programs(1)):
        offset, exists, counts = _tile(block, mask, R, C, BLOCK_R, BLOCK_C)
        _, result = _before_activation(values, residual, offset, counts, affine)
        if ACTIVATION == "relu":
            result = tl.maximum(result, 0.0, propagate_nan=tl.PropagateNan.ALL)
        if ACTIVATION == "gelu":
            result *= _gaussian_share(result)
        tl.store(out + offset, tl.where(counts, result, 0.0), exists)


@triton.jit(do_not_specialize=["R"])
def norm_gradient_sums_kernel(
    values: tl.tensor, mask: tl.tensor, moments: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    residual: tl.tensor, grad: tl.tensor,
    of_residual: tl.tensor,  # It gets the gradient before the activation, if there is a residual.
    sums: tl.tensor,  # (G, programs, 2, C): the gradients of the shift and of the scale
    R: tl.tensor, C: tl.tensor, ACTIVATION: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    affine = _affine(moments, scale, shift, C, BLOCK_C)
    total, product = tl.zeros((BLOCK_R, BLOCK_C), tl.float32), tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    blocks = tl.cdiv(R, BLOCK_R)
    for turn in range(tl.program_id(1), blocks, tl.num_programs(1)):
        offset, exists, counts = _tile(blocks - 1 - turn, mask, R, C, BLOCK_R, BLOCK_C)
        centred, normed = _before_activation(values, residual, offset, counts, affine)
        inner = _through_activation(tl.load(grad + offset, counts, 0.0).to(tl.float32), normed, ACTIVATION)
        if of_residual is not None:
            tl.store(of_residual + offset, inner, exists)
        total += inner
        product += inner * centred
    _store_sums(sums, (total, product * affine[1]), C, BLOCK_C)


@triton.jit(do_not_specialize=["P"])
def norm_totals_kernel(
    sums: tl.tensor,
    of_shift: tl.tensor, of_scale: tl.tensor,  # (G, C)
    P: tl.tensor, C: tl.tensor, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    channel, has_channel = _channels(C, BLOCK_C)
    total, product = _joined(sums, P, C, 2, BLOCK_P, BLOCK_C)
    tl.store(of_shift + tl.program_id(2) * C + channel, total, has_channel)
    tl.store(of_scale + tl.program_id(2) * C + channel, product, has_channel)


@triton.jit(do_not_specialize=["R"])
def norm_gradient_kernel(
    values: tl.tensor, mask: tl.tensor, moments: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    grad: tl.tensor, of_shift: tl.tensor, of_scale: tl.tensor, out: tl.tensor,
    R: tl.tensor, C: tl.tensor, ACTIVATION: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    channel, has_channel = _channels(C, BLOCK_C)
    affine = _affine(moments, scale, shift, C, BLOCK_C)
    weight = tl.load(moments + (tl.program_id(2) * 3 + 2) * C + channel, has_channel, 0.0)
    by_mean = weight * tl.load(of_shift + tl.program_id(2) * C + channel, has_channel, 0.0)
    by_variance = weight * affine[1] * tl.load(of_scale + tl.program_id(2) * C + channel, has_channel, 0.0)
    for block in range(tl.program_id(1), tl.cdiv(R, BLOCK_R), tl.num_programs(1)):
        offset, exists, counts = _tile(block, mask, R, C, BLOCK_R, BLOCK_C)
        centred, normed = _before_activation(values, None, offset, counts, affine)
        inner = _through_activation(tl.load(grad + offset, counts, 0.0).to(tl.float32), normed, ACTIVATION)
        tl.store(
            out + offset, tl.where(counts, affine[2] * (inner - by_mean - centred * by_variance), 0.0), exists
        )
