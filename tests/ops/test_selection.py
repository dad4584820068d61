import math

import pytest
import torch

from flashbev_ops.selection import select_candidates

both = pytest.mark.parametrize("backend", ["fused", "tensorized"])


def plain_ranking(logits, first, classes, k, threshold):
    pairs = [(row, label) for row in range(len(logits)) for label in range(first, first + classes)]
    values = logits.tolist()
    pairs = [
        (row, label) for row, label in pairs if values[row][label] > math.log(threshold / (1 - threshold))
    ]
    return (sorted(pairs, key=lambda pair: -values[pair[0]][pair[1]]) + [(-1, -1)] * k)[:k]


@both
@pytest.mark.parametrize(("rows", "shift"), [(0, 0), (3, 0), (50, -9), (50, -3), (70, 0), (5000, -4.3)])
def test_ranks_each_sample_and_group_with_ties_to_the_lower_index(kernel_device, backend, rows, shift):
    """From no survivors to several buffers of them. Logits are coarse, so many are tied."""
    logits = (torch.randn(2, rows, 4).clamp(-2.5, 2.5) * 4).round() / 4 + shift
    logits[torch.rand(logits.shape) < 0.1] = math.nan
    counts = [rows, rows // 2]
    got = select_candidates(
        logits.to(kernel_device), torch.tensor(counts, device=kernel_device), (1, 3), 12, 0.1, backend
    )
    for sample, count in enumerate(counts):
        for group, (first, classes) in enumerate([(0, 1), (1, 3)]):
            want = plain_ranking(logits[sample, :count], first, classes, 12, 0.1)
            assert (
                list(zip(got.rows[sample, group].tolist(), got.labels[sample, group].tolist(), strict=True))
                == want
            )
            scores = [logits[sample, row, label].sigmoid().item() if row >= 0 else 0 for row, label in want]
            assert got.scores[sample, group].tolist() == pytest.approx(scores, abs=2e-7)


@both
@pytest.mark.parametrize(("threshold", "step"), [(0.1, 1), (0.99, 1), (0.999, 8)])
def test_the_threshold_is_on_the_very_score_that_is_returned(kernel_device, backend, threshold, step):
    cutoff = torch.tensor(math.log(threshold / (1 - threshold)))
    logits = (cutoff.view(torch.int32) + step * torch.arange(-32, 32).int()).view(torch.float32)
    logits = logits.to(kernel_device)[None, :, None]
    everything, got = (select_candidates(logits, None, (1,), 64, t, backend) for t in (0.0, threshold))
    assert 0 < (got.rows >= 0).sum() < 64
    assert torch.equal(got.rows, everything.rows.where(everything.scores > threshold, -1))


@pytest.mark.gpu
@pytest.mark.parametrize("threshold", [0.0, 0.1, 0.99, 0.999])
def test_kernel_equals_a_full_sort_bit_for_bit(threshold):
    near = math.log(threshold / (1 - threshold)) if threshold else 0
    logits = (
        near + torch.randn(3, 15_000, 10, device="cuda") * torch.tensor([5, 1, 1e-5]).cuda()[:, None, None]
    )
    logits[0, :2] = torch.tensor([[math.inf], [-math.inf]])
    logits[2] -= 3e-5  # Leaves a few survivors, all within rounding of the threshold.
    got, want = (
        select_candidates(logits, None, (1, 2, 2, 1, 2, 2), 500, threshold, b)
        for b in ("fused", "tensorized")
    )
    torch.testing.assert_close(got, want, atol=0, rtol=0)
