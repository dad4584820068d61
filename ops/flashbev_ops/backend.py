"""This module chooses which form of an op runs, and holds the small helpers that every op needs."""

import importlib.util
import os
from numbers import Real
from typing import Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flashbev_ops.operators import is_traced
from flashbev_ops.toolchain import MissingTool, check_toolchain

Backend = Literal["fused", "tensorized"]  # "tensorized" is the plain PyTorch implementation.

HAS_TRITON = importlib.util.find_spec("triton") is not None
FLOAT_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64


def uses_kernels(backend: str, device: torch.device) -> bool:
    """Return whether `backend` means Triton kernels on `device`: on a GPU, or under the interpreter."""
    if backend not in ("fused", "tensorized"):
        raise ValueError(f"backend must be 'fused' or 'tensorized', not {backend!r}")
    if backend == "tensorized":
        return False
    is_gpu = device.type == "cuda"
    if not is_gpu and os.environ.get("TRITON_INTERPRET") != "1":
        return False
    if not HAS_TRITON:
        raise MissingTool("backend='fused' needs Triton on a GPU: install it, or use 'tensorized'")
    return not is_gpu or _can_launch()


def suits_row_kernels(values: Tensor, backend: str) -> bool:
    """Return whether a layer's kernels take `values` (N, C, ...), which they read as rows of channels.

    A compiler gets the plain form, which it can fuse with the layers around it.
    """
    return (
        backend == "fused"
        and not is_traced(values)
        and uses_kernels(backend, values.device)
        and values.dtype != torch.float64
        and values.numel() > 0
        and values.movedim(1, -1).is_contiguous()
    )


def channels_last(values: Tensor) -> Tensor:
    """Lay `values` (N, C, ...) out as rows of channels, copying only if necessary."""
    return values.movedim(1, -1).contiguous().movedim(-1, 1)


@torch.compiler.assume_constant_result  # The compiler runs it as it traces, and leaves it out of the graph.
def _can_launch() -> bool:
    check_toolchain()
    return True


def refuse_tangents(*tensors: Tensor) -> None:
    """PyTorch would pass a registered operator's tangent on as zero."""
    is_possible = forward_ad._current_level >= 0
    if is_possible and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("forward-mode derivatives need backend='tensorized'")


def as_share(name: str, value: object) -> float:
    if not isinstance(value, (float, Real)) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def power_of_two(size: int, limit: int | None = None) -> int:
    """Choose a kernel's block size: `size` rounded up to a power of two, or `limit` if that is smaller."""
    block = 1
    while block < size and block != limit:  # Comparisons, unlike bit tricks, work on symbolic sizes.
        block *= 2
    return block


def blocks(size: int, block: int) -> int:
    """Count the blocks that cover `size`. `triton.cdiv` costs the host several microseconds a call."""
    return (size + block - 1) // block
