"""The view transform lifts image features into the bird's-eye view by sampling them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from flashbev_det.models.layers import norm_layer
from flashbev_det.settings.arguments import Activate, Channels, Height, Norm, Pixels
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid, view_transform


class SamplingView(nn.Module):
    """This is the FlashBEV view transform, which samples each voxel in the cameras that see it.

    With SimpleBEV's `pixels`, a camera counts wherever one of its four taps is on the map.
    """

    def __init__(
        self,
        grid: BEVGrid,
        channels: Channels,
        height: Height,
        pixels: Pixels = "centred",
        activate: Activate = True,
        norm: Norm = "instance",
    ) -> None:
        super().__init__()
        if height not in ("sum", "stack"):
            raise ValueError(f"height must be sum or stack, not {height}")
        if pixels not in ("centred", "simplebev"):
            raise ValueError(f"pixels must be centred or simplebev, not {pixels}")
        if height == "sum" and not (activate and norm == "instance"):
            raise ValueError("activate and norm have no effect unless height is stack")
        self.grid = grid
        self.height = height
        self.pixels = pixels
        self.op: Callable[..., Tensor] = view_transform  # An export for a fixed rig replaces it.
        if height == "stack":
            self.compressor = nn.Sequential(
                _HeightsConv(channels * grid.shape[2], channels, 3, padding=1, bias=False),
                *([norm_layer(norm, channels), nn.GELU()] if activate else []),
            )

    def forward(
        self,
        levels: list[Tensor],
        image_from_grid: Tensor,
        image_size: Sequence[int],
        ops: Ops,
        **depth: object,
    ) -> Tensor:
        """Lift feature maps (B, N, C, h, w) into a map (B, C, X, Y), by their projections (B, N, 3, 4).

        Any further keywords are the op's `depth` and `depth_range`.
        """
        projections = [
            _to_feature_pixels(image_from_grid, image_size, level.shape[-2:], self.pixels) for level in levels
        ]
        margin = 1.0 if self.pixels == "simplebev" else 0.5
        backend = ops.backend("view_transform")
        bev = self.op(levels, projections, self.grid, self.height, margin, backend, **depth)
        return bev if self.height == "sum" else self.compressor(bev)


class _HeightsConv(nn.Conv2d):
    """This convolves a volume (B, C, Z, X, Y) as a map whose channels are c * Z + z."""

    def forward(self, volume: Tensor) -> Tensor:
        # In the order z * C + c the volume is copied in whole rows, so the weights are reordered instead.
        weight = self.weight.unflatten(1, volume.shape[1:3]).transpose(1, 2).flatten(1, 2)
        return self._conv_forward(volume.permute(0, 3, 4, 2, 1).flatten(3).permute(0, 3, 1, 2), weight, None)


def _to_feature_pixels(
    image_from_grid: Tensor, image_size: Sequence[int], map_size: Sequence[int], pixels: Pixels
) -> Tensor:
    """Rescale the projections to a feature map, without a matrix product, which autocast would round."""
    u, v, depth = image_from_grid.unbind(-2)
    rows = []
    for row, image, size in zip((v, u), image_size, map_size, strict=True):
        scale = size / image
        if pixels == "centred":  # A feature pixel sits in the middle of the image pixels it covers.
            rows.append(scale * row + (scale - 1) / 2 * depth)
        else:  # SimpleBEV normalises as for align_corners=True, and then samples with False.
            rows.append(scale * size / (size - 1) * row - 0.5 * depth)
    return torch.stack([*reversed(rows), depth], dim=-2)
