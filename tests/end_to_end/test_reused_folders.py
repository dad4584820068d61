"""A verb never replaces an input, and a folder that is used again never mixes two runs."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import read_json
from PIL import Image

from flashbev_det.cli import written
from flashbev_det.core.errors import UserError
from flashbev_det.core.files import Outputs, replacing_together

SCENE = "data.scene=scene-0003"


def files_of(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def write_frame(image):
    mount = {"translation": [1.7, 0, 1.5], "rotation": [0.5, -0.5, 0.5, -0.5]}
    camera = {"name": "front", "image": image, "intrinsic": [[100, 0, 64], [0, 100, 36], [0, 0, 1]], **mount}
    Path("frame.json").write_text(json.dumps({"cameras": [camera]}))


@pytest.fixture
def out(cli):
    """An output folder with a user's files, whose names are like those of outputs."""
    Path("out").mkdir()
    Image.new("RGB", (128, 72), "red").save("out/007.png")
    for name in ("notes.txt", "recipe.yaml.bak"):
        Path("out", name).write_text("mine")
    mine = files_of("out")
    yield set(mine)
    assert mine.items() <= files_of("out").items()


@pytest.fixture
def results(cli):
    Path("none.json").write_text('{"meta": {}, "results": {}}')
    return "results=none.json"


@pytest.mark.parametrize("way", ["directly", "symlink_to", "hardlink_to", "linked folder"])
@pytest.mark.parametrize("name", ["000.png", "000_vehicle.png"])
def test_predict_spares_its_images(cli, checkpoint, out, way, name):
    image = Path("out", name).resolve()
    Image.new("RGB", (128, 72), "blue").save(image)
    if way == "linked folder":
        Path("images").symlink_to("out")
    elif way != "directly":
        getattr(Path("front.png"), way)(image)
    write_frame({"directly": str(image), "linked folder": f"images/{name}"}.get(way, "front.png"))
    before = files_of("out")
    with pytest.raises(SystemExit, match=rf"{name} is an input .* output_dir"):
        cli("predict", f"checkpoint={checkpoint}", "frame=frame.json", "output_dir=out")
    assert files_of("out") == before


def test_an_earlier_output_that_is_an_input_is_neither_replaced_nor_removed(cli, checkpoint, out):
    predict = ["predict", f"checkpoint={checkpoint}", "output_dir=out"]
    cli(*predict)
    before = files_of("out")
    write_frame("out/000.png")
    with pytest.raises(SystemExit, match=r"000\.png is an input"):
        cli(*predict, "frame=frame.json")
    assert files_of("out") == before
    cli(*predict, "frame=frame.json", "pictures=false")
    assert files_of("out")["000.png"] == before["000.png"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("score", "metrics.json"),
        ("score task=tracking", "metrics.json"),
        ("track", "results_tracking.json"),
        ("analyze", "analysis.json"),
    ],
)
def test_a_submission_is_not_replaced(cli, world, results, out, command, name):
    shutil.copyfile("none.json", f"out/{name}")
    Path("link.json").symlink_to(f"out/{name}")
    before = files_of("out")
    with pytest.raises(SystemExit, match=rf"{name} is an input .* output_dir"):
        cli(*command.split(), "results=link.json", f"data.root={world}", "output_dir=out")
    assert files_of("out") == before


@pytest.mark.parametrize(
    ("verb", "name"), [("score", "metrics.json"), ("analyze", "analysis.json"), ("analyze", "report.html")]
)
def test_another_tools_file_of_an_outputs_name_is_not_replaced(cli, world, results, out, verb, name):
    command = [verb, results, f"data.root={world}", "output_dir=out"]
    for _ in range(2):
        cli(*command)
    Path("out", name).write_text('{\n  "accuracy": 0.9\n}')
    before = files_of("out")
    with pytest.raises(SystemExit, match=rf"{name} is no output .* output_dir"):
        cli(*command)
    assert files_of("out") == before


