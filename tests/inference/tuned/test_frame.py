import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from forks import output_of
from helpers import TINY, train_settings

from flashbev_det.cli.bench.frame import frame_inputs
from flashbev_det.cli.bench.latency import count_syncs
from flashbev_det.core.batch import Cameras, Frame, map_tensors
from flashbev_det.core.errors import UserError
from flashbev_det.inference.tuned.graphs import FrameGraph, check_tuned, tuning
from flashbev_det.models.tensor_cores import on_tensor_cores
from flashbev_det.parts.capture import capture
from flashbev_det.settings.ops import TENSORIZED, Ops


def test_tuning_keeps_a_precision_that_the_caller_has_set(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    cudnn = torch.backends.cudnn
    for precision in ("ieee", "tf32"):
        monkeypatch.setattr(torch.backends, "fp32_precision", precision)
        with tuning(torch.device("cpu")), on_tensor_cores(torch.nn.Identity(), Ops(), torch.device("cpu")):
            assert cudnn.benchmark and cudnn.conv.fp32_precision == precision
        assert not cudnn.benchmark and cudnn.conv.fp32_precision == precision


def test_a_frame_traces_as_one_graph_with_every_kernel_op(tmp_path):
    # Another process, because interpreted kernels cannot be traced.
    traced = output_of(tmp_path, __file__).split()
    branches = "pointwise_branches"
    want = ["view_transform", "indices_of", "neighbour_table", "sparse_convolve"]
    want += [branches, "select_candidates", branches, "decode_boxes", "keep_best"]
    assert traced == want


def print_traced_ops():
    model, frame = frame_inputs(train_settings(*TINY), torch.device("cpu"))
    os.environ["TRITON_INTERPRET"] = "1"  # Selects the kernels' operators on a CPU.

    def print_and_stop(graph, example_inputs):
        targets = [str(node.target).split(".") for node in graph.graph.nodes]
        print(*[target[1] for target in targets if target[0] == "flashbev"])
        sys.exit()

    model.prove()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        torch.compile(model, fullgraph=True, backend=print_and_stop)(frame, Ops())


@pytest.mark.parametrize(
    ("sensor", "ops", "key"),
    [
        ("cameras", Ops(sparse_conv="spconv"), "sparse_conv"),
        ("lidar", Ops(sparse_conv="tensorized"), "sparse_conv"),
    ],
)
def test_an_op_that_needs_the_host_is_refused(sensor, ops, key):
    with pytest.raises(UserError, match=rf"needs ops\.{key}=fused"):
        check_tuned(SimpleNamespace(sensors=(sensor,)), torch.device("cuda"), ops)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ops", "compiled"), [(Ops(), True), (Ops(), False), (TENSORIZED, False)], ids=["tuned", "graph", "plain"]
)
def test_replays_follow_images_and_calibration(ops, compiled):
    model, first = frame_inputs(train_settings("experiment=demo"), torch.device("cuda"))
    graph, (images, projections, *_) = FrameGraph(model, ops, compiled), first.cameras
    graph(map_tensors(lambda tensor: torch.cat([tensor] * 2), Frame(Cameras(0 * images, projections))))
    frames = [
        first,
        Frame(Cameras(images, projections.roll(1, 1))),
        Frame(Cameras(255 - images, projections)),
    ]
    predictions = [graph(frame) for frame in frames]
    for frame, got in zip(frames, predictions, strict=True):
        with torch.inference_mode():
            want = model(frame, Ops()).masks["vehicle"]
        assert (got.masks["vehicle"] - want).std() < 0.1 * want.std()
        assert (got.detections.classes >= 0).sum() > 10
    assert count_syncs(lambda: graph(first)) == 0
    with pytest.raises(ValueError, match="the graph takes"):
        graph(Frame(Cameras(images[..., :32, :], projections)))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_capture_on_the_second_gpu_follows_one_on_the_first():
    for device in (0, 1):
        values = torch.zeros(3, device=device)
        with torch.cuda.device(device):
            graph, result = capture(values.exp)
        values += 1
        graph.replay()
        torch.testing.assert_close(result, values.exp())


if __name__ == "__main__":
    print_traced_ops()
