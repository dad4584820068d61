import math

import pytest
import torch

from flashbev_ops.decode import decode_boxes

FRAME = {"origin": (-10.0, -20.0), "cell": (0.5, 0.25), "max_centre": (30.0, 30.0, 10.0)}


@pytest.mark.parametrize("backend", ["fused", "tensorized"])
def test_a_box_worked_by_hand(kernel_device, backend):
    code = [0.5, 0.25, 1.0, math.log(4), math.log(2), 0.0, -3.0, 3.0, 7.0, -8.0]
    codes = torch.tensor([[[code] * 5]], device=kernel_device)
    codes[0, 0, 2, 2], codes[0, 0, 3, 3], codes[0, 0, 4, 6] = 10.5, -math.inf, math.nan
    rows = torch.tensor([[[1, -1, 1, 1, 1]]], dtype=torch.int32, device=kernel_device)
    boxes, valid = decode_boxes(
        codes, rows, torch.tensor([[[0, 0], [6, 8]]]).to(rows), **FRAME, backend=backend
    )
    assert valid.flatten().tolist() == [True, False, False, False, False]
    assert boxes[0, 0, 0].tolist() == pytest.approx([-6.75, -17.9375, 1, 4, 2, 1, 0.75 * math.pi, 7, -8])
    assert not boxes[0, 0, 1:].any()


@pytest.mark.parametrize("backend", ["fused", "tensorized"])
def test_sizes_are_clamped(kernel_device, backend):
    codes = torch.tensor([[[[0, 0, 0, 100, -1000, 5, 1, 0, 0, 0.0]]]], device=kernel_device)
    rows = torch.zeros(1, 1, 1, dtype=torch.int32, device=kernel_device)
    boxes, valid = decode_boxes(codes, rows, rows.expand(1, 1, 2), **FRAME, backend=backend)
    assert valid.all() and boxes[0, 0, 0, 3:6].tolist() == pytest.approx([200, 0.005, math.exp(5)], rel=1e-5)


def test_fused_matches_tensorized(kernel_device):
    codes, cells = torch.randn(2, 3, 150, 10), torch.randint(100, (2, 40, 2))
    codes[0, 0, :8, 6:8] = torch.tensor(
        [[0, 0], [1, 0], [-1, 0], [-1, -0.0], [0, 1], [0, -1], [1, 1], [-1e-30, 1e30]]
    )
    inputs = [tensor.to(kernel_device) for tensor in (codes, torch.randint(-1, 40, (2, 3, 150)).int(), cells)]
    want = decode_boxes(*inputs, **FRAME, backend="tensorized")
    assert 0.5 < want[1].float().mean() < 0.95
    torch.testing.assert_close(decode_boxes(*inputs, **FRAME, backend="fused"), want, atol=2e-6, rtol=1e-6)


@pytest.mark.parametrize("backend", ["fused", "tensorized"])
def test_the_axis_gives_the_yaw_and_a_rough_heading_its_direction(kernel_device, backend):
    yaw = (2 * torch.rand(1, 2, 150) - 1) * math.pi
    rough = yaw + (2 * torch.rand_like(yaw) - 1) * 1.5  # Anywhere within a quarter turn.
    codes = torch.zeros(1, 2, 150, 13)
    codes[..., 6:8] = 3 * torch.stack([rough.cos(), rough.sin()], -1)
    codes[..., 8:10] = torch.tensor([7.0, -8.0])
    codes[..., 10:12] = 0.2 * torch.stack([(2 * yaw).cos(), (2 * yaw).sin()], -1)
    codes[0, 1, 0, 11] = math.nan
    rows = torch.zeros(1, 2, 150, dtype=torch.int32, device=kernel_device)
    cells = torch.zeros(1, 1, 2, dtype=torch.int64, device=kernel_device)
    boxes, valid = decode_boxes(codes.to(kernel_device), rows, cells, **FRAME, backend=backend)
    boxes, valid = boxes.cpu(), valid.cpu()
    assert valid.sum() == 299 and not valid[0, 1, 0]
    torch.testing.assert_close(boxes[valid][:, 6], yaw[valid], atol=2e-6, rtol=0)
    assert (boxes[valid][:, 7:] == torch.tensor([7.0, -8.0])).all()
