from copy import deepcopy

import pytest
import torch
from torch import nn

from flashbev_det.models import tensor_cores
from flashbev_det.settings.ops import TENSORIZED, Ops


@pytest.fixture
def calls(monkeypatch):
    """The weights' shapes in each call of the sparse convolution, which here takes layers of any size."""
    shapes, convolve = [], tensor_cores.sparse_conv

    def noting(rows, sites, weight, *given, **named):
        shapes.append(tuple(weight.shape))
        return convolve(rows, sites, weight, *given, **named)

    monkeypatch.setattr(tensor_cores, "sparse_conv", noting)
    monkeypatch.setattr(tensor_cores, "_FEWEST_PRODUCTS", 0)
    return shapes


def run(network, maps, ops):
    with torch.inference_mode(), tensor_cores.on_tensor_cores(network, ops, maps.device):
        return network(maps)


def assert_as_in_float64(network, maps):
    want = deepcopy(network).double()(maps.double())
    got = run(network, maps, Ops())
    assert got.shape == want.shape and (got - want).norm() < 3e-6 * want.norm()


class Doubling(nn.Conv2d):
    def _conv_forward(self, maps, weight, bias):
        return super()._conv_forward(maps, 2 * weight, bias)


def test_a_contiguous_map_stays_so(kernel_device, calls):
    layer, maps = nn.Conv2d(8, 8, 3, 1, 1).to(kernel_device), torch.randn(1, 8, 3, 3, device=kernel_device)
    assert run(layer, maps, Ops()).is_contiguous() and calls


def test_plain_layers_are_taken_and_the_others_left(kernel_device, calls):
    network = nn.Sequential(
        nn.Conv2d(3, 8, 7, padding=3),
        nn.Conv2d(8, 12, 3, 2, 1),
        nn.Conv2d(12, 12, 3, padding=1, groups=2),
        nn.Conv2d(12, 9, (1, 3), padding=(0, 1), bias=False),
        nn.Conv2d(9, 9, 3, padding=2, dilation=2),
        nn.Conv2d(9, 9, 3, padding="same"),
        nn.Conv2d(9, 9, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(9, 9, 3),
        Doubling(9, 9, 3, padding=1),
        nn.Conv2d(9, 5, 1, 2),
    )
    assert_as_in_float64(network.to(kernel_device), torch.randn(2, 3, 13, 18, device=kernel_device))
    assert calls == [(12, 3, 3, 8), (9, 1, 3, 12)]


def test_nothing_is_taken_with_rounding_with_other_ops_or_afterwards(kernel_device, calls):
    layer, maps = nn.Conv2d(8, 8, 3, 1, 1).to(kernel_device), torch.randn(1, 8, 3, 3, device=kernel_device)
    run(layer, maps, Ops())
    layer(maps)
    run(layer, maps, TENSORIZED)
    with torch.autocast(kernel_device.type):
        run(layer, maps, Ops())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        run(layer, maps, Ops())
    assert len(calls) == 1


@pytest.mark.gpu
def test_the_necks_long_sums_keep_float32s_accuracy(calls):
    assert_as_in_float64(
        nn.Conv2d(1536, 256, 3, padding=1).cuda(), torch.rand(6, 1536, 32, 88, device="cuda")
    )
    assert calls
