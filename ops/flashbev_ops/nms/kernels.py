"""These Triton kernels do rotated overlap and greedy suppression. `tensorized.py` explains the overlap.

A box is the tuple (x, y, length, width, yaw).
"""

import triton
import triton.language as tl


@triton.jit
def _clamp(value: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, -bound), bound)


@triton.jit
def _fraction(value: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum((value - start) / tl.where(stop == start, 1.0, stop - start), 0.0), 1.0)


@triton.jit
def _edge_integral(
    x0: tl.tensor, y0: tl.tensor, x1: tl.tensor, y1: tl.tensor, p: tl.tensor, q: tl.tensor
) -> tl.tensor:
    bottom, top = _clamp(y0, q), _clamp(y1, q)
    enter = x0 + _fraction(bottom, y0, y1) * (x1 - x0)
    leave = x0 + _fraction(top, y0, y1) * (x1 - x0)
    left, right = _clamp(enter, p), _clamp(leave, p)
    start, stop = _fraction(left, enter, leave), _fraction(right, enter, leave)
    return (top - bottom) * (right + (left - right) * (start + stop) * 0.5)


@triton.jit
def _iou(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    dx, dy = a[0] - b[0], a[1] - b[1]
    x = tl.cos(b[4]) * dx + tl.sin(b[4]) * dy
    y = tl.cos(b[4]) * dy - tl.sin(b[4]) * dx
    cos, sin = tl.cos(a[4] - b[4]), tl.sin(a[4] - b[4])
    length, width, p, q = a[2] * 0.5, a[3] * 0.5, b[2] * 0.5, b[3] * 0.5

    x0, y0 = cos * length - sin * width, sin * length + cos * width
    x1, y1 = -cos * length - sin * width, -sin * length + cos * width
    area = _edge_integral(x + x0, y + y0, x + x1, y + y1, p, q)
    area += _edge_integral(x + x1, y + y1, x - x0, y - y0, p, q)
    area += _edge_integral(x - x0, y - y0, x - x1, y - y1, p, q)
    area += _edge_integral(x - x1, y - y1, x + x0, y + y0, p, q)

    meet = tl.abs(x) < p + tl.abs(cos) * length + tl.abs(sin) * width
    meet &= tl.abs(y) < q + tl.abs(sin) * length + tl.abs(cos) * width
    meet &= tl.abs(cos * x + sin * y) < length + tl.abs(cos) * p + tl.abs(sin) * q
    meet &= tl.abs(cos * y - sin * x) < width + tl.abs(sin) * p + tl.abs(cos) * q
    meet &= (length > 0) & (width > 0) & (p > 0) & (q > 0)
    area_a, area_b = a[2] * a[3], b[2] * b[3]
    area = tl.minimum(area, tl.minimum(area_a, area_b))
    iou = area / (area_a + area_b - area)
    return tl.where(meet & (iou > 0), tl.minimum(iou, 1.0), 0.0)


@triton.jit
def _tile_iou(a: tl.tuple, b: tl.tuple, wanted: tl.tensor) -> tl.tensor:
    """Return the IoU of the `wanted` pairs, skipping a tile in which no two circumscribed circles meet."""
    dx, dy = a[0] - b[0], a[1] - b[1]
    radii = 0.5 * (tl.sqrt(a[2] * a[2] + a[3] * a[3]) + tl.sqrt(b[2] * b[2] + b[3] * b[3]))
    near = wanted & (dx * dx + dy * dy < radii * radii)
    iou = tl.zeros(near.shape, tl.float32)
    if tl.max(near.to(tl.int32)) > 0:
        iou = tl.where(near, _iou(a, b), 0.0)
    return iou


@triton.jit
def _load_boxes(boxes: tl.tensor, index: tl.tensor, inside: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """Load BEV boxes from 5 columns, or from the 9 columns of 3D boxes, whose z and height are skipped."""
    box, gap = boxes + index * COLUMNS, 1 if COLUMNS == 9 else 0
    return (
        tl.load(box, inside, 0.0),
        tl.load(box + 1, inside, 0.0),
        tl.load(box + 2 + gap, inside, 0.0),
        tl.load(box + 3 + gap, inside, 0.0),
        tl.load(box + 4 + 2 * gap, inside, 0.0),
    )


@triton.jit(do_not_specialize=["M", "K"])
def iou_kernel(
    a: tl.tensor,  # (M, 5)
    b: tl.tensor,  # (K, 5)
    out: tl.tensor,  # (M, K)
    M: tl.tensor,
    K: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    inside = (row < M) & (column < K)
    iou = _tile_iou(_load_boxes(a, row, row < M, 5), _load_boxes(b, column, column < K, 5), inside)
    tl.store(out + row * K + column, iou, inside)


@triton.jit(do_not_specialize=["K"])
def overlap_kernel(
    boxes: tl.tensor,  # (S, K, COLUMNS), best first
    valid: tl.tensor,  # (S, K)
    overlaps: tl.tensor,  # (S, K, words) int32: bit i of box j says that the earlier box i would remove it
    K: tl.tensor,
    threshold: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write the overlap mask. Words for later or invalid boxes have no effect, so may stay unwritten."""
    word = tl.program_id(2)
    if word * 32 < (tl.program_id(1) + 1) * ROWS:
        first, row = tl.program_id(0).to(tl.int64) * K, tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
        wanted = tl.load(valid + first + row, row < K, 0)
        if tl.max(wanted.to(tl.int32)) > 0:
            bit = tl.arange(0, 32)[None, :]
            column = word * 32 + bit
            earlier = _load_boxes(boxes, first + column, column < K, COLUMNS)
            later = _load_boxes(boxes, first + row, row < K, COLUMNS)
            iou = _tile_iou(earlier, later, wanted & (column < row))
            bits = tl.sum((iou > tl.cast(threshold, tl.float32)).to(tl.int32) << bit, axis=1, keep_dims=True)
            tl.store(overlaps + (first + row) * tl.cdiv(K, 32) + word, bits, row < K)


@triton.jit(do_not_specialize=["K", "limit"])
def greedy_kernel(
    overlaps: tl.tensor,  # (S, K, words)
    valid: tl.tensor,  # (S, K)
    out: tl.tensor,  # (S, limit) int32
    K: tl.tensor,
    limit: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    """A program runs greedy NMS on one set, 32 boxes at a time, and writes the kept indices."""
    first = tl.program_id(0).to(tl.int64) * K
    out += tl.program_id(0).to(tl.int64) * limit
    words = tl.cdiv(K, 32)
    bit, word = tl.arange(0, 32), tl.arange(0, WORDS)
    kept = tl.zeros((WORDS,), tl.int32)
    block, count = 0, 0
    every = tl.arange(0, WORDS * 32)
    last = tl.max(tl.where(tl.load(valid + first + every, every < K, 0), every, -1))
    while (block * 32 <= last) & (count < limit):
        box = block * 32 + bit
        row = overlaps + (first + box) * words
        by_earlier = tl.load(row[:, None] + word[None, :], (box < K)[:, None] & (word < block)[None, :], 0)
        by_own = tl.load(row + block, box < K, 0)
        alive = tl.load(valid + first + box, box < K, 0)
        alive &= tl.max(((by_earlier & kept[None, :]) != 0).to(tl.int32), axis=1) == 0
        # Whether a box is kept depends only on earlier boxes, so a fixed-point iteration over all 32 at once
        # converges to the greedy result, in as many rounds as the longest chain of overlaps.
        guess, previous = tl.sum(alive.to(tl.int32) << bit), 0
        while guess != previous:
            previous = guess
            guess = tl.sum((alive & ((by_own & guess) == 0)).to(tl.int32) << bit)
        keep = (guess >> bit) & 1
        slot = count + tl.cumsum(keep) - 1
        tl.store(out + slot, box, (keep == 1) & (slot < limit))
        kept = tl.where(word == block, guess, kept)
        count += tl.sum(keep)
        block += 1
    while count < limit:
        tl.store(out + count + bit, -1, count + bit < limit)
        count += 32


@triton.jit(do_not_specialize=["K", "limit"])
def keep_kernel(
    overlaps: tl.tensor, valid: tl.tensor, kept: tl.tensor,  # as in `greedy_kernel`, whose `out` is `kept`
    boxes: tl.tensor, scores: tl.tensor, labels: tl.tensor,  # (S, K, 9), (S, K), (S, K)
    kept_boxes: tl.tensor, kept_scores: tl.tensor, kept_labels: tl.tensor,  # likewise, but `limit` long
    K: tl.tensor, limit: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Run greedy NMS and, in the same launch, copy out the kept boxes, scores and labels."""
    greedy_kernel(overlaps, valid, kept, K, limit, WORDS)
    tl.debug_barrier()  # Other threads read what these wrote.
    own, rank = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    target = own * limit + rank
    box = tl.load(kept + target, rank < limit, -1)
    source, used = own * K + box, box >= 0
    score, label = tl.load(scores + source, used, 0.0), tl.load(labels + source, used, -1)
    values: tl.tuple = ()
    for column in tl.static_range(9):
        values += (tl.load(boxes + source * 9 + column, used, 0.0),)
    for column in tl.static_range(9):
        tl.store(kept_boxes + target * 9 + column, values[column], rank < limit)
    tl.store(kept_scores + target, score, rank < limit)
    tl.store(kept_labels + target, label, rank < limit)
