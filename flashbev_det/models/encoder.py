"""The image encoder."""

import timm
import torch
from torch import Tensor, nn

from flashbev_det.models.layers import BatchNorm, conv_block, upsample


class ImageEncoder(nn.Module):
    """A timm backbone up to stride 16, and SimpleBEV's neck, which brings it back to stride 8.

    Args:
        backbone: The timm name of a ResNet, or of a relative such as a ResNeXt.
        pretrained: Whether to download its ImageNet weights.
        neck_channels: The neck's width.
        channels: The features' width.
        pyramid: Whether to give the stride-16 map too.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, backbone: str, pretrained: bool, neck_channels: int, channels: int, pyramid: bool = False
    ) -> None:
        super().__init__()
        if min(neck_channels, channels) < 1:
            raise ValueError("neck_channels and channels must be at least 1")
        if not timm.is_model(backbone):  # Also keeps out the paths and URLs that timm would open.
            raise ValueError(f"backbone {backbone!r} is not a timm model")
        try:
            self.backbone = timm.create_model(
                backbone, pretrained, features_only=True, out_indices=(2, 3), norm_layer=BatchNorm
            )
        except OSError as error:
            raise ValueError(
                f"the ImageNet weights of {backbone} cannot be downloaded: fetch them where there is a "
                f"network and share HF_HOME, or set model.encoder.pretrained=false ({error})"
            ) from error
        stages = self.backbone.feature_info
        if stages.reduction() != [8, 16]:  # type: ignore[operator, union-attr]
            raise ValueError(
                f"backbone {backbone!r} does not have its third and fourth maps at strides 8 and 16"
            )
        fine, coarse = stages.channels()  # type: ignore[operator, union-attr]
        self.neck = _Neck(
            conv_block(fine + coarse, neck_channels),
            conv_block(neck_channels, neck_channels),
            nn.Conv2d(neck_channels, channels, 1),
        )
        self.coarse = nn.Conv2d(coarse, channels, 1) if pyramid else None
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        """(B, N, 3, H, W) uint8 RGB to a (B, N, C, H / stride, W / stride) map for each level."""
        flat = images.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        fine, coarse = self.backbone((flat - self.mean) / self.std)
        levels = [self.neck(fine, coarse)]
        if self.coarse is not None:
            levels.append(self.coarse(coarse))
        return [level.unflatten(0, images.shape[:2]) for level in levels]


class _Neck(nn.Sequential):
    """Takes both maps, so that their upsampling is compiled with it."""

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(torch.cat([fine, upsample(coarse, fine)], dim=1))
