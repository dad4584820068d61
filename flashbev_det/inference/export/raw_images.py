"""On a fixed rig, the graph itself undistorts, resizes and crops the images, as `CameraReader` does.

That takes only gathers and bilinear samples, since TensorRT has no antialiased resize.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from flashbev_det.core.geometry.frames import resizing
from flashbev_det.core.geometry.lens import Lens
from flashbev_det.data.sensors.camera import Undistortion, cover, fit
from flashbev_det.settings.data import DataSettings

Size = tuple[int, int]  # Width and height.


@dataclass(frozen=True)
class RawCamera:
    """This is a camera of a fixed rig, with one image as it was recorded."""

    name: str
    pixels: np.ndarray  # (H, W, 3) uint8, RGB
    intrinsic: np.ndarray  # (3, 3)
    lens: Lens | None


class RawImages(nn.Module):
    """This takes each camera's images (B, H, W, 3) in uint8, and gives the model's (B, N, 3, h, w) as floats.

    A camera with a lens gives one image for each of its pinhole views. Unlike the reader, this does not round
    to whole grey levels, which every runtime would do a little differently.

    Attributes:
        cameras: By the name of their input, in order.
    """

    def __init__(self, cameras: Sequence[RawCamera], settings: DataSettings) -> None:
        super().__init__()
        self.cameras = {f"image_{camera.name}": camera for camera in cameras}
        self.views = nn.ModuleList(nn.ModuleList(_views(camera, settings)) for camera in cameras)

    def forward(self, *images: Tensor) -> Tensor:
        floats = [each.float() for each in images]  # TensorRT can do nothing else with uint8.
        pairs = zip(floats, self.views.children(), strict=True)
        return torch.stack([view(pixels) for pixels, views in pairs for view in views.children()], dim=1)

    def examples(self, batch: int, device: torch.device) -> dict[str, Tensor]:
        """Give a batch for each input: its camera's own image, and copies that are shifted sideways."""
        return {
            name: torch.tensor(
                np.stack([np.roll(camera.pixels, 7 * n, 1) for n in range(batch)]), device=device
            )
            for name, camera in self.cameras.items()
        }


def _views(camera: RawCamera, settings: DataSettings) -> list[nn.Module]:
    assert settings.image_size is not None
    target = settings.image_size[1], settings.image_size[0]
    source = camera.pixels.shape[1], camera.pixels.shape[0]
    nearest = settings.resize == "nearest"
    crop_top = settings.crop_top or 0
    if camera.lens is None:
        size, corner = (target, (0, 0)) if nearest else cover(source, target, crop_top)
        return [_Resize(source, size, corner, target, nearest)]
    target_from_view = resizing(np.divide(target, source)) if nearest else fit(source, target, crop_top)
    views: list[nn.Module] = []
    for pinhole in camera.lens.pinholes(camera.intrinsic, source):
        undistortion = Undistortion(camera.lens, camera.intrinsic, *pinhole)
        size, positions = undistortion.lookup(source, target, target_from_view, nearest=nearest)
        sample = _Sample(size, positions.round() if nearest else positions)
        views.append(nn.Sequential(_Resize(source, size, (0, 0), size, nearest), sample))
    return views


class _Resize(nn.Module):
    """This resizes (B, H, W, 3) from `source` to `size`, and gives (B, 3, h, w): `cut` from `corner` on."""

    def __init__(self, source: Size, size: Size, corner: Size, cut: Size, nearest: bool) -> None:
        super().__init__()
        self.across, self.down = [
            _Filter(*each, nearest) for each in zip(source, size, corner, cut, strict=True)
        ]

    def forward(self, images: Tensor) -> Tensor:
        return self.across(self.down(images).permute(0, 2, 3, 1)).permute(0, 2, 3, 1)


class _Filter(nn.Module):
    """This resizes axis 1 from `source` to `size` as Pillow does, and keeps `count` from `first` on."""

    taps: Tensor
    weights: Tensor

    def __init__(self, source: int, size: int, first: int, count: int, nearest: bool) -> None:
        super().__init__()
        if nearest or source == size:
            ramp = Image.fromarray(np.arange(source, dtype=np.int32)[None])
            taps = np.asarray(ramp.resize((size, 1), Image.Resampling.NEAREST))[:, first : first + count].T
            weights = np.ones(taps.shape)
        else:
            radius = max(source / size, 1)
            centres = (np.arange(first, first + count)[:, None] + 0.5) * source / size - 0.5
            taps = np.floor(centres - radius) + 1 + np.arange(math.ceil(2 * radius))
            weights = (1 - np.abs(taps - centres) / radius).clip(0) * (taps >= 0) * (taps < source)
        self.register_buffer("taps", torch.tensor(taps.clip(0, source - 1)).int().flatten())
        self.register_buffer("weights", torch.tensor(weights / weights.sum(1, keepdims=True)).float())

    def forward(self, images: Tensor) -> Tensor:
        picked = images.index_select(1, self.taps)
        if self.weights.shape[1] == 1:
            return picked
        return (picked.unflatten(1, self.weights.shape) * self.weights[..., None, None]).sum(2)


class _Sample(nn.Module):
    """This samples images (B, 3, H, W) of `size` at `positions` (h, w, 2) in pixels. Outside is black."""

    grid: Tensor

    def __init__(self, size: Size, positions: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("grid", torch.tensor((2 * positions.astype(float) + 1) / size - 1).float())

    def forward(self, images: Tensor) -> Tensor:
        return F.grid_sample(images, self.grid.expand(len(images), -1, -1, -1), align_corners=False)
