"""A user's own parts train, log, resume and evaluate, with no change to ours."""

import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import blocks, read_json
from nuscenes import NuScenes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.inference import Camera, Predictor

NEAREST = "+model.tasks.nearest={_target_:user_parts.Nearest,channels:8}"


@pytest.fixture(autouse=True)
def importable(monkeypatch, tmp_path):
    for folder in (Path(__file__).parent, tmp_path):
        monkeypatch.syspath_prepend(folder)


def logged(run):
    return set(EventAccumulator(f"{run}/tensorboard").Reload().Tags()["scalars"])


def test_the_manuals_example(cli, world, tmp_path, capsys):
    [code, _], [config], [shell] = (blocks("extending.md", language) for language in ("python", "yaml", "sh"))
    (tmp_path / "my_configs/experiment").mkdir(parents=True)
    (tmp_path / "my_configs/experiment/mine.yaml").write_text(config)
    (tmp_path / "my_parts.py").write_text(code)
    (tmp_path / "world").symlink_to(world)
    _, trust, *commands = map(shlex.split, shell.splitlines())
    for _, *arguments in commands:
        cli(*[trust[0].removeprefix("mine=") if each == "$mine" else each for each in arguments])

    assert {"loss/crowd", "loss/smoothness", "loss/pedestrian", "val/crowd_error"} <= logged("run")
    trained, evaluated = (read_json(tmp_path / name / "metrics.json") for name in ("run", "scores"))
    for key in ("crowd_error", "pedestrian_iou", "vehicle_iou", "nd_score"):
        assert evaluated[key] == pytest.approx(trained[key], abs=1e-3)
    assert evaluated["crowd_error"] > 0 and evaluated["meta"]["use_lidar"] and evaluated["meta"]["use_camera"]
    printed = capsys.readouterr().out
    assert "pedestrian IoU" in printed and f"crowd_error {evaluated['crowd_error']:.4f}" in printed
    assert read_checkpoint("run/checkpoints/last.ckpt").step == 20
    assert np.load("pictures/000_outputs.npz")["crowd"].shape == ()
    assert (tmp_path / "pictures/000_pedestrian.png").exists()

    predictor = Predictor("run/checkpoints/last.ckpt", trusted_targets=trust[0].split("[")[1][:-1].split(","))
    image, intrinsic = np.zeros((72, 128), np.uint8), [[100, 0, 64], [0, 100, 36], [0, 0, 1]]
    cameras = [Camera("front", image, intrinsic, [1.7, 0, 1.5], [0.5, -0.5, 0.5, -0.5])]
    empty, full = (
        predictor(cameras, points=np.random.default_rng(0).normal(0, 9, (n, 4))) for n in (0, 9000)
    )
    assert set(full.masks) == {"vehicle", "pedestrian"} and full.outputs["crowd"] != empty.outputs["crowd"]


@pytest.mark.parametrize(("head", "term"), [("FourTerms", "term_4"), ("NamedTerms", "energy")])
def test_a_heads_fourth_loss_term_is_trained_and_logged(cli, tiny_run, checkpoint, head, term):
    own = [f"model.head._target_=user_parts.{head}", "trainer.log_every_n_steps=1"]
    cli("train", *tiny_run, *own, "trainer.max_steps=4", "output_dir=run")
    assert {f"loss/{name}" for name in ("vehicle", "foreground", "heat", "box", term)} <= logged("run")
    got, without = (read_checkpoint(file).weights for file in ("run/checkpoints/last.ckpt", checkpoint))
    assert not got["stages.decoder.up.0.conv.weight"].equal(without["stages.decoder.up.0.conv.weight"])


def test_a_stage_and_a_task_alone_with_workers_and_trusted_by_name(cli, tiny_run, world, tmp_path):
    gate = "+model.stages.gate={_target_:user_parts.Gate,channels:8}"
    alone = ["model.tasks.masks=null", "model.tasks.boxes=null", "data.batch_size=4", "data.num_workers=1"]
    plain = [each for each in tiny_run if not each.startswith("model.head")]
    cli("train", *plain, gate, NEAREST, *alone, "trainer.max_steps=2", "output_dir=run")
    stored, trust = (
        "checkpoint=run/checkpoints/last.ckpt",
        "trusted_targets=[user_parts.Gate,user_parts.Nearest]",
    )
    for too_little in ([], ["trusted_targets=[user_parts.Gate]"]):
        with pytest.raises(SystemExit, match=r"add trusted_targets=\[user_parts.Gate,user_parts.Nearest\]"):
            cli("eval", stored, *too_little)
    cli("eval", stored, trust, "output_dir=out")
    objects = len(select_split(open_dataset(world, None), "val").annotations)
    assert read_json(tmp_path / "out/metrics.json")["objects_seen"] == objects > 0
    cli("export", stored, trust, "format=onnx", "cameras=1", "output_dir=out")
    assert [each.name for each in onnxruntime.InferenceSession("out/model.onnx").get_outputs()] == ["nearest"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            f"{NEAREST} +model.tasks.nearest.nam=a",
            "no key model.tasks.nearest.nam; the nearest is .*nearest.name",
        ),
        (f"{NEAREST} +model.tasks.nearest.name=heat", "two tasks of the model give a value called heat"),
        (
            "+model.tasks.odd._target_=torch.nn.Identity",
            "tasks.odd must have a _target_ that derives from Task",
        ),
        ("+model.tasks.odd._target_=user_parts.Absent", "model.tasks.odd._target_: .*Absent"),
        ("model.tasks.masks.classes=[vehicle,tractor]", "the mask class tractor is none of the dataset's"),
        ("model.tasks.masks.classes=[../car]", "classes must list distinct names"),
        ("model.frame=world", "frame must be ego, camera or lidar"),
    ],
)
def test_a_mistake_in_a_part_is_named(cli, tiny_run, overrides, message):
    with pytest.raises(SystemExit, match=message):
        cli("train", *tiny_run, *overrides.split())


def test_a_mask_class_covers_the_categories_that_the_devkit_lists(shared):
    root = shared / "nuscenes/mini_val_tables"
    devkit, split = (
        NuScenes("v1.0-mini", str(root), verbose=False),
        select_split(open_dataset(root, None), None),
    )
    records = [
        devkit.get("sample_annotation", t) for t in devkit.get("sample", split.keyframes.token[7])["anns"]
    ]
    for name, prefix in (("vehicle", "vehicle."), ("human", "human."), ("car", "vehicle.car")):
        want = [record["translation"] for record in records if record["category_name"].startswith(prefix)]
        assert split.labels(7).of_class(name).cuboids.centre.tolist() == want != []
    assert len(split.labels(7).of_class("pedestrian")) > 0 == len(split.labels(7).of_class("ped"))
