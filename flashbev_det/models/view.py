"""From image features to the bird's-eye view."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from flashbev_det.models.layers import instance_norm
from flashbev_det.models.ops import Ops
from flashbev_ops import BEVGrid, view_transform
from flashbev_ops.view import Height


class SamplingView(nn.Module):
    """Samples each voxel in the cameras that see it: the FlashBEV view transform.

    Args:
        grid: The voxels, in the ego frame.
        channels: The width of the features, and of the result.
        height: "sum" adds each column. "stack" keeps its voxels for a convolution, as SimpleBEV does.
    """

    def __init__(self, grid: BEVGrid, channels: int, height: Height) -> None:
        super().__init__()
        if height not in ("sum", "stack"):
            raise ValueError(f"height must be sum or stack, not {height}")
        self.grid, self.height = grid, height
        if height == "stack":
            self.compressor = nn.Sequential(
                nn.Conv2d(channels * grid.shape[2], channels, 3, padding=1, bias=False),
                instance_norm(channels),
                nn.GELU(),
            )

    def forward(
        self, levels: list[Tensor], image_from_ego: Tensor, image_size: Sequence[int], ops: Ops
    ) -> Tensor:
        """Maps (B, N, C, h, w) of images of `image_size` (H, W), and their (B, N, 3, 4), to (B, C, X, Y)."""
        projections = [_to_feature_pixels(image_from_ego, image_size, level.shape[-2:]) for level in levels]
        bev = view_transform(
            levels, projections, self.grid, self.height, backend=ops.backend("view_transform")
        )
        if self.height == "sum":
            return bev
        # Channel c * Z + z, laid out channels-last in a single copy.
        return self.compressor(bev.permute(0, 3, 4, 1, 2).flatten(3).permute(0, 3, 1, 2))


def _to_feature_pixels(image_from_ego: Tensor, image_size: Sequence[int], map_size: Sequence[int]) -> Tensor:
    """A feature pixel sits in the middle of the image pixels it covers. No matrix product: autocast."""
    u, v, depth = image_from_ego.unbind(-2)
    down, across = map_size[0] / image_size[0], map_size[1] / image_size[1]
    return torch.stack(
        [across * u + (across - 1) / 2 * depth, down * v + (down - 1) / 2 * depth, depth], dim=-2
    )
