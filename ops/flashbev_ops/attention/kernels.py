"""Triton kernels of spatial cross-attention.

A program takes one head of a run of queries, which are neighbours in space and so read nearby pixels.
A tile has a row for each query; what belongs to a whole row is a column (BLOCK_Q, 1).
"""

import triton
import triton.language as tl

from flashbev_ops.attention import tensorized
from flashbev_ops.view.kernels.geometry import apply_row, first_camera, load_matrix

MIN_DEPTH = tl.constexpr(tensorized.MIN_DEPTH)


@triton.jit
def _locate(Q: tl.tensor, M: tl.constexpr, BLOCK_Q: tl.constexpr) -> tl.tuple:
    """This program's sample and head; and its queries, whether each is real, and their rows of (B, Q, M)."""
    program, runs = tl.program_id(0), tl.cdiv(Q, BLOCK_Q)
    head, run, sample = program % M, program // M % runs, (program // M // runs).to(tl.int64)
    query = run * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    real, query = query < Q, tl.minimum(query, Q - 1).to(tl.int64)
    return sample, head, query, real, (sample * Q + query) * M + head


@triton.jit
def _project(matrix: tl.tuple, anchor: tl.tensor) -> tl.tuple:
    x, y, z = tl.load(anchor), tl.load(anchor + 1), tl.load(anchor + 2)
    depth = apply_row(matrix[2], x, y, z)
    divisor = tl.maximum(depth, MIN_DEPTH)
    return apply_row(matrix[0], x, y, z) / divisor, apply_row(matrix[1], x, y, z) / divisor, depth


