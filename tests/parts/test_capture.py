"""Calls that a CUDA graph runs side by side."""

import pytest
import torch

from flashbev_det.parts.capture import capture, side_by_side

pytestmark = pytest.mark.gpu


def test_each_call_and_its_gradient_follow_the_inputs():
    values = torch.zeros(1 << 20, device="cuda")

    def passes():
        leaf = values.clone().requires_grad_()
        doubled = 2 * leaf
        total = sum(side_by_side([doubled.sin, doubled.square, doubled.exp], doubled))
        return total.detach(), *torch.autograd.grad(total.sum(), leaf)

    graph, got = capture(passes)
    for _ in range(3):
        twice = 2 * values.uniform_()
        graph.replay()
        want = twice.sin() + twice**2 + twice.exp(), 2 * (twice.cos() + 2 * twice + twice.exp())
        torch.testing.assert_close(got, want)


def test_an_error_in_one_call_is_raised_as_it_is_and_leaves_the_gpu_usable():
    values = torch.ones(8, device="cuda")

    def fail():
        values.cos()
        raise torch.OutOfMemoryError("no room")

    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        capture(lambda: side_by_side([values.neg, fail], values), warm_ups=0)
    assert torch.rand(8, device="cuda").sum() > 0
    graph, got = capture(lambda: side_by_side([values.neg, values.exp], values))
    graph.replay()
    torch.testing.assert_close(got, [-values, values.exp()])
