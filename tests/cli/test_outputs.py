"""An output is replaced whole or not at all, and a folder has one run at a time."""

import shutil
import socket
from pathlib import Path

import cv2
import pytest
from faults import die, file_size_limit, run_until_killed
from PIL import Image

from flashbev_det.checkpoints.files import read_checkpoint, save_atomically
from flashbev_det.checkpoints.paths import RECORD
from flashbev_det.cli.bench.ablation import Ablation, write_ablation
from flashbev_det.cli.bench.report import Benchmark, write_benchmark
from flashbev_det.cli.folders import LOCK, Folders
from flashbev_det.core import files
from flashbev_det.core.errors import UserError
from flashbev_det.core.files import replacing
from flashbev_det.data.tables import writer
from flashbev_det.settings.verbs import VERBS
from flashbev_det.viz.video import write_video

SMALL_WORLD = ["generate", "train_scenes=1", "val_scenes=1", "frames=1", "image_width=64", "workers=1"]


def files_of(folder):
    folder = Path(folder)
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.fixture(autouse=True)
def quick_refusals(monkeypatch):
    monkeypatch.setattr(files, "_HEARTBEAT_SECONDS", 0.02)


@pytest.fixture
def generated(cli, monkeypatch):
    """The folders that `generate` is given. It only leaves a file in each."""
    folders = []

    def generate(folder, settings):
        folders.append(folder)
        (folder / "seed").write_text(str(settings.seed))

    monkeypatch.setattr("flashbev_det.cli.generate.generate_world", generate)
    return folders


def test_pictures_and_tables_are_renamed_into_place(cli, checkpoint, tmp_path, monkeypatch):
    """The tests below show what that gives when a write fails."""
    moved, replace = set(), Path.replace
    monkeypatch.setattr(Path, "replace", lambda source, to: moved.add(to.name) or replace(source, to))
    cli("predict", f"checkpoint={checkpoint}", "output_dir=.")
    write_ablation(tmp_path, Ablation("val", [{"Ops": name, "IoU": 0.5, "NDS": 0.5} for name in "ab"]), "")
    write_benchmark(tmp_path, Benchmark({}, 2, {}))
    assert {"000.png", "000_vehicle.png", "ablation.png", "bench.md"} < set(files_of(tmp_path)) <= moved


def test_a_full_disk_spares_the_earlier_scores(cli, world, capsys):
    Path("none.json").write_text('{"meta": {}, "results": {}}')
    score = ["score", "results=none.json", f"data.root={world}", "output_dir=out"]
    cli(*score)
    before = files_of("out")
    with file_size_limit(500), pytest.raises(SystemExit, match=r"out/metrics\.json cannot .*File too large"):
        cli(*score)
    assert files_of("out") == before
    with file_size_limit(20_000), pytest.raises(SystemExit, match=r"out/pr_curves\.png cannot be written"):
        cli(*score)
    assert files_of("out")["pr_curves.png"] == before["pr_curves.png"]


@pytest.mark.parametrize("name", ["scene.gif", "scene.mp4", "last.ckpt"])
@pytest.mark.parametrize("lacking", [1, 2000])
def test_a_file_that_lacks_only_its_end_is_not_kept(tmp_path, name, lacking):
    """OpenCV reports no such failure, and torch reports it as another."""

    def write():
        if name == "last.ckpt":
            save_atomically(path, {"weights": list(range(5000))})
        else:
            write_video(path, [tmp_path / "noise.png"] * 3)

    path = tmp_path / name
    Image.effect_noise((96, 64), 50).save(tmp_path / "noise.png")
    write()
    before = files_of(tmp_path)
    assert name != "scene.mp4" or cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT) == 3
    with file_size_limit(len(before[name]) - lacking), pytest.raises(UserError, match=f"{name} cannot be"):
        write()
    assert files_of(tmp_path) == before


def test_a_model_keeps_its_own_description(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "flashbev_det.inference.export.exporter.package", lambda module, _, path: path.touch() or module
    )
    (tmp_path / "out").mkdir()
    before = {"model.pt2": b"earlier", "model.json": b'{\n  "preprocessing": {}\n}'}
    for name, content in before.items():
        (tmp_path / "out" / name).write_bytes(content)
    with file_size_limit(200), pytest.raises(SystemExit, match=r"out/run_model\.py cannot be written"):
        cli("export", f"checkpoint={checkpoint}", "format=aoti", "device=cpu", "cameras=1", "output_dir=out")
    assert files_of("out") == before


