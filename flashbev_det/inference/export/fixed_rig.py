"""For a calibration that never changes, all of a view transform that depends on it is computed beforehand.

The tensorized ops hold a sample for every pair of camera and voxel, because any camera might see any voxel.
On a fixed rig it is known which ones do, and those are about a fifth of the pairs.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashbev_det.core.batch import Frame
from flashbev_det.models.camera.attention import CrossAttention
from flashbev_det.models.camera.view import SamplingView
from flashbev_det.parts import BEVModel
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid, Height, spatial_cross_attention
from flashbev_ops.lowlevel import view_depth_taps, view_taps, visible_queries

_BLOCK = 1 << 16  # The most rows that one gather reads: 32 MiB for a frame with 128 channels.


def with_fixed_rig(model: BEVModel, frame: Frame, ops: Ops) -> BEVModel:
    """Copy `model` for the calibration of the first sample in `frame`, whatever it is given later."""
    model = deepcopy(model)
    for module in list(model.modules()):
        if isinstance(module, SamplingView):
            _replace_op_when_called(module, _fixed_view)
        elif isinstance(module, CrossAttention):
            _replace_op_when_called(module, FixedAttention)
    model.features(frame, ops)
    model.prove()
    return model.eval()


def _replace_op_when_called(module: Any, fixed: Callable[..., nn.Module]) -> None:
    """Build the fixed op at the first call, whose arguments alone tell the maps' sizes and projections."""

    def replace(*arguments: Any, **keywords: Any) -> Tensor:
        module.op = fixed(*arguments, **keywords)
        return module.op(*arguments, **keywords)

    module.op = replace


def _fixed_view(*arguments: Any, **depth: Any) -> nn.Module:
    return FixedDepthSampling(*arguments, **depth) if depth else FixedSampling(*arguments)


class FixedSampling(nn.Module):
    """This is `view_transform` as a weighted gather of pixels. It is built from, and takes, its arguments."""

    def __init__(
        self,
        levels: list[Tensor],
        projections: list[Tensor],
        grid: BEVGrid,
        height: Height,
        margin: float,
        *unused: object,
    ) -> None:
        super().__init__()
        self.shape = _cells(grid, height)
        entries = []
        start = 0
        for level, matrices in zip(levels, projections, strict=True):
            _, cameras, _, rows, columns = level.shape
            cells, pixels, weights = view_taps(matrices[0], grid, rows, columns, height == "stack", margin)
            entries.append((cells.repeat_interleave(4), start + pixels, weights))
            start += cameras * rows * columns
        cells, pixels, weights = map(torch.cat, zip(*entries, strict=True))
        self.product = SparseProduct(cells, pixels, weights, self.shape.numel())

    def forward(self, levels: list[Tensor], *unused: object) -> Tensor:
        batch, _, channels = levels[0].shape[:3]
        pixels = torch.cat([_pixel_rows(level) for level in levels])
        return self.product(pixels).T.reshape(batch, channels, *self.shape)


class FixedDepthSampling(nn.Module):
    """This does what `FixedSampling` does, with depth weights.

    Those change with every frame, so each pair of a voxel and a camera that sees it keeps a row of its own
    until it has been weighted.
    """

    def __init__(
        self,
        levels: list[Tensor],
        projections: list[Tensor],
        grid: BEVGrid,
        height: Height,
        margin: float,
        *unused: object,
        depth: list[Tensor],
        depth_range: tuple[float, float],
    ) -> None:
        super().__init__()
        self.shape = _cells(grid, height)
        self.levels: Any = nn.ModuleList()
        for matrices, weights in zip(projections, depth, strict=True):
            hits, entries, shares = view_depth_taps(
                matrices[0], grid, height == "stack", margin, weights.shape[2:], *depth_range
            )
            count = len(hits.cells)
            pairs = torch.arange(count)
            products = [
                SparseProduct(pairs.repeat_interleave(4), hits.pixels, hits.weights, count),
                SparseProduct(pairs.repeat(len(entries)), entries.flatten(), shares.flatten(), count),
                SparseProduct(hits.cells, pairs, torch.ones(count), self.shape.numel()),
            ]
            self.levels.append(nn.ModuleList(products))

    def forward(self, levels: list[Tensor], *unused: object, depth: list[Tensor], **others: object) -> Tensor:
        batch, _, channels = levels[0].shape[:3]
        total: Any = 0
        for (sample, weigh, add), level, weights in zip(self.levels, levels, depth, strict=True):
            samples = sample(_pixel_rows(level))
            weighted = samples.unflatten(1, (batch, channels)) * weigh(weights.flatten(1).T)[..., None]
            total = total + add(weighted.flatten(1))
        return total.T.reshape(batch, channels, *self.shape)


