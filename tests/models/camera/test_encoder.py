"""Any timm backbone is an encoder, with its own norm layers and its own input statistics."""

import os

import pytest
import timm
import torch
from helpers import open_residual_blocks
from torch import nn

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.models import ImageEncoder

FAMILIES = [
    "resnet18",
    "test_resnet",
    "convnext_atto",
    "tf_efficientnet_b0",
    "test_efficientnet_gn",
    "mobilenetv3_small_050",
    "regnety_002",
    "swin_tiny_patch4_window7_224",
    "swinv2_tiny_window8_256",
    "vit_tiny_patch16_224",
    "vit_small_patch14_dinov2",
    "eva02_tiny_patch14_224",
    "hiera_tiny_224",  # It takes one size only.
]


def norms(model):
    kinds = nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm
    return {(kind, layer.eps) for layer in model.modules() for kind in kinds if isinstance(layer, kind)}


@pytest.mark.parametrize("backbone", FAMILIES)
def test_a_family_gives_two_levels_and_trains_every_weight(backbone):
    encoder, published = ImageEncoder(backbone, False, 8, 12, pyramid=True), timm.create_model(backbone)
    open_residual_blocks(encoder)
    fine, coarse = encoder(torch.randint(256, (1, 2, 3, 64, 112)).byte())
    sizes = {"vit_small_patch14_dinov2": (5, 8), "eva02_tiny_patch14_224": (5, 8), "hiera_tiny_224": (14, 14)}
    height, width = sizes.get(backbone, (4, 7))
    assert (fine.shape, coarse.shape) == ((1, 2, 12, 2 * height, 2 * width), (1, 2, 12, height, width))
    (fine.sin().sum() + coarse.sin().sum()).backward()
    # A weight without a gradient would stop a distributed run.
    assert [name for name, weight in encoder.named_parameters() if weight.grad is None] == []
    assert norms(encoder.backbone) == norms(published)
    for name in ("mean", "std"):
        assert (getattr(encoder, name).flatten() / 255).tolist() == pytest.approx(
            published.pretrained_cfg[name]
        )


@pytest.mark.parametrize(
    "backbone",
    ["convnext_atto", "tf_efficientnet_b0", "swin_tiny_patch4_window7_224", "vit_tiny_patch16_224"],
)
@torch.no_grad()
def test_the_coarse_map_is_the_whole_models_own(backbone):
    encoder, published = ImageEncoder(backbone, False, 8, 8, pyramid=True).eval(), timm.create_model(backbone)
    # timm's wrappers rename and drop layers, but keep the order of those that stay.
    for ours, theirs in zip(encoder.backbone.parameters(), published.parameters(), strict=False):
        ours.copy_(theirs)
    images, seen = torch.randint(256, (1, 1, 3, 224, 224)).byte(), []
    encoder.coarse.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    encoder(images)
    mean, std = (torch.tensor(published.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    maps = published.eval().forward_intermediates((images[0] / 255 - mean) / std, intermediates_only=True)
    torch.testing.assert_close(
        seen[0], [each for each in maps if each.shape[-1] == 14][-1], atol=1e-3, rtol=1e-3
    )


def test_pretrained_weights_are_downloaded_and_a_checkpoint_needs_no_download(cli, tiny_run, monkeypatch):
    name = "resnet18.a1_in1k"
    try:
        want = timm.create_model(name, pretrained=True).state_dict()
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} cannot be downloaded: {error}")
    encoder = [f"model.encoder.backbone={name}", "model.encoder.pretrained=true"]
    cli("train", *tiny_run, *encoder, "trainer.max_steps=0", "output_dir=run")
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)
    got = (
        read_checkpoint("run/checkpoints/last.ckpt").model().branches["camera"].encoder.backbone.state_dict()
    )
    assert "layer3.1.conv2.weight" in got and all(value.equal(want[key]) for key, value in got.items())
