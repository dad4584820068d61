"""This Triton kernel selects candidates."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from flashbev_ops.columns import run_bounds


@triton.jit
def _sigmoid(logit: tl.tensor, INTERPRETED: tl.constexpr) -> tl.tensor:
    """Match PyTorch's GPU sigmoid bit for bit, unlike `tl.sigmoid`. The interpreter has no libdevice."""
    return tl.div_rn(1.0, 1.0 + (tl.exp(-logit) if INTERPRETED else libdevice.exp(-logit)))


@triton.jit(do_not_specialize=["R"])
def select_kernel(
    logits: tl.tensor,  # (B, R, CLASSES)
    counts: tl.tensor,  # (B,) or None
    survivors: tl.tensor,  # (B, CLASSES * R) int64, scratch
    rows: tl.tensor, labels: tl.tensor, scores: tl.tensor,  # (B, G, K)
    R: tl.tensor,
    K: tl.constexpr, THRESHOLD: tl.constexpr, GROUPS: tl.constexpr, CLASSES: tl.constexpr,
    STEPS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, INTERPRETED: tl.constexpr,
) -> None:  # fmt: skip
    """A program compacts one sample's and group's scores above the threshold, then sorts them in blocks.

    A sort key has the score in its high 32 bits and the inverted (cell, class) index below, so keys are
    unique.
    """
    sample, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start, stop = run_bounds(GROUPS, CLASSES, group)
    real = R if counts is None else tl.minimum(tl.load(counts + sample).to(tl.int32), R)
    logits += sample * R * CLASSES
    survivors += (sample * CLASSES + start) * R

    found = 0
    for first in range(0, real, STEPS * BLOCK):
        for label in range(start, stop):
            # Each thread tests several cells, so that one prefix sum over the threads finds all their slots.
            loaded: tl.tuple = ()
            tested: tl.tuple = ()
            own = tl.full((BLOCK,), 0, tl.int32)
            for step in tl.static_range(STEPS):
                row = first + step * BLOCK + tl.arange(0, BLOCK)
                loaded += (tl.load(logits + row * CLASSES + label, row < real, float("-inf")),)
            # Before Python 3.12, Inductor does not find a helper that only a comprehension calls.
            for step in tl.static_range(STEPS):
                tested += (_sigmoid(loaded[step], INTERPRETED),)
            for step in tl.static_range(STEPS):
                own += (tested[step] > THRESHOLD).to(tl.int32)
            slot = found + tl.cumsum(own) - own
            for step in tl.static_range(STEPS):
                pair = (first + step * BLOCK + tl.arange(0, BLOCK)) * CLASSES + label
                key = (tested[step].to(tl.int32, bitcast=True).to(tl.int64) << 32) | (0x7FFFFFFF - pair)
                tl.store(survivors + slot, key, tested[step] > THRESHOLD)
                slot += (tested[step] > THRESHOLD).to(tl.int32)
            found += tl.sum(own)
    tl.debug_barrier()  # Other threads read what these wrote.

    rank = tl.arange(0, BLOCK_K)
    best = tl.load(survivors + rank, rank < found, 0)
    if found > 1:
        best = tl.sort(best, descending=True)
    for first in range(BLOCK_K, found, BLOCK_K):
        more = tl.load(survivors + first + rank, first + rank < found, 0)
        if tl.max(more) > tl.min(best):
            # The elementwise maximum of a descending and an ascending list is their top half, and is bitonic.
            best = tl.bitonic_merge(tl.maximum(best, tl.sort(more)), descending=True)

    best_pair = 0x7FFFFFFF - best.to(tl.int32)
    target = (sample * tl.num_programs(1) + group) * K + rank
    tl.store(rows + target, tl.where(rank < found, best_pair // CLASSES, -1), rank < K)
    tl.store(labels + target, tl.where(rank < found, best_pair % CLASSES, -1), rank < K)
    tl.store(scores + target, (best >> 32).to(tl.int32).to(tl.float32, bitcast=True), rank < K)
