"""A failed proof names its operation, and changes nothing."""

import pytest
import torch
import torch.nn.functional as F
from selective_helpers import Wired, mlp, noise, work_saved
from torch import nn

from flashbev_det.selective import optimize


def best(m, x):
    return m.p(x)[:, 0].topk(4).indices


def escaping_consumer(m, x, _):
    y = m.q(x)
    return y[best(m, x)], y.exp()


def graph_output(m, x, _):
    y = m.q(x)
    return y[best(m, x)], y


def reduction_across_rows(m, x, _):
    y = m.q(x)
    return (y - y.mean(0))[best(m, x)]


def write_in_place(m, x, _):
    y = m.q(x)
    y[::2].mul_(2)
    return y[best(m, x)]


def write_through_an_alias(m, x, _):
    y = m.q(x)
    seen = F.dropout(y, training=False).view(-1, 3)
    y.add_(1)
    return seen[best(m, x)]


def input_written_before_the_gather(m, x, _):
    own = x.clone()
    y, rows = m.q(own), best(m, x)
    own.zero_()
    return y[rows]


def index_written_after_it_was_repeated(m, x, _):
    rows = best(m, x)
    index = rows[:, None].repeat(1, 3)
    rows.clamp_(max=2)
    return m.q(x).gather(0, index), rows


def index_moved_off_the_selection(m, x, _):
    return m.q(x)[(best(m, x) + 1) % x.shape[0]]


def index_through_a_table(m, x, table):
    return m.q(x)[table[best(m, x)]]


def index_along_the_channels(m, x, _):
    return m.q(x)[:, best(m, x) % 3]


def index_that_differs_by_channel(m, x, _):
    return m.q(x).gather(0, m.p(x).topk(4, dim=0).indices)


def index_from_outside(m, x, table):
    return m.q(x)[table[:4]], best(m, x)


def softmax_along_the_rows(m, x, _):
    return m.q(x).softmax(0)[best(m, x)]


def active_dropout(m, x, _):
    return F.dropout(m.q(x), 0.5, training=True)[best(m, x)]


def batch_statistics(m, x, _):
    return F.batch_norm(m.q(x), None, None, training=True)[best(m, x)]


def rows_mixed_by_a_reshape(m, x, _):
    return m.q(x).view(3, -1).t()[best(m, x)]


def norm_over_the_rows(m, x, _):
    return F.group_norm(m.q(x).t()[None], 1)[0, :, best(m, x)]


def unknown_operation(m, x, _):
    return m.q(x).roll(1, 1)[best(m, x)]


