"""FlashSCA computes BEVFormer's spatial cross-attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flashbev_ops.attention import tensorized
from flashbev_ops.backend import FLOAT_DTYPES, HAS_TRITON, Backend, refuse_tangents, uses_kernels
from flashbev_ops.view import MAX_CAMERAS, check_geometry

if HAS_TRITON:
    from flashbev_ops.attention import fused

# The kernels pack all heights, or all widths, into one 64-bit integer.
MAX_LEVELS = 5
MAX_SIDE = 4095
MAX_HEAD_CHANNELS = 256
MAX_SAMPLING_POINTS = 128  # For each head and level.


def spatial_cross_attention(
    value: Tensor,
    shapes: Sequence[Sequence[int]],
    offsets: Tensor,
    logits: Tensor,
    anchors: Tensor,
    projections: Tensor,
    backend: Backend = "fused",
) -> Tensor:
    """For each query and head, take a weighted sum of samples near its anchors, and average over cameras.

    A camera counts for a query if any of its anchors has a depth over 1e-5 and lies strictly within the
    image. Then point p of level l is read at `(u * W, v * H) - 0.5 + offset` of anchor `p % A`, whether
    that anchor is in view or not. Pixel centres are at integers, and sampling is bilinear with zeros
    outside. Geometry and sums are at least float32, whatever the dtypes, autocast and TF32 say. In the
    kernels, a value that is not finite also spoils a sample at the map's edge that is next to it.

    Args:
        value: (B, N, S, M, D) for N cameras and M heads. S holds each level's flattened pixels in turn.
            Like `offsets` and `logits`, it is float32, float16 or bfloat16, or float64 outside the kernels.
        shapes: Each of the L levels' (H, W).
        offsets: (B, Q, M, L, P, 2), x first, in pixels of their level.
        logits: (B, Q, M, L, P). The weights are their softmax over L and P together.
        anchors: (Q, A, 3): each query's 3D reference points. They receive no gradient.
        projections: (B, N, 3, 4), from the anchors' frame to (u, v, 1) * depth, where u and v run from 0
            to 1 between the image's edges. They receive no gradient. A NaN matrix sees nothing.
        backend: "fused", or "tensorized" for the plain PyTorch form of the same sum.

    Returns:
        (B, Q, M * D) in the dtype of `value`; zero for a query that no camera sees.
    """
    heights, widths = _check_shapes(shapes)
    _check_tensors(value, offsets, logits, anchors, projections, heights, widths)
    precision = torch.promote_types(value.dtype, torch.float32)
    geometry = anchors.to(precision), projections.to(precision)
    if not uses_kernels(backend, value.device):
        return tensorized.cross_attention(value, offsets, logits, *geometry, heights, widths)
    if torch.float64 in (value.dtype, offsets.dtype, logits.dtype):
        raise TypeError("value, offsets or logits in float64 need backend='tensorized' on a GPU")
    refuse_tangents(value, offsets, logits, *geometry)
    return fused.cross_attention(value, offsets, logits, *geometry, heights, widths)


def _check_shapes(shapes: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
    try:
        heights = [height for height, _ in shapes]
        widths = [width for _, width in shapes]
        valid = all(
            isinstance(side, int | torch.SymInt) and 1 <= side <= MAX_SIDE for side in heights + widths
        )
    except (TypeError, ValueError):
        valid = False
    if not valid or not 1 <= len(shapes) <= MAX_LEVELS:
        raise ValueError(
            f"shapes must list 1 to {MAX_LEVELS} pairs (H, W) of Python integers up to {MAX_SIDE}"
        )
    return heights, widths


def _check_tensors(
    value: Tensor,
    offsets: Tensor,
    logits: Tensor,
    anchors: Tensor,
    projections: Tensor,
    heights: list[int],
    widths: list[int],
) -> None:
    learned = {"value": value, "offsets": offsets, "logits": logits}
    for name, tensor in {**learned, "anchors": anchors, "projections": projections}.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_DTYPES:
            raise TypeError(f"{name} must be a tensor of float32, float16, bfloat16 or float64")
        if tensor.device != value.device:
            raise ValueError(f"{name} is on {tensor.device} but value is on {value.device}")
    pixels = sum([height * width for height, width in zip(heights, widths, strict=True)])
    if value.ndim != 5 or value.shape[2] != pixels or 0 in value.shape[1:]:
        raise ValueError(f"value must be (B, N, {pixels}, M, D) for these shapes, not {tuple(value.shape)}")
    batch, cameras, _, heads, channels = value.shape
    if cameras > MAX_CAMERAS or channels > MAX_HEAD_CHANNELS or pixels * max(heads * channels, 16) >= 2**30:
        raise ValueError(
            f"value is {tuple(value.shape)}; the limits are {MAX_CAMERAS} cameras, "
            f"{MAX_HEAD_CHANNELS} channels a head, and under 2**30 elements a camera"
        )
    if anchors.ndim != 3 or anchors.shape[1] == 0 or anchors.shape[2] != 3:
        raise ValueError(
            f"anchors must be (Q, A, 3) with at least one for each query, not {tuple(anchors.shape)}"
        )
    lead = batch, anchors.shape[0], heads, len(heights)
    if logits.ndim != 5 or logits.shape[:4] != lead or not 1 <= logits.shape[4] <= MAX_SAMPLING_POINTS:
        raise ValueError(
            f"logits must be {lead} by 1 to {MAX_SAMPLING_POINTS} points, not {tuple(logits.shape)}"
        )
    if offsets.shape != (*logits.shape, 2):
        raise ValueError(f"offsets must be {(*logits.shape, 2)}, not {tuple(offsets.shape)}")
    if projections.shape != (batch, cameras, 3, 4):
        raise ValueError(f"projections must be {(batch, cameras, 3, 4)}, not {tuple(projections.shape)}")
    check_geometry("anchors", anchors)
    check_geometry("projections", projections)
