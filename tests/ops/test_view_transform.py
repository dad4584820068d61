import importlib.util
import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from view_oracle import expected, random_rig

from flashbev_ops import BEVGrid, view_transform

GRID = BEVGrid(x=(-9, 8, 5), y=(-7, 7, 6), z=(-1, 2, 2))
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}  # Relative: one rounding.


def check(features, rig, grid=GRID, height="sum", margin=0.5, backend="fused"):
    """Values and gradients against the definition."""
    features, rig = features.detach().requires_grad_(), rig.to(features.device)
    want, clear, gradient = expected(features, rig, grid, height, margin)
    assert (want * clear).any()
    got = view_transform(features, rig, grid, height, margin, backend)
    assert got.dtype == features.dtype
    tolerance = {"rtol": TOLERANCE[features.dtype], "atol": 1e-4}
    torch.testing.assert_close(got.cpu().double() * clear, want * clear, **tolerance)
    cotangent = (torch.randn(got.shape) * clear).to(got)
    (grad,) = torch.autograd.grad(got, features, cotangent)
    torch.testing.assert_close(grad.cpu().double(), gradient(cotangent), **tolerance)


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("backend", ["fused", "tensorized"])
@pytest.mark.parametrize(
    ("height", "margin"), [("sum", 0.5), ("sum", 1), ("stack", 0.5), ("stack", 1), ("sum", 0)]
)
def test_matches_the_definition(device, backend, height, margin):
    check(torch.randn(2, 3, 4, 5, 7, device=device), random_rig(2, 3, 5, 7), GRID, height, margin, backend)


@pytest.mark.parametrize(
    ("cameras", "channels", "size", "cells"),
    [
        (1, 1, (4, 6), (5, 5, 1)),
        (2, 3, (1, 1), (7, 3, 2)),
        (6, 37, (6, 9), (4, 18, 5)),
        (2, 512, (3, 4), (3, 3, 2)),
        (16, 2, (4, 5), (2, 3, 2)),
        (2, 160, (1, 5), (3, 1, 17)),
    ],
)
def test_any_shape(device, cameras, channels, size, cells):
    grid = BEVGrid((-6, 9, cells[0]), (-5, 4, cells[1]), (-1, 1, cells[2]))
    check(torch.randn(1, cameras, channels, *size, device=device), random_rig(1, cameras, *size), grid)


def test_the_last_of_the_most_cameras_counts(device):
    rig = torch.zeros(1, 64, 3, 4)
    rig[:, [0, 31, 32, 63]] = random_rig(1, 4, 4, 5)
    check(torch.randn(1, 64, 2, 4, 5, device=device), rig)


@pytest.mark.parametrize("layout", ["channels_last", "sliced", "sliced_channels_last", "shared_by_cameras"])
def test_any_strides(device, layout):
    base = torch.randn(2, 4, 10, 7, 12, device=device)
    last = base.movedim(2, -1).contiguous().movedim(-1, 2)
    features = {
        "channels_last": last,
        "sliced": base[:, 1:, ::2, 1:, 2::2],
        "sliced_channels_last": last[1:, ::2, 3:8, ::2, 1:],
        "shared_by_cameras": base[:, :1].expand(-1, 3, -1, -1, -1),
    }[layout]
    rig = random_rig(*features.shape[:2], *features.shape[3:])
    check(features, rig.mT.contiguous().mT)


def test_cameras_past_two_to_the_31_elements_apart(kernel_device):
    """An odd stride leaves the kernel no larger unit. The memory between the cameras is never touched."""
    apart = 2**31 + 1
    storage = torch.empty(apart + 35 * 3, dtype=torch.float16, device=kernel_device)
    features = storage.as_strided((1, 2, 3, 5, 7), (0, apart, 1, 21, 3)).normal_()
    check(features, random_rig(1, 2, 5, 7))