def _cells(grid: BEVGrid, height: Height) -> torch.Size:
    """Return the axes of the view transform's result that follow its channels."""
    X, Y, Z = grid.shape
    return torch.Size((Z, X, Y) if height == "stack" else (X, Y))


def _pixel_rows(level: Tensor) -> Tensor:
    """Turn (B, N, C, H, W) into (N * H * W, B * C)."""
    return level.permute(1, 3, 4, 0, 2).reshape(-1, len(level) * level.shape[2])


class FixedAttention(nn.Module):
    """This is `spatial_cross_attention`, with each camera sampling only for the queries that it sees.

    The samples' positions depend on the images, so they cannot be computed beforehand too.
    """

    def __init__(self, *arguments: Tensor) -> None:
        super().__init__()
        anchors, projections = arguments[4:6]
        seen = visible_queries(anchors, projections[:1])[0]
        camera, query = seen.nonzero().unbind(1)
        self.seen: Any = nn.ModuleDict(
            {str(n): _Constants(query=query[camera == n]) for n in camera.unique().tolist()}
        )
        self.mean = SparseProduct(query, torch.arange(len(query)), 1 / seen.sum(0)[query], len(anchors))

    def forward(
        self,
        value: Tensor,
        shapes: Sequence[Sequence[int]],
        offsets: Tensor,
        logits: Tensor,
        anchors: Tensor,
        projections: Tensor,
        *unused: object,
    ) -> Tensor:
        batch = len(value)
        width = value.shape[3] * value.shape[4]
        found = [value.new_zeros(batch, 0, width)]
        for name, own in self.seen.items():
            camera = slice(int(name), int(name) + 1)
            queries = offsets.index_select(1, own.query), logits.index_select(1, own.query)
            geometry = anchors.index_select(0, own.query), projections[:, camera]
            found.append(spatial_cross_attention(value[:, camera], shapes, *queries, *geometry, "tensorized"))
        rows = torch.cat(found, dim=1).transpose(0, 1).flatten(1)
        return self.mean(rows).unflatten(1, (batch, width)).transpose(0, 1)


class SparseProduct(nn.Module):
    """This multiplies a constant sparse matrix of `size` rows with a dense one, by gathers alone.

    Rows are sorted by their number of entries and taken in blocks, so that a block is a small dense table
    with little padding. Entries at the same place add up.
    """

    position: Tensor

    def __init__(self, rows: Tensor, columns: Tensor, weights: Tensor, size: int) -> None:
        super().__init__()
        used = weights != 0
        stride = 1 << 32
        keys, entry = (rows * stride + columns)[used].unique(return_inverse=True)
        weights = weights.new_zeros(len(keys)).index_add(0, entry, weights[used])
        columns = keys % stride
        counts = torch.bincount(keys // stride, minlength=size)
        firsts = counts.cumsum(0) - counts
        order = counts.argsort(descending=True, stable=True)
        self.blocks: Any = nn.ModuleList()
        start = 0
        filled = int(counts.count_nonzero())
        while start < filled:
            step = torch.arange(int(counts[order[start]]))
            block = order[start:filled][: max(1, _BLOCK // len(step))]
            real = step < counts[block, None]
            entries = firsts[block, None] + step * real  # Padding repeats the first entry, with no weight.
            self.blocks.append(
                _Constants(index=columns[entries].int(), weight=(weights[entries] * real)[..., None])
            )
            start += len(block)
        # All empty rows share one row of zeros, which follows the blocks.
        self.register_buffer("position", order.argsort().clamp(max=filled).int())

    def forward(self, matrix: Tensor) -> Tensor:
        sums = [(F.embedding(block.index, matrix) * block.weight).sum(1) for block in self.blocks]
        return F.embedding(self.position, torch.cat([*sums, matrix.new_zeros(1, matrix.shape[1])]))


class _Constants(nn.Module):
    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