def test_another_tools_scores_stop_a_training_before_it_starts(cli, tiny_run, out):
    Path("out/metrics.json").write_text("{}")
    with pytest.raises(SystemExit, match=r"metrics\.json .* output_dir"):
        cli("train", *tiny_run, "trainer.max_steps=1", "output_dir=out")
    assert set(files_of("out")) == out | {"metrics.json"}


def test_result_files_that_were_scored_in_their_parent_folder_are_not_removed(cli, world, results, out):
    Path("out/results_kitti").mkdir()
    Path("out/results_kitti/000001.txt").write_text("Car 0 0 0 10 10 90 90 1.5 1.6 4 0 1.6 20 0")
    cli("score", "task=kitti", "results=out/results_kitti", "labels=out/results_kitti", "output_dir=out")
    cli("score", results, f"data.root={world}", "output_dir=out")
    assert Path("out/results_kitti/000001.txt").exists()


def test_a_users_picture_is_not_replaced_though_it_is_no_input(cli, world, out):
    shutil.copyfile("out/007.png", "out/001.png")
    with pytest.raises(SystemExit, match=r"001\.png is no output .* output_dir"):
        cli("show", f"data.root={world}", SCENE, "output_dir=out")
    assert set(files_of("out")) == out | {"001.png"}


@pytest.mark.parametrize("name", ["scene.gif", "scene.mp4"])
def test_a_users_video_beside_our_pictures_is_not_removed(cli, world, out, name):
    Path("out", name).write_text("mine")
    for _ in range(2):
        cli("show", f"data.root={world}", "output_dir=out")
    assert Path("out", name).read_text() == "mine"


def test_new_boxes_have_no_old_pictures(cli, checkpoint, world, out):
    predict = ["predict", f"checkpoint={checkpoint}", "output_dir=out"]
    cli("show", f"data.root={world}", SCENE, "video=mp4", "output_dir=out")
    cli(*predict, SCENE)
    assert {"002.png", "002_vehicle.png", "scene.gif"} < set(files_of("out"))
    with pytest.raises(SystemExit, match="output_dir"):
        cli("show", f"data.root={world}", "output_dir=out")
    cli(*predict, "pictures=false")
    assert set(files_of("out")) == out | {"detections.json", "000_vehicle.png"}


def test_a_run_that_fails_halfway_leaves_the_earlier_one_whole(cli, checkpoint, out, monkeypatch):
    def fail(*_):
        raise UserError("no video")

    cli("predict", f"checkpoint={checkpoint}", "output_dir=out")
    before = files_of("out")
    monkeypatch.setattr("flashbev_det.viz.frame_writer.write_video", fail)
    with pytest.raises(SystemExit, match="no video"):
        cli("predict", f"checkpoint={checkpoint}", SCENE, "output_dir=out")
    assert files_of("out") == before


def test_a_move_that_fails_is_undone(tmp_path):
    for name in ("a.txt", "b.txt", "blocked"):
        (tmp_path / name).write_text("old")
    before = files_of(tmp_path)
    staging = replacing_together(tmp_path, Outputs(["*.txt"]))
    with pytest.raises(UserError, match="cannot be written"), staging as folder:
        (folder / "blocked").mkdir()
        for name in ("a.txt", "blocked/c.txt"):
            (folder / name).write_text("new")
    assert files_of(tmp_path) == before


def test_an_export_replaces_one_of_the_other_format_but_not_a_users_model(cli, checkpoint, out, monkeypatch):
    monkeypatch.setattr(
        "flashbev_det.inference.export.exporter.package", lambda module, _, path: path.touch() or module
    )
    export = [
        "export",
        f"checkpoint={checkpoint}",
        "format=aoti",
        "device=cpu",
        "cameras=1",
        "output_dir=out",
    ]
    ours = {"model.pt2", "model.json", "run_model.py", "example.npz"}
    Path("out/model.onnx").write_text("mine")
    cli(*export)
    assert written.EXPORT.found_in(Path("out")) == {Path("out", name) for name in ours}

    Path("out/model.pt2").unlink()
    Path("out/model.json").write_text(Path("out/model.json").read_text().replace("model.pt2", "model.onnx"))
    cli(*export)
    assert set(files_of("out")) == out | ours

    Path("out/run_model.py").write_text(Path("out/run_model.py").read_text() + "print('mine')")
    with pytest.raises(SystemExit, match=r"run_model\.py is no output of an earlier run"):
        cli(*export)