def test_gradient_of_a_plain_sum_has_zero_strides(device):
    features, rig = torch.randn(1, 3, 4, 5, 7, device=device, requires_grad=True), random_rig(1, 3, 5, 7)
    want, clear, gradient = expected(features, rig, GRID)
    assert clear.all()
    view_transform(features, rig.to(device), GRID).sum().backward()
    torch.testing.assert_close(
        features.grad.cpu().double(), gradient(torch.ones_like(want)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("backend", ["fused", "tensorized"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_only_its_result(device, dtype, backend):
    with torch.autocast(device.type, dtype=dtype):
        check(
            torch.randn(1, 3, 8, 30, 50, device=device).to(dtype), random_rig(1, 3, 30, 50), backend=backend
        )


def test_the_gradient_of_a_cell_that_no_camera_sees_is_not_read(device):
    """A norm's gradient is NaN just there, where the result is zero."""
    features = torch.randn(1, 1, 3, 5, 7, device=device, requires_grad=True)
    out = view_transform(features, random_rig(1, 1, 5, 7).to(device), GRID)
    is_seen = out.detach() != 0
    assert is_seen.any() and not is_seen.all()
    (want,) = torch.autograd.grad(out, features, is_seen.float(), retain_graph=True)
    (got,) = torch.autograd.grad(out, features, torch.where(is_seen, 1, torch.nan))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("backend", ["fused", "tensorized"])
def test_autocast_and_tf32_leave_float32_alone(device, backend):
    torch.backends.cuda.matmul.allow_tf32 = True
    with torch.autocast(device.type, dtype=torch.bfloat16):
        check(torch.randn(1, 3, 4, 30, 50, device=device), random_rig(1, 3, 30, 50), backend=backend)


@pytest.mark.parametrize("backend", ["fused", "tensorized"])
@pytest.mark.parametrize(("height", "dtype"), [("sum", torch.float32), ("stack", torch.bfloat16)])
def test_pyramid_adds_its_levels(device, backend, height, dtype):
    sizes = [(8, 12), (4, 6), (2, 3)]
    levels = [torch.randn(1, 2, 5, *size, device=device).to(dtype) for size in sizes]
    rigs = [random_rig(1, 2, *size, seed=size[0]).to(device) for size in sizes]
    wants, clears, gradients = zip(*map(expected, levels, rigs, [GRID] * 3, [height] * 3), strict=True)
    assert all(clear.all() for clear in clears)
    levels[0].requires_grad_(), levels[2].requires_grad_()
    got = view_transform(levels, rigs, GRID, height, backend=backend)
    torch.testing.assert_close(got.cpu().double(), sum(wants), rtol=TOLERANCE[dtype], atol=1e-4)
    cotangent = torch.randn_like(got)
    got.backward(cotangent)
    for level in (0, 2):
        want = gradients[level](cotangent)
        torch.testing.assert_close(levels[level].grad.cpu().double(), want, rtol=TOLERANCE[dtype], atol=1e-4)


@pytest.mark.parametrize("backend", ["fused", "tensorized"])
@pytest.mark.parametrize("fill", [0, float("nan"), float("inf")])
def test_a_broken_camera_sees_nothing(device, backend, fill):
    features, rig = torch.randn(1, 4, 3, 5, 7, device=device), random_rig(1, 4, 5, 7).to(device)
    want = view_transform(features[:, :3], rig[:, :3], GRID, backend=backend)
    rig[:, 3], features[:, 3] = fill, float("nan")
    got = view_transform(features.requires_grad_(), rig, GRID, backend=backend)
    torch.testing.assert_close(got, want)
    got.sum().backward()
    assert features.grad[:, :3].any() and not features.grad[:, 3].any()


@pytest.mark.parametrize("backend", ["fused", "tensorized"])
@pytest.mark.parametrize(("height", "shape"), [("sum", (0, 4, 5, 6)), ("stack", (0, 4, 2, 5, 6))])
def test_empty_batch(device, backend, height, shape):
    features = torch.randn(0, 3, 4, 5, 7, device=device, requires_grad=True)
    got = view_transform(features, torch.zeros(0, 3, 3, 4, device=device), GRID, height, backend=backend)
    assert got.shape == shape
    with deterministic() if backend == "fused" else torch.enable_grad():
        got.sum().backward()
    assert features.grad.shape == features.shape


@pytest.mark.parametrize("height", ["sum", "stack"])
def test_deterministic_gradient_is_right(device, height):
    with deterministic():
        check(torch.randn(2, 3, 5, 5, 7, device=device), random_rig(2, 3, 5, 7), height=height)


def test_deterministic_gradient_keeps_each_channels_scale_and_overflow(kernel_device):
    features = torch.randn(1, 3, 4, 5, 7, device=kernel_device, requires_grad=True)
    out = view_transform(features, random_rig(1, 3, 5, 7).to(kernel_device), GRID)
    scale = torch.tensor([1e-20, 1e20, 0, float("inf")], device=kernel_device)[:, None, None]
    cotangent = torch.randn_like(out) * scale
    (want,) = torch.autograd.grad(out, features, cotangent, retain_graph=True)
    with deterministic():
        (got,) = torch.autograd.grad(out, features, cotangent)
    torch.testing.assert_close(got[:, :, :2] / scale[:2], want[:, :, :2] / scale[:2], atol=1e-5, rtol=1e-5)
    assert not got[:, :, 2].any()
    assert not got[:, :, 3].isfinite().all()  # A loss scaler must see the overflow.


@pytest.mark.reference
@pytest.mark.parametrize("backend", ["fused", "tensorized"])
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)  # Too large to interpret.
def test_matches_simplebev(shared, device, backend):
    golden = np.load(shared / "reference/simplebev_op.npz")
    case = json.loads((shared / "reference/simplebev.json").read_text())
    spec = importlib.util.spec_from_file_location("weights", shared / "reference/weights.py")
    spec.loader.exec_module(weights := importlib.util.module_from_spec(spec))
    Z, Y, X = case["cases"]["op"]["grid_zyx"]
    # Our x, y, z are its camera's Z, X, Y, and its half-pixel shift goes into the projections.
    H, W = golden["features"].shape[-2:]
    shift = np.array([[W / 800 * W / (W - 1), 0, -0.5], [0, H / 448 * H / (H - 1), -0.5], [0, 0, 1]])
    camera_from_ours = np.linalg.inv(golden["ref_from_cam"].astype(float))[..., :3, [2, 0, 1, 3]]
    rig = torch.tensor(shift @ golden["intrinsics"][..., :3, :3] @ camera_from_ours, device=device).float()
    grid = BEVGrid(x=(-50, 50, Z), y=(-50, 50, X), z=(-4, 6, Y))
    features = torch.tensor(golden["features"], device=device, requires_grad=True)

    volume = view_transform(features, rig, grid, "stack", 1, backend).transpose(2, 3)
    np.testing.assert_allclose(volume.detach().cpu(), golden["signed_volume"], atol=5e-4)
    volume.backward(torch.tensor(weights.uniform("op/cotangent", volume.shape, case["seed"])).to(volume))
    np.testing.assert_allclose(features.grad.cpu(), golden["signed_grad"], atol=5e-4)
    summed = view_transform(features.detach(), rig, grid, "sum", 1, backend)
    np.testing.assert_allclose(summed.cpu(), golden["signed_volume"].sum(3), atol=5e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": torch.zeros(3, 4, 5, 7)}, "features must be"),
        ({"features": torch.zeros(1, 3, 0, 5, 7)}, "features must be"),
        ({"features": torch.zeros(1, 3, 4, 5, 7, dtype=torch.int32)}, "features must be float"),
        ({"features": np.zeros((1, 3, 4, 5, 7))}, "features must be a tensor"),
        ({"features": torch.zeros(1, 65, 1, 1, 1)}, "features has 65 cameras"),
        ({"features": [torch.zeros(1, 3, 4, 5, 7)] * 2}, "features has 2 levels but projections has 1"),
        ({"projections": torch.zeros(1, 3, 4, 4)}, "projections must be"),
        ({"projections": torch.zeros(1, 3, 3, 4).half()}, "projections must be float32"),
        ({"projections": torch.zeros(1, 3, 3, 4, device="meta")}, "projections is on meta"),
        ({"projections": torch.zeros(1, 3, 3, 4, requires_grad=True)}, "projections requires a gradient"),
        ({"grid": (1, 2, 3)}, "grid must be"),
        ({"height": "mean"}, "height must be"),
        ({"margin": float("nan")}, "margin must be"),
        ({"margin": "wide"}, "margin must be"),
        ({"backend": "cuda"}, "backend must be"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"features": torch.zeros(1, 3, 4, 5, 7), "projections": torch.zeros(1, 3, 3, 4), "grid": GRID}
    with pytest.raises((TypeError, ValueError), match=message):
        view_transform(**arguments | change)


@pytest.mark.parametrize(
    "axis", [(1, 1, 4), (0, 1, 0), (0, 1, 2.5), (0, float("inf"), 2), (0, 1), 5, (0, "1", 2)]
)
def test_bad_grid_is_named(axis):
    with pytest.raises(ValueError, match="grid axis y"):
        BEVGrid((0, 1, 1), axis, (0, 1, 1))
