from contextlib import nullcontext
from itertools import product

import pytest
import torch
from helpers import ALL_SENSORS, TINY, TINY_VOXELNEXT, model_and_batch, read_json, rerun
from torch import nn

import flashbev_det as fb
from flashbev_det.checkpoints.files import load_plain
from flashbev_det.cli.bench.cost import measure_costs
from flashbev_det.inference.tuned import graphs
from flashbev_det.settings.ops import Ops
from flashbev_ops import SparseConv

TOP = "branches.camera", "stages.join", "stages.decoder", "tasks.masks", "tasks.boxes"


def test_a_checkpoints_parts_add_up(cli, checkpoint, world, tmp_path, capsys):
    cli("profile", f"checkpoint={checkpoint}", "device=cpu", "repeats=1", "batch_size=2", "output_dir=out")
    report = read_json(tmp_path / "out/profile.json")
    parts = report["parts"]
    assert "| branches.camera.encoder " in capsys.readouterr().out
    assert report["inputs"] == {"images": [2, 6, 3, 32, 64]} and not report["notes"]
    model = fb.load_model(checkpoint)
    assert report["total"]["parameters"] == sum(weight.numel() for weight in model.parameters())
    for figure in "parameters", "flops":
        assert sum(parts[name][figure] for name in TOP) == report["total"][figure]
    assert all(0 < part["eager_ms"] < report["total"]["eager_ms"] for part in parts.values())
    one_map = 2 * 8 * 96 * 64 * 4 / 2**20
    assert one_map <= parts["stages.decoder"]["peak_mib"] <= report["total"]["peak_mib"]

    products = []
    for layer in model.stages["decoder"].modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_hook(
                lambda own, _, out: products.append(out.numel() * own.weight[0].numel())
            )
    model.stages["decoder"](torch.zeros(2, 8, 96, 64))
    assert parts["stages.decoder"]["flops"] == 2 * sum(products)


def test_without_a_dataset_the_frame_is_generated(cli, checkpoint, tmp_path):
    content = load_plain(checkpoint)
    content["flashbev"]["config"]["data"] |= {"root": "elsewhere", "cameras": ["left", "right"]}
    torch.save(content, tmp_path / "moved.ckpt")
    for source, cameras in (["checkpoint=moved.ckpt"], 2), (TINY, 6):
        cli("profile", *source, "device=cpu", "repeats=1", "output_dir=out")
        report = read_json(tmp_path / "out/profile.json")
        assert report["inputs"]["images"][1] == cameras and "generated" in report["notes"][0]
        assert [each.name for each in (tmp_path / "out").iterdir()] == ["profile.json"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "checkpoint= is needed: .* unless you name an experiment="),
        ("checkpoint=a experiment=demo", "give checkpoint= or experiment=, not both"),
        ("experiment=demo optimizer.lr=1", "there is no key optimizer"),
        ("experiment=demo device=cpu tuned=true", "the tuned mode needs a CUDA GPU"),
        ("experiment=demo data.sample=a", "choosing a sample needs a data.root"),
    ],
)
def test_mistakes(cli, arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli("profile", *arguments.split())


def test_a_sparse_convolution_costs_only_its_pairs_of_neighbours(world):
    model, batch = model_and_batch(world, *TINY_VOXELNEXT, samples=(0,))
    frame = batch.frame._replace(lidar=batch.frame.lidar[:, :200])
    products = []

    def count(layer, given, result):
        window = layer.window
        inputs = set(map(tuple, given[1].indices[:, 1:].tolist()))
        taps = torch.tensor([*product(*map(range, window.kernel))]) - torch.tensor(window.padding)
        under = result[1].indices[:, None, 1:] * torch.tensor(window.stride) + taps
        pairs = sum(tuple(cell) in inputs for cell in under.flatten(0, 1).tolist())
        products.append(pairs * layer.weight.shape[0] * layer.weight.shape[-1])

    costs = measure_costs(model.eval(), frame, Ops(), False, 1)
    for layer in model.branches["lidar"].modules():
        if isinstance(layer, SparseConv):
            layer.register_forward_hook(count)
    model(frame)
    assert costs["branches.lidar.backbone"].flops == 2 * sum(products) > 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("overrides", [[*TINY, "model/time=aligned"], ALL_SENSORS], ids=["camera", "all"])
def test_each_part_is_timed_in_the_tuned_mode(world, monkeypatch, device, overrides):
    """On a CPU, a stand-in for the CUDA graph reruns the call, and nothing is compiled."""
    compiled = []
    if device == "cpu":
        monkeypatch.setattr(graphs, "capture", rerun)
        monkeypatch.setattr(graphs, "check_tuned", lambda *_: None)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch, "compile", lambda program, **_: compiled.append(program) or program)
    model, batch = model_and_batch(world, *overrides, "model.tasks.boxes=null", samples=(0,))
    frame = batch.frame._replace(past=()).to(device)
    costs = measure_costs(model.to(device).eval(), frame, Ops(), True, 1)
    assert all(cost.tuned_ms >= 0 for cost in costs.values()) and costs["stages.decoder"].tuned_ms > 0
    assert not any("forward" in vars(part) for part in model.modules())
    owners = {getattr(program, "__self__", None) for program in compiled}
    assert not owners & set(model.modules())  # The graph runs its own copy, in bfloat16.
    assert device == "cuda" or type(model.stages["decoder"]) in set(map(type, owners))
