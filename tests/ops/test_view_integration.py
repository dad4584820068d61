"""The view transform among the rest of PyTorch: compilers, graphs, streams and large tensors."""

import pytest
import torch
from view_oracle import expected, random_rig

from flashbev_ops import BEVGrid, view_transform

GRID = BEVGrid(x=(-20, 20, 40), y=(-20, 20, 36), z=(-1, 2, 4))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def inputs(device, batch=2, channels=32, size=(12, 20), seed=0):
    features = torch.randn(batch, 6, channels, *size, device=device, requires_grad=True)
    return features, random_rig(batch, 6, *size, seed).to(device)


def with_gradient(function, features, rig):
    out = function(features, rig)
    return out, torch.autograd.grad(out, features, out.detach().sin())[0]


class Lift(torch.nn.Module):
    def __init__(self, height="sum"):
        super().__init__()
        self.height = height

    def forward(self, features, rig):
        return view_transform(features, rig, GRID, self.height) * 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stack", [False, True])
def test_opcheck(device, stack):
    op = torch.ops.flashbev.view_transform if device == "cuda" else torch.ops.flashbev.view_transform_gather
    levels, rigs = zip(inputs(device), inputs(device, size=(6, 10)), strict=True)
    results = torch.library.opcheck(
        op, (list(levels), list(rigs), [*GRID.x, *GRID.y, *GRID.z], stack, 0.5), atol=1e-3, rtol=1e-4
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("height", ["sum", "stack"])
def test_compiles_whole_and_follows_new_shapes(device, height):
    torch.compiler.reset()
    compiled = torch.compile(
        Lift(height), fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for arguments in (inputs(device), inputs(device, batch=3, size=(9, 14))):
        got, want = with_gradient(compiled, *arguments), with_gradient(Lift(height), *arguments)
        torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-4)


def test_a_forward_mode_derivative_is_refused_rather_than_zero():
    features, rig = inputs("cpu")
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda given: view_transform(given, rig, GRID), (features,), (features,))


@pytest.mark.parametrize("device", DEVICES)
def test_exports_with_calibration_as_an_input(device):
    features, rig = inputs(device)
    batch = {0: torch.export.Dim("batch", max=64)}
    program = torch.export.export(Lift(), (features.detach(), rig), dynamic_shapes=(batch, batch))
    features, rig = inputs(device, batch=3, seed=1)
    torch.testing.assert_close(program.module()(features, rig), Lift()(features, rig))


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_cuda_graph_replays_both_passes(deterministic):
    """Capture fails on any host synchronisation, and on a launch that ignores the side stream it runs on."""
    features, rig = inputs("cuda")
    torch.use_deterministic_algorithms(deterministic)
    try:
        with_gradient(Lift(), features.detach().requires_grad_(), rig)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = with_gradient(Lift(), features, rig)
    finally:
        torch.use_deterministic_algorithms(False)
    fresh = inputs("cuda", seed=1)
    features.detach().copy_(fresh[0].detach()), rig.copy_(fresh[1])
    graph.replay()
    torch.testing.assert_close(got, with_gradient(Lift(), *fresh), atol=1e-3, rtol=1e-4)


@pytest.mark.gpu
def test_side_stream_is_kept_in_order():
    features, rig = inputs("cuda")
    want = with_gradient(Lift(), features, rig)
    late = torch.zeros_like(features)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        got = with_gradient(Lift(), late.copy_(features.detach()).requires_grad_(), rig)
    torch.cuda.synchronize()
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_gpu_than_the_current_one():
    features, rig = inputs("cuda:0")
    got = with_gradient(Lift(), features.to("cuda:1"), rig.to("cuda:1"))
    torch.testing.assert_close(
        got, with_gradient(Lift(), features, rig), atol=1e-3, rtol=1e-4, check_device=False
    )


@pytest.mark.gpu
def test_deterministic_gradient_repeats_bit_for_bit():
    features, rig = inputs("cuda", channels=128, size=(4, 6))  # Hundreds of voxels meet in each pixel.
    torch.use_deterministic_algorithms(True)
    try:
        grads = [with_gradient(Lift(), features, rig)[1] for _ in range(20)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(grad, grads[0]) for grad in grads)


@pytest.mark.gpu
@pytest.mark.parametrize(("cameras", "heights"), [(6, 8), (16, 32)])
def test_needs_no_memory_but_its_result(cameras, heights):
    grid = BEVGrid((-50, 50, 256), (-50, 50, 256), (-5, 5, heights))
    features = torch.randn(1, cameras, 64, 128, 128, device="cuda").movedim(-1, 2).requires_grad_()
    rig, cotangent = random_rig(1, cameras, 64, 128).cuda(), torch.randn(1, 256, 256, 128, device="cuda")

    def extra(function):
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), function()
        return result, torch.cuda.max_memory_allocated() - before - result.nbytes

    out, forward = extra(lambda: view_transform(features, rig, grid))
    _, backward = extra(lambda: torch.autograd.grad(out, features, cotangent.movedim(-1, 1))[0])
    assert max(forward, backward) <= 2**20


@pytest.mark.gpu
def test_full_size_error_against_float64():
    grid = BEVGrid((-50, 50, 200), (-50, 50, 200), (-5, 5, 8))
    features, rig = torch.randn(1, 6, 128, 56, 100, device="cuda"), random_rig(1, 6, 56, 100).cuda()
    want, clear, _ = expected(features, rig, grid)
    assert ((view_transform(features, rig, grid).cpu() - want) * clear).abs().max() < 3e-4


@pytest.mark.gpu
@pytest.mark.parametrize("large", ["features", "channels_last_features", "result"])
def test_tensors_past_two_to_the_31_elements(large):
    """Channels are independent, so the last few must equal a small call of their own."""
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of GPU memory")
    size, cells = ((8, 8), (1100, 1000, 4)) if large == "result" else ((1100, 2000), (30, 30, 2))
    grid = BEVGrid((-20, 20, cells[0]), (-20, 20, cells[1]), (-1, 2, cells[2]))
    features = torch.randn(1, 2, 512, *size, device="cuda", dtype=torch.float16)
    if large == "channels_last_features":
        features = features.view(1, 2, *size, 512).movedim(-1, 2)
    rig, few = random_rig(1, 2, *size).cuda(), features[:, :, -8:].clone().requires_grad_()
    out = view_transform(features.requires_grad_(), rig, grid, "stack")
    assert max(features.numel(), out.numel()) > 2**31
    want = view_transform(few, rig, grid, "stack")
    torch.testing.assert_close(out[:, -8:], want)
    cotangent = torch.randn_like(out).mul_(0.01)
    out.backward(cotangent), want.backward(cotangent[:, -8:])
    assert few.grad[:, -1].any()
    torch.testing.assert_close(features.grad[:, :, -8:], few.grad, atol=1e-4, rtol=2e-3)
