"""The cross-attention kernels are registered here as a differentiable operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashbev_ops.attention.kernels import attend_backward_kernel, attend_kernel
from flashbev_ops.backend import blocks, power_of_two
from flashbev_ops.launch import wrap_triton
from flashbev_ops.operators import Gradient, operator

_WARPS = 2


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    *tensors, ctx.heights, ctx.widths = inputs
    ctx.save_for_backward(*tensors, output)


def _backward(ctx: Any, grad: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor]:
    strict = (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    if strict and grad.is_cuda:
        raise RuntimeError(
            "spatial_cross_attention has no deterministic gradient on a GPU, as grid_sample has none"
        )
    return gradients([*ctx.saved_tensors, grad], ctx.heights, ctx.widths)


@operator("cross_attention", Gradient((0, 1, 2), _save, _backward))
def cross_attention(
    value: Tensor,
    offsets: Tensor,
    logits: Tensor,
    anchors: Tensor,
    projections: Tensor,
    heights: list[int],
    widths: list[int],
) -> Tensor:
    """See `flashbev_ops.spatial_cross_attention`."""
    out = value.new_empty(*logits.shape[:2], value.shape[3] * value.shape[4])
    inputs = [tensor.contiguous() for tensor in (value, offsets, logits, anchors, projections)]
    programs, settings = _launch(value, logits, anchors, heights, widths)
    settings["THIN"] = 1 in map(int, widths)
    wrap_triton(attend_kernel, out)[(programs,)](*inputs, out, logits.shape[1], **settings)
    return out


@operator("cross_attention_backward")
def gradients(tensors: list[Tensor], heights: list[int], widths: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `value`, `offsets` and `logits`.

    `tensors` holds the forward operator's five inputs, then its output, then the output's gradient.
    """
    tensors = [tensor.contiguous() for tensor in tensors]
    value, offsets, logits, anchors = tensors[:4]
    grads = torch.zeros_like(value, dtype=torch.float32), torch.empty_like(offsets), torch.empty_like(logits)
    programs, settings = _launch(value, logits, anchors, heights, widths)
    wrap_triton(attend_backward_kernel, grads[0])[(programs,)](*tensors, *grads, logits.shape[1], **settings)
    return grads[0].to(value.dtype), grads[1], grads[2]


def _launch(
    value: Tensor, logits: Tensor, anchors: Tensor, heights: list[int], widths: list[int]
) -> tuple[int, dict[str, Any]]:
    """Return the number of Triton programs, and the compile-time arguments that both kernels take."""
    lengths = *value.shape[1:], *logits.shape[3:], anchors.shape[1]
    sizes = dict(zip("NSMDLPA", map(int, lengths), strict=True))
    block_d = max(power_of_two(sizes["D"]), 8)
    turns = min(block_d // 4, 32)  # The threads per query, each of which loads four channels.
    block_q = 32 * _WARPS // turns
    return logits.shape[0] * blocks(logits.shape[1], block_q) * sizes["M"], {
        **sizes,
        "HEIGHTS": _pack(heights),
        "WIDTHS": _pack(widths),
        "BLOCK_Q": block_q,
        "BLOCK_D": block_d,
        "BLOCK_N": power_of_two(sizes["N"]),
        "BLOCK_L": power_of_two(sizes["L"] * sizes["P"]),
        "TURNS": turns,
        "num_warps": _WARPS,
    }


def _pack(sides: list[int]) -> int:
    return sum(int(side) << (12 * level) for level, side in enumerate(sides))
