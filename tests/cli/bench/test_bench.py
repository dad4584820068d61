import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import read_json

from flashbev_det.cli.bench import attention, cases, centerpoint, jobs, maps, peers, scale, tracking, view
from flashbev_det.data.synthetic import scale as generated


@pytest.fixture(autouse=True)
def small_cases(monkeypatch):
    for name in ("paper", "variants", "depth"):
        small = [replace(case, side=12, channels=20) for case in cases.EXPERIMENTS[name]]
        monkeypatch.setitem(cases.EXPERIMENTS, name, small)


def test_writes_a_table_json_and_a_plot(cli, tmp_path):
    cli("bench", "device=cpu", "experiments=[paper,variants]", "repeats=2", "output_dir=out")
    benchmark = read_json(tmp_path / "out/bench.json")
    forward = benchmark["experiments"]["paper"][0]
    assert benchmark["system"]["torch"] in torch.__version__
    assert forward["result_mib"] == 12 * 12 * 20 * 4 / 2**20 <= forward["fused"]["peak_mib"]
    assert 0 < forward["error"] < 3e-4
    assert "| backward, deterministic" in (tmp_path / "out/bench.md").read_text("utf-8")
    assert (tmp_path / "out/bench.png").read_bytes().startswith(b"\x89PNG")


def test_depth_is_checked_and_timed_with_both_gradients(cli, tmp_path):
    cli("bench", "device=cpu", "experiments=[depth]", "repeats=2", "output_dir=out")
    forward, backward = read_json(tmp_path / "out/bench.json")["experiments"]["depth"]
    assert 0 < forward["error"] < 1e-5 and forward["tensorized"]["time_us"] > 0
    assert backward["result_mib"] == 6 * (20 + 64) * 56 * 100 * 4 / 2**20
    assert "| D = 64, backward" in (tmp_path / "out/bench.md").read_text("utf-8")


def test_centerpoint_is_checked_and_timed_in_both_forms(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(centerpoint, "SIDE", 24)
    monkeypatch.setattr(centerpoint, "CHANNELS", 4)
    cli("bench", "device=cpu", "experiments=[centerpoint]", "repeats=2", "output_dir=out")
    result = read_json(tmp_path / "out/bench.json")["centerpoint"]
    assert result["boxes"] > 50 and result["difference"] < 1e-4
    assert [pair["difference"] < 1e-5 for pair in result["pairs"]] == [True, True]


def test_scale_compares_with_the_devkit(cli, monkeypatch, tmp_path):
    def run(command, env, check):
        """Each process would import torch again, so only the job that needs one gets it."""
        if command[-3] == "epoch":
            subprocess.run(command, env=env, check=check)
        else:
            jobs.main(*command[-3:])

    monkeypatch.setattr(scale, "subprocess", SimpleNamespace(run=run))
    monkeypatch.setattr(scale, "SHARES", [0.001])
    cli("bench", "device=cpu", "experiments=[scale]", "output_dir=out")
    result = read_json(tmp_path / "out/bench.json")["scale"]
    assert len(result["costs"]) == 7 and result["difference"] < 1e-9 and result["worker_mib"]["end"] > 0


def test_maps_compares_with_the_devkit(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(maps, "BLOCKS", 2)
    cli("bench", "device=cpu", "experiments=[maps]", "repeats=2", "output_dir=out")
    result = read_json(tmp_path / "out/bench.json")["maps"]
    assert result["samples"] == 20 and result["differing"] < 1e-3


def test_tracking_compares_with_the_devkit(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(tracking, "SHARE", 0.001)
    for name, value in {"_SAMPLES": {"train": 700, "val": 600}, "_TRACKS": 2, "_DETECTIONS": 20}.items():
        monkeypatch.setattr(generated, name, value)
    cli("bench", "device=cpu", "experiments=[tracking]", "output_dir=out")
    result = read_json(tmp_path / "out/bench.json")["tracking"]
    assert result["samples"] == 4 and 0 < result["boxes"] < 80 and result["difference"] < 1e-9
    assert "| devkit's load and score" in (tmp_path / "out/bench.md").read_text("utf-8")


@pytest.mark.parametrize("case", [0, 1], ids=["forward", "backward"])
def test_a_wrong_result_is_not_timed(monkeypatch, case):
    right = view.view_transform

    def wrong(*arguments, backend="fused"):
        return right(*arguments, backend=backend) * (1.01 if backend == "fused" else 1)

    monkeypatch.setattr(view, "view_transform", wrong)
    with pytest.raises(RuntimeError, match="so it is not timed"):
        view.run_case(cases.EXPERIMENTS["paper"][case], torch.device("cpu"), 2)


def test_a_wrong_gradient_of_the_depth_alone_is_not_timed(monkeypatch):
    right = view.view_transform

    def wrong(*arguments, backend="fused", depth=None, **rest):
        if depth and backend == "fused":
            depth = [level + 0.01 * (level - level.detach()) for level in depth]
        return right(*arguments, backend=backend, depth=depth, **rest)

    monkeypatch.setattr(view, "view_transform", wrong)
    with pytest.raises(RuntimeError, match="so it is not timed"):
        view.run_case(cases.EXPERIMENTS["depth"][1], torch.device("cpu"), 2)


def deformable_attention(value, shapes, starts, places, logits, softmax):
    """The operator that deformops computes, by its definition."""
    weights = logits.flatten(3).softmax(-1).view_as(logits)
    total = 0
    for level, (height, width) in enumerate(shapes.tolist()):
        planes = value.narrow(1, starts[level], height * width).permute(0, 2, 3, 1).flatten(0, 1)
        grid = 2 * places[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        samples = torch.nn.functional.grid_sample(
            planes.unflatten(2, (height, width)), grid, align_corners=False
        )
        total += torch.einsum(
            "bmdqp,bqmp->bqmd", samples.unflatten(0, (len(value), -1)), weights[:, :, :, level]
        )
    return total.flatten(2)


def test_the_layer_around_a_peers_attention_is_ours_and_a_wrong_peer_is_not_timed(monkeypatch):
    monkeypatch.setattr(attention, "SIDE", 10)
    monkeypatch.setattr(attention, "SHAPES", [(12, 20), (6, 10)])
    for work in peers.layer_works({"peer": deformable_attention}, torch.float32, torch.device("cpu")):
        assert peers.differences(work)["peer"] < 1e-3
    wrong = {"peer": lambda value, *rest, softmax: deformable_attention(value.flip(0), *rest, softmax)}
    with pytest.raises(RuntimeError, match=r"forward: peer differs from ours .* so it is not timed"):
        peers.differences(next(peers.layer_works(wrong, torch.float32, torch.device("cpu"))))