@pytest.mark.parametrize("tasks", [("detection", "tracking"), ("tracking", "detection")])
def test_the_scores_of_one_task_do_not_replace_the_others(cli, world, results, out, tasks):
    score = ["score", results, f"data.root={world}", "output_dir=out"]
    for _ in range(2):
        cli(*score, f"task={tasks[0]}")
    before = files_of("out")
    with pytest.raises(SystemExit, match=r"metrics\.json is no output .* output_dir"):
        cli(*score, f"task={tasks[1]}")
    assert files_of("out") == before


def write_subfolders(folder, outputs=written.EVAL):
    with replacing_together(folder, outputs) as staged:
        for name in ("results_kitti/000001.txt", "plain/metrics.json"):
            (staged / name).parent.mkdir()
            (staged / name).write_text("{}")


def test_a_users_subfolders_stay_though_their_names_and_files_are_like_ours(cli, checkpoint, out):
    evaluate = ["eval", f"checkpoint={checkpoint}", "trainer.accelerator=cpu", "trainer.limit_val_batches=1"]
    write_subfolders(Path("out"))
    Path("out/plain/metrics.json").unlink()
    Path("out/results_kitti/000001.txt").write_text("corrected")
    for _ in range(2):
        cli(*evaluate, "output_dir=out/plain")
    mine = files_of("out/plain")
    for _ in range(2):
        cli(*evaluate, "output_dir=out")
    assert files_of("out/plain") == mine and files_of("out/results_kitti") == {"000001.txt": b"corrected"}
    with pytest.raises(UserError, match="no output of an earlier run"):
        write_subfolders(Path("out"))


def test_the_verbs_of_one_job_share_a_folder(cli, checkpoint, world, out):
    shutil.copytree(checkpoint.parents[1], "out", dirs_exist_ok=True)
    last = "out/checkpoints/last.ckpt"
    Path("out/metrics_official.json").write_text("{}")
    write_subfolders(Path("out"), replace(written.EVAL, patterns=()))
    trained = set(files_of(checkpoint.parents[1]))
    cli("eval", f"checkpoint={last}", "trainer.accelerator=cpu", "output_dir=out")
    for verb in ("score", "track"):
        cli(verb, "results=out/results_nusc.json", f"data.root={world}", "output_dir=out")
    submissions = {"results_nusc.json", "results_tracking.json"}
    assert set(files_of("out")) == out | trained | submissions | {"pr_curves.png"}
    assert not Path("out/results_kitti").exists()

    cli("train", f"resume={last}", "trainer.max_steps=5", "trainer.limit_val_batches=1", "output_dir=out")
    assert trained | submissions < set(files_of("out"))
    assert read_json(Path("out/metrics.json"))["samples"] == 1
    assert not Path("out/pr_curves.png").exists()


@pytest.mark.parametrize(("is_planned", "is_used"), [(True, False), (True, True), (False, False)])
def test_a_new_run_removes_a_planned_recipe_unless_it_uses_it(
    cli, checkpoint, tiny_run, out, is_planned, is_used
):
    shutil.copytree(checkpoint.parents[1], "out", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.ckpt"))
    logs = set(Path("out/tensorboard").glob("events.*"))
    Path("out/recipe.yaml").write_text("# Planned by experiment=auto.\n" * is_planned + "defaults: [demo]\n")
    experiment = "experiment=out/recipe.yaml" if is_used else tiny_run[0]
    length = ["trainer.max_steps=0", "trainer.limit_val_batches=1"]
    cli("train", experiment, *tiny_run[1:], *length, "output_dir=out")
    assert Path("out/recipe.yaml").exists() == (is_used or not is_planned)
    assert logs and not logs & set(Path("out/tensorboard").glob("events.*"))
