"""Each of a model's settings stands once, and any part can be left out."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ROOT

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.core.errors import UserError
from flashbev_det.parts.build import build_model

GROUPS = sorted(folder.name for folder in (ROOT / "configs/model").iterdir() if folder.is_dir())
# An experiment with every group in use, which gives most of their parts further keys.
EVERYTHING = """\
# @package _global_
defaults:
  - flashbev_fusion
  - override /model/radar: cells
  - override /model/time: aligned
  - override /model/position: bearing
  - override /model/velocity: map
  - override /model/map: layers
  - override /model/occupancy: heights
data:
  sensors: [cameras, lidar, radar]
  sweeps: 2
  radar_sweeps: 2
  augmentation: {drop_radar: 0.1, drop_lidar: 0.1}
model:
  channels: 8
  encoder: {backbone: test_resnet, neck_channels: 8}
  time: {frames: 2}
  depth: {bins: 8}
  decoder: {widths: [8, 8]}
  backbone: {widths: [8, 8, 8, 8]}
  branches: {radar: {point_channels: 8}}
  tasks: {velocity: {weight: 1}}
"""


@pytest.fixture
def built(cli, monkeypatch):
    """Give the model of a command line of `train`, after the checks that a run makes of its data keys."""
    runs = []
    monkeypatch.setattr("flashbev_det.cli.train.main", lambda settings, *_, **__: runs.append(settings))
    Path("everything.yaml").write_text(EVERYTHING)

    def build(overrides):
        cli("train", "experiment=everything.yaml", "data.root=.", *overrides.split())
        model = build_model(runs[-1].model, pretrained=False)
        runs[-1].data.check_for(model.sensors, model.frame)
        return model

    return build


def parts(model):
    return {f"{group}.{name}" for group, held in model.named_children() for name in held}


ALL = {"branches.camera", "branches.lidar", "branches.radar", "tasks.masks", "tasks.boxes", "tasks.depth"}
ALL |= {"tasks.map", "tasks.occupancy"}
ALL |= {"tasks.velocity", "stages.join", "stages.time", "stages.position", "stages.decoder"}
LEFT_OUT = {
    "model/time=null": "stages.time",
    "model.time=null": "stages.time",
    "model.stages.time=null": "stages.time",
    "model/position=null": "stages.position",
    "model/decoder=null": "stages.decoder",
    "model/head=null": "tasks.boxes",
    "model/depth=null": "tasks.depth",
    "model.depth=null": "tasks.depth",
    "model/velocity=null": "tasks.velocity",
    "model/map=null": "tasks.map",
    "model/occupancy=null": "tasks.occupancy",
    "model/lidar=null": "branches.lidar",
    "model/radar=null": "branches.radar",
    "model/attributes=null": "",
    "model/objective=null": "",
    "model.tasks.masks=null": "tasks.masks",
    "model.branches.camera=null": "branches.camera tasks.depth",
    "model.branches.camera=null model.branches.radar=null": "branches.camera tasks.depth branches.radar",
    "model/lidar=null model/radar=null": "branches.lidar branches.radar",
}


@pytest.mark.parametrize("overrides", LEFT_OUT)
def test_a_null_part_is_left_out_with_what_needs_it(built, overrides):
    assert parts(built(overrides)) == ALL - set(LEFT_OUT[overrides].split())


@pytest.mark.parametrize("group", [name for name in GROUPS if f"model/{name}=null" not in LEFT_OUT])
def test_a_part_that_its_branch_needs_points_to_the_branch(built, group):
    with pytest.raises(UserError, match=f"needs model.{group}: .* model.branches.camera=null"):
        built(f"model/{group}=null")


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("model.branches.camera=null model.encoder.backbone=resnet18", "model.encoder.backbone"),
        ("model.branches.camera=null data.augmentation.image_zoom=0.1", "data.augmentation.image_zoom"),
        ("model/time=null model.time.frames=3", "model.time.frames"),
        ("model.tasks.masks=null model.vehicle_weight=3", "model.vehicle_weight"),
    ],
)
def test_only_a_typed_key_is_blamed_for_having_no_effect(built, overrides, key):
    with pytest.raises((SystemExit, UserError), match=f"{key} has no effect"):
        built(overrides)


@pytest.mark.parametrize(
    ("long", "short"),
    [
        *[
            (f"{plus}model.branches.camera.encoder.backbone", "model.encoder.backbone")
            for plus in ("", "+", "++")
        ],
        ("model.branches.camera.view.height", "model.view.height"),
        ("model.branches.camera.depth.bins", "model.depth.bins"),
        ("model.branches.lidar.backbone.blocks", "model.backbone.blocks"),
        ("model.branches.lidar.voxels.grid.x", "model.voxels.grid.x"),
        ("model.stages.time.frames", "model.time.frames"),
        ("model.stages.decoder.blocks", "model.decoder.blocks"),
        ("model.tasks.boxes.head.velocity_beta", "model.head.velocity_beta"),
        ("model.tasks.boxes.head._target_", "model.head._target_"),
        ("model.tasks.boxes.head.grid.x", "model.grid.x"),
        ("model.view.grid.x", "model.grid.x"),
        ("experiment=auto model.tasks.boxes.head.rows", "model.head.rows"),
        ("experiment=auto model.branches.lidar.backbone.blocks", "model.backbone.blocks"),
        ("experiment=auto model.stages.time.frames", "model.time.frames"),
        ("experiment=auto model.tasks.velocity.grid.x", "model.grid.x"),
    ],
)
def test_a_long_spelling_is_told_its_short_key(built, long, short):
    with pytest.raises(SystemExit, match=f"write {short} in its place"):
        built(f"{long}=2")


def test_an_optional_argument_needs_no_plus_and_a_misspelt_part_is_refused(built):
    assert built("model.head.velocity_beta=3").box_head.velocity_beta == 3
    for key in ("model.tasks.mask=null", "model.tasks.mask.weight=2"):
        with pytest.raises(SystemExit, match=r"no key model.tasks.mask\S*; the nearest is model.tasks.masks"):
            built(key)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("experiment=demo model.branches.camera=null", "no branch left"),
        ("experiment=auto model.branches.camera=null", "data.sensors"),
        ("experiment=voxelnext model/time=null", "no choice of model/time"),
        ("experiment=simplebev model/lidar=null", "no choice of model/lidar"),
        ("experiment=simplebev model/map=layers", "no choice of model/map"),
        ("model=null", "model cannot be null"),
        ("ops=null", "ops cannot be null"),
        ("model.grid=null", "model.grid must be a group"),
        ("model.encoder=resnet18", "model.encoder must be a group"),
        ("model.branches=null", "model.branches must hold parts"),
        ("model.tasks.masks=2", "model.tasks.masks must be a group"),
    ],
)
def test_what_is_no_model_is_refused_by_its_key(built, overrides, cause):
    with pytest.raises(SystemExit, match=cause):
        built(overrides)


def test_a_run_stores_each_value_once(checkpoint):
    model = read_checkpoint(checkpoint).config["model"]
    assert yaml.safe_load((checkpoint.parents[1] / "config.yaml").read_text())["model"] == model
    assert json.dumps(model).count("BEVGrid") == json.dumps(model).count("test_resnet") == 1
    model["channels"] = 12  # So one change reaches every part.
    assert build_model(model).box_head.foreground.in_channels == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decoder": "${model.stages.decoder}"}, "in a circle"),
        ({f"key{n}": [f"${{model.key{n + 1}}}"] * 9 for n in range(20)}, "too many references"),
        ({"channels": "${oc.env:HOME}"}, "has an interpolation"),
        ({"decoder": {"_target_": "${model.name}"}, "name": "builtins.open"}, "wants to run builtins.open"),
    ],
)
def test_a_checkpoints_references_lead_nowhere_else(checkpoint, tmp_path, change, message):
    content = torch.load(checkpoint, weights_only=True)
    content["flashbev"]["config"]["model"] |= change
    torch.save(content, tmp_path / "other.ckpt")
    with pytest.raises(UserError, match=message):
        read_checkpoint(tmp_path / "other.ckpt").model()
