"""What is proved is computed at the selected rows alone, however the module spells it."""

import copy
import pickle

import pytest
import torch
from selective_helpers import Wired, mlp, noise, work_saved
from torch import nn

from flashbev_det.selective import optimize

PER_ROW = 2 * (6 * 7 + 7 * 3)  # The products of `mlp(3)`.


def top(m, x, k=4):
    return m.p(x)[..., 0].topk(k).indices


def samples(x):
    return torch.arange(x.shape[0])[:, None]


def sample_by_sample(m, x):
    codes, rows = m.q(x), top(m, x)
    return codes[0][rows[0]], codes[-1][rows[1]]


BATCHED = {
    "gather": lambda m, x: m.q(x).gather(1, top(m, x)[..., None].expand(-1, -1, 3)),
    "repeat": lambda m, x: m.q(x).gather(1, top(m, x).unsqueeze(-1).repeat(1, 1, 3)),
    "fewer channels": lambda m, x: m.q(x).gather(1, top(m, x)[..., None]),
    "take_along_dim": lambda m, x: m.q(x).take_along_dim(top(m, x)[..., None], 1),
    "channels first": lambda m, x: m.q(x).mT.gather(-1, top(m, x)[:, None].expand(-1, 3, -1)),
    "index": lambda m, x: m.q(x)[samples(x), top(m, x)],
    "from the end": lambda m, x: m.q(x)[samples(x), top(m, x) - x.shape[1]],
    "flat": lambda m, x: m.q(x).flatten(0, 1)[top(m, x) + samples(x) * x.shape[1]],
    "one list for all": lambda m, x: m.q(x).index_select(1, top(m, x)[0]),
    "sample by sample": sample_by_sample,
    "row and class": lambda m, x: m.q(x)[samples(x), m.p(x).flatten(1).topk(4).indices // 2],
    "sort": lambda m, x: m.q(x)[samples(x), m.p(x)[..., 0].sort(descending=True).indices[:, :4]],
    "decoded first": lambda m, x: (m.q(x).exp() * x[..., :1] + 1)[samples(x), top(m, x)],
    "written after": lambda m, x: m.q(x)[samples(x), top(m, x)].view(-1).mul_(2),
}


@pytest.mark.parametrize("wiring", BATCHED)
def test_only_the_selected_rows_are_computed(wiring):
    plain = Wired(BATCHED[wiring], p=mlp(2), q=mlp(3, nn.LayerNorm(7), nn.ReLU(inplace=True), nn.Dropout()))
    optimized = optimize(plain, (noise(2, 20, 6),))
    assert (list(optimized.plan.ranking), optimized.plan.deferred, optimized.plan.refused) == (
        ["p"],
        ["q"],
        {},
    )
    assert work_saved(plain, optimized, noise(2, 33, 6)) == 2 * (33 - 4) * PER_ROW


@pytest.mark.parametrize("threshold", [0.6, 9.0], ids=["some", "none"])
def test_a_threshold_is_a_selection(threshold):
    plain = Wired(lambda m, x: m.q(x)[m.p(x)[..., 0].sigmoid() > threshold], p=nn.Linear(6, 1), q=mlp(3))
    x = noise(3, 30, 6)
    assert work_saved(plain, optimize(plain, noise(2, 20, 6)), x) == (90 - len(plain(x))) * PER_ROW


def test_voxelnext_rows_of_all_samples_in_one_table():
    def wiring(m, rows, sample):
        scores, codes, boxes = m.p(rows)[:, 0], m.q(rows), []
        for own in (sample == 0, sample == 1):
            best = scores[own].argsort(descending=True)[:4]
            boxes.append(codes[own].gather(0, best[:, None].expand(-1, 3)))
        return boxes

    plain = Wired(wiring, p=mlp(1), q=mlp(3, nn.BatchNorm1d(7)))
    optimized = optimize(plain, (noise(20, 6), torch.arange(20) % 2))
    assert work_saved(plain, optimized, noise(30, 6), (torch.arange(30) > 9).long()) == (30 - 8) * PER_ROW


def test_a_mask_on_decoded_boxes_may_follow_the_gather():
    def wiring(m, x):
        boxes = m.q(x)[top(m, x, 9)]
        return boxes[boxes[:, 0] > 0.8]

    plain = Wired(wiring, p=mlp(1), q=mlp(3))
    assert work_saved(plain, optimize(plain, noise(20, 6)), noise(20, 6)) == (20 - 9) * PER_ROW


def test_a_trunk_is_deferred_unless_it_also_ranks():
    def wiring(m, x):
        shared = m.s(x)
        trunk, rows = m.t(shared), top(m, shared)
        return {"a": m.q(trunk)[rows], "b": m.r(trunk)[rows]}

    plain = Wired(wiring, p=mlp(1), q=mlp(3), r=mlp(3), s=mlp(6), t=mlp(6))
    optimized = optimize(plain, noise(20, 6))
    assert (sorted(optimized.plan.ranking), sorted(optimized.plan.deferred)) == (["p", "s"], ["q", "r", "t"])
    assert work_saved(plain, optimized, noise(20, 6)) == (20 - 4) * (2 * PER_ROW + 2 * (6 * 7 + 7 * 6))


def few_or_many(m, x, scale=1):
    codes = m.q(x) * (scale if x.shape[0] < 25 else -scale)
    return codes[top(m, x, min(4, x.shape[0]))].squeeze()


def test_any_row_count_and_any_branch_of_the_python_code():
    plain = Wired(few_or_many, p=mlp(1), q=mlp(3))
    optimized = optimize(plain, noise(20, 6))
    for count in (20, 0, 1, 3, 24, 25, 300):
        assert work_saved(plain, optimized, noise(count, 6)) == max(0, count - 4) * PER_ROW
    assert work_saved(plain, optimized, noise(6, 20).t()) == 16 * PER_ROW
    for scale in range(2, 12):  # More kinds of call than it keeps proofs for.
        assert work_saved(plain, optimized, noise(20, 6), scale=scale) in (0, 16 * PER_ROW)


def test_follows_the_weights_and_the_mode_of_its_module():
    plain = Wired(few_or_many, p=mlp(1), q=mlp(3, nn.BatchNorm1d(7)))
    optimized = optimize(plain, noise(20, 6))
    plain.load_state_dict({name: 2 * value for name, value in plain.state_dict().items()}, assign=True)
    assert work_saved(plain, optimized, noise(20, 6)) == 16 * PER_ROW
    for twin in (copy.deepcopy(optimized), pickle.loads(pickle.dumps(optimized))):
        assert work_saved(plain, twin, noise(20, 6)) == 16 * PER_ROW

    x = torch.randn(20, 6)
    torch.testing.assert_close(optimized.float()(x), plain(x))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(optimized(x), plain(x))
    optimized.train()(x).sum().backward()
    assert plain.q[0].weight.grad.any()


def test_a_long_branch():
    layers = [layer for _ in range(150) for layer in (nn.Linear(6, 6), nn.Tanh())]
    plain = Wired(few_or_many, p=mlp(1), q=nn.Sequential(*layers))
    assert work_saved(plain, optimize(plain, noise(20, 6)), noise(20, 6)) == 16 * 150 * 2 * 36


@pytest.mark.parametrize("arguments", [(torch.relu, ()), (nn.ReLU(), {"input": torch.ones(2)})])
def test_wrong_arguments_are_named(arguments):
    with pytest.raises(TypeError, match=r"(module|example_inputs) must be"):
        optimize(*arguments)
