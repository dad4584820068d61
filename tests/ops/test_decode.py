import math

import numpy as np
import pytest
import torch

from flashbev_ops.decode import decode_boxes, select_candidates
from flashbev_ops.nms import suppress

FRAME = {"origin": (-10.0, -20.0), "cell": (0.5, 0.25), "reach": (30.0, 30.0, 10.0)}


@pytest.mark.parametrize("backend", ["fused", "tensorized"])
def test_a_box_worked_by_hand(kernel_device, backend):
    code = [0.5, 0.25, 1.0, math.log(4), math.log(2), 0.0, -3.0, 3.0, 7.0, -8.0]
    codes = torch.tensor([[[code] * 5]], device=kernel_device)
    codes[0, 0, 2, 2], codes[0, 0, 3, 3], codes[0, 0, 4, 6] = 10.5, 100, math.nan
    rows = torch.tensor([[[1, -1, 1, 1, 1]]], dtype=torch.int32, device=kernel_device)
    boxes, valid = decode_boxes(
        codes, rows, torch.tensor([[[0, 0], [6, 8]]]).to(rows), **FRAME, backend=backend
    )
    assert valid.flatten().tolist() == [True, False, False, False, False]
    assert boxes[0, 0, 0].tolist() == pytest.approx([-6.75, -17.9375, 1, 4, 2, 1, 0.75 * math.pi, 7, -8])
    assert not boxes[0, 0, 1:].any()


def test_fused_matches_tensorized(kernel_device):
    codes, cells = torch.randn(2, 3, 150, 10), torch.randint(100, (2, 40, 2))
    codes[0, 0, :8, 6:8] = torch.tensor(
        [[0, 0], [1, 0], [-1, 0], [-1, -0.0], [0, 1], [0, -1], [1, 1], [-1e-30, 1e30]]
    )
    inputs = [tensor.to(kernel_device) for tensor in (codes, torch.randint(-1, 40, (2, 3, 150)).int(), cells)]
    want = decode_boxes(*inputs, **FRAME, backend="tensorized")
    assert 0.5 < want[1].float().mean() < 0.95
    torch.testing.assert_close(decode_boxes(*inputs, **FRAME, backend="fused"), want, atol=2e-6, rtol=1e-6)


def test_selection_ranks_each_group_and_breaks_ties_by_index():
    logits = torch.tensor([[[0.0, 1, 1], [2, -9, 1], [math.nan, 3, -9], [0, -9, -9]]])
    rows, labels, scores = select_candidates(logits, (1, 2), 5, 0.1)
    assert rows.tolist() == [[[1, 0, 3, -1, -1], [2, 0, 0, 1, -1]]]
    assert labels.tolist() == [[[0, 0, 0, -1, -1], [1, 1, 2, 2, -1]]]
    assert scores[0, 0].tolist() == pytest.approx([1 / (1 + math.exp(-2)), 0.5, 0.5, 0, 0])


@pytest.mark.reference
@pytest.mark.parametrize("backend", ["fused", "tensorized"])
def test_matches_voxelnext(shared, kernel_device, backend):
    golden, groups = np.load(shared / "reference/voxelnext_decode.npz"), (1, 2, 2, 1, 2, 2)
    own, wanted = golden["indices"][:, 0] == 1, golden["box_sample"] == 1
    heads = torch.tensor(golden["head"][own], device=kernel_device).split(
        [10 + size for size in groups], dim=1
    )
    cells = torch.tensor(golden["indices"][own][None, :, [2, 1]], device=kernel_device)

    rows, labels, scores = select_candidates(
        torch.cat([head[None, :, 10:] for head in heads], -1), groups, 500, 0.1
    )
    codes = torch.stack([head[selected, :10] for head, selected in zip(heads, rows[0], strict=True)])
    boxes, valid = decode_boxes(codes[None], rows, cells, (-54, -54), (0.6, 0.6), (61.2, 61.2, 10), backend)
    kept = suppress(boxes[0][..., [0, 1, 3, 4, 6]], valid[0], 0.2, 83, backend)
    place = (0, (kept >= 0).nonzero()[:, 0], kept[kept >= 0])

    np.testing.assert_array_equal(labels[place].cpu() + 1, golden["labels"][wanted])
    np.testing.assert_allclose(scores[place].cpu(), golden["scores"][wanted], atol=1e-5)
    np.testing.assert_allclose(boxes[place].cpu(), golden["boxes"][wanted], atol=2e-4)