@torch.library.custom_op("selective_test::relu", mutates_args=(), tags=[torch.Tag.pointwise])
def _not_relu(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


_not_relu.register_fake(torch.empty_like)


def foreign_operation_of_a_known_name(m, x, _):
    return _not_relu(m.q(x))[best(m, x)]


@pytest.mark.parametrize(
    ("wiring", "reason"),
    [
        (escaping_consumer, "`exp` passes every row on to an output"),
        (graph_output, "it is an output of the module"),
        (reduction_across_rows, "`mean` reduces it"),
        (write_in_place, "`mul_` writes in place"),
        (write_through_an_alias, "`add_`"),
        (input_written_before_the_gather, "`zero_` later writes in place"),
        (index_written_after_it_was_repeated, "reads it at an index that `clamp_` writes in place"),
        (index_moved_off_the_selection, "`index` reads it at an index that `add` has changed"),
        (index_through_a_table, "`index` reads it at an index that `index` has changed"),
        (index_along_the_channels, "`linear` is read along the axis that it mixes"),
        (index_that_differs_by_channel, "`linear` is read along the axis that it mixes"),
        (index_from_outside, "`index` reads it at an index that no proved selection produces"),
        (softmax_along_the_rows, "`softmax` works along the rows"),
        (active_dropout, "`dropout` is active"),
        (batch_statistics, "`batch_norm` takes its statistics from all rows"),
        (rows_mixed_by_a_reshape, "`view` mixes the rows"),
        (norm_over_the_rows, "`group_norm` takes its statistics from all rows"),
        (unknown_operation, "`roll` is not known"),
        (foreign_operation_of_a_known_name, "`selective_test::relu` is not known"),
    ],
)
def test_refusal(wiring, reason):
    """A branch beside the refused one is still deferred, so that it is the rewritten graph that runs."""

    def beside(m, x, table):
        return m.r(x)[best(m, x)], wiring(m, x, table)

    plain = Wired(beside, p=mlp(3), q=nn.Linear(6, 3), r=nn.Linear(6, 1))
    optimized = optimize(plain, (noise(20, 6), torch.randperm(20)))
    assert optimized.plan.deferred == ["r"]
    assert reason in optimized.plan.refused["q"]
    assert optimized.plan.refused["q"] in str(optimized.plan)
    assert work_saved(plain, optimized, noise(31, 6), torch.randperm(31)) == 2 * 6 * (31 - 4)


def reaches_the_selection(m, x):
    y = m.q(x)
    return y[(m.p(x)[:, 0] * y[:, 2].sigmoid()).topk(4).indices]


def masks_itself(m, x):
    y = m.q(x)
    return y[y[:, 0] > 0.5]


def decides_its_own_second_read(m, x):
    y, rows = m.q(x), best(m, x)
    return y[rows[y[rows][:, 0] > 0.5]]


@pytest.mark.parametrize(
    ("wiring", "selection"),
    [(reaches_the_selection, "topk"), (masks_itself, "gt"), (decides_its_own_second_read, "gt")],
)
def test_a_value_that_decides_its_own_rows_ranks(wiring, selection):
    plain = Wired(wiring, p=mlp(3), q=mlp(3))
    optimized = optimize(plain, noise(20, 6))
    assert (optimized.plan.ranking["q"], optimized.plan.deferred) == (selection, [])
    assert work_saved(plain, optimized, noise(20, 6)) == 0


def test_the_layers_after_a_refusal_are_still_deferred_and_its_statistics_still_move():
    plain = Wired(lambda m, x: m.q(x)[best(m, x)], p=mlp(1), q=mlp(3, nn.BatchNorm1d(7)))
    plain.q[1].train()
    optimized = optimize(plain, noise(20, 6))
    assert (optimized.plan.deferred, list(optimized.plan.refused)) == (["q.2"], ["q.0 to q.1"])
    assert work_saved(plain, optimized, noise(20, 6)) == 2 * 7 * 3 * (20 - 4)
    assert plain.q[1].num_batches_tracked == 3


def test_a_module_that_cannot_be_traced_runs_as_it_is():
    plain = Wired(lambda m, x: m.q(x if x.sum() > 0 else -x)[best(m, x)], p=mlp(1), q=mlp(3))
    optimized = optimize(plain, noise(20, 6))
    assert "torch.export cannot trace" in str(optimized.plan)
    assert [work_saved(plain, optimized, sign * noise(20, 6).abs()) for sign in (1, -1)] == [0, 0]


def test_a_query_based_head_has_nothing_to_defer():
    def transfusion(m, bev):
        maps = m.p(bev)
        heat = m.q(maps).sigmoid()
        peaks = heat * (heat == F.max_pool2d(heat, 3, 1, 1))
        cells = peaks.flatten(1).argsort(descending=True)[:, :5] % (bev.shape[2] * bev.shape[3])
        keys = maps.flatten(2).mT
        queries = keys.gather(1, cells[..., None].expand(-1, -1, 6))
        return m.s(m.r(queries, keys).mT)

    plain = Wired(
        transfusion,
        p=nn.Conv2d(4, 6, 3, padding=1),
        q=nn.Conv2d(6, 2, 3, padding=1),
        r=nn.TransformerDecoderLayer(6, 2, 8, batch_first=True),
        s=nn.Sequential(nn.Conv1d(6, 6, 1), nn.ReLU(), nn.Conv1d(6, 10, 1)),
    )
    optimized = optimize(plain, noise(2, 4, 7, 9))
    assert not optimized.plan.deferred and optimized.plan.ranking and optimized.plan.selected
    assert "Nothing to defer." in str(optimized.plan)
    assert work_saved(plain, optimized, noise(2, 4, 7, 9)) == 0
