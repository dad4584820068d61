"""Set-up that several test modules share."""

import json
import math
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_module
from nuscenes import NuScenes
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.detection.evaluate import DetectionEval
from omegaconf import OmegaConf

from flashbev_det.cli.main import main
from flashbev_det.data.settings import parse_data

TINY = ["experiment=demo", "data.image_size=[32,64]", "model.channels=8", "model.head.channels=8"]
TINY_SIMPLEBEV = [
    "experiment=simplebev",
    "data.image_size=[32,64]",
    "model.encoder.backbone=test_resnet",
    "model.encoder.pretrained=false",
    "model.encoder.neck_channels=8",
    "model.channels=8",
    "model.decoder.widths=[8,8,8]",
    "model.grid.x=[-40,50,24]",
    "model.grid.y=[-50,50,32]",
]
TINY_VOXELNEXT = [
    "experiment=voxelnext",
    "data.sweeps=3",
    "model.backbone.widths=[16,16,16,16,16]",
    "model.backbone.blocks=1",
    "model.channels=16",
    "model.head.channels=16",
    "model.grid.x=[-48,48,96]",
    "model.grid.y=[-32,32,64]",
    "model.grid.z=[-3,3,8]",
]
SCORES = ("label_aps", "mean_dist_aps", "mean_ap", "label_tp_errors", "tp_errors", "tp_scores", "nd_score")


def train_config(*overrides):
    with initialize_config_module("flashbev_det.configs", version_base="1.3"):
        config = compose("train", ["output_dir=unused", "data.root=unused", *overrides])
    return OmegaConf.to_container(config, resolve=True)


def data_settings(*overrides):
    return parse_data(train_config(*overrides)["data"])


def run_cli(*arguments):
    """The `flashbev` command in this process, which spares ten seconds of imports a call."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(sys, "argv", ["flashbev", *map(str, arguments)])
        patch.setenv("HYDRA_FULL_ERROR", "")
        main()


def flashbev(verb, output_dir, *overrides):
    """Run a verb in a process of its own. Returns what it printed."""
    command = [sys.executable, "-m", f"flashbev_det.cli.{verb}", f"output_dir={output_dir}", *overrides]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def to_device(value, device):
    return value.to(device) if torch.is_tensor(value) else type(value)(*(to_device(v, device) for v in value))


def read_json(path):
    return json.loads(path.read_text())


def writable_copy(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for folder in (target, *target.rglob("*/")):
        folder.chmod(0o755)
    return target


def edit_table(folder, name, change):
    records = read_json(folder / f"{name}.json")
    change(records)
    (folder / f"{name}.json").write_text(json.dumps(records))


def devkit_scores(root, version, split, results, scratch):
    dataset, protocol = NuScenes(version, str(root), verbose=False), config_factory("detection_cvpr_2019")
    evaluation = DetectionEval(dataset, protocol, str(results), split, str(scratch / "devkit"), verbose=False)
    return json.loads(json.dumps(evaluation.evaluate()[0].serialize()))


def assert_same_scores(got, want, keys=SCORES):
    for key in keys:
        if isinstance(want[key], dict):
            assert set(got[key]) == set(want[key])
            assert_same_scores(got[key], want[key], want[key])
        else:
            assert math.isnan(got[key]) == math.isnan(want[key]), key
            np.testing.assert_allclose(got[key], want[key], atol=1e-6, rtol=0, err_msg=key)
