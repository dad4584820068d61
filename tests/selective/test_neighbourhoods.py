"""Convolutions around the selected cells. Small maps put most of those at a border."""

import pytest
import torch
from selective_helpers import Wired, noise, work_saved
from torch import nn

from flashbev_det.selective import optimize


def at_peaks(m, maps, k=6):
    """As CenterPoint's decoder: the best of each class, the best of those, and a gather of flat cells."""
    batch, _, height, width = maps.shape
    scores, cells = m.p(maps).sigmoid().flatten(2).topk(k)
    cells = cells.view(batch, -1).gather(1, scores.view(batch, -1).topk(k).indices) % (height * width)
    codes = m.q(maps).permute(0, 2, 3, 1).contiguous().view(batch, height * width, -1)
    return codes.gather(1, cells.unsqueeze(2).expand(batch, k, codes.size(2)))


def head(*layers):
    return Wired(at_peaks, p=nn.Conv2d(4, 2, 3, padding=1), q=nn.Sequential(*layers))


def conv(*arguments, **options):
    return nn.Conv2d(4, 4, *arguments, **options)


def test_two_stacked_convolutions_take_nine_cells_and_one():
    plain = head(conv(3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), conv(3, padding=1))
    optimized = optimize(plain, noise(2, 4, 9, 11))
    assert (list(optimized.plan.ranking), optimized.plan.deferred) == (["p"], ["q"])
    for batch, height, width in [(2, 9, 11), (3, 2, 3), (1, 30, 17)]:
        saved = work_saved(plain, optimized, noise(batch, 4, height, width))
        assert saved == batch * (2 * height * width - 6 * (9 + 1)) * 2 * 4 * 4 * 9
    work_saved(plain, optimized, noise(2, 4, 1, 6))


@pytest.mark.filterwarnings("ignore:Using padding='same' with even")
@pytest.mark.parametrize(
    "layers",
    [
        lambda: [conv(3, padding=2, dilation=2), nn.GELU(), conv((1, 5), padding=(0, 2), groups=2)],
        lambda: [conv(2, padding="same"), nn.PReLU(4), conv(4, padding="same")],
        lambda: [conv(3, padding=2), nn.Softplus(), conv(3, padding="valid")],
        lambda: [conv(3), nn.Sigmoid(), conv(1, padding=1)],
    ],
    ids=["dilated", "even", "grown", "shrunk"],
)
def test_any_kernel_and_padding(layers):
    plain = head(*layers())
    optimized = optimize(plain, noise(2, 4, 40, 30))
    assert optimized.plan.deferred == ["q"]
    assert work_saved(plain, optimized, noise(2, 4, 40, 30)) > 0
    work_saved(plain, optimized, noise(2, 4, 4, 5))


def test_a_value_that_is_not_finite_does_not_leak_through_the_padding():
    plain = head(conv(3, padding=1), conv(3, padding=1))
    plain.p.weight.data.zero_()
    plain.q[0].bias.data[0] = torch.inf
    work_saved(plain, optimize(plain, noise(1, 4, 5, 5)), noise(1, 4, 5, 5))


@pytest.mark.parametrize(
    ("first", "reason"),
    [
        (lambda: [nn.Upsample(scale_factor=2), conv(3, 2, 1)], "`conv2d` has a stride"),
        (lambda: [conv(9, padding=4)], "`conv2d` would need windows more than 9 cells wide"),
        (lambda: [conv(1), nn.ReflectionPad2d(1), nn.AvgPool2d(3, 1)], "is not known"),
        (lambda: [conv(1), nn.InstanceNorm2d(4)], "`instance_norm` is not known"),
    ],
    ids=["stride", "wide", "pooled", "instance norm"],
)
def test_what_comes_before_a_refusal_stays_dense(first, reason):
    plain = head(nn.Sequential(*first()), conv(3, padding=1))
    optimized = optimize(plain, noise(2, 4, 9, 11))
    assert optimized.plan.deferred == ["q.1"] and reason in str(optimized.plan)
    assert work_saved(plain, optimized, noise(2, 4, 9, 11)) == 2 * (99 - 6) * 2 * 4 * 4 * 9


@pytest.mark.gpu
def test_replays_as_a_cuda_graph():
    plain = head(conv(3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), conv(3, padding=1)).cuda()
    maps = noise(2, 4, 9, 11).cuda()
    optimized = optimize(plain, maps)
    optimized(maps)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = optimized(maps)
    maps.normal_()
    graph.replay()
    torch.testing.assert_close(got, plain(maps))
