"""The image encoder turns each camera's image into feature maps."""

import inspect
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashbev_det.models.layers import BatchNorm, conv_block, guard_strided_convolutions, upsample
from flashbev_det.settings.arguments import (
    Channels,
    Legacy,
    NeckChannels,
    Norm,
    Pretrained,
    Pyramid,
    TimmModel,
)

_ANY_SIZE = {"dynamic_img_size": True, "strict_img_size": False}  # How timm's transformers are told so.


class ImageEncoder(nn.Module):
    """This is a timm backbone with SimpleBEV's neck, which joins two of its maps into one at stride 8.

    A backbone with stages gives its maps at strides 8 and 16, and its later stages are dropped. A plain
    vision transformer gives its middle and its last block, and the neck works at twice their resolution.
    """

    backbone: nn.Module
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: TimmModel,
        pretrained: Pretrained,
        neck_channels: NeckChannels,
        channels: Channels,
        pyramid: Pyramid = False,
        legacy: Legacy = False,
        norm: Norm = "instance",
    ) -> None:
        super().__init__()
        if min(neck_channels, channels) < 1:
            raise ValueError("neck_channels and channels must be at least 1")
        if not timm.is_model(backbone):  # This also keeps out the paths and URLs that timm would open.
            raise ValueError(f"backbone {backbone!r} is not a timm model")
        options = {"out_indices": (2, 3), "norm_layer": BatchNorm} if legacy else _options(backbone)
        try:  # timm's wrappers have their attributes in common, but no class.
            network: Any = timm.create_model(backbone, pretrained, features_only=True, **options)
        except OSError as error:
            raise ValueError(
                f"the pretrained weights of {backbone} cannot be downloaded: fetch them where there is a "
                f"network and share HF_HOME, or set model.encoder.pretrained=false ({error})"
            ) from error
        self.backbone = network
        for layer in self.backbone.modules():
            if type(layer) is nn.BatchNorm2d:
                layer.__class__ = BatchNorm  # The same norm and weights, with a faster kernel at inference.
        guard_strided_convolutions(self.backbone)

        trained_on = network.pretrained_cfg
        fine, coarse = network.feature_info.channels()
        self.strides = network.feature_info.reduction()
        self.channels_last = getattr(self.backbone, "output_fmt", None) == "NHWC"
        takes_any_size = options.keys() & _ANY_SIZE.keys() or not trained_on.get("fixed_input_size")
        self.fixed_size = None if takes_any_size or legacy else tuple(trained_on["input_size"][1:])
        self.neck = _Neck(
            conv_block(fine + coarse, neck_channels, norm),
            conv_block(neck_channels, neck_channels, norm),
            nn.Conv2d(neck_channels, channels, 1),
        )
        self.coarse = nn.Conv2d(coarse, channels, 1) if pyramid else None
        # As buffers these are part of a checkpoint, which so keeps the values that it was trained with.
        self.register_buffer("mean", 255 * torch.tensor(trained_on["mean"]).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(trained_on["std"]).view(3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Encode uint8 RGB images (B, N, 3, H, W) as a map (B, N, C, h, w) for each level."""
        if torch.compiler.is_exporting():  # TensorRT can only convert a uint8 input, and not even reshape it.
            images = images.to(self.mean.dtype)
        flat = (images.flatten(0, 1).contiguous(memory_format=torch.channels_last) - self.mean) / self.std
        # Resizing, unlike padding, leaves each map spanning the whole image, as the view transform assumes.
        patch = self.strides[1]
        size = self.fixed_size or tuple(max(round(side / patch), 1) * patch for side in flat.shape[2:])
        if size != flat.shape[2:]:
            flat = F.interpolate(flat, size, mode="bilinear")
        fine, coarse = [maps.movedim(-1, 1) if self.channels_last else maps for maps in self.backbone(flat)]
        if self.strides[0] > 8:
            fine = F.interpolate(fine, scale_factor=2, mode="bilinear")
        levels = [self.neck(fine, coarse), *([self.coarse(coarse)] if self.coarse is not None else [])]
        return [level.unflatten(0, images.shape[:2]) for level in levels]


def _options(backbone: str) -> dict[str, Any]:
    """Choose the arguments for which timm gives the two maps that we need, at any image size if it can."""
    try:
        with torch.device("meta"):  # These two models are only looked at, so they get no weights.
            whole = timm.create_model(backbone)
            wrapped = timm.create_model(backbone, features_only=True)
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise ValueError(f"timm gives no feature maps of the backbone {backbone!r}: {error}") from error
    strides = [stage["reduction"] for stage in wrapped.feature_info.info]  # type: ignore[union-attr]
    if len(set(strides)) == 1:
        chosen = [len(strides) // 2 - 1, len(strides) - 1]
    else:  # The last map of each of the two finest strides from 8 on.
        last_of = {stride: index for index, stride in enumerate(strides) if stride >= 8}
        chosen = list(last_of.values())[:2]
    arguments = inspect.signature(type(whole)).parameters
    options: dict[str, Any] = {name: value for name, value in _ANY_SIZE.items() if name in arguments}
    if not isinstance(wrapped, nn.ModuleDict) and hasattr(whole, "forward_intermediates"):
        options["feature_cls"] = "getter"  # EfficientNet's own wrapper would keep and run its later stages.
    return {"out_indices": chosen, **options}


class _Neck(nn.Sequential):
    """The neck takes both maps, so that their upsampling is compiled with it."""

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(torch.cat([fine, upsample(coarse, fine)], dim=1))
