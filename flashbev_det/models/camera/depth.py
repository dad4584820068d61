"""The depth network gives each feature pixel a distribution over evenly spaced depths."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashbev_det.models.fusing import run_in_order
from flashbev_det.models.layers import BatchNorm, aligned_conv
from flashbev_det.settings.arguments import Bins, Channels, DepthRange, Hidden

_USUAL_FOCAL = 500.0  # Pixels. It only centres an input of the network.
_RAY_FEATURES = 4


class DepthNet(nn.Module):
    """This network predicts depth from the image features and from each pixel's ray.

    An object's size in pixels gives its depth only together with the focal length, so the network is told
    that. It starts out even, with a weight of 1 for every depth, and so close to a model without depth.
    """

    def __init__(self, channels: Channels, hidden: Hidden, bins: Bins, depth_range: DepthRange) -> None:
        super().__init__()
        ends = depth_range if isinstance(depth_range, list | tuple) else ()
        numbers = len(ends) == 2 and all(type(end) in (int, float) for end in ends)
        if not (numbers and 0 <= ends[0] < ends[1] < math.inf):
            raise ValueError(f"depth_range must be [near, far] with 0 <= near < far, not {depth_range}")
        self.range = float(ends[0]), float(ends[1])
        layers: list[nn.Module] = []
        for width, dilation in ((channels + _RAY_FEATURES, 1), (hidden, 3)):  # The second sees much further.
            convolution = nn.Conv2d(width, hidden, 3, padding=dilation, dilation=dilation, bias=False)
            layers += [convolution, BatchNorm(hidden), nn.ReLU(inplace=True)]
        self.layers = nn.Sequential(*layers, nn.Conv2d(hidden, bins, 1))
        for weight in self.layers[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, features: Tensor, image_from_grid: Tensor, image_size: Sequence[int]) -> Tensor:
        """Predict logits (B, N, D, h, w) from a map (B, N, C, h, w) and its projections (B, N, 3, 4)."""
        rays = ray_features(image_from_grid, image_size, features.shape[-2:])
        first, *others = self.layers
        assert isinstance(first, nn.Conv2d)
        hidden = aligned_conv(first, [features.flatten(0, 1), rays.flatten(0, 1)])
        return run_in_order(others, hidden).unflatten(0, features.shape[:2])


def bin_weights(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Turn logits into the view transform's weights for a map of `size`. Their mean along a ray is 1."""
    return resized(logits, size).float().softmax(2) * logits.shape[2]


def mean_depth(logits: Tensor, depth_range: tuple[float, float]) -> Tensor:
    """Return each pixel's expected depth (B, N, h, w), in metres."""
    near, far = depth_range
    bins = logits.shape[2]
    depths = near + (far - near) / (bins - 1) * torch.arange(bins, device=logits.device)
    return (logits.float().softmax(2) * depths[:, None, None]).sum(2)


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize maps (B, N, C, h, w) to `size`, so that they span the same images."""
    if tuple(maps.shape[-2:]) == tuple(size):
        return maps
    return F.interpolate(maps.flatten(0, 1), tuple(size), mode="bilinear").unflatten(0, maps.shape[:2])


def ray_features(image_from_grid: Tensor, image_size: Sequence[int], map_size: Sequence[int]) -> Tensor:
    """Describe each pixel (B, N, 4, h, w) by log focal length, camera height, and ray slope and length.

    A ray is taken at a depth of 1, so minus the height over the slope is the depth of flat ground. All four
    come from the projection alone, and so follow every augmentation of the image. A camera whose matrix
    is zeros gets zeros.
    """
    origins, rays, log_focal, works = pixel_rays(image_from_grid, image_size, map_size)
    planes = [each[..., None, None].expand_as(rays[:, :, 0]) for each in (log_focal, origins[..., 2])]
    features = torch.stack([*planes, rays[:, :, 2], rays.norm(dim=2)], 2)
    return features.where(works[..., None, None, None], 0.0)


class Rays(NamedTuple):
    origins: Tensor  # (B, N, 3): the cameras' positions
    directions: Tensor  # (B, N, 3, h, w): each pixel's ray at a depth of 1
    log_focal: Tensor  # (B, N), against a usual focal length
    works: Tensor  # (B, N): false for a camera whose matrix is zeros


def pixel_rays(image_from_grid: Tensor, image_size: Sequence[int], map_size: Sequence[int]) -> Rays:
    """Find the rays of a map's pixels in the grid's frame, without matrix products, which autocast rounds."""
    across, down, forward = image_from_grid[..., :3].unbind(-2)
    # These are the columns of the inverse, times the determinant.
    columns = torch.stack([_cross(down, forward), _cross(forward, across), _cross(across, down)], -2)
    determinant = (across * columns[..., 0, :]).sum(-1)
    works = determinant.abs() > 0
    # The world's augmentation scales all rows alike, and the last one is otherwise a unit vector.
    scale = forward.norm(dim=-1).where(works, 1.0)
    determinant = determinant.where(works, 1.0)
    columns = columns * (scale / determinant)[..., None, None]
    v, u = [
        (torch.arange(cells, device=columns.device) + 0.5) * (pixels / cells) - 0.5
        for pixels, cells in zip(image_size, map_size, strict=True)
    ]
    by_u, by_v, offset = columns[..., None, None].unbind(-4)
    rays = by_u * u + by_v * v[:, None] + offset  # (B, N, 3, h, w)
    focal = 0.5 * (determinant.abs() / scale**3).log() - math.log(_USUAL_FOCAL)
    origins = -(columns * image_from_grid[..., 3:]).sum(-2)
    return Rays(origins, rays, focal, works)


def _cross(a: Tensor, b: Tensor) -> Tensor:
    ax, ay, az = a.unbind(-1)
    bx, by, bz = b.unbind(-1)
    return torch.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], -1)
