"""One Triton kernel sums each group's rows, or gives each of them the group's gradient."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["R", "G"])
def sum_rows_kernel(
    rows: tl.tensor,  # (R, C), written if BACKWARD
    members: tl.tensor,  # (G, M)
    sums: tl.tensor,  # (G, C), read if BACKWARD
    R: tl.tensor, G: tl.tensor, M: tl.constexpr, C: tl.constexpr,
    BACKWARD: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0).to(tl.int64) * BLOCK_G + tl.arange(0, BLOCK_G)[:, None]
    channel = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    own, inside = sums + group * C + channel, (group < G) & (channel < C)
    total = tl.load(own, inside) if BACKWARD else tl.zeros((BLOCK_G, BLOCK_C), tl.float32)
    for place in tl.range(M, loop_unroll_factor=4):
        row = tl.load(members + group * M + place, group < G, R).to(tl.int64)
        member, used = rows + row * C + channel, (row < R) & (channel < C)
        if BACKWARD:
            tl.store(member, total, used)
        else:
            total += tl.load(member, used, 0.0).to(tl.float32)
    if not BACKWARD:
        tl.store(own, total, inside)
