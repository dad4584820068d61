from copy import deepcopy

import pytest
import timm
import torch
from timm.models.resnet import BasicBlock
from torch import nn

from flashbev_det.inference.tuned.folding import conv_relu, fold_blocks
from flashbev_det.models import ImageEncoder
from flashbev_det.parts.stages.decoder import UNetDecoder

NETWORKS = {
    "decoder": (lambda: UNetDecoder(3, [8, 16], 2), 4),
    "basic": (lambda: timm.create_model("resnet18", channels=(8, 16, 16, 16)), 8),
    "grouped": (lambda: timm.create_model("resnext50_32x4d", layers=(1, 2, 1, 1), output_stride=16), 5),
    "pooled shortcuts": (lambda: timm.create_model("resnet18d", channels=(8, 16, 16, 16)), 5),
    "attention": (lambda: timm.create_model("seresnet18", channels=(16,) * 4), 0),
}


@pytest.mark.parametrize("host", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_plain_blocks_are_folded_and_the_result_stays(host, name):
    build, blocks = NETWORKS[name]
    dtype, bound = (torch.float64, 1e-12) if host == "cpu" else (torch.float32, 1e-5)
    network, images = build().eval().to(host, dtype), torch.randn(2, 3, 37, 52, device=host, dtype=dtype)
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for values in (norm.weight, norm.running_var):
                values.uniform_(0.5, 1.5)
            for values in (norm.bias, norm.running_mean):
                values.normal_(std=0.3)
    want = network(images)
    fold_blocks(network)
    assert sum(type(layer).__name__ == "_FoldedBlock" for layer in network.modules()) == blocks
    assert (type(next(network.children())).__name__ == "_FoldedStem") == (
        name not in ("decoder", "pooled shortcuts")
    )
    assert (network(images) - want).norm() < bound * want.norm()


CHANGES = {
    "circular": lambda block: setattr(block.conv1, "padding_mode", "circular"),
    "same": lambda block: setattr(block, "conv2", nn.Conv2d(4, 4, 3, padding="same")),
    "no activation": lambda block: setattr(block, "act2", nn.Identity()),
    "no norm": lambda block: setattr(block, "bn1", nn.Identity()),
    "bare shortcut": lambda block: setattr(block, "downsample", nn.Conv2d(4, 4, 1)),
    "hook": lambda block: block.conv2.register_forward_hook(lambda _, __, maps: 2 * maps),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_block_is_left(change):
    network = nn.Sequential(block := BasicBlock(4, 4), BasicBlock(4, 4))
    CHANGES[change](block)
    fold_blocks(network.eval())
    assert [type(each).__name__ for each in network] == ["BasicBlock", "_FoldedBlock"]


def test_only_timms_own_stem_is_folded():
    """Another module may use its activation twice."""
    encoder = ImageEncoder("resnet18", False, 8, 8).eval()
    other = nn.ModuleDict(
        [(name, deepcopy(getattr(encoder.backbone, name))) for name in ("conv1", "bn1", "act1")]
    )
    for each in (encoder, other):
        fold_blocks(each)
    assert type(encoder.backbone.act1) is nn.Identity and type(other["act1"]) is nn.ReLU
    assert sum(type(layer).__name__ == "_FoldedBlock" for layer in encoder.modules()) == 6


def test_opcheck():
    maps, weight = torch.randn(2, 4, 5, 7), torch.randn(6, 2, 3, 3)
    torch.library.opcheck(conv_relu, (maps, weight, torch.randn(6), None, [2, 2, 1, 1, 1, 1, 2]))
