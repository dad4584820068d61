"""The view transform with depth weights."""

import math
from contextlib import contextmanager

import pytest
import torch
from view_oracle import expected, random_rig

from flashbev_det.cli.bench.measure import peak_bytes
from flashbev_ops import BEVGrid, view_transform

GRID = BEVGrid(x=(-7, 8, 4), y=(-7, 6, 4), z=(-1, 2, 2))
RANGE = (3.5, 6.5)  # The grid has voxels before it, within it and beyond it.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}  # Relative: one rounding.
BACKENDS = ["fused", "tensorized"]
COMPILED_DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def definition(features, depth, rig, grid, height, margin, ends):
    """The op in float64, as a sum over all pixels and depths, each under a tent that is one step wide."""

    def tents(position, count):
        return (1 - (position[..., None] - torch.arange(count)).abs()).clamp(min=0)

    D, H, W = depth.shape[2:]
    axes = [
        torch.linspace(*axis[:2], 2 * axis[2] + 1, dtype=torch.float64)[1::2]
        for axis in (grid.z, grid.x, grid.y)
    ]
    z, x, y = torch.meshgrid(*axes, indexing="ij")
    points = torch.stack([x, y, z, torch.ones_like(x)]).flatten(1)
    u, v, distance = (rig.double().cpu() @ points).unbind(2)
    u, v = u / distance, v / distance
    seen = (distance > 0) & (u > -margin) & (u < W - 1 + margin) & (v > -margin) & (v < H - 1 + margin)
    pixels = (tents(v, H)[..., None] * tents(u, W)[..., None, :]).where(seen[..., None, None], 0)
    along = tents((distance - ends[0]) / (ends[1] - ends[0]) * (D - 1), D)
    weight = (torch.einsum("bnvhw,bndhw->bnvd", pixels, depth) * along).sum(-1)
    samples = torch.einsum("bnvhw,bnchw->bncv", pixels, features) * weight[:, :, None]
    volume = (samples.sum(1) / seen.sum(1, keepdim=True).clamp(min=1)).unflatten(2, x.shape)
    return volume if height == "stack" else volume.sum(2)


@contextmanager
def deterministic(enabled=True):
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def inputs(device, batch=1, cameras=3, channels=4, bins=5, size=(5, 7), seed=0):
    features = torch.randn(batch, cameras, channels, *size, device=device, requires_grad=True)
    depth = torch.randn(batch, cameras, bins, *size, device=device, requires_grad=True)
    return features, depth, random_rig(batch, cameras, *size, seed).to(device)


def check(levels, grid=GRID, height="sum", margin=0.5, backend="fused", ends=RANGE):
    """Values, and the gradient of each input that requires one, for a list of (features, depth, rig)."""
    features, depth, rigs = map(list, zip(*levels, strict=True))
    given = features + depth
    exact = [each.detach().cpu().double().requires_grad_() for each in given]
    want = sum(
        definition(*exact[index :: len(rigs)], rig, grid, height, margin, ends)
        for index, rig in enumerate(rigs)
    )
    clear = math.prod(expected(level, rig, grid, height, margin)[1] for level, _, rig in levels)
    got = view_transform(features, rigs, grid, height, margin, backend, depth=depth, depth_range=ends)
    assert got.dtype == features[0].dtype and (want * clear).any()
    torch.testing.assert_close(got.cpu().double() * clear, want * clear, rtol=TOLERANCE[got.dtype], atol=1e-4)
    cotangent = (torch.randn(got.shape) * clear).to(got)
    got.backward(cotangent), want.backward(cotangent.cpu().double())
    for tensor, twin in zip(given, exact, strict=True):
        if tensor.requires_grad:
            assert twin.grad.any()
            torch.testing.assert_close(
                tensor.grad.cpu().double(), twin.grad, rtol=TOLERANCE[tensor.dtype], atol=1e-4
            )


def lift(features, depth, rig, height="sum", backend="fused", grid=GRID):
    return view_transform(features, rig, grid, height, backend=backend, depth=depth, depth_range=RANGE)


def with_gradients(function, features, depth, rig):
    out = function(features, depth, rig)
    return out, *torch.autograd.grad(out, (features, depth), out.detach().cos())


class Lift(torch.nn.Module):
    def forward(self, features, depth, rig):
        return lift(features, depth, rig) * 2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("height", "margin"), [("sum", 0.5), ("stack", 1), ("sum", 0)])
def test_matches_the_definition(device, backend, height, margin):
    check([inputs(device, batch=2)], GRID, height, margin, backend)