@triton.jit
def _cameras(
    matrices: tl.tensor, anchors: tl.tensor, N: tl.constexpr, A: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """A word with a bit for each camera that counts, for each query and for any; and each query's count."""
    camera = tl.arange(0, BLOCK_N)[None, :]
    matrix = load_matrix(matrices, tl.minimum(camera, N - 1))
    hit = tl.full((anchors.shape[0], BLOCK_N), 0, tl.int32)
    for anchor in range(A):
        u, v, depth = _project(matrix, anchors + 3 * anchor)
        hit |= ((depth > MIN_DEPTH) & (u > 0) & (u < 1) & (v > 0) & (v < 1) & (camera < N)).to(tl.int32)
    word: tl.constexpr = tl.int64 if N > 32 else tl.int32
    bits = hit.to(word) << camera.to(word)
    union = tl.sum(tl.max(hit, 0).to(word) << tl.arange(0, BLOCK_N).to(word))
    return tl.sum(bits, 1)[:, None], union, tl.sum(hit, 1)[:, None]


@triton.jit
def _log_sum_exp(logits: tl.tensor, COUNT: tl.constexpr, BLOCK_L: tl.constexpr) -> tl.tuple:
    """Each row's largest logit, and the sum of the exponentials above it."""
    place = tl.arange(0, BLOCK_L)[None, :]
    row = tl.load(logits + place, place < COUNT, other=-float("inf")).to(tl.float32)
    top = tl.max(row, 1)[:, None]
    return top, tl.sum(tl.exp(row - top), 1)[:, None]


@triton.jit
def _window(
    u: tl.tensor, v: tl.tensor, shift: tl.tuple, counts: tl.tensor, H: tl.tensor, W: tl.tensor
) -> tl.tuple:
    """A sample's upper left pixel, how far right and down of it the sample lies, and which taps exist."""
    x, y = tl.fma(u, W.to(tl.float32), shift[0] - 0.5), tl.fma(v, H.to(tl.float32), shift[1] - 0.5)
    # An anchor behind its camera lies beyond any integer. NaN fails every comparison.
    near = counts & (x >= -1) & (x < W) & (y >= -1) & (y < H)
    x, y = tl.where(near, x, 0.0), tl.where(near, y, 0.0)
    left, top = tl.floor(x), tl.floor(y)
    column, row = left.to(tl.int32), top.to(tl.int32)
    west, east, north, south = near & (column >= 0), near & (column < W - 1), row >= 0, row < H - 1
    return row * W + column, x - left, y - top, (north & west, north & east, south & west, south & east)


@triton.jit
def _side(sides: tl.constexpr, level: tl.tensor) -> tl.tensor:
    """`sides` has 12 bits for each level."""
    return ((tl.full((), sides, tl.int64) >> (12 * level)) & 4095).to(tl.int32)


@triton.jit
def _shift(offsets: tl.tensor, place: tl.tensor) -> tl.tuple:
    return tl.load(offsets + 2 * place).to(tl.float32), tl.load(offsets + 2 * place + 1).to(tl.float32)


@triton.jit
def _corners(pixel: tl.tensor, W: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    return pixel, pixel + STEP, pixel + W * STEP, pixel + W * STEP + STEP


@triton.jit
def _shares(right: tl.tensor, down: tl.tensor, weight: tl.tensor) -> tl.tuple:
    upper, lower = weight * (1 - down), weight * down
    return upper * (1 - right), upper * right, lower * (1 - right), lower * right


@triton.jit
def attend_kernel(
    value: tl.tensor,  # (B, N, S, M, D)
    offsets: tl.tensor,  # (B, Q, M, L, P, 2)
    logits: tl.tensor,  # (B, Q, M, L, P)
    anchors: tl.tensor,  # (Q, A, 3)
    projections: tl.tensor,  # (B, N, 3, 4)
    out: tl.tensor,  # (B, Q, M, D)
    Q: tl.tensor,
    N: tl.constexpr, S: tl.constexpr, M: tl.constexpr, D: tl.constexpr,
    L: tl.constexpr, P: tl.constexpr, A: tl.constexpr, HEIGHTS: tl.constexpr, WIDTHS: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_L: tl.constexpr,
) -> None:  # fmt: skip
    sample, head, query, real, row = _locate(Q, M, BLOCK_Q)
    matrices, anchors = projections + sample * (N * 12), anchors + query * (A * 3)
    offsets, logits = offsets + row * (L * P * 2), logits + row * (L * P)
    own, cameras, count = _cameras(matrices, anchors, N, A, BLOCK_N)
    top, mass = _log_sum_exp(logits, L * P, BLOCK_L)
    lane = tl.arange(0, BLOCK_D)[None, :]

    total = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    while cameras != 0:
        camera = first_camera(cameras)
        cameras &= cameras - 1
        matrix, counts = load_matrix(matrices, camera), (own >> camera) & 1 != 0
        for anchor in range(A):
            u, v, _ = _project(matrix, anchors + 3 * anchor)
            plane = value + ((sample * N + camera) * S * M + head) * D
            for level in range(L):
                H, W = _side(HEIGHTS, level), _side(WIDTHS, level)
                for place in range(level * P + anchor, (level + 1) * P, A):
                    pixel, right, down, exists = _window(u, v, _shift(offsets, place), counts, H, W)
                    shares = _shares(right, down, tl.exp(tl.load(logits + place).to(tl.float32) - top))
                    corners = _corners(plane + (pixel * (M * D) + lane), W, M * D)
                    for tap in tl.static_range(4):
                        total += shares[tap] * tl.load(corners[tap], exists[tap] & (lane < D), 0.0).to(
                            tl.float32
                        )
                plane += H * W * (M * D)
    tl.store(out + row * D + lane, total / (mass * tl.maximum(count, 1)), real & (lane < D))


@triton.jit
def attend_backward_kernel(
    value: tl.tensor, offsets: tl.tensor, logits: tl.tensor, anchors: tl.tensor, projections: tl.tensor,
    out: tl.tensor, grad: tl.tensor,  # All as in `attend_kernel`.
    grad_value: tl.tensor,  # float32 zeros
    grad_offsets: tl.tensor, grad_logits: tl.tensor,
    Q: tl.tensor,
    N: tl.constexpr, S: tl.constexpr, M: tl.constexpr, D: tl.constexpr,
    L: tl.constexpr, P: tl.constexpr, A: tl.constexpr, HEIGHTS: tl.constexpr, WIDTHS: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_L: tl.constexpr,
) -> None:  # fmt: skip
    """The cameras are the inner loop here, so that a point's own gradients are stored once."""
    sample, head, query, real, row = _locate(Q, M, BLOCK_Q)
    matrices, anchors = projections + sample * (N * 12), anchors + query * (A * 3)
    offsets, logits = offsets + row * (L * P * 2), logits + row * (L * P)
    own, any_cameras, count = _cameras(matrices, anchors, N, A, BLOCK_N)
    top, mass = _log_sum_exp(logits, L * P, BLOCK_L)
    lane = tl.arange(0, BLOCK_D)[None, :]
    wanted = tl.load(grad + row * D + lane, lane < D, 0.0).to(tl.float32)
    # The softmax's gradient needs the weighted mean of the points' slopes, which the result already holds.
    mean = tl.sum(wanted * tl.load(out + row * D + lane, lane < D, 0.0).to(tl.float32), 1)[:, None]
    wanted /= tl.maximum(count, 1)

    first = (sample * N * S * M + head) * D
    for level in range(L):
        H, W = _side(HEIGHTS, level), _side(WIDTHS, level)
        for point in range(P):
            place = level * P + point
            shift, weight = (
                _shift(offsets, place),
                tl.exp(tl.load(logits + place).to(tl.float32) - top) / mass,
            )
            sampled = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
            by_x, by_y, cameras = sampled, sampled, any_cameras
            while cameras != 0:
                camera = first_camera(cameras)
                cameras &= cameras - 1
                u, v, _ = _project(load_matrix(matrices, camera), anchors + 3 * (point % A))
                pixel, right, down, exists = _window(u, v, shift, real & ((own >> camera) & 1 != 0), H, W)
                corners = _corners(
                    first + camera.to(tl.int64) * (S * M * D) + (pixel * (M * D) + lane), W, M * D
                )
                shares = _shares(right, down, weight)
                taps: tl.tuple = ()
                for tap in tl.static_range(4):
                    taps += (tl.load(value + corners[tap], exists[tap] & (lane < D), 0.0).to(tl.float32),)
                for tap in tl.static_range(4):
                    tl.atomic_add(
                        grad_value + corners[tap], shares[tap] * wanted, exists[tap] & (lane < D), "relaxed"
                    )
                upper_slope, lower_slope = taps[1] - taps[0], taps[3] - taps[2]
                upper, lower = taps[0] + right * upper_slope, taps[2] + right * lower_slope
                sampled += upper + down * (lower - upper)
                by_x += upper_slope + down * (lower_slope - upper_slope)
                by_y += lower - upper
            slope = tl.sum(wanted * sampled, 1)[:, None]
            tl.store(grad_logits + row * (L * P) + place, weight * (slope - mean), real)
            target = grad_offsets + (row * (L * P) + place) * 2
            tl.store(target, weight * tl.sum(wanted * by_x, 1)[:, None], real)
            tl.store(target + 1, weight * tl.sum(wanted * by_y, 1)[:, None], real)
        first += H * W * (M * D)
