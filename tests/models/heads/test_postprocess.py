"""From the cells' features to final boxes."""

import numpy as np
import pytest
import torch

from flashbev_det.cli.bench.latency import count_launches, count_syncs
from flashbev_det.cli.bench.postprocess import tail_inputs
from flashbev_det.cli.bench.workload import box_difference
from flashbev_det.core.classes import NUSCENES
from flashbev_det.models import SparseHead
from flashbev_det.parts.capture import capture
from flashbev_det.settings.ops import TENSORIZED, Ops
from flashbev_ops import BEVGrid

both = pytest.mark.parametrize("ops", [Ops(), TENSORIZED], ids=["fused", "tensorized"])


def small_head(device):
    grid = BEVGrid((-54, 54, 180), (-54, 54, 180), (0, 1, 1))
    return (
        SparseHead(grid, 8, 8, 100, score_threshold=0.1, nms_threshold=0.2, equal_shares=True)
        .to(device)
        .eval()
    )


@pytest.mark.reference
@both
def test_matches_voxelnext_on_a_batch_with_different_row_counts(shared, kernel_device, ops):
    golden, head = np.load(shared / "reference/voxelnext_decode.npz"), small_head(kernel_device)
    counts = np.bincount(golden["indices"][:, 0]).tolist()
    assert counts[0] != counts[1]
    outputs, cells = (
        torch.nn.utils.rnn.pad_sequence(torch.tensor(table).split(counts), True, padding_value=9).to(
            kernel_device
        )
        for table in (golden["head"], golden["indices"][:, [2, 1]])
    )
    groups = outputs.split([10 + size for size in NUSCENES.sizes], dim=-1)
    logits, codes = (
        torch.cat([g[..., 10:] for g in groups], -1),
        torch.stack([g[..., :10] for g in groups], 1),
    )

    candidates = head.select(logits, torch.tensor(counts, device=kernel_device), ops)
    codes = codes.take_along_dim(candidates.rows.clamp(min=0).long()[..., None], 2)
    boxes, valid = head.decode(codes, candidates, cells, ops)
    valid &= (boxes[..., :2].abs() <= 61.2).all(-1)  # The published model's range is a little tighter.
    boxes, scores, classes = (field.cpu() for field in head.suppress(boxes, valid, candidates, ops))

    used = classes >= 0
    np.testing.assert_array_equal(used.nonzero()[:, 0], golden["box_sample"])
    np.testing.assert_array_equal(classes[used] + 1, golden["labels"])
    np.testing.assert_allclose(scores[used], golden["scores"], atol=1e-5)
    np.testing.assert_allclose(boxes[used], golden["boxes"], atol=2e-4)


@both
@pytest.mark.parametrize(("count", "value"), [(0, 0), (5, 0), (5, torch.nan)])
def test_no_rows_no_survivors_and_nan_give_no_boxes(kernel_device, ops, count, value):
    rows, cells = (
        torch.full((1, count, 8), value, dtype=torch.float32),
        torch.zeros(1, count, 2, dtype=torch.long),
    )
    boxes, scores, classes = small_head(kernel_device).detect(
        rows.to(kernel_device), cells.to(kernel_device), ops
    )
    assert classes.shape == (1, 498) and (classes == -1).all() and not boxes.any() and not scores.any()


@pytest.mark.gpu
@torch.inference_mode()
def test_full_size_tail_is_six_launches_without_the_host_and_replays():
    head, rows, cells = tail_inputs(torch.device("cuda"))
    head.equal_shares = True  # Sharing the boxes adds plain PyTorch steps.
    want = head.detect(rows, cells, Ops())
    assert (want.classes >= 0).sum() > 100
    assert box_difference(want, head.detect(rows, cells, TENSORIZED)) < 1e-4
    torch.testing.assert_close(head.detect(rows, cells, Ops(row_selective=False)), want, atol=0, rtol=0)

    batch, batch_cells = torch.zeros_like(rows).repeat(3, 1, 1), cells.repeat(3, 1, 1)
    graph, got = capture(call := lambda: head.detect(batch, batch_cells, Ops()))
    assert (count_launches(call), count_syncs(call)) == (6, 0)
    batch[2] = rows[0]
    graph.replay()
    torch.testing.assert_close([field[2:] for field in got], list(want), atol=0, rtol=0)