@pytest.mark.parametrize(
    ("cameras", "channels", "bins", "size", "cells"),
    [
        (1, 1, 2, (4, 6), (5, 5, 1)),
        (2, 3, 3, (1, 1), (3, 9, 1)),
        (6, 37, 64, (6, 9), (5, 3, 1)),  # The cameras overlap.
        (2, 128, 4, (3, 1), (3, 3, 1)),
        (1, 2, 9, (4, 5), (2, 1, 9)),  # The forward kernel takes the heights in two turns.
        (2, 160, 7, (1, 5), (3, 1, 1)),  # Two programs add to each depth's gradient.
    ],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_any_shape(device, backend, cameras, channels, bins, size, cells):
    grid = BEVGrid((-6, 9, cells[0]), (-5, 4, cells[1]), (-1, 1, cells[2]))
    check([inputs(device, 1, cameras, channels, bins, size)], grid, backend=backend)


def test_overlapping_cameras_in_a_stack(device):
    check([inputs(device, cameras=5)], height="stack")


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_along_a_ray_fade_out_past_both_ends(device, backend):
    """Voxels lie on a camera's axis at each whole metre from 1 to 10, and the depths are 4, 6 and 8."""
    grid = BEVGrid((0.5, 10.5, 10), (-1, 1, 1), (-1, 1, 1))
    rig = torch.tensor([[0.0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0]], device=device).expand(1, 2, 3, 4)
    features = torch.ones(1, 2, 1, 1, 1, device=device)
    depth = torch.tensor([[2.0, 10, 6], [0, 0, 0]], device=device).view(1, 2, 3, 1, 1).requires_grad_()
    alone, both = (
        view_transform(
            features[:, :n], rig[:, :n], grid, backend=backend, depth=depth[:, :n], depth_range=(4, 8)
        )
        for n in (1, 2)
    )
    assert alone.flatten().tolist() == pytest.approx([0, 0, 1, 2, 6, 10, 8, 6, 3, 0], abs=1e-5)
    torch.testing.assert_close(both, alone / 2)  # A camera that gives no weight still counts.
    alone.backward(torch.arange(1.0, 11, device=device).view_as(alone))
    assert depth.grad.flatten().tolist() == pytest.approx([8, 12, 16, 0, 0, 0], abs=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ends", [(1000, 1001), (0, 1e-30)])
def test_a_range_that_misses_the_grid_gives_zeros(device, backend, ends):
    def missing(features, depth, rig):
        return view_transform(features, rig, GRID, backend=backend, depth=depth, depth_range=ends)

    assert not any(result.any() for result in with_gradients(missing, *inputs(device)))


def test_weights_of_one_change_nothing(device):
    features, depth, rig = inputs(device)
    # Without a margin, no sample reads the zeros outside the map.
    got = view_transform(features, rig, GRID, margin=0, depth=torch.ones_like(depth), depth_range=(0, 20))
    torch.testing.assert_close(got, view_transform(features, rig, GRID, margin=0))


@pytest.mark.parametrize("layout", ["split_channels_last", "sliced", "sliced_channels_last", "shared"])
def test_any_strides(device, layout):
    base = torch.randn(2, 4, 10, 7, 12, device=device)
    last = base.movedim(2, -1).contiguous().movedim(-1, 2)
    features, depth = {
        "split_channels_last": (last[:1, :2, :4], last[:1, :2, 4:]),
        "sliced": (base[:, 2:, ::2, 1:, 2::2], base[:, ::2, 1::3, :6, 7:]),
        "sliced_channels_last": (last[1:, ::2, 3:8, ::2, 1:], last[:1, :2, ::2, 3:, :11]),
        "shared": (base[:1, :1].expand(2, 2, -1, -1, -1), base[:1, :1, :, :1, :1].expand(2, 2, -1, 7, 12)),
    }[layout]
    rig = random_rig(*features.shape[:2], *features.shape[3:]).to(device)
    check([(features.detach().requires_grad_(), depth.detach().requires_grad_(), rig)])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("autocast", "dtypes"),
    [
        (torch.float16, (torch.float16, torch.float16)),
        (torch.bfloat16, (torch.bfloat16, torch.float32)),  # What a softmax under autocast gives.
        (torch.bfloat16, (torch.float32, torch.bfloat16)),
        (torch.bfloat16, (torch.float32, torch.float32)),
    ],
)
def test_each_result_is_rounded_once_to_its_own_dtype(device, backend, autocast, dtypes):
    *learned, rig = inputs(device, channels=8, size=(10, 14))
    learned = [each.detach().to(dtype).requires_grad_() for each, dtype in zip(learned, dtypes, strict=True)]
    torch.backends.cuda.matmul.allow_tf32 = True
    with torch.autocast(device.type, dtype=autocast):
        check([(*learned, rig)], backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("height", "dtype"), [("sum", torch.float32), ("stack", torch.bfloat16)])
def test_each_level_has_its_own_depths_and_gradients(device, backend, height, dtype):
    levels = []
    for index, wanted in enumerate([(True, False), (False, False), (False, True), (True, True)]):
        features, depth, rig = inputs(
            device, cameras=2, bins=6 - index, size=(5 - index, 7 - index), seed=index
        )
        features = features.detach().to(dtype)
        levels.append((features.requires_grad_(wanted[0]), depth.requires_grad_(wanted[1]), rig))
    check(levels, height=height, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("fill", [0, math.nan, math.inf])
def test_a_broken_camera_sees_nothing(device, backend, fill):
    features, depth, rig = (each.detach() for each in inputs(device))
    want = lift(features[:, 1:], depth[:, 1:], rig[:, 1:], backend=backend)
    rig[:, 0], features[:, 0], depth[:, 0] = fill, math.nan, math.nan
    got = lift(features.requires_grad_(), depth.requires_grad_(), rig, backend=backend)
    torch.testing.assert_close(got, want)
    got.sum().backward()
    for grad in (features.grad, depth.grad):
        assert grad.isfinite().all() and grad[:, 1:].any() and not grad[:, 0].any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_batch(device, backend):
    features, depth, rig = inputs(device, batch=0)
    got = lift(features, depth, rig, backend=backend)
    assert got.shape == (0, 4, 4, 4)
    with deterministic(backend == "fused"):
        got.sum().backward()
    assert (features.grad.shape, depth.grad.shape) == (features.shape, depth.shape)


@pytest.mark.parametrize(
    ("height", "wanted"), [("sum", (True, True)), ("stack", (True, False)), ("stack", (False, True))]
)
def test_deterministic_gradients_are_right(device, height, wanted):
    features, depth, rig = inputs(device, batch=2)
    with deterministic():
        check([(features.requires_grad_(wanted[0]), depth.requires_grad_(wanted[1]), rig)], height=height)


def test_deterministic_gradients_keep_each_cameras_scale_and_an_overflow(kernel_device):
    features, depth, rig = inputs(kernel_device, cameras=4)
    scale = torch.tensor([1e-15, 1e15, 1, 0], device=kernel_device)[:, None, None, None]
    features, depth = features * scale, depth * scale
    out = lift(features, depth, rig)
    cotangent = torch.randn_like(out) * 1000
    want = torch.autograd.grad(out, (features, depth), cotangent, retain_graph=True)
    with deterministic():
        got = torch.autograd.grad(out, (features, depth), cotangent, retain_graph=True)
        overflowed = torch.autograd.grad(out, (features, depth), cotangent * math.inf)
    for ours, theirs in zip(got, want, strict=True):
        unit = scale[:3] * 1000
        torch.testing.assert_close(ours[:, :3] / unit, theirs[:, :3] / unit, atol=1e-5, rtol=1e-5)
        assert not ours[:, 3].any()
    assert not any(grad.isfinite().all() for grad in overflowed)  # A loss scaler must see it.


def test_float64_passes_gradcheck():
    features, depth, rig = inputs("cpu", cameras=2, channels=2, bins=3, size=(2, 3))
    assert torch.autograd.gradcheck(lambda *given: lift(*given, rig), (features.double(), depth.double()))


def test_the_kernels_refuse_float64(kernel_device):
    features, depth, rig = inputs(kernel_device)
    with pytest.raises(TypeError, match="depth in float64"):
        lift(features, depth.double(), rig)


def test_a_forward_mode_derivative_is_refused_rather_than_zero():
    features, depth, rig = inputs("cpu")
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda given: lift(features, given, rig), (depth,), (depth,))


@pytest.mark.parametrize("device", COMPILED_DEVICES)
@pytest.mark.parametrize("stack", [False, True])
def test_opcheck(device, stack):
    op = getattr(torch.ops.flashbev, "view_transform_depth" + ("" if device == "cuda" else "_gather"))
    features, depth, rigs = map(list, zip(inputs(device), inputs(device, bins=3, size=(3, 4)), strict=True))
    depth[1].requires_grad_(stack)
    arguments = features, rigs, [*GRID.x, *GRID.y, *GRID.z], stack, 0.5, depth, *RANGE
    assert set(torch.library.opcheck(op, arguments, atol=1e-4, rtol=1e-4).values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", COMPILED_DEVICES)
def test_compiles_whole_and_follows_new_shapes(device):
    torch.compiler.reset()
    compiled = torch.compile(Lift(), fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for arguments in (inputs(device, batch=2), inputs(device, batch=3, bins=8, size=(9, 14))):
        got, want = with_gradients(compiled, *arguments), with_gradients(Lift(), *arguments)
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", COMPILED_DEVICES)
def test_exports_with_any_batch(device):
    example, batch = (
        tuple(each.detach() for each in inputs(device, batch=2)),
        {0: torch.export.Dim("batch", max=64)},
    )
    program = torch.export.export(Lift(), example, dynamic_shapes=(batch,) * 3)
    arguments = inputs(device, batch=3, seed=1)
    torch.testing.assert_close(program.module()(*arguments), Lift()(*arguments))


@pytest.mark.parametrize("height", ["sum", "stack"])
def test_allocates_only_its_results(kernel_device, height):
    features, depth, rig = inputs(kernel_device, channels=8)
    features = features.movedim(2, -1).contiguous().movedim(-1, 2)
    out = lift(features, depth, rig, height)
    cotangent = torch.randn_like(out)
    assert peak_bytes(lambda: lift(features, depth, rig, height), kernel_device) == out.nbytes
    backward = peak_bytes(lambda: torch.autograd.grad(out, (features, depth), cotangent), kernel_device)
    assert backward == features.nbytes + depth.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("fixed_point", [False, True])
def test_cuda_graph_replays_both_passes(fixed_point):
    arguments, fresh = inputs("cuda"), inputs("cuda", seed=1)
    with deterministic(fixed_point):
        with_gradients(Lift(), *inputs("cuda"))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = with_gradients(Lift(), *arguments)
    for old, new in zip(arguments, fresh, strict=True):
        old.detach().copy_(new.detach())
    graph.replay()
    torch.testing.assert_close(got, with_gradients(Lift(), *fresh), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_deterministic_gradients_repeat_bit_for_bit():
    arguments, grid = inputs("cuda", 2, 6, 160, 4, (4, 6)), BEVGrid((-8, 8, 64), (-8, 8, 64), (-1, 2, 4))
    with deterministic():
        runs = [with_gradients(lambda *given: lift(*given, grid=grid), *arguments) for _ in range(20)]
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


@pytest.mark.gpu
def test_depth_past_two_to_the_31_elements():
    """Only the last camera sees anything, so it must equal a small call of its own."""
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of GPU memory")
    features, rig = torch.randn(1, 9, 2, 1024, 1024, device="cuda"), random_rig(1, 9, 1024, 1024).cuda()
    depth = torch.rand(1, 9, 256, 1024, 1024, device="cuda", dtype=torch.float16)
    rig[:, :8] = 0
    got = with_gradients(lift, features.requires_grad_(), depth.requires_grad_(), rig)
    want = with_gradients(lift, features[:, 8:], depth[:, 8:], rig[:, 8:])
    assert want[2].any()
    torch.testing.assert_close((got[0], got[1][:, 8:], got[2][:, 8:]), want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"depth": None}, "must be given together"),
        ({"depth_range": None}, "must be given together"),
        ({"depth": "far"}, "depth must be a tensor"),
        ({"depth": []}, "depth must be a tensor"),
        ({"depth": [torch.zeros(1, 3, 2, 5, 7)] * 2}, "features has 1 levels but depth has 2"),
        ({"depth": torch.zeros(3, 2, 5, 7)}, r"depth must be \(1, 3, D, 5, 7\)"),
        ({"depth": torch.zeros(1, 3, 2, 10, 14)}, r"depth must be \(1, 3, D, 5, 7\)"),
        ({"depth": torch.zeros(1, 2, 2, 5, 7)}, r"depth must be \(1, 3, D, 5, 7\)"),
        ({"depth": torch.zeros(1, 3, 1, 5, 7)}, "at least 2 depths"),
        ({"depth": torch.zeros(1, 3, 2, 5, 7, dtype=torch.int64)}, "depth must be float"),
        ({"depth": torch.zeros(1, 3, 2, 5, 7, device="meta")}, "depth is on meta"),
        *[
            ({"depth_range": ends}, "depth_range must be")
            for ends in (5, (1,), (1, 2, 3), (2, 2), (3, 2), (-1, 2), (1, math.inf), (math.nan, 2), "12")
        ],
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"depth": torch.zeros(1, 3, 2, 5, 7), "depth_range": (1, 2)} | change
    with pytest.raises((TypeError, ValueError), match=message):
        view_transform(torch.zeros(1, 3, 4, 5, 7), torch.zeros(1, 3, 3, 4), GRID, **arguments)
