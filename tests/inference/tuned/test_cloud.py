"""The tuned mode of a LiDAR model. Without a GPU, a stand-in for the CUDA graph reruns the call."""

from contextlib import nullcontext

import pytest
import torch
from helpers import ALL_SENSORS, TINY_VOXELNEXT, give_every_branch_a_say, model_and_batch, rerun

from flashbev_det.cli.bench.latency import count_syncs
from flashbev_det.core.batch import Frame, map_tensors
from flashbev_det.inference.tuned import graphs as cloud
from flashbev_det.settings.ops import Ops


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def setup(request, world, monkeypatch):
    """A model that finds boxes, a batch of two clouds, and the list of captures so far."""
    captures, capture = [], cloud.capture if request.param == "cuda" else rerun
    monkeypatch.setattr(cloud, "capture", lambda call: captures.append(call) or capture(call))
    if request.param == "cpu":
        monkeypatch.setattr(cloud, "check_tuned", lambda *_: None)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
    model, batch = model_and_batch(world, *TINY_VOXELNEXT, samples=(1, 5))
    model.eval().box_head.heat.bias.data -= 0.5
    return model.to(request.param), batch.frame.lidar[:, :400].to(request.param), captures


def assert_as_eager(graph, model, points):
    got = graph(Frame(lidar=points)).detections
    with torch.inference_mode(), torch.autocast(points.device.type, torch.bfloat16):
        want = model(Frame(lidar=points), Ops()).detections
    torch.testing.assert_close(got.scores.sort().values, want.scores.sort().values, atol=2e-3, rtol=0)
    return int((got.classes >= 0).sum())


def test_a_cloud_that_overflows_is_rerun_with_more_room(setup):
    model, points, captures = setup
    graph, few = cloud.CloudGraph(model, Ops()), points.clone()
    few[:, 20:] = torch.nan  # As many points as the whole cloud, so that only the voxels overflow.
    assert_as_eager(graph, model, few)
    assert assert_as_eager(graph, model, points) > 20 and len(captures) == 2
    assert assert_as_eager(graph, model, points[:, :0]) == 0
    assert assert_as_eager(graph, model, points.flip(0)[:, :-50]) > 20 and len(captures) == 2
    assert assert_as_eager(graph, model, torch.cat([points, points + 0.7], 1)) > 20 and len(captures) == 3
    assert assert_as_eager(graph, model, points[:1]) > 10
    if points.is_cuda:
        assert count_syncs(lambda: graph(Frame(lidar=points[:1]))) == 1  # That of the overflow flag.


def test_any_one_capacity_is_watched(setup):
    model, points, captures = setup
    graph = cloud.CloudGraph(model, Ops())
    graph(Frame(lidar=points))
    bounded = [layer for layer in graph.layers if not getattr(getattr(layer, "window", 0), "submanifold", 0)]
    assert len(bounded) == 7  # The voxels, four stages, the columns and the last convolution.
    for layer in bounded:
        layer.capacity = 3
        with torch.inference_mode(), torch.autocast(points.device.type, torch.bfloat16):
            graph.graph, (graph.outputs, graph.counts) = cloud.capture(captures[0])
        captures.clear()
        assert assert_as_eager(graph, model, points) > 20 and len(captures) == 1


def test_voxels_past_the_models_limit_are_reported(setup, caplog):
    model, points, _ = setup
    model.branches["lidar"].voxels.voxels = 100
    graph, few = cloud.CloudGraph(model, Ops()), points.clone()
    few[:, 90:] = torch.nan
    graph(Frame(lidar=few))
    assert "left out" not in caplog.text
    graph(Frame(lidar=points))
    assert "voxels were left out" in caplog.text


@pytest.mark.gpu
def test_branches_that_run_side_by_side_give_the_eager_result(world):
    model, batch = model_and_batch(world, *ALL_SENSORS, samples=(1, 5))
    give_every_branch_a_say(model, batch.frame)
    graph, both = cloud.CloudGraph(model.eval().cuda(), Ops(), compiled=False), batch.to("cuda").frame
    for frame in (both, map_tensors(lambda tensor: tensor.flip(0), both), both):
        got = graph(frame).masks["vehicle"]
        with torch.inference_mode(), cloud.tuning(torch.device("cuda")):
            want = graph.model(frame, Ops()).masks["vehicle"]
        assert (got - want).std() < 0.1 * want.std()
