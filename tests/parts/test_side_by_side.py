"""Calls that a CUDA graph runs side by side."""

from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from flashbev_det.parts import capture as graphs
from flashbev_det.parts.capture import capture, side_by_side


@pytest.fixture
def streams(monkeypatch):
    """Stands in for CUDA's rules: waiting draws a stream into a capture, which ends once all are joined."""
    state = SimpleNamespace(current=None, made=[])

    class Stream:
        def __init__(self):
            self.is_captured, self.is_joined = False, True
            state.made.append(self)

        def wait_stream(self, other):
            assert other.is_captured, "a capture may not wait for work outside it"
            self.is_joined &= self.is_captured
            self.is_captured = other.is_joined = True

    @contextmanager
    def on(stream):
        before, state.current = state.current, stream
        try:
            yield
        finally:
            state.current = before

    @contextmanager
    def capturing(graph, stream, capture_error_mode):
        stream.is_captured = True
        try:
            with on(stream):
                yield
        finally:
            assert all(each.is_joined for each in state.made)
            for each in state.made:
                each.is_captured = False

    fakes = {"Stream": Stream, "stream": on, "graph": capturing, "CUDAGraph": object, "current_device": int}
    fakes["current_stream"] = lambda: state.current
    fakes["is_current_stream_capturing"] = lambda: bool(state.current and state.current.is_captured)
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(graphs, "_SIDE_STREAMS", defaultdict(list))
    monkeypatch.setattr(graphs, "_on_gpu", lambda _: [Mock()])
    return state


def test_captures_share_their_side_streams_and_join_them_even_after_an_error(streams):
    def streams_of(*calls):
        return capture(lambda: side_by_side(calls, None), warm_ups=0)[1]

    def where():
        return streams.current

    assert side_by_side([where] * 2, None) == [None, None]
    three, two = streams_of(*[where] * 3), streams_of(*[where] * 2)
    assert len(set(three)) == 3 and two[1] is three[1]
    assert two[0] is not three[0]  # torch's own stream for captures would be of the first one's GPU.
    with pytest.raises(ZeroDivisionError):
        streams_of(where, lambda: 1 / 0)


@pytest.mark.gpu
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


@pytest.mark.gpu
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
