"""These Triton kernels compute spatial cross-attention and its gradients.

A program handles one head of a block of consecutive queries, which are close in space and so read nearby
pixels. A tile has one row per query, and per-query values have the shape (BLOCK_Q, 1). TURNS threads share a
row. Each computes the geometry of one sampling point, and then all sample those points in turn, passing the
geometry by warp shuffles. A tap is one of the four pixels of a bilinear sample.
"""

import triton
import triton.language as tl

from flashbev_ops.attention import tensorized
from flashbev_ops.view.kernels.geometry import apply_row, first_camera, load_matrix, window
from flashbev_ops.view.kernels.tiles import pick, widened

MIN_DEPTH = tl.constexpr(tensorized.MIN_DEPTH)


@triton.jit
def _locate(Q: tl.tensor, M: tl.constexpr, BLOCK_Q: tl.constexpr) -> tl.tuple:
    """Return this program's sample and head, its queries, their validity mask, and offsets into (B, Q, M)."""
    program, runs = tl.program_id(0), tl.cdiv(Q, BLOCK_Q)
    head, run, sample = program % M, program // M % runs, (program // M // runs).to(tl.int64)
    query = run * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    real, query = query < Q, tl.minimum(query, Q - 1).to(tl.int64)
    return sample, head, query, real, (sample * Q + query) * M + head


@triton.jit
def _load_anchor(anchor: tl.tensor) -> tl.tuple:
    return tl.load(anchor), tl.load(anchor + 1), tl.load(anchor + 2)


@triton.jit
def _project(matrix: tl.tuple, anchor: tl.tuple) -> tl.tuple:
    x, y, z = anchor
    depth = apply_row(matrix[2], x, y, z)
    divisor = tl.maximum(depth, MIN_DEPTH)
    return apply_row(matrix[0], x, y, z) / divisor, apply_row(matrix[1], x, y, z) / divisor, depth


