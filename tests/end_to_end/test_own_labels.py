"""The manual's task reads its labels from files of its own, by the sample's token."""

import importlib
import sys

import numpy as np
import pytest
import torch
from helpers import TINY, blocks, edit_table, model_and_batch, read_json, writable_copy
from interruptions import logged
from nuscenes import NuScenes
from pyquaternion import Quaternion

from flashbev_det.checkpoints.files import read_checkpoint

TASK = "+model.tasks.potholes={_target_:potholes.Potholes,grid:'${model.grid}',channels:8}"
TRUST = "trusted_targets=[potholes.Potholes]"
WARPS = ["bev_flip=true", "bev_zoom=0.2", "bev_rotation=180", "bev_shift=3"]
AUGMENTED = ["data.augment=true", *(f"data.augmentation.{each}" for each in WARPS)]


@pytest.fixture(autouse=True)
def potholes(tmp_path, monkeypatch):
    (tmp_path / "potholes.py").write_text(blocks("extending.md", "python")[1])
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("potholes").Potholes
    del sys.modules["potholes"]


@pytest.fixture(scope="module")
def root(world, tmp_path_factory):
    """The world with a pothole at each object's centre, which the devkit puts into the vehicle's frame."""
    root = writable_copy(world, tmp_path_factory.mktemp("own") / "world")
    (root / "potholes").mkdir()
    devkit = NuScenes(next(root.glob("v1.0-*")).name, str(root), verbose=False)
    for sample in devkit.sample:
        pose = devkit.get(
            "ego_pose", devkit.get("sample_data", sample["data"]["LIDAR_TOP"])["ego_pose_token"]
        )
        centres = np.array([devkit.get("sample_annotation", each)["translation"] for each in sample["anns"]])
        points = (centres - pose["translation"]) @ Quaternion(pose["rotation"]).rotation_matrix
        np.save(root / "potholes" / sample["token"], points)
    return root


def run(root):
    return [*TINY, TASK, *AUGMENTED, f"data.root={root}", "trainer.accelerator=cpu", "output_dir=run"]


@pytest.mark.parametrize("undone", [False, True])
def test_its_labels_follow_the_augmentation_as_the_datasets_objects_do(root, potholes, monkeypatch, undone):
    targets, seen = potholes.targets, []
    monkeypatch.setattr(
        potholes, "targets", lambda task, sample: seen.append(sample) or targets(task, sample)
    )
    settings = [*TINY, TASK, *AUGMENTED, f"data.augmentation.undo_flips={undone}"]
    _, plain = model_and_batch(root, *settings, samples=[4])
    model, batch = model_and_batch(root, *settings, samples=[4] * 6, augment=True)
    unmoved, *moved = seen
    for sample, cells in zip(moved, batch.targets["potholes"]["cells"], strict=True):
        places = np.floor((sample.cuboids.centre - model.grid.low) / model.grid.cell)[:, :2].astype(int)
        want = {(x, y) for x, y in places.tolist() if 0 <= x < len(cells) and 0 <= y < len(cells[0])}
        assert set(map(tuple, cells.nonzero().tolist())) == want != set()
        assert not cells.equal(plain.targets["potholes"]["cells"][0])
        linear, shift = sample.augmentation[:3, :3], sample.augmentation[:3, 3]
        np.testing.assert_allclose(sample.scan(), unmoved.scan() @ linear.T + shift, atol=1e-3)
        assert sample.of_class("car").token == unmoved.token
    scenes = read_json(next(root.glob("v1.0-*")) / "scene.json")
    samples = {each["token"]: each for each in read_json(next(root.glob("v1.0-*")) / "sample.json")}
    assert {each["name"]: each["token"] for each in scenes}[unmoved.scene] == samples[unmoved.token][
        "scene_token"
    ]


def test_it_trains_in_workers_and_its_lowest_error_picks_the_best(cli, root, potholes, monkeypatch, tmp_path):
    penalties = iter([0.5, 0, 0.5])  # The real error falls with every step.

    def score(task, measured):
        return {"pothole_error": measured["pothole_error"].mean() + next(penalties, 0)}

    monkeypatch.setattr(potholes, "score", score)
    steps = ["trainer.max_steps=6", "trainer.val_check_interval=2", "trainer.log_every_n_steps=1"]
    cli("train", *run(root), *steps, "data.num_workers=1")
    errors = list(logged("run", "val/pothole_error").values())
    assert read_checkpoint("run/checkpoints/best.ckpt").step == 4 and np.argmin(errors) == 1
    cli("eval", "checkpoint=run/checkpoints/best.ckpt", TRUST, "output_dir=scores")
    assert read_json(tmp_path / "scores/metrics.json")["pothole_error"] == pytest.approx(errors[1], rel=1e-4)


def test_alone_it_needs_no_boxes_in_the_dataset(cli, root, tmp_path):
    bare = writable_copy(root, tmp_path / "bare")
    for table in ("sample_annotation", "instance"):
        edit_table(next(bare.glob("v1.0-*")), table, list.clear)
    with pytest.raises(SystemExit, match="no annotations to train on"):
        cli("train", *run(bare))
    alone = [each for each in run(bare) if not each.startswith("model.head")]
    cli("train", *alone, "model.tasks.masks=null", "model.tasks.boxes=null", "trainer.max_steps=2")
    assert 0 < read_json(tmp_path / "run/metrics.json")["pothole_error"] < 1
    assert torch.load("run/checkpoints/best.ckpt")["best_by"] == "pothole_error"


def test_a_misspelt_score_is_named_and_costs_no_step(cli, root, potholes, monkeypatch):
    monkeypatch.setattr(potholes, "best_by", "pothole_eror")
    with pytest.raises(SystemExit, match=r"Potholes.best_by is pothole_eror.* pothole_error.*resume="):
        cli("train", *run(root), "trainer.max_steps=5", "trainer.val_check_interval=2")
    assert read_checkpoint("run/checkpoints/last.ckpt").step == 2


def test_a_task_with_scan_targets_is_told_what_to_write(cli, root, potholes, monkeypatch):
    monkeypatch.setattr(potholes, "scan_targets", lambda task, points, frame: {}, raising=False)
    with pytest.raises(SystemExit, match=r"tasks.potholes defines scan_targets.*sample.scan\(\)"):
        cli("train", *run(root))
