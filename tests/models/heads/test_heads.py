"""Our heads take their partition from the proof, and the dense one is exact at the map's borders."""

import copy
import pickle

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from flashbev_det.cli.bench.centerpoint import PlainHead
from flashbev_det.models import DenseHead, SparseHead
from flashbev_det.models.heads import center
from flashbev_det.parts.capture import capture
from flashbev_det.selective import optimize, primitives
from flashbev_det.settings.ops import TENSORIZED, Ops
from flashbev_ops import BEVGrid
from flashbev_ops.selection import Candidates

X, Y, CHANNELS = 23, 25, 4  # 575 cells, so that 500 candidates cover every border and corner.
GRID = BEVGrid((-23, 23, X), (-25, 25, Y), (0, 1, 1))


def shaken(head):
    """No norm is neutral, so that zeros off the map would not stay zeros."""
    for tensor in head.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.rand_like(tensor)
    return head.eval()


def sparse_head(kind=SparseHead):
    return shaken(kind(GRID, CHANNELS, CHANNELS, X * Y, score_threshold=0, nms_threshold=0.2))


def dense_head(threshold=0):
    return shaken(DenseHead(GRID, CHANNELS, CHANNELS, threshold, nms_threshold=0.2))


def products(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@pytest.mark.parametrize("build", [sparse_head, dense_head])
def test_six_branches_rank_and_thirty_are_deferred(build):
    head = build()
    for each in (head, copy.deepcopy(head), pickle.loads(pickle.dumps(head))):
        assert (len(each.plan.ranking), len(each.plan.deferred), each.plan.refused) == (6, 30, {})


def test_the_plan_is_proved_once_and_only_when_it_is_needed(monkeypatch):
    proofs, real = [], center.Dataflow
    monkeypatch.setattr(center, "Dataflow", lambda *given: proofs.append(1) or real(*given))
    head, bev = copy.deepcopy(sparse_head()).train(), torch.randn(1, CHANNELS, X, Y)
    head.losses(bev, torch.ones(1, 1, 9), torch.zeros(1, 1, dtype=torch.long), Ops())
    assert not proofs
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        head.eval()(bev, Ops())
    assert len(head.plan.deferred) == 30 and len(proofs) == 1


class RanksBySize(SparseHead):
    def dataflow(self, features, counts):
        codes = self.box.traced(features)
        logits = self.heat.traced(features).squeeze(1) + codes[:, 0, :, 3:4]
        candidates = Candidates(*primitives.select(logits, counts, [6, 500]))
        return candidates, primitives.take_selected(codes, candidates.rows)


def test_the_partition_follows_the_dataflow():
    rows = torch.randn(1, 2000, CHANNELS)
    head = sparse_head(RanksBySize)
    assert (len(head.plan.ranking), head.plan.deferred) == (36, [])
    torch.testing.assert_close(head.candidates(rows, None, Ops()), head.candidates(rows, None, TENSORIZED))

    def saved(head):
        head.prove()
        all_rows, selective = (
            products(lambda o=ops: head.candidates(rows, None, o)) for ops in (TENSORIZED, Ops())
        )
        return all_rows - selective

    assert saved(head) == 0 < saved(sparse_head())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("ops", [Ops(), TENSORIZED], ids=["selective", "dense"])
@torch.no_grad()
def test_the_dense_head_equals_36_separate_modules(device, ops):
    head, maps = dense_head().to(device), torch.randn(2, CHANNELS, X, Y, device=device)
    candidates, codes = head.candidates(maps, None, ops)
    assert set(range(X * Y)) == set(candidates.rows.flatten().tolist())
    for group, branches in enumerate(PlainHead(head).to(device).eval().box):
        want = torch.cat([branch(maps) for branch in branches], 1).flatten(2).mT
        rows = candidates.rows[:, group, :, None].long()
        torch.testing.assert_close(codes[:, group], want.take_along_dim(rows, 1))


@torch.no_grad()
def test_the_same_branches_as_ordinary_modules_get_the_same_partition():
    plain = PlainHead(dense_head()).double().eval()
    maps = torch.randn(2, CHANNELS, X, Y, dtype=torch.float64)
    optimized = optimize(plain, maps)
    assert (len(optimized.plan.ranking), len(optimized.plan.deferred), optimized.plan.refused) == (6, 30, {})
    torch.testing.assert_close(optimized(maps), plain(maps))


@pytest.mark.parametrize("threshold", [0.012, 0.99], ids=["few", "none"])
@torch.no_grad()
def test_the_dense_head_gives_the_same_boxes_with_either_op_set(kernel_device, threshold):
    head, bev = dense_head(threshold).to(kernel_device), torch.randn(1, CHANNELS, X, Y, device=kernel_device)
    head.heat.bias -= 1.5
    got, want = (head(bev, ops)[0] for ops in (Ops(), TENSORIZED))
    assert (want.classes >= 0).any() == (threshold < 0.5)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


@pytest.mark.gpu
@torch.inference_mode()
def test_the_dense_head_replays_as_a_cuda_graph():
    head, bev = dense_head().cuda(), torch.randn(2, CHANNELS, X, Y, device="cuda")
    graph, got = capture(lambda: head(bev, Ops()))
    bev.normal_()
    graph.replay()
    torch.testing.assert_close(got, head(bev, Ops()))
