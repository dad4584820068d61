"""This is the warp of images in plain PyTorch."""

import math

import torch
from torch import Tensor


def warp_images(images: Tensor, source_from_target: Tensor, colours: Tensor, size: tuple[int, int]) -> Tensor:
    y, x = [torch.arange(side, device=images.device) for side in size]
    by_x, by_y, offset = source_from_target[..., None, None].unbind(2)
    places = (by_x * x + by_y * y[:, None] + offset).flatten(2)  # (N, 2, pixels)
    radii = source_from_target[..., :2].norm(dim=2, keepdim=True).clamp(min=1)
    height, width = images.shape[2:]
    columns = _taps(places[:, :1], radii[:, :1], width)
    total = places.new_zeros(len(images), 3, places.shape[2])
    for row, by_row in _taps(places[:, 1:], radii[:, 1:], height):
        for column, by_column in columns:
            total += by_row * by_column * images.flatten(2).take_along_dim(row * width + column, 2)
    recoloured = (colours[..., :3, None] * total[:, None]).sum(2) + colours[..., 3:]
    return (recoloured + 0.5).clamp(0, 255).to(torch.uint8).unflatten(2, size)


def _taps(place: Tensor, radius: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """List the filter's pixels along one axis, each with its weight."""
    first = (place - radius).floor() + 1
    pixels = torch.stack([first + step for step in range(math.ceil(2 * radius.max().item()))])
    weights = (1 - (pixels - place).abs() / radius).relu() * ((pixels >= 0) & (pixels < size))
    fade = ((torch.minimum(place, size - 1 - place) + 0.5) / radius + 0.5).clamp(0, 1)
    weights = weights * fade / weights.sum(0).clamp(min=1e-6)
    return list(zip(pixels.clamp(0, size - 1).long(), weights, strict=True))
