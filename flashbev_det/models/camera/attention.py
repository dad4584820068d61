"""BEVFormer's spatial cross-attention lifts image features into the bird's-eye view."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from flashbev_det.settings.arguments import Channels, Heads, Layers, Pyramid, SampledPoints
from flashbev_det.settings.ops import Ops
from flashbev_ops import Backend, BEVGrid, spatial_cross_attention
from flashbev_ops.lowlevel import MAX_HEAD_CHANNELS, MAX_SAMPLING_POINTS


class CrossAttentionView(nn.Module):
    """A learned query for each column of the grid attends to the cameras around its voxels' centres.

    Unlike BEVFormer it has no embedding for each camera, so it takes any rig, and it leaves the mixing of
    neighbouring queries to the decoder.

    Args:
        grid: The voxels, whose centres are the queries' anchors.
    """

    anchors: Tensor

    def __init__(
        self,
        grid: BEVGrid,
        channels: Channels,
        pyramid: Pyramid,
        layers: Layers,
        heads: Heads,
        points: SampledPoints,
    ) -> None:
        super().__init__()
        if min(layers, heads) < 1 or channels % heads or not 1 <= points <= MAX_SAMPLING_POINTS:
            raise ValueError(
                "there must be a layer, heads that divide the channels, "
                f"and 1 to {MAX_SAMPLING_POINTS} points"
            )
        if channels > heads * MAX_HEAD_CHANNELS:
            raise ValueError(f"a head has at most {MAX_HEAD_CHANNELS} channels: {channels} need more heads")
        self.grid = grid
        X, Y, Z = grid.shape
        levels = 2 if pyramid else 1
        self.register_buffer(
            "anchors", torch.cartesian_prod(*grid.centres()).view(X * Y, Z, 3), persistent=False
        )
        # A query is a sum over the two axes, so each vector learns from a whole line of cells and not one.
        self.along_x = nn.Parameter(0.1 * torch.randn(X, 1, channels))
        self.along_y = nn.Parameter(0.1 * torch.randn(Y, channels))
        self.level_codes = nn.Parameter(torch.zeros(levels, channels))
        self.layers = nn.ModuleList(_Layer(channels, heads, levels, points, Z) for _ in range(layers))

    def forward(
        self, levels: list[Tensor], image_from_grid: Tensor, image_size: Sequence[int], ops: Ops
    ) -> Tensor:
        """Lift the features into a map (B, C, X, Y). The arguments are those of `SamplingView.forward`."""
        u, v, depth = image_from_grid.unbind(-2)
        projections = torch.stack(
            [(u + depth / 2) / image_size[1], (v + depth / 2) / image_size[0], depth], dim=-2
        )
        shapes = [level.shape[-2:] for level in levels]
        features = torch.cat(
            [level.flatten(3).mT + self.level_codes[n] for n, level in enumerate(levels)], dim=2
        )
        queries = (self.along_x + self.along_y).flatten(0, 1).expand(len(features), -1, -1)
        for layer in self.layers:
            queries = layer(
                queries, features, shapes, self.anchors, projections, ops.backend("cross_attention")
            )
        return queries.mT.unflatten(2, self.grid.shape[:2])


class CrossAttention(nn.Module):
    """This layer puts BEVFormer's four linear maps and its residual connection around the op."""

    def __init__(self, channels: int, heads: int, levels: int, points: int, anchors: int) -> None:
        super().__init__()
        self.layout = heads, levels, points
        self.op: Callable[..., Tensor] = spatial_cross_attention  # An export for a fixed rig replaces it.
        self.value = nn.Linear(channels, channels)
        self.output = nn.Linear(channels, channels)
        self.offsets = nn.Linear(channels, heads * levels * points * 2)
        self.logits = nn.Linear(channels, heads * levels * points)
        for weight in (self.value.weight, self.output.weight):
            nn.init.xavier_uniform_(weight)
        for weight in (self.value.bias, self.output.bias, self.offsets.weight, self.logits.weight):
            nn.init.zeros_(weight)
        # Each head starts out looking in its own direction, and mostly at its own height.
        head = torch.arange(heads)[:, None, None]
        point = torch.arange(points).expand(levels, -1)
        angle = 2 * math.pi * head / heads
        radius = point // anchors + 0.25
        self.offsets.bias.data = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=-1).flatten()
        self.logits.bias.data = 3.0 * (point % anchors * heads // anchors == head).flatten()

    def forward(
        self,
        queries: Tensor,
        features: Tensor,
        shapes: Sequence[Sequence[int]],
        anchors: Tensor,
        projections: Tensor,
        backend: Backend,
    ) -> Tensor:
        """Update the queries (B, Q, C) from the features (B, N, S, C). The other arguments go to the op."""
        value = self.value(features).unflatten(-1, (self.layout[0], -1))
        offsets = self.offsets(queries).unflatten(-1, (*self.layout, 2))
        logits = self.logits(queries).unflatten(-1, self.layout)
        return queries + self.output(self.op(value, shapes, offsets, logits, anchors, projections, backend))


class _Layer(nn.Module):
    def __init__(self, channels: int, heads: int, levels: int, points: int, anchors: int) -> None:
        super().__init__()
        self.attention = CrossAttention(channels, heads, levels, points, anchors)
        self.feed_forward = nn.Sequential(
            nn.Linear(channels, 2 * channels), nn.ReLU(), nn.Linear(2 * channels, channels)
        )
        self.first_norm = nn.LayerNorm(channels)
        self.second_norm = nn.LayerNorm(channels)

    def forward(self, queries: Tensor, *context: object) -> Tensor:
        queries = self.first_norm(self.attention(queries, *context))
        return self.second_norm(queries + self.feed_forward(queries))
