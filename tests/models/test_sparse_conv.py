import pytest
import torch
import torch.nn.functional as F

from flashbev_det.models.sparse import SubmanifoldConv, uses_spconv


@pytest.mark.parametrize(
    ("device", "backend", "autocast"),
    [
        ("cpu", "fused", False),
        pytest.param("cuda", "tensorized", False, marks=pytest.mark.gpu),
        pytest.param("cuda", "fused", False, marks=pytest.mark.gpu),
        pytest.param("cuda", "fused", True, marks=pytest.mark.gpu),
    ],
)
def test_equals_a_dense_convolution_of_the_active_cells(device, backend, autocast):
    if (device, backend) == ("cuda", "fused"):
        pytest.importorskip("spconv")
        assert uses_spconv(backend, torch.device(device))
    conv, shape = SubmanifoldConv(24, 32).to(device), (7, 11)
    places = torch.stack([torch.randperm(77)[:40] for _ in range(3)]).to(device)
    rows, cells = (
        torch.randn(3, 40, 24, device=device, requires_grad=True),
        torch.stack([places // 11, places % 11], -1),
    )

    dense = (
        rows.new_zeros(3, 77, 24).scatter(1, places[..., None].expand_as(rows), rows).mT.unflatten(2, shape)
    )
    want = (
        F.conv2d(dense, conv.weight.movedim(-1, 1), padding=1)
        .flatten(2)
        .mT.take_along_dim(places[..., None], 1)
    )
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        got = conv(rows, cells, shape, backend)
        with torch.inference_mode():
            torch.testing.assert_close(conv(rows, cells, shape, backend), want, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    cotangent = torch.randn_like(want)
    grads = [torch.autograd.grad(out, (rows, conv.weight), cotangent) for out in (got, want)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
