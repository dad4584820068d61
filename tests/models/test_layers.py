"""Layers that take another form when compiled for training."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from flashbev_det.models import ImageEncoder
from flashbev_det.models.layers import InstanceNorm, upsample
from flashbev_det.training.step import regions


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def assert_compiles_to(form, oracle, maps):
    got, want = torch.compile(form, backend="eager", fullgraph=True)(maps.requires_grad_()), oracle(maps)
    torch.testing.assert_close(got, want)
    cotangent = torch.randn_like(want)
    torch.testing.assert_close(*[torch.autograd.grad(out, maps, cotangent)[0] for out in (got, want)])


@pytest.mark.parametrize(("coarse", "fine"), [((3, 5), (6, 10)), ((1, 1), (2, 2)), ((3, 5), (6, 9))])
def test_upsampling(coarse, fine):
    like = torch.empty(fine)
    assert_compiles_to(
        lambda maps: upsample(maps, like),
        lambda maps: F.interpolate(maps, fine, mode="bilinear"),
        torch.randn(2, 3, *coarse),
    )


def test_instance_norm():
    norm = InstanceNorm(3)
    assert_compiles_to(lambda maps: norm(maps), F.instance_norm, 2 * torch.randn(2, 3, 4, 5) + 1)


def test_a_deeper_encoder_needs_no_more_graphs():
    compiler, graphs = CompileCounterWithBackend("eager"), []
    for backbone in ("resnet18", "resnet34"):
        encoder = ImageEncoder(backbone, False, 8, 8)
        for region in regions(torch.nn.ModuleDict({"encoder": encoder})):
            region.compile(backend=compiler, dynamic=False, fullgraph=True)
        encoder(torch.randint(256, (1, 2, 3, 32, 32)).byte())
        graphs.append(compiler.frame_count)
    assert graphs == [7, 7]  # The stem's norm, three stages' blocks, two blocks with a stride, and the neck.
