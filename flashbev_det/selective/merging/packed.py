"""A merged graph calls these tensor functions at run time, to evaluate many branches at once.

A packed value is (N, ..., G, n, C): N points for each of G groups, the value's other axes, and the C channels
of each of a group's n branches. Where the branches still share their input, n is 1. Weights come as lists of
G * n tensors. They are joined on every call, in one launch for each list, so that no copy can go stale.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

Weights = Sequence[Tensor]


def join_points(groups: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Join the coordinates of G sets of N points into one set of G * N, group after group."""
    return [torch.stack(coords) for coords in zip(*groups, strict=True)]


def pack(value: Tensor, groups: int, channel_axis: int) -> Tensor:
    """View a value at G * N points, with channels on its own `channel_axis`, as (N, ..., G, 1, C)."""
    return value.movedim(channel_axis + 1, -1).unflatten(0, (groups, -1)).movedim(0, -2).unsqueeze(-2)


def unpack(value: Tensor, widths: Sequence[int], channel_axis: int) -> list[Tensor]:
    """View each branch's result as a value at N points, cut to its own width."""
    branches = value.flatten(-3, -2).movedim(-1, channel_axis + 1).unbind(-1)
    return [each.narrow(channel_axis + 1, 0, width) for each, width in zip(branches, widths, strict=True)]


def linear(value: Tensor, weights: Weights, biases: Weights | None) -> Tensor:
    """Apply matrices (O, C) as one batched product, giving (N, ..., G, n, O)."""
    rows = value.flatten(-3, -2).flatten(0, -3).transpose(0, 1)
    matrices = _joined(weights).unflatten(0, (rows.shape[0], -1)).mT
    if biases is None:
        result = torch.bmm(rows, matrices)
    else:
        result = torch.baddbmm(_joined(biases).unflatten(0, (rows.shape[0], 1, -1)), rows, matrices)
    groups = value.shape[-3]
    return result.transpose(0, 1).reshape(*value.shape[:-2], len(weights) // groups, _widest(weights))


def convolve(
    value: Tensor,
    weights: Weights,
    biases: Weights | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """Apply kernels (O, C, *k) to windows (N, B, *w, G, n, C) as one channels-last grouped convolution."""
    groups, inputs = value.shape[-3:-1]
    maps = value.flatten(-3).flatten(0, 1).movedim(-1, 1)
    convolution = (F.conv1d, F.conv2d, F.conv3d)[maps.ndim - 3]
    result = convolution(
        maps, _joined(weights), _optional(biases), stride, padding, dilation, groups * inputs
    )
    return result.movedim(1, -1).unflatten(0, value.shape[:2]).unflatten(-1, (groups, -1, _widest(weights)))


def convolve_to_cell(
    value: Tensor, weights: Weights, biases: Weights | None, inside: Tensor | None
) -> Tensor:
    """Apply kernels (O, C, *k) to windows (N, B, *k, G, n, C) of their size, giving (N, B, 1, ..., G, n, O).

    A convolution of many groups with a few outputs each would leave a GPU idle. One product for each tap
    reads the windows as they lie, and leaves little to mask. `inside` (N, 1, *k, G, 1, 1) marks the cells
    that are on the map, and the others count as zero.
    """
    kernels = _joined(weights).flatten(2).unflatten(0, (len(weights), -1)).movedim(-1, 0).flatten(0, 1)
    taps = torch.bmm(value.flatten(2, -2).flatten(0, 1).transpose(0, 1), kernels.mT)
    taps = taps.transpose(0, 1).reshape(*value.shape[:-1], _widest(weights))
    result = taps if inside is None else taps.where(inside, 0)
    if weights[0][0, 0].numel() > 1:
        result = result.sum(list(range(2, value.ndim - 3)), keepdim=True)
    if biases is not None:
        result = result + _joined(biases).view(result.shape[-3:])
    # Under autocast, the sum and the bias are wider than a convolution's result.
    return result.to(taps.dtype)


def batch_norm(
    value: Tensor,
    scales: Weights | None,
    shifts: Weights | None,
    means: Weights,
    variances: Weights,
    eps: float,
) -> Tensor:
    """Normalise by running statistics (C,)."""
    if statically_known_true(value.numel() == 0):  # The native kernel does not take an empty batch.
        return value
    state = _optional(scales), _optional(shifts), _joined(means), _joined(variances)
    # cuDNN's channels-last float32 kernel is several times slower than PyTorch's own.
    normed = torch.native_batch_norm(value.flatten(-3).flatten(0, -2), *state, False, 0.0, eps)[0]
    return normed.reshape(value.shape)


def layer_norm(value: Tensor, scales: Weights | None, shifts: Weights | None, eps: float) -> Tensor:
    """Normalise each branch's channels, then apply its own scale and shift (C,)."""
    result = normed = F.layer_norm(value, value.shape[-1:], eps=eps)
    if scales is not None:
        result = result * _joined(scales).view(value.shape[-3:])
    if shifts is not None:
        result = result + _joined(shifts).view(value.shape[-3:])
    return result.to(normed.dtype)


def topk(values: Sequence[Tensor], k: int, dim: int, largest: bool) -> list[tuple[Tensor, Tensor]]:
    """Return the sorted top k of each of several tensors of one shape. `dim` must be negative."""
    best, indices = torch.stack(list(values)).topk(k, dim, largest)
    return [(best[i], indices[i]) for i in range(len(values))]


def _widest(weights: Weights) -> int:
    return max([weight.shape[0] for weight in weights])


def _joined(weights: Weights) -> Tensor:
    """Concatenate along the outputs, with each branch filled up to the widest. `unpack` drops the filling.

    The filling repeats the branch's first output, which has its memory layout and so keeps this one launch.
    Branches never share a product with zeros between them, as one's infinity would make the others NaN.
    """
    widest = _widest(weights)
    parts = []
    for weight in weights:
        parts.append(weight)
        if missing := widest - weight.shape[0]:
            parts += [weight[:1]] * missing
    return torch.cat(parts)


def _optional(weights: Weights | None) -> Tensor | None:
    return None if weights is None else _joined(weights)
