"""A verb loads only what it uses, and starts alike from the console script and from `python -m`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, blocks, read_json
from recordings import write_recordings

from flashbev_det.checkpoints.files import read_checkpoint

FRAMEWORKS = {"torch", "timm", "torchvision", "triton", "pytorch_lightning", "torchmetrics"}
SCRIPT = """
import json, sys
from flashbev_det.cli.main import main
endings = []
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        endings.append(main())
    except SystemExit as stop:
        endings.append(stop.code or None)
print(json.dumps([endings, [name.partition(".")[0] for name in sys.modules]]))
"""


def in_a_new_process(*commands):
    """Run the commands in turn. Returns each one's error or None, and the packages that were loaded."""
    listed = json.dumps([command.split() for command in commands])
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, listed], text=True)
    endings, packages = json.loads(printed.splitlines()[-1])
    return endings, set(packages)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_help_and_a_mistyped_key_need_not_even_numpy():
    helps = ["--help", "train --help", "export --help", "bench --help", "show experiment=demo --help"]
    mistakes = ["train data.rot=x", "train model.head.row=3", "eval +ema=1", "predict devise=cpu"]
    endings, packages = in_a_new_process(*helps, *mistakes)
    assert endings[: len(helps)] == [None] * len(helps)
    assert all("there is no key" in ending for ending in endings[len(helps) :])
    assert "hydra" in packages and not packages & {"numpy", *FRAMEWORKS}


def test_verbs_without_a_model_load_no_framework(cli, checkpoint, world):
    cli("eval", f"checkpoint={checkpoint}", "trainer.accelerator=cpu", "output_dir=eval")
    write_recordings(world, "recordings")
    Path("kitti").mkdir()
    Path("kitti/000000.txt").write_text("Car 0 0 0 100 100 200 200 1.5 1.6 4 0 1.6 10 0 0.9\n")
    results = f"results=eval/results_nusc.json data.root={world}"
    endings, packages = in_a_new_process(
        "generate train_scenes=1 val_scenes=1 frames=1 image_width=64 workers=1",
        "import source=recordings",
        f"check data.root={world}",
        f"show data.root={world}",
        f"score {results} scoring.iou=0.1",
        f"analyze {results} worst=1",
        f"track {results} output_dir=tracks",
        f"score task=tracking results=tracks/results_tracking.json data.root={world}",
        "score task=kitti results=kitti labels=kitti",
    )
    assert endings == [None] * 9
    assert "numpy" in packages and not packages & FRAMEWORKS


def test_predict_loads_nothing_of_training_or_export(checkpoint):
    endings, packages = in_a_new_process(f"predict checkpoint={checkpoint} device=cpu")
    assert endings == [None] and "torch" in packages
    assert not packages & {"pytorch_lightning", "torchmetrics", "tensorboard", "onnxruntime"}


def test_python_m_runs_the_verbs_module_once():
    command = [sys.executable, "-v", "-m", "flashbev_det.cli.check", "data.root=nowhere"]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    imported = re.findall(r"^import 'flashbev_det\.cli\.(\w+)'", errors, re.MULTILINE)
    assert "nowhere is not a folder" in errors and "program" in imported and "check" not in imported


def test_the_manuals_slurm_job_requeues_itself_until_the_run_is_over(tiny_run, tmp_path):
    """Scripts stand in for SLURM: srun adds the test's settings, and scontrol notes its arguments."""
    [job] = [block for block in blocks("training.md", "sh") if "#SBATCH" in block]
    limit = "+trainer.callbacks._target_=interruptions.TimeLimit"
    settings = "' '".join([*tiny_run, "trainer.max_steps=3", "trainer.limit_val_batches=1", limit])
    for name, script in {
        "srun": f"shift; exec \"$@\" '{settings}'",
        "scontrol": 'echo "$@" >> asked',
    }.items():
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT / "tests"), "SLURM_JOB_ID": "4711"}

    for step in (2, 3):
        subprocess.run(["bash", "-c", job], env=variables, check=True)
        assert read_checkpoint("run/checkpoints/last.ckpt").step == step
        assert Path("asked").read_text() == "requeue 4711\n"
    assert "resume=" not in Path("last.log").read_text() and read_json(Path("run/metrics.json"))["samples"]
