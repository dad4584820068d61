"""Sibling branches of one shape run together, in few launches, and give what they give apart."""

import copy
import os
import random

import pytest
import torch
from selective_helpers import Wired, launches, mlp, noise, work_saved
from torch import nn

from flashbev_det.cli.bench.centerpoint import PlainHead
from flashbev_det.models import DenseHead
from flashbev_det.selective import optimize
from flashbev_ops import BEVGrid


def products(module, *inputs):
    counts = launches(module, *inputs)
    return sum(counts[name] for name in ("convolution", "addmm", "mm", "baddbmm", "bmm"))


def centerpoint():
    grid = BEVGrid((-12, 12, 24), (-12, 12, 24), (-5, 3, 1))
    return PlainHead(DenseHead(grid, 8, 8, score_threshold=0.1, nms_threshold=0.2)).eval()


@torch.no_grad()
def test_centerpoints_thirty_branches_take_one_gather_and_two_products():
    plain = centerpoint().to(memory_format=torch.channels_last)
    maps = torch.randn(1, 8, 24, 25).contiguous(memory_format=torch.channels_last)
    optimized = optimize(plain, maps)
    torch.testing.assert_close(optimized(maps), plain(maps))
    counts = launches(optimized, maps)
    assert (counts["index"], counts["convolution"], counts["bmm"], counts["topk"]) == (1, 12 + 1, 1, 2)
    assert counts.total() <= 125 < launches(plain, maps).total()
    assert not counts.keys() & {"_local_scalar_dense", "nonzero", "lift_fresh"}  # A capture forbids these.


def by_group(m, x):
    """Each group ranks the cells of x (B, C, ...) by its own score, and reads its own branches there."""
    results = []
    for score, branches in zip(m.scores, m.groups, strict=True):
        best = score(x).flatten(1).topk(3).indices[:, None]
        for branch in branches:
            codes = branch(x).flatten(2)
            results.append(codes.gather(2, best.expand(-1, codes.shape[1], -1)))
    return results


def grouped(branch, widths, score=lambda: nn.Conv2d(4, 1, 1), wiring=by_group):
    return Wired(
        wiring,
        scores=nn.ModuleList(score() for _ in widths),
        groups=nn.ModuleList(nn.ModuleList(map(branch, own)) for own in widths),
    )


def two_layers(width):
    first, last = nn.Conv2d(4, 5, 3, padding=1), nn.Conv2d(5, width, 3, padding=1)
    return nn.Sequential(first, nn.BatchNorm2d(5), nn.ReLU(inplace=True), last)


def random_convolutions(draw):
    rank = draw.choice([1, 2, 2, 2, 3])
    conv, norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"BatchNorm{rank}d")
    kernels = [(1, 1), (2, 1), (3, 1), (3, 1), (2, 2)]
    settings = [(*draw.choice(kernels), draw.random() < 0.7) for _ in range(draw.randint(1, 3))]
    affine, activation = draw.random() < 0.7, draw.choice([nn.ReLU(True), nn.GELU(), nn.Softplus()])

    def branch(width):
        sizes, layers = [4, *[5] * (len(settings) - 1), width], []
        for i, (kernel, dilation, bias) in enumerate(settings):
            layers += [conv(*sizes[i : i + 2], kernel, padding="same", dilation=dilation, bias=bias)]
            layers += [norm(sizes[i + 1], affine=affine), activation, nn.Dropout()]
        return nn.Sequential(*layers)

    shapes = [(2, 4, *(5, 4, 3)[:rank]), (3, 4, *(4, 2, 6)[:rank])]
    return branch, lambda: conv(4, 1, 1), by_group, shapes, len(settings)


def random_linears(draw):
    batch = draw.choice([(), (2,)])
    norms = [nn.LayerNorm, nn.Identity, lambda size: nn.LayerNorm(size, bias=False)]
    norms += [lambda size: nn.LayerNorm(size, elementwise_affine=False)] + [nn.BatchNorm1d] * 3 * (not batch)
    norm, bias, depth = draw.choice(norms), draw.random() < 0.7, draw.randint(1, 3)

    def branch(width):
        hidden = [each for _ in range(depth - 1) for each in (nn.Linear(6, 6, bias), norm(6), nn.SiLU())]
        return nn.Sequential(*hidden, nn.Linear(6, width, bias))

    def wiring(m, x):
        best = [score(x).topk(3, dim=-2).indices for score in m.scores]
        return [each(x).take_along_dim(best[i], -2) for i, own in enumerate(m.groups) for each in own]

    return branch, lambda: nn.Linear(6, 1), wiring, [(*batch, 9, 6), (*batch, 14, 6)], depth


