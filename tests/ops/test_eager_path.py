"""An eager call goes around the dispatcher and Triton's launcher, and nobody can tell but by the time."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from flashbev_ops import BEVGrid, launch, rotated_iou, view_transform
from flashbev_ops.view import fused

GRID = BEVGrid((1, 5, 4), (-2, 2, 4), (-1, 1, 2))
AXES = [*GRID.x, *GRID.y, *GRID.z]


def inputs(device, width=6):
    rig = torch.tensor([[2.5, -2, 0, 0], [1.5, 0, -2, 0], [1, 0, 0, 0]], device=device).expand(1, 1, 3, 4)
    return torch.randn(1, 1, 8, 4, width, device=device, requires_grad=True), rig


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))


def test_it_equals_the_registered_operator(kernel_device):
    (features, rig), results = inputs(kernel_device), []
    depth = torch.rand(1, 1, 3, 4, 6, device=kernel_device, requires_grad=True)
    for op in (fused.depth_view_transform, torch.ops.flashbev.view_transform_depth):
        out = op(
            [features.detach(), features], [rig] * 2, AXES, False, 0.5, [depth, depth.detach()], 1.0, 5.0
        )
        results.append((out, *torch.autograd.grad(out.square().sum(), (features, depth))))
    assert all(result.count_nonzero() for result in results[1])
    torch.testing.assert_close(*results)


def test_a_dispatch_mode_sees_the_operators(kernel_device):
    with Watching() as mode:
        view_transform(*inputs(kernel_device), GRID).sum().backward()
    assert {"flashbev::view_transform", "flashbev::view_transform_backward"} <= set(mode.names)


def test_vmap_gets_each_sets_own_result(kernel_device):
    boxes = torch.rand(3, 4, 5, device=kernel_device) + 0.5
    want = torch.stack([rotated_iou(each, each, "tensorized") for each in boxes])
    torch.testing.assert_close(torch.vmap(rotated_iou)(boxes, boxes), want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_keeps_the_gradient(kernel_device, reentrant):
    features, rig = inputs(kernel_device)
    checkpoint(view_transform, features, rig, GRID, use_reentrant=reentrant).square().sum().backward()
    want = torch.autograd.grad(
        view_transform(features, rig, GRID, backend="tensorized").square().sum(), features
    )
    torch.testing.assert_close(features.grad, want[0], atol=1e-4, rtol=1e-4)


def test_a_second_derivative_is_refused_and_not_zero(kernel_device):
    features, rig = inputs(kernel_device)
    loss = view_transform(features, rig, GRID).square().sum()
    (grad,) = torch.autograd.grad(loss, features, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (grad.sum() + features.sum()).backward()


def test_projections_that_change_before_the_backward_pass_are_noticed(kernel_device):
    features, rig = inputs(kernel_device)
    out = view_transform(features, rig := rig.clone(), GRID)
    rig.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


@pytest.mark.gpu
def test_a_remembered_kernel_serves_only_the_arguments_that_it_was_compiled_for():
    """Triton specialises on sizes of 1, on multiples of 16, and on aligned addresses."""
    for width, skipped in [(16, 0), (1, 0), (7, 0), (16, 1)] * 2:
        rig, storage = inputs("cuda")[1], torch.randn(skipped + 4 * width * 16, device="cuda")
        features = storage[skipped:].view(1, 1, 4, width, 16).movedim(-1, 2)
        want = view_transform(features, rig, GRID, backend="tensorized")
        torch.testing.assert_close(view_transform(features, rig, GRID), want, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_a_remembered_kernel_runs_on_the_current_stream():
    boxes, stream = torch.rand(4, 5, device="cuda") + 0.5, torch.cuda.Stream()
    want, late = rotated_iou(boxes, boxes), torch.zeros_like(boxes)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        got = rotated_iou(late.copy_(boxes), late)
    torch.cuda.synchronize()
    assert torch.equal(got, want)


@pytest.mark.parametrize("version, public_launches", [("3.6.0", 1), ("3.60.1", 3), ("3.8.0", 3)])
def test_only_a_checked_triton_is_launched_directly(monkeypatch, version, public_launches):
    triton = pytest.importorskip("triton")
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr("triton.runtime.driver", MagicMock())
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    kernel = MagicMock(params=[])
    launcher = launch._Launcher(kernel, 0)
    for _ in range(3):
        launcher[(1,)](torch.zeros(4))
    assert kernel[(1,)].call_count == public_launches