@triton.jit
def _cameras(
    matrices: tl.tensor, anchors: tl.tensor, N: tl.constexpr, A: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Return a bit mask of the cameras that see each query, the masks' union, and each query's count."""
    camera = tl.arange(0, BLOCK_N)[None, :]
    matrix = load_matrix(matrices, tl.minimum(camera, N - 1))
    hit = tl.full((anchors.shape[0], BLOCK_N), 0, tl.int32)
    for anchor in range(A):
        u, v, depth = _project(matrix, _load_anchor(anchors + 3 * anchor))
        hit |= ((depth > MIN_DEPTH) & (u > 0) & (u < 1) & (v > 0) & (v < 1) & (camera < N)).to(tl.int32)
    word: tl.constexpr = tl.int64 if N > 32 else tl.int32
    bits = hit.to(word) << camera.to(word)
    union = tl.sum(tl.max(hit, 0).to(word) << tl.arange(0, BLOCK_N).to(word))
    return tl.sum(bits, 1)[:, None], union, tl.sum(hit, 1)[:, None]


@triton.jit
def _softmax_terms(logits: tl.tensor, COUNT: tl.constexpr, BLOCK_L: tl.constexpr) -> tl.tuple:
    """Return each query's largest logit, and its sum of exp(logit - largest)."""
    point = tl.arange(0, BLOCK_L)[None, :]
    row = tl.load(logits + point, point < COUNT, other=-float("inf")).to(tl.float32)
    top = tl.max(row, 1)[:, None]
    return top, tl.sum(tl.exp(row - top), 1)[:, None]


@triton.jit
def _along_rows(index: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Return `index * STRIDE`, laid out with a row in adjacent threads so that `pick` avoids shared memory.

    The contiguity hint is safe, because each thread holds a single element and so cannot vectorise its
    accesses.
    """
    return tl.max_contiguous(index * STRIDE, [1, 2])


@triton.jit
def _level(
    point: tl.tensor, L: tl.constexpr, P: tl.constexpr, HEIGHTS: tl.constexpr, WIDTHS: tl.constexpr
) -> tl.tuple:
    """Return the first pixel, H and W of the level of each index into (L, P). A size is packed in 12 bits."""
    first, H, W = point * 0, point * 0, point * 0
    for level in tl.static_range(L):
        reached = point >= level * P
        first += tl.where(reached, H * W, 0)
        H = tl.where(reached, (HEIGHTS >> (12 * level)) & 4095, H)
        W = tl.where(reached, (WIDTHS >> (12 * level)) & 4095, W)
    return first, H, W


@triton.jit
def _position(
    matrix: tl.tuple, anchor: tl.tuple, shift: tl.tuple, level: tl.tuple, counts: tl.tensor
) -> tl.tuple:
    """Return a sample's x and y in pixels, and whether it counts and touches the map. Else those are 0."""
    _, H, W = level
    u, v, _ = _project(matrix, anchor)
    x, y = tl.fma(u, W.to(tl.float32), shift[0] - 0.5), tl.fma(v, H.to(tl.float32), shift[1] - 0.5)
    # An anchor behind the camera would overflow an integer. A NaN fails every comparison and is masked too.
    near = counts & (x >= -1) & (x < W) & (y >= -1) & (y < H)
    return tl.where(near, x, 0.0), tl.where(near, y, 0.0), near


@triton.jit
def _add_samples(
    total: tl.tensor, plane: tl.tensor, position: tl.tuple, level: tl.tuple, weight: tl.tensor,
    inside: tl.tensor, PIXEL: tl.constexpr, THIN: tl.constexpr, TURNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add each row's TURNS samples to `total`. Their windows slide into the map, as masks cost more."""
    x, y, near = position
    first, H, W = level
    column, left, right = window(x, W)
    row, top, bottom = window(y, H)
    uppers = first + row * W + column
    lowers, uppers = uppers + tl.where(H > 1, W, 0), tl.where(near, uppers, -1)
    top, bottom = top * weight, bottom * weight
    shares = top * left, top * right, bottom * left, bottom * right
    for turn in tl.static_range(TURNS):
        index, across = pick(uppers, turn), PIXEL
        if THIN:
            across = tl.where(pick(W.broadcast_to(x.shape), turn) > 1, PIXEL, 0)
        upper = plane + tl.maximum(index, 0).to(tl.int64) * PIXEL
        lower = plane + pick(lowers, turn).to(tl.int64) * PIXEL
        taps, added = (upper, upper + across, lower, lower + across), total
        for tap in tl.static_range(4):
            added += pick(shares[tap], turn) * widened(tl.load(taps[tap], inside))
        total = tl.where(index >= 0, added, total)
    return total


@triton.jit
def _masked_window(position: tl.tuple, level: tl.tuple) -> tl.tuple:
    """Return a bilinear sample's bits, and its fractional position in x and y.

    The bits are the top-left tap's pixel index * 16, plus one for each tap that is inside the map.
    """
    x, y, near = position
    first, H, W = level
    left, top = tl.floor(x), tl.floor(y)
    column, row = left.to(tl.int32), top.to(tl.int32)
    columns = tl.where(column >= 0, 0b0101, 0) | tl.where(column < W - 1, 0b1010, 0)
    rows = tl.where(row >= 0, 0b0011, 0) | tl.where(row < H - 1, 0b1100, 0)
    return (first + row * W + column) * 16 + tl.where(near, columns & rows, 0), x - left, y - top


@triton.jit
def _shares(right: tl.tensor, down: tl.tensor, weight: tl.tensor) -> tl.tuple:
    """Split `weight` among the four taps: top left, top right, bottom left and bottom right."""
    upper, lower = weight * (1 - down), weight * down
    return upper * (1 - right), upper * right, lower * (1 - right), lower * right


@triton.jit
def _taps(
    plane: tl.tensor, bits: tl.tensor, W: tl.tensor, lane: tl.tensor, M: tl.constexpr, D: tl.constexpr
) -> tl.tuple:
    """Return pointers to the four taps in one camera's values, and their load masks.

    A pointer plus a constant costs no instruction, where an offset of its own would cost several.
    """
    upper, real = plane + lane + (bits >> 4).to(tl.int64) * (M * D), lane < D
    lower = upper + W.to(tl.int64) * (M * D)
    exists = (
        real & (bits & 1 != 0),
        real & (bits & 2 != 0),
        real & (bits & 4 != 0),
        real & (bits & 8 != 0),
    )
    return (upper, upper + M * D, lower, lower + M * D), exists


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
    TURNS: tl.constexpr,
    THIN: tl.constexpr,  # Whether any level is one pixel wide.
) -> None:  # fmt: skip
    sample, head, query, real, row = _locate(Q, M, BLOCK_Q)
    matrices, anchors = projections + sample * (N * 12), anchors + query * (A * 3)
    offsets, logits = offsets + row * (L * P * 2), logits + row * (L * P)
    own, cameras, count = _cameras(matrices, anchors, N, A, BLOCK_N)
    top, mass = _softmax_terms(logits, L * P, BLOCK_L)
    lane, turns = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, TURNS)[None, :]
    inside = None if D == BLOCK_D else lane < D

    total = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    while cameras != 0:
        camera = first_camera(cameras)
        cameras &= cameras - 1
        plane = value + ((sample * N + camera) * S * M + head) * D + lane
        for start in range(0, L * P, TURNS):
            point = start + turns
            pair, valid = offsets + _along_rows(point, 2), point < L * P
            shift = tl.load(pair, valid, 0.0).to(tl.float32), tl.load(pair + 1, valid, 0.0).to(tl.float32)
            weight = tl.exp(tl.load(logits + point, valid, 0.0).to(tl.float32) - top)
            anchor = _load_anchor(anchors + _along_rows(point % P % A, 3))
            level = _level(point, L, P, HEIGHTS, WIDTHS)
            counts = ((own >> camera) & 1 != 0) & valid
            position = _position(load_matrix(matrices, camera), anchor, shift, level, counts)
            total = _add_samples(total, plane, position, level, weight, inside, M * D, THIN, TURNS)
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
    TURNS: tl.constexpr,
) -> None:  # fmt: skip
    """The loop over cameras is the inner one here, so that each sampling point's gradients are stored once.

    The offsets are loaded inline: torch.compile treats a tensor as mutated if it leads to a store's address
    through a helper function.
    """
    sample, head, query, real, row = _locate(Q, M, BLOCK_Q)
    matrices, anchors = projections + sample * (N * 12), anchors + query * (A * 3)
    offsets, logits = offsets + row * (L * P * 2), logits + row * (L * P)
    own, any_cameras, count = _cameras(matrices, anchors, N, A, BLOCK_N)
    top, mass = _softmax_terms(logits, L * P, BLOCK_L)
    lane, turns = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, TURNS)[None, :]
    wanted = tl.load(grad + row * D + lane, lane < D, 0.0).to(tl.float32)
    # The softmax's backward needs the weighted mean of the weights' gradients, which equals dot(grad, out).
    mean = tl.sum(wanted * tl.load(out + row * D + lane, lane < D, 0.0).to(tl.float32), 1)[:, None]
    wanted /= tl.maximum(count, 1)

    for start in range(0, L * P, TURNS):
        point = start + turns
        pair, valid = offsets + _along_rows(point, 2), point < L * P
        shift = tl.load(pair, valid, 0.0).to(tl.float32), tl.load(pair + 1, valid, 0.0).to(tl.float32)
        weight = tl.exp(tl.load(logits + point, valid, 0.0).to(tl.float32) - top)
        anchor = _load_anchor(anchors + _along_rows(point % P % A, 3))
        level = _level(point, L, P, HEIGHTS, WIDTHS)
        weight, W, used = weight / mass, level[2].broadcast_to(BLOCK_Q, TURNS), real & valid
        zeros = tl.zeros((BLOCK_Q, TURNS), tl.float32)
        by_weight, by_x, by_y, cameras = zeros, zeros, zeros, any_cameras
        while cameras != 0:
            camera = first_camera(cameras)
            cameras &= cameras - 1
            plane, counts = ((sample * N + camera) * S * M + head) * D, used & ((own >> camera) & 1 != 0)
            position = _position(load_matrix(matrices, camera), anchor, shift, level, counts)
            bits, right, down = _masked_window(position, level)
            shares = _shares(right, down, weight)
            slopes = zeros, zeros, zeros, zeros  # For each tap, dot(grad, the tap's values).
            for turn in range(TURNS):
                taps, exists = _taps(value + plane, pick(bits, turn), pick(W, turn), lane, M, D)
                found: tl.tuple = ()
                for tap in tl.static_range(4):
                    values = widened(tl.load(taps[tap], exists[tap], 0.0))
                    found += (tl.where(turns == turn, tl.sum(wanted * values, 1)[:, None], slopes[tap]),)
                slopes = found[0], found[1], found[2], found[3]
            for turn in range(TURNS):  # A separate loop keeps the addresses out of shared memory.
                taps, exists = _taps(grad_value + plane, pick(bits, turn), pick(W, turn), lane, M, D)
                for tap in tl.static_range(4):
                    added = pick(shares[tap], turn) * wanted
                    tl.atomic_add(taps[tap], added, exists[tap], "relaxed")
            along_upper, along_lower = slopes[1] - slopes[0], slopes[3] - slopes[2]
            upper, lower = slopes[0] + right * along_upper, slopes[2] + right * along_lower
            by_weight += upper + down * (lower - upper)
            by_x += along_upper + down * (along_lower - along_upper)
            by_y += lower - upper
        target = row * (L * P) + point
        tl.store(grad_logits + target, weight * (by_weight - mean), used)
        pair = grad_offsets + _along_rows(target, 2)
        tl.store(pair, weight * by_x, used)
        tl.store(pair + 1, weight * by_y, used)