@pytest.mark.filterwarnings("ignore:Using padding='same' with even")
@pytest.mark.parametrize("seed", range(int(os.environ.get("FLASHBEV_RANDOM_GRAPHS", 8))))
def test_random_siblings_take_one_product_for_each_layer(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    branch, score, wiring, shapes, depth = (random_linears if seed % 2 else random_convolutions)(draw)
    groups, count = draw.choice([(1, 4), (2, 2), (4, 1), (2, 3)])
    choices = draw.choice([[1, 2, 3], [1, 2, 3], [17]])
    plain = grouped(branch, [draw.choices(choices, k=count) for _ in range(groups)], score, wiring)
    optimized = optimize(plain, noise(*shapes[0]))
    for shape in shapes:
        work_saved(plain, optimized, noise(*shape))
    assert products(optimized, noise(*shapes[0])) == groups + depth


def test_only_like_branches_merge():
    def branch(kind):
        activation = nn.LeakyReLU(0.1 if kind == "slope" else 0.2)
        norm = nn.BatchNorm2d(5, eps=0.5 if kind == "eps" else 1e-5)
        first = nn.Conv2d(4, 5, 3, padding=1, bias=kind != "bias")
        return nn.Sequential(first, norm, activation, nn.Conv2d(5, 40 if kind == "wide" else 2, 1))

    plain = grouped(branch, [["like", "slope", "eps", "like", "bias", "wide"], ["like"] * 2])
    optimized = optimize(plain, noise(2, 4, 5, 6))
    work_saved(plain, optimized, noise(2, 4, 5, 6))
    assert products(optimized, noise(2, 4, 5, 6)) == 2 + 2 * (1 + 4)  # One merged set, and four loners.


def test_windows_on_one_axis_keep_the_stride_and_padding_of_the_other():
    def wiring(m, x):
        rows = [score(x)[0, 0, :, 0].topk(2).indices for score in m.scores]
        return [each(x)[:, :, rows[i]] for i, own in enumerate(m.groups) for each in own]

    def branch(width):
        return nn.Sequential(nn.Conv2d(4, 5, 3, (1, 2), 1), nn.Tanh(), nn.Conv2d(5, width, 3, padding=(1, 2)))

    plain = grouped(branch, [[1, 2], [3, 1]], wiring=wiring)
    optimized = optimize(plain, noise(2, 4, 5, 9))
    work_saved(plain, optimized, noise(2, 4, 5, 9))
    assert products(optimized, noise(2, 4, 5, 9)) == 2 + 2


def best(m, x, group, k=3):
    return m.scores[group](x)[:, 0].topk(k).indices


def trunks(m, x):
    inputs = [own[0](x).tanh() for own in m.groups]
    return [each(inputs[i])[rows] for i in range(4) for rows in [best(m, x, i)] for each in m.groups[i][1:]]


def own_inputs(m, x):
    return [m.groups[i][0](x.roll(i, 0))[best(m, x, i)] for i in range(4)]


def one_branch_for_all(m, x):
    codes = m.groups[0][0](x)
    return [codes[best(m, x, i)] for i in range(4)]


def hidden_value_read_too(m, x):
    rows, hidden = best(m, x, 0), [each[0](x) for each in m.groups[0]]
    return [(each[1:](own)[rows], own[rows]) for each, own in zip(m.groups[0], hidden, strict=True)]


def squared(m, x):
    rows, hidden = best(m, x, 0), [each[:3](x) for each in m.groups[0]]
    return [each[3](own * own)[rows] for each, own in zip(m.groups[0], hidden, strict=True)]


def unlike_counts(m, x):
    return [each(x)[rows] for i in range(2) for rows in [best(m, x, i, 2 + i)] for each in m.groups[i]]


def thresholds(m, x):
    masks = [score(x)[:, 0] > limit for score, limit in zip(m.scores, (0, 1e9), strict=True)]
    return [each(x)[mask] for mask, own in zip(masks, m.groups, strict=True) for each in own]


def cascade(m, x):
    results, bonus = [], 0
    for score, own in zip(m.scores, m.groups, strict=True):
        rows = (score(x)[:, 0] + bonus * x[:, 0]).topk(3).indices
        results += [each(x)[rows] for each in own]
        bonus = results[-1].sum()
    return results


def written_between(m, x):
    results, x = [], x.clone()
    for i, own in enumerate(m.groups):
        rows = best(m, x, i)
        results += [each(x)[rows] for each in own]
        if i == 0:
            x.mul_(-2)
    return results


def drawn_between(m, x):
    results = []
    for i, own in enumerate(m.groups):
        rows = best(m, x + torch.rand_like(x), i)
        results += [torch.rand_like(own[0](x)[rows]), own[1](x)[rows]]
    return results


def results_written(m, x):
    tops = [x[:, i].topk(3).values for i in range(4)]
    codes = [m.groups[i][0](x)[best(m, x, i)] for i in range(4)]
    return codes[0].view(-1).zero_(), tops[0].view(-1).zero_(), codes, tops


@pytest.mark.parametrize(
    ("wiring", "groups", "count", "most"),
    [
        (trunks, 4, 2, 4 + 2 + 2),
        (own_inputs, 4, 1, 4 + 2),
        (one_branch_for_all, 4, 1, 4 + 2),
        (hidden_value_read_too, 1, 4, 1 + 2),
        (squared, 1, 4, 1 + 2),
        (unlike_counts, 2, 4, 2 + 2 * 2),
        (thresholds, 2, 4, 2 + 2 * 2),
        (cascade, 2, 4, 2 + 2 * 2),
        (written_between, 2, 4, 2 + 4 + 1 + 2),
        (drawn_between, 2, 2, 2 + 4 * 2),
        (results_written, 4, 1, 4 + 2),
    ],
)
def test_groups_merge_as_far_as_the_graph_allows(wiring, groups, count, most):
    def branch(width):
        return mlp(width, nn.BatchNorm1d(7), nn.ReLU())

    plain = grouped(branch, [[6] * count] * groups, lambda: nn.Linear(6, 1), wiring)
    optimized = optimize(plain, noise(20, 6))
    assert work_saved(plain, optimized, noise(31, 6)) > 0
    assert products(optimized, noise(31, 6)) <= most


def test_siblings_longer_than_one_chain():
    def branch(_):
        return nn.Sequential(*[each for _ in range(14) for each in (nn.Linear(6, 6), nn.Tanh())])

    plain = grouped(branch, [[6]] * 4, lambda: nn.Linear(6, 1), own_inputs)
    optimized = optimize(plain, noise(20, 6))
    work_saved(plain, optimized, noise(20, 6))
    assert products(optimized, noise(20, 6)) == 4 + 14


@pytest.fixture(scope="module")
def _pair():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        plain = grouped(two_layers, [[2, 1], [3, 2]])
    return plain, optimize(plain, noise(2, 4, 5, 6)), copy.deepcopy(plain.state_dict())


@pytest.fixture
def pair(_pair):
    """A head of two groups and its optimized form, proved once and given its first weights again."""
    plain, optimized, state = _pair
    plain.double().eval().load_state_dict(state)
    return plain, optimized


def test_follows_every_change_of_the_weights(pair):
    (plain, optimized), maps = pair, noise(2, 4, 5, 6)
    assert list(optimized.state_dict()) == [f"module.{name}" for name in plain.state_dict()]
    branch, doubled = plain.groups[1][0], {name: 2 * value for name, value in plain.state_dict().items()}
    for change in (
        lambda: plain.load_state_dict(doubled, assign=True),
        lambda: branch[0].weight.data.neg_(),  # This leaves the version counter as it is.
        lambda: branch[1].running_mean.add_(1),
        lambda: setattr(branch[3], "bias", nn.Parameter(noise(3))),
        lambda: optimized.to(memory_format=torch.channels_last),
    ):
        optimized(maps)
        change()
        work_saved(plain, optimized, maps)


def test_an_infinity_stays_in_its_branch(pair):
    (plain, optimized), maps = pair, noise(2, 4, 5, 6)
    plain.groups[0][1][1].bias.data[0] = torch.inf
    assert [bool(codes.isfinite().all()) for codes in optimized(maps)] == [True, False, True, True]
    work_saved(plain, optimized, maps)


def test_tied_scores_select_the_same_rows(pair):
    plain, optimized = pair
    for score in plain.scores:
        score.weight.data.zero_()
    assert launches(optimized, noise(2, 4, 5, 6))["topk"] == 1
    work_saved(plain, optimized, noise(2, 4, 5, 6))


def assert_within_rounding(got, want):
    for own, other in zip(got, want, strict=True):
        # The last layer sums terms of either sign, so its error scales with the largest result.
        torch.testing.assert_close(
            own, other, rtol=0, atol=4 * torch.finfo(other.dtype).eps * other.abs().max().item()
        )


@torch.no_grad()
def test_reduced_precision(pair):
    (plain, optimized), maps = pair, torch.randn(2, 4, 5, 6)
    with torch.autocast("cpu", torch.bfloat16):
        assert_within_rounding(optimized.float()(maps), plain(maps))
        assert products(optimized, maps) == 2 + 2
    assert_within_rounding(optimized.half()(maps.half()), plain(maps.half()))


@torch.no_grad()
def test_autocast_to_another_half_precision_than_the_weights():
    plain = grouped(mlp, [[2]] * 4, lambda: nn.Linear(6, 1), one_branch_for_all).half()
    rows = torch.randn(20, 6).half()
    with torch.autocast("cpu", torch.bfloat16):
        assert_within_rounding(optimize(plain, rows)(rows), plain(rows))


@torch.no_grad()
def test_compiles_and_exports(pair):
    (plain, optimized), maps = pair, noise(2, 4, 5, 6)
    exported = torch.export.export(optimized, (maps,)).module()
    for module in (exported, torch.compile(optimized, backend="eager")):
        torch.testing.assert_close(module(maps), plain(maps))


@pytest.mark.gpu
@torch.no_grad()
def test_a_replay_follows_the_weights_and_breaks_ties_alike():
    plain, maps = centerpoint().double().cuda(), noise(1, 8, 180, 180).cuda()
    optimized = optimize(plain, maps)
    optimized(maps)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = optimized(maps)
    maps.normal_()
    plain.box[2][1][0].weight.neg_()
    plain.heat[1][3].weight.zero_()
    graph.replay()
    torch.testing.assert_close(got, plain(maps))
