from copy import deepcopy

import pytest
import torch
from torch import nn

from flashbev_det.models.heads.branches import Branches

WIDTHS = (2, 1, 3)


def random_branches(channels, device):
    branches = Branches(channels, 2, WIDTHS)
    for tensor in (branches.scale, branches.shift, branches.running_mean, branches.bias):
        tensor.data.normal_()
    branches.running_var.uniform_(0.1, 2)
    return branches.to(device).eval()


def as_separate_modules(branches, rows):
    """(B, G, R, outputs) in float64, from one ordinary network a branch."""
    channels, groups = rows.shape[-1], []
    for group in range(2):
        outputs = []
        for branch, width in enumerate(WIDTHS):
            units, columns = (
                slice(branch * channels, (branch + 1) * channels),
                slice(sum(WIDTHS[:branch]), None),
            )
            net = nn.Sequential(
                nn.Linear(channels, channels, bias=False),
                nn.BatchNorm1d(channels),
                nn.ReLU(),
                nn.Linear(channels, width),
            )
            norm = {
                "weight": "scale",
                "bias": "shift",
                "running_mean": "running_mean",
                "running_var": "running_var",
            }
            state = {
                f"1.{key}": getattr(branches, name).view(2, -1)[group, units] for key, name in norm.items()
            }
            state["0.weight"] = branches.hidden[group, units]
            state["3.weight"] = branches.output[group, columns][:width]
            state["3.bias"] = branches.bias[group, columns][:width]
            net.load_state_dict(state)
            outputs.append(net.double().train(branches.training)(rows.flatten(0, 1).double().cpu()))
        groups.append(torch.cat(outputs, dim=-1).unflatten(0, rows.shape[:2]))
    return torch.stack(groups, dim=1)


def assert_right(got, branches, rows):
    torch.testing.assert_close(got.double().cpu(), as_separate_modules(branches, rows), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("backend", ["fused", "tensorized"])
@pytest.mark.parametrize(("channels", "count"), [(128, 150), (37, 5), (1, 1), (256, 9), (8, 0)])
def test_all_rows_match_separate_modules(kernel_device, backend, channels, count):
    branches, rows = (
        random_branches(channels, kernel_device),
        torch.randn(2, count, channels, device=kernel_device),
    )
    assert_right(branches.infer(rows, None, backend), branches, rows)


def test_half_precision_rows_lose_nothing_more(kernel_device):
    branches, rows = (
        random_branches(32, kernel_device),
        torch.randn(1, 20, 32, device=kernel_device).bfloat16(),
    )
    assert_right(branches.infer(rows, None, "fused"), branches, rows)


def test_training_uses_the_batchs_statistics():
    branches, rows = random_branches(8, "cpu").train(), torch.randn(2, 30, 8)
    assert_right(branches(rows), branches, rows)


@pytest.mark.parametrize("backend", ["fused", "tensorized"])
def test_selected_rows_equal_all_rows(kernel_device, backend):
    branches, rows = random_branches(128, kernel_device), torch.randn(2, 140, 128, device=kernel_device)
    rows[0, 0] = torch.nan
    selected = torch.randint(-1, 140, (2, 2, 200), device=kernel_device).int()
    selected[0, 0, 0], selected[1, 0, 20:], selected[1, 1] = 0, -1, -1
    everywhere = branches.infer(rows, None, backend)
    assert everywhere[0, :, 0].isnan().all()
    want = everywhere.take_along_dim(selected.clamp(min=0).long()[..., None], 2).where(
        selected[..., None] >= 0, 0.0
    )
    # Bit for bit in the kernel. The interpreter's products, like PyTorch's, come from a BLAS.
    exact = {"atol": 0, "rtol": 0} if (backend, kernel_device.type) == ("fused", "cuda") else {}
    torch.testing.assert_close(branches.infer(rows, selected, backend), want, equal_nan=True, **exact)


def test_the_kernel_follows_every_change_of_the_weights(kernel_device):
    branches, rows = random_branches(8, kernel_device), torch.randn(1, 20, 8, device=kernel_device)

    def train():
        branches.train()(rows).square().mean().backward()
        torch.optim.SGD(branches.parameters(), 0.1).step()

    changes = [
        train,
        lambda: branches.load_state_dict(random_branches(8, "cpu").state_dict()),
        lambda: branches.scale.data.mul_(2),
        lambda: branches.to(torch.bfloat16),
    ]
    before = branches.infer(rows, None, "fused")
    for change in changes:
        change()
        after = branches.eval().infer(rows, None, "fused")
        assert not torch.equal(after, before)
        assert_right(before := after, branches, rows)


@pytest.mark.parametrize("count", [1, 23, 60])
def test_training_at_some_cells_equals_training_on_all(device, count):
    branches = Branches(7, 2, WIDTHS).to(device)
    whole = deepcopy(branches)
    rows = (2 + torch.randn(2, 30, 7, device=device)).requires_grad_()
    real = torch.arange(60, device=device) < count
    cells = torch.randint(min(count, 30), (2, 5), device=device)
    weights = torch.randn(2, 2, 5, sum(WIDTHS), device=device) * real[[0, 59]].view(2, 1, 1, 1)
    got = branches.at(rows, cells, real) * weights
    want = whole(rows, real).take_along_dim(cells[:, None, :, None], 2) * weights
    got, want = [
        (result, torch.autograd.grad(result.sum(), [rows, *own.parameters()]), list(own.buffers()))
        for result, own in ((got, branches), (want, whole))
    ]
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_half_precision_weights_do_not_overflow_the_statistics():
    branches = Branches(4, 1, WIDTHS)
    half = deepcopy(branches).half()
    rows = 3 + 2 * torch.randn(1, 40_000, 4)
    cells = torch.arange(5)[None]
    got, want = [
        (own.at(each, cells).float(), own.running_var.float())
        for own, each in ((half, rows.half()), (branches, rows))
    ]
    torch.testing.assert_close(got, want, rtol=0.02, atol=0.02)
