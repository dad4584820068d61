"""A step with fused layers learns what a step with the modules as they are written learns."""

from copy import deepcopy
from dataclasses import replace

import pytest
import timm
import torch
from helpers import ALL_SENSORS, model_and_batch, open_residual_blocks
from torch import nn
from torch.utils.checkpoint import checkpoint

from flashbev_det.models import layers
from flashbev_det.models.fusing import fusing_layers
from flashbev_det.settings.ops import TENSORIZED

FUSED_LAYERS = replace(TENSORIZED, layers="fused")


@pytest.fixture
def activations(monkeypatch):
    """The activation of each norm that has run as our op."""
    seen = []
    normalize = layers.normalize
    monkeypatch.setattr(layers, "normalize", lambda *given: seen.append(given[3]) or normalize(*given))
    return seen


def small_resnet(device, **options):
    network = timm.models.ResNet(timm.models.Bottleneck, (2, 1, 1, 1), channels=(4, 4, 4, 4), **options)
    open_residual_blocks(network)
    return network.to(device, memory_format=torch.channels_last)


def assert_same_training(got, want):
    torch.testing.assert_close(dict(got.named_buffers()), dict(want.named_buffers()), rtol=1e-3, atol=1e-4)
    own, other = [
        torch.cat([weight.grad.flatten() for weight in each.parameters() if weight.grad is not None])
        for each in (got, want)
    ]
    assert (own - other).norm() < 2e-3 * other.norm()


@pytest.mark.parametrize("options", [{}, {"drop_path_rate": 0.5}, {"act_layer": nn.SiLU}])
def test_a_resnet_trains_as_it_is_written(kernel_device, activations, options):
    network = small_resnet(kernel_device, **options)
    plain = deepcopy(network)
    images = torch.randn(4, 40, 40, 3, device=kernel_device).movedim(-1, 1)
    torch.manual_seed(1)
    plain(images).square().sum().backward()
    torch.manual_seed(1)
    with fusing_layers(network, FUSED_LAYERS):
        network(images).square().sum().backward()
    assert_same_training(network, plain)
    assert activations.count("relu") == {"": 16, "drop_path_rate": 12, "act_layer": 0}["".join(options)]
    assert not any("forward" in vars(module) for module in network.modules())


def test_hooks_still_run_and_frozen_norms_stay_frozen(kernel_device):
    network = small_resnet(kernel_device)
    calls = []
    network.layer1[0].bn2.register_forward_hook(lambda *_: calls.append(1))
    frozen = network.layer2[0].bn1.eval()
    kept = network.layer3[0].bn1
    kept.track_running_stats = False
    with fusing_layers(network, FUSED_LAYERS):
        network(torch.randn(2, 40, 40, 3, device=kernel_device).movedim(-1, 1))
    assert not (frozen.running_mean.any() or kept.running_mean.any())
    assert calls == [1] and network.layer2[0].bn2.running_mean.any()


class Recomputed(nn.Sequential):
    def forward(self, maps):
        return checkpoint(self[0], maps, use_reentrant=False)


@pytest.mark.parametrize("by_timm", [False, True])
def test_gradient_checkpointing_still_works(kernel_device, by_timm):
    resnet = small_resnet(kernel_device)
    plain = deepcopy(resnet)
    resnet.set_grad_checkpointing(by_timm)
    network = resnet if by_timm else Recomputed(resnet)
    images = torch.randn(4, 40, 40, 3, device=kernel_device).movedim(-1, 1)
    with fusing_layers(network, FUSED_LAYERS):
        loss = network(images).square().sum()
    (loss + plain(images).square().sum()).backward()
    assert (resnet.conv1.weight.grad - plain.conv1.weight.grad).norm() < 1e-3 * plain.conv1.weight.grad.norm()


@pytest.mark.gpu
def test_a_model_of_all_sensors_trains_the_same(world, activations):
    model, batch = model_and_batch(world, *ALL_SENSORS, "model/depth=bins", "model/view=sampling_stack")
    open_residual_blocks(model)
    plain = deepcopy(model.cuda())
    want = plain.losses(batch.to("cuda"), TENSORIZED)
    activations.clear()
    got = model.losses(batch.to("cuda"), FUSED_LAYERS)
    assert {"relu", "gelu"} <= set(activations)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    (sum(got.values()) + sum(want.values())).backward()
    assert_same_training(model, plain)
