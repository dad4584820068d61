"""`experiment=auto`: what it plans for different datasets, and its recipe as a file."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import read_json, run_cli
from PIL import Image
from recordings import write_csv, write_recordings

import flashbev_det as fb
from flashbev_det.cli import train
from flashbev_det.inference import Predictor

SMALL = ["model.channels=8", "model.head.channels=8", "model.decoder.widths=[8,8]", "model.decoder.blocks=1"]
SMALL += ["data.batch_size=2", "trainer.max_steps=2", "trainer.limit_val_batches=1", "data.num_workers=0"]
SMALL_CAMERA = [
    "model.encoder.backbone=test_resnet",
    "model.encoder.pretrained=false",
    "data.image_size=[32,64]",
]
SMALL_CAMERA += ["model.encoder.neck_channels=8", "model.grid.x=[0,48,32]", "model.grid.y=[-24,24,32]"]


@pytest.fixture
def planned(cli, monkeypatch):
    """The settings that a command line would train with."""

    def plan(*overrides):
        found = []
        with monkeypatch.context() as patch:
            patch.setattr(train, "main", lambda settings, *_, **__: found.append(settings))
            cli("train", *overrides, "output_dir=planned")
        return found[0]

    return plan


@pytest.fixture(scope="module")
def astyx(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("astyx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["unpack.py", str(folder / "recordings")])
        runpy.run_path(str(shared / "astyx/unpack.py"))
    run_cli("import", f"source={folder}/recordings", f"output_dir={folder}/imported")
    return folder / "imported"


@pytest.fixture(scope="module")
def yard(world, tmp_path_factory):
    """Four cameras and a LiDAR, with labels all around, poses and tracks."""
    folder = tmp_path_factory.mktemp("yard")
    run_cli(
        "import", f"source={write_recordings(world, folder / 'recordings')}", f"output_dir={folder}/imported"
    )
    return folder / "imported"


def _scans(folder, low, high, sizes, seconds=None, points=2000):
    """Imports 20 scans with random labels of `sizes`, by class, between `low` and `high`."""
    rng, boxes, frames = np.random.default_rng(0), [], []
    (folder / "source/lidar").mkdir(parents=True)
    for frame in range(20):
        np.save(folder / f"source/lidar/{frame}.npy", rng.uniform((*low, 0), (*high, 1), (points, 4)))
        boxes += [[frame, name, *rng.uniform(low, high), *size, 0] for name, size in [*sizes.items()] * 5]
        frames.append([frame, frame // 10, 1.7e9 + frame * (seconds or 0), frame, 0, 0, 1, 0, 0, 0])
    write_csv(folder / "source/boxes.csv", "frame,class,x,y,z,length,width,height,yaw", boxes)
    if seconds:
        write_csv(folder / "source/frames.csv", "frame,scene,timestamp,x,y,z,qw,qx,qy,qz", frames)
    run_cli("import", f"source={folder}/source", f"output_dir={folder}/imported")
    return f"data.root={folder}/imported"


def test_the_plan_fits_real_frames_that_are_labelled_only_ahead(planned, astyx, capsys):
    run = planned(f"data.root={astyx}")
    data, grid, ranges = run.data, run.model["grid"], run.data.augmentation
    assert data.sensors == ["cameras", "lidar", "radar"] and data.image_size == [224, 768]
    assert -8 < grid["x"][0] < 2 and 50 < grid["x"][1] < 60 and grid["y"][0] == -grid["y"][1] < -25
    assert ranges.flip_axes == ["y"] and ranges.flip_together and 5 <= ranges.bev_rotation <= 20
    assert data.radar_span == pytest.approx(10.4, abs=0.1) and data.sweeps == data.radar_sweeps == 1
    assert run.model["time"] is None and len(data.classes) == 2 and {"truck", "person"} < set(data.classes[1])
    assert "labelled in the cameras' view" in capsys.readouterr().out


@pytest.mark.parametrize(
    "low, high, sizes, flips",
    [
        ((-6, -4, 0.1), (6, 4, 0.3), {"robot": (0.4, 0.3, 0.3), "box": (0.35, 0.3, 0.35)}, ["x", "y"]),
        ((-30, 5, -7), (30, 35, -6), {"car": (4, 1.8, 1.5), "walker": (0.6, 0.6, 1.7)}, ["x"]),
        ((60, -70, 1), (180, 70, 2), {"boat": (12, 4, 3)}, ["y"]),
    ],
    ids=["indoors", "beside and below", "far"],
)
def test_the_plan_follows_the_datasets_scale_and_side(
    planned, tmp_path, monkeypatch, low, high, sizes, flips
):
    root = _scans(tmp_path, low, high, sizes)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    run = planned(root)
    for axis, first, last in zip("xyz", low, high, strict=True):
        start, end, _ = run.model["grid"][axis]
        assert start <= first + 0.1 and end >= last - 0.1 and end - start < 1.4 * (last - first) + 3
    start, end, cells = run.model["grid"]["x"]
    assert (end - start) / cells <= min(size[1] for size in sizes.values()) / 1.9
    assert run.data.augmentation.flip_axes == flips
    assert len(run.data.classes) == (2 if "walker" in sizes else 1)

    grid, voxels = run.model["grid"], run.model["voxels"]["grid"]
    assert [voxels[axis] for axis in "xy"] == [[*grid[axis][:2], 8 * grid[axis][2]] for axis in "xy"]
    (bottom, top, _), (lowest, highest, _) = grid["z"], voxels["z"]
    assert lowest < bottom and top < highest < lowest + 1.4 * (top - bottom)
    assert run.data.intensity_scale == 255  # The files' go up to 1.
    pillars = planned(root, "trainer.accelerator=cpu").model["branches"]["lidar"]
    assert pillars["intensity"] == pytest.approx([0.5, 0.3], abs=0.02)


def test_typed_keys_reach_planned_voxels_or_keep_the_pillars(planned, tmp_path, monkeypatch):
    root = _scans(tmp_path, (-30, -30, 0), (30, 30, 1), {"car": (4, 2, 1.5)})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    keys = "model.backbone.blocks=1", "model.voxels.grid.z=[-2,2,16]"
    model = planned(root, *keys).model
    assert model["backbone"]["blocks"] == 1 and model["voxels"]["grid"]["z"] == [-2, 2, 16]
    assert planned(root, "model.branches.lidar.pillars=1").model["branches"]["lidar"]["pillars"] == 1
    with pytest.raises(SystemExit, match=r"model\.backbone\.blocks has no effect"):
        planned(root, *keys[:1], "trainer.accelerator=cpu")


def test_typed_keys_reach_whichever_parts_the_plan_chooses(planned, world):
    keys = "model.time.max_gap=2", "model.tasks.velocity.weight=3", "data.sensors=[radar]"
    run = planned("experiment=auto", f"data.root={world}", *keys)
    assert run.model["time"]["max_gap"] == 2 and run.model["tasks"]["velocity"]["weight"] == 3
    assert fb.experiment("auto", f"data.root={world}", *keys) == run
    with pytest.raises(fb.UserError, match=r"the nearest is model\.time\.max_gap"):
        fb.experiment("auto", f"data.root={world}", "model.time.max_gab=2")


def test_a_key_of_a_part_that_the_plan_leaves_out_is_refused(planned, tmp_path):
    root = _scans(tmp_path, (-30, -30, 0), (30, 30, 1), {"car": (4, 2, 1.5)})
    with pytest.raises(SystemExit, match=r"model\.time\.max_gap has no effect .* which model/time= sets"):
        planned(root, "model.time.max_gap=2")


@pytest.mark.parametrize(
    "seconds, points, sweeps, has_past",
    [
        (None, 2000, 1, False),
        (0.1, 2000, 5, True),
        (0.1, 120_000, 2, True),
        (0.5, 2000, 1, True),
        (4, 2000, 1, False),
    ],
)
def test_sweeps_and_time_need_poses_and_a_rate(planned, tmp_path, seconds, points, sweeps, has_past):
    run = planned(_scans(tmp_path, (-30, -30, 0), (30, 30, 1), {"car": (4, 2, 1.5)}, seconds, points))
    assert run.data.sweeps == sweeps and bool(run.model["time"]) == has_past


def test_keys_on_the_command_line_win_and_later_choices_follow(planned, yard):
    typed = ["model.grid.x=[-100,100,64]", "model/head=centerpoint", "model/time=null", "optimizer.lr=0.1"]
    typed += ["model.tasks.masks.classes=[tug]", "trainer.max_steps=8000", "+model.head.peak_window=3"]
    run = planned(f"data.root={yard}", *typed, "data.sensors=[cameras]", "ops=tensorized")
    assert run.model["grid"]["x"] == [-100, 100, 64] and run.model["depth"]["depth_range"][1] > 100
    assert run.model["head"]["_target_"].endswith("DenseHead") and run.model["head"]["peak_window"] == 3
    assert run.model["time"] is None and run.model["tasks"]["masks"]["classes"] == ["tug"]
    assert (run.optimizer.lr, run.trainer.val_check_interval, run.ops.nms) == (0.1, 2000, "tensorized")
    assert list(run.model["branches"]) == ["camera"]
    assert planned(f"data.root={yard}", "model/view=cross_attention").model["branches"]["camera"].keys() == {
        *("_target_", "encoder", "view")
    }


def test_only_imported_data_gets_it_by_default(planned, yard, world):
    assert planned(f"data.root={yard}").optimizer.method == "muon"
    assert planned(f"data.root={world}").data.sensors is None
    assert planned(f"data.root={yard}", "experiment=demo").data.sensors is None
    assert planned(f"data.root={world}", "experiment=auto").data.sensors == ["cameras", "lidar", "radar"]


def test_each_job_of_a_sweep_gets_its_own_plan(cli, yard, monkeypatch):
    found = []
    monkeypatch.setattr(train, "main", lambda settings, *_, **__: found.append(settings.data.sweeps))
    cli("train", "-m", f"data.root={yard}", "data.sensors=[cameras],[lidar]", "output_dir=sweep")
    assert found == [None, 1]


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["data.sensors=[radar]"], r"data.sensors must be some of \[cameras,lidar\]"),
        (["data.sensors=[]"], "data.sensors must be some of"),
        (["data.sensors=[lidar]", "experiment=demo"], "data.sensors chooses the sensors of experiment=auto"),
        (["data.sensors=[lidar]", "model.encoder.backbone=resnet34"], "model.encoder.backbone"),
        (["model.head.rowz=3"], "the nearest is model.head.rows"),
        (["model.grid.x=3"], "model.grid.x"),
        (["model.grid.y=${model.grid.x}"], "computes with model.grid.y"),
        (["model.grid.x.2=64"], "computes with model.grid.x"),
        (["data.sensors=[lidar]", "model/lidar=voxelnext", "model.channels.x=1"], "model.channels must be"),
        (["experiment=auto", "model=voxelnext"], "name another experiment"),
        (["scoring.max_distance=0.01"], "scoring.max_distance"),
        (["experiment=lost/recipe.yaml"], "is not a file"),
    ],
)
def test_mistakes_are_named(cli, yard, overrides, message):
    with pytest.raises(SystemExit, match=message):
        cli("train", f"data.root={yard}", *overrides, "trainer.max_steps=0")


def test_the_recipe_repeats_its_run_and_can_be_edited(cli, planned, yard, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    root = tmp_path / "the yard, ${x}"
    shutil.copytree(yard, root, symlinks=True)
    cli("train", f"data.root={root}", *SMALL, *SMALL_CAMERA, "seed=3", "output_dir=first")
    cli("train", "experiment=first/recipe.yaml", "output_dir=second")
    first, second = [torch.load(f"{name}/checkpoints/last.ckpt") for name in ("first", "second")]
    assert first["flashbev"] == second["flashbev"] and first["flashbev"]["config"]["model"]["time"]
    torch.testing.assert_close(first["state_dict"], second["state_dict"], atol=0, rtol=0)

    text = Path("first/recipe.yaml").read_text()
    assert "# Classes of about one size" in text and yaml.safe_load(text)["seed"] == 3
    assert str(tmp_path) not in text
    Path("edited.yaml").write_text(text.replace("method: muon", "method: adamw"))
    run = planned("experiment=edited.yaml", "seed=4")
    assert (run.optimizer.method, run.seed) == ("adamw", 4)
    cli("train", "resume=first/checkpoints/last.ckpt", "trainer.max_steps=3", "output_dir=first")
    assert Path("first/recipe.yaml").read_text() == text


@pytest.mark.parametrize("sensors", ["radar", "cameras,lidar,radar"])
def test_real_frames_go_from_training_to_a_report(cli, astyx, sensors):
    few = ["data.train_split=[block00]", f"data.sensors=[{sensors}]", *SMALL_CAMERA * ("cameras" in sensors)]
    cli("train", f"data.root={astyx}", *SMALL, *few, "output_dir=run")
    checkpoint, val = "checkpoint=run/checkpoints/best.ckpt", "data.split=[block03]"
    cli("eval", checkpoint, val, "model.head.score_threshold=0", "output_dir=scores")
    cli("analyze", "results=scores/results_nusc.json", f"data.root={astyx}", val, "output_dir=report")
    scores = read_json(Path("scores/metrics.json"))
    assert scores["boxes"] > 0 and "car" in scores["ap_3d"] and scores["meta"]["use_radar"]
    assert scores["label_counts"] == read_json(Path("report/analysis.json"))["label_counts"]
    [[first, last, _]] = torch.load("run/checkpoints/last.ckpt")["flashbev"]["config"]["data"]["sectors"]
    assert (first, last) == (-28, 31)  # The camera's view, by its calibration.
    results = read_json(Path("scores/results_nusc.json"))["results"].values()
    x, y, _ = np.transpose([box["translation"] for boxes in results for box in boxes])
    assert (np.abs(y) < 0.61 * x + 6).all()
    assert Predictor("run/checkpoints/last.ckpt").model.sensors == tuple(sensors.split(","))


def test_a_kitti_frame_is_planned_for_and_learned(cli, shared):
    for part, ending in (("calib", "txt"), ("label_2", "txt"), ("image_2", "png"), ("velodyne", "bin")):
        Path("kitti", part).mkdir(parents=True)
        for frame in range(3):
            Path("kitti", part, f"{frame:06}.{ending}").symlink_to(
                shared / f"kitti/training/{part}/000001.{ending}"
            )
    cli("import", "source=kitti", "format=kitti", "output_dir=imported")
    recipes = {}
    for kind in ("pillars", "voxelnext"):
        lidar = "data.sensors=[lidar]", f"model/lidar={kind}"
        cli("train", "data.root=imported", *lidar, *SMALL, f"output_dir={kind}")
        recipes[kind] = yaml.safe_load(Path(kind, "recipe.yaml").read_text())
    assert recipes["pillars"]["model"]["branches"]["lidar"]["intensity"][0] < 1
    assert recipes["voxelnext"]["data"]["intensity_scale"] == 255
    cli("show", "experiment=auto", "data.root=imported", "samples=1", "output_dir=shown")
    assert Image.open("shown/000.png").width > 500


def test_cameras_alone_get_the_deeper_encoder(planned, astyx):
    runs = [planned(f"data.root={astyx}", f"data.sensors=[cameras{more}]") for more in ("", ",radar")]
    assert [run.model["encoder"]["backbone"] for run in runs] == ["resnet50.a1_in1k", "resnet18.a1_in1k"]
