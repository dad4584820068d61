"""oneDNN corrupts the heap when it trains a narrow, channels-last 1 x 1 convolution with a stride."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, train_config
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from flashbev_det.models import ImageEncoder
from flashbev_det.models.layers import StridedPointwise
from flashbev_det.parts import Stage, UNetDecoder
from flashbev_det.parts.build import build_model


class Gradients(TorchDispatchMode):
    """Records the kernel and the stride of each convolution whose gradient is taken."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.convolution_backward.default:
            self.seen.add((args[2].shape[-1], args[4][-1]))
        return function(*args, **(kwargs or {}))


def assert_avoids_the_path(output):
    with Gradients() as gradients:
        output.sum().backward()
    assert {stride for kernel, stride in gradients.seen if kernel == 1} == {1}


@pytest.mark.parametrize(
    ("channels", "stride", "groups", "size"),
    [(8, 2, 1, (96, 64)), (12, 2, 1, (9, 7)), (3, (3, 2), 1, (10, 8)), (32, 4, 2, (3, 1))],
)
def test_values_and_gradients_are_the_convolutions(channels, stride, groups, size):
    layer = StridedPointwise(channels, 6, 1, stride, groups=groups).to(memory_format=torch.channels_last)
    maps = torch.randn(2, channels, *size).contiguous(memory_format=torch.channels_last).requires_grad_()
    inputs = maps, layer.weight, layer.bias
    exact = [each.detach().double().requires_grad_() for each in inputs]  # oneDNN takes no float64.
    got, want = layer(maps), F.conv2d(*exact, stride, groups=groups)
    cotangent = torch.randn_like(got) / got[0, 0].numel() ** 0.5
    torch.testing.assert_close(got, want.float())
    gradients = torch.autograd.grad(want, exact, cotangent.double())
    torch.testing.assert_close(torch.autograd.grad(got, inputs, cotangent), [g.float() for g in gradients])


def test_the_decoder_avoids_the_path():
    assert_avoids_the_path(UNetDecoder(8, [8, 12, 16], 1)(torch.randn(1, 8, 32, 32)))


@pytest.mark.parametrize("backbone", ["repvgg_a0", "gernet_s"])
def test_an_encoder_with_a_narrow_shortcut_avoids_the_path(backbone):
    assert_avoids_the_path(
        ImageEncoder(backbone, False, 8, 8)(torch.randint(256, (1, 2, 3, 32, 32)).byte())[0]
    )


class Halve(Stage):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 1, 2)

    def forward(self, bev):
        return self.conv(bev)


def test_a_users_part_avoids_the_path(monkeypatch):
    monkeypatch.setitem(sys.modules, "strided_parts", sys.modules[__name__])
    config = train_config(*TINY, "+model.stages.own._target_=strided_parts.Halve")["model"]
    assert_avoids_the_path(build_model(config).stages["own"](torch.randn(1, 8, 8, 8)))


def test_narrow_decoders_train_without_a_crash():
    script = """
import torch
from flashbev_det.parts import UNetDecoder
torch.set_num_threads(1)
for width in (4, 8, 12):
    decoder = UNetDecoder(width, [width] * 3, 1).to(memory_format=torch.channels_last)
    decoder(torch.randn(1, width, 400, 400)).square().mean().backward()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
