import pytest
import torch
import torch.nn.functional as F

from flashbev_det.models.sparse import Sites, SparseConv, SubmanifoldConv, uses_spconv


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


@pytest.mark.parametrize("shape", [(5, 8, 7), (9, 6)])
@pytest.mark.parametrize("stride", [None, 1, 2])
@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "fused"),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("fused", "tensorized")),
    ],
)
def test_any_sparse_convolution_equals_a_dense_one(device, backend, stride, shape):
    conv = SparseConv(len(shape), 16, 32, stride).to(device)
    active = torch.rand(3, *shape, device=device) < 0.15
    active[1] = False
    indices = active.nonzero()[torch.randperm(int(active.sum()))]
    rows = torch.randn(len(indices), 16, device=device, requires_grad=True)
    got, sites = conv(rows, Sites(indices.int(), shape, 3), backend)

    dense_conv = F.conv3d if len(shape) == 3 else F.conv2d
    dense = rows.new_zeros(*active.shape, 16).index_put(tuple(indices.T), rows).movedim(-1, 1)
    want = dense_conv(dense, conv.weight.movedim(-1, 1), stride=stride or 1, padding=1).movedim(1, -1)
    if stride:
        ones = torch.ones(1, 1, *[3] * len(shape), device=device)
        active = dense_conv(active[:, None].float(), ones, stride=stride, padding=1)[:, 0] > 0.5
    assert sites.shape == active.shape[1:] and sorted(sites.indices.tolist()) == active.nonzero().tolist()
    want = want[tuple(sites.indices.T)]
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    cotangent = torch.randn_like(want)
    grads = [torch.autograd.grad(out, (rows, conv.weight), cotangent) for out in (got, want)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
