"""The files that people share hold none of this computer's paths, and a run still finds its data."""

import shutil
from pathlib import Path

import pytest
import torch
import turning
from exporting import local_folders_in
from helpers import read_json, writable_copy
from PIL import Image

import flashbev_det as fb
from flashbev_det.checkpoints.files import load_upgraded, read_checkpoint
from flashbev_det.inference.export.aoti import package
from flashbev_det.viz.video import write_video

ONE_BATCH = ["trainer.accelerator=cpu", "trainer.limit_val_batches=1"]


@pytest.fixture
def project(cli, tiny_run, world, tmp_path, monkeypatch):
    """A user's folder with a dataset and a run, whose logger and callback have absolute paths."""
    monkeypatch.setenv("FLASHBEV_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "ada_lovelace"
    writable_copy(world, folder / "data")
    own = [
        f"trainer.logger={{_target_:pytorch_lightning.loggers.CSVLogger,save_dir:{folder}/logs}}",
        "+trainer.callbacks.top._target_=pytorch_lightning.callbacks.ModelCheckpoint",
        f"+trainer.callbacks.top.dirpath={folder}/top",
        "+trainer.callbacks.top.monitor=val/nd_score",
    ]
    where = [f"data.root={folder}/data", f"output_dir={folder}/run"]
    cli("train", *tiny_run, *own, *ONE_BATCH, "trainer.max_steps=1", "trainer.val_check_interval=1", *where)
    return folder


def test_no_output_names_the_users_folder(cli, project):
    last = project / "run/checkpoints/last.ckpt"
    for verb, more in (("eval", ONE_BATCH), ("predict", [])):
        cli(verb, f"checkpoint={last}", *more, f"output_dir={project}/{verb}")
    min(project.glob("data/samples/CAM_FRONT/*")).write_text("damaged")
    with pytest.raises(SystemExit, match="undecodable"):
        cli("check", f"data.root={project}/data", f"output_dir={project}/check")
    files = [file for file in project.rglob("*") if file.is_file()]
    assert {"best.ckpt", "config.yaml", "metrics.json", "check.json"} < {file.name for file in files}
    assert [file for file in files if project.name.encode() in file.read_bytes()] == []

    restored = load_upgraded(last)
    assert restored["flashbev"]["config"]["trainer"]["logger"]["save_dir"] == f"{project}/logs"
    [top] = [state for state in restored["callbacks"].values() if state.get("monitor")]
    assert list(top["best_k_models"]) == list(map(str, project.glob("top/*")))


def test_a_checkpoint_finds_its_data_only_where_it_was_made(cli, project, tmp_path):
    shutil.copyfile(project / "run/checkpoints/last.ckpt", "copy.ckpt")
    cli("eval", "checkpoint=copy.ckpt", *ONE_BATCH, "output_dir=out")
    assert read_json(Path("out/metrics.json"))["samples"] == 1

    shutil.rmtree("cache")
    with pytest.raises(SystemExit, match=r"data\.root= is needed"):
        cli("eval", "checkpoint=copy.ckpt", *ONE_BATCH)
    moved = project.rename(tmp_path / "moved")
    assert read_checkpoint(moved / "run/checkpoints/last.ckpt").data.root == str(moved / "data")


def test_a_digest_cannot_name_another_file(checkpoint, tmp_path):
    (tmp_path / "text").write_text("private")
    content = torch.load(checkpoint, weights_only=True)
    content["flashbev"]["paths"]["data.root"] = str(tmp_path / "text")
    torch.save(content, tmp_path / "other.ckpt")
    assert read_checkpoint(tmp_path / "other.ckpt").data.root is None


@torch.no_grad()
def test_a_package_has_no_local_folder_and_runs(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()).eval()
    values = torch.randn(2, 4)
    torch.testing.assert_close(package(model, [values], tmp_path / "model.pt2")(values), model(values))
    assert local_folders_in(tmp_path / "model.pt2") == []


def test_a_video_has_a_codec_that_browsers_play(tmp_path):
    Image.effect_noise((96, 64), 50).save(tmp_path / "noise.png")
    write_video(tmp_path / "scene.mp4", [tmp_path / "noise.png"] * 2)
    content = (tmp_path / "scene.mp4").read_bytes()
    assert b"vp09" in content[content.rindex(b"stsd") :][:32]  # The first sample description.


def test_a_recipe_names_no_folder_outside_the_home_and_still_repeats_its_run(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHBEV_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "ada_lovelace"
    turning.write_labels(
        turning.write_folder(Path("drive")) / "boxes.csv", range(6), name=turning.nanoseconds
    )
    cli("import", "source=drive", f"output_dir={folder}/data")
    logger = f"trainer.logger={{_target_:pytorch_lightning.loggers.CSVLogger,save_dir:{folder}/logs}}"
    small = [
        "data.sensors=[lidar]",
        "model.grid.x=[0,40,16]",
        "model.grid.y=[-20,20,16]",
        "trainer.max_steps=0",
    ]
    cli("train", f"data.root={folder}/data", logger, *small, *ONE_BATCH, f"output_dir={folder}/run")
    assert folder.name not in (folder / "run/recipe.yaml").read_text()

    shutil.copy(folder / "run/recipe.yaml", "copy.yaml")
    assert fb.experiment("copy.yaml").data.root == str(folder / "data")
    shutil.rmtree("cache")
    moved = folder.rename(tmp_path / "moved")
    assert fb.experiment("moved/run/recipe.yaml").data.root == str(moved / "data")
    assert fb.experiment("copy.yaml", "data.root=moved/data").data.root == "moved/data"