@pytest.mark.parametrize("moment", ["tables", "moving"])
def test_a_killed_generate_can_be_run_again(cli, monkeypatch, moment):
    def generate_and_die():
        rename = Path.rename
        if moment == "moving":
            monkeypatch.setattr(
                Path, "rename", lambda path, to: (die if to.name == "maps" else rename)(path, to)
            )
        else:
            monkeypatch.setattr(writer, "write_file", die)
        cli(*SMALL_WORLD, "seed=1", "output_dir=killed")

    run_until_killed(generate_and_die)
    assert files_of("killed") and not Path("killed/v1.0-trainval").exists()
    for folder in ("killed", "clean"):
        cli(*SMALL_WORLD, f"output_dir={folder}")
    assert files_of("killed") == files_of("clean")


def test_a_generate_that_fails_leaves_nothing(cli, tmp_path):
    with file_size_limit(1000), pytest.raises(SystemExit, match=r"/world\S* cannot be written"):
        cli(*SMALL_WORLD, "output_dir=new/world")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize("sweep", [[], ["-m"]], ids=["run", "sweep"])
def test_a_folder_in_use_is_refused_by_every_verb(cli, verb, sweep):
    with Folders() as other:
        other.hold("out")
        with pytest.raises(SystemExit, match=f"^flashbev {verb}: another run is writing to out: choose"):
            cli(verb, *sweep, "output_dir=out")
        assert list(files_of("out")) == [LOCK]


def test_a_run_holds_its_folder_and_a_sweep_its_jobs_too(cli, monkeypatch):
    def generate(folder, _):
        for name in {folder, Path("out").resolve()}:
            with Folders() as other, pytest.raises(UserError, match="another run is writing"):
                other.hold(name)
        jobs.append(folder.name)

    jobs = []
    monkeypatch.setattr("flashbev_det.cli.generate.generate_world", generate)
    for arguments in (["output_dir=out"], ["hydra.run.dir=out"], ["-m", "seed=1,2", "output_dir=out"]):
        cli("generate", *arguments)
    assert jobs == ["out", "out", "0", "1"] and not list(Path().rglob(LOCK)) and not Path("outputs").exists()


def test_runs_of_one_second_get_a_folder_each(cli, generated, monkeypatch):
    class Clock:
        now = staticmethod(lambda: Clock)
        strftime = staticmethod(lambda _: "noon")

    monkeypatch.setattr("hydra.core.utils.datetime", Clock)
    for arguments in ([], [], ["-m", "seed=1,2"]):
        cli("generate", *arguments)
    names = [str(folder.relative_to(Path("outputs/generate").resolve())) for folder in generated]
    assert names == ["noon", "noon_2", "noon_3/0", "noon_3/1"]


@pytest.mark.parametrize("command", ["generate frames=0", "train +ema=1", "show data.root=nowhere", "train"])
def test_a_mistake_leaves_no_folder_and_removes_none(cli, tmp_path, command):
    (tmp_path / "mine").mkdir()
    for folder in ([], ["output_dir=mine"], ["output_dir=mine/a/b"]):
        with pytest.raises(SystemExit, match=f"^flashbev {command.split()[0]}: "):
            cli(*command.split(), *folder)
        assert list(files_of(tmp_path)) == ["mine"]


def test_a_killed_run_resumes_on_another_node(cli, checkpoint, tmp_path, monkeypatch):
    def left_over():
        return [file for file in tmp_path.glob("run/**/.*") if file.name != RECORD]

    def die_while_saving():
        with replacing(Path("run/checkpoints/last.ckpt")) as file, replacing(Path("run/metrics.json")):
            file.write_text("half")
            die()

    def start():
        monkeypatch.setattr("flashbev_det.cli.train.build_model", lambda *_: die_while_saving())
        cli(*resume)

    resume = ["train", "resume=run/checkpoints/last.ckpt", "trainer.max_steps=5", "output_dir=run"]
    shutil.copytree(checkpoint.parents[1], tmp_path / "run")
    monkeypatch.setattr(files, "_LEASE_SECONDS", 0.5)
    run_until_killed(start)
    assert len(left_over()) == 3  # The lock and two unfinished files.
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    cli(*resume, "trainer.limit_val_batches=1")
    assert read_checkpoint("run/checkpoints/last.ckpt").step == 5 and not left_over()
