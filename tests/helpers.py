"""Set-up that several test modules share."""

import json
import math
import re
import shutil
import subprocess
import sys
import warnings
from copy import deepcopy
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_module
from nuscenes import NuScenes
from nuscenes.eval.common.config import config_factory
from nuscenes.eval.detection.evaluate import DetectionEval
from omegaconf import OmegaConf
from torch.utils._pytree import tree_leaves

from flashbev_det.cli.main import main
from flashbev_det.core.batch import map_tensors
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import Needs, collate
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.models import SparseHead
from flashbev_det.parts import BoxTask
from flashbev_det.parts.build import build_model
from flashbev_det.settings.model import model_settings
from flashbev_det.settings.ops import TENSORIZED
from flashbev_det.settings.schema import parse
from flashbev_det.settings.verbs import Train

ROOT = Path(__file__).parents[1]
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
TINY_RADAR = [*TINY, "model/radar=cells", "data.radar_sweeps=2", "model.branches.radar.point_channels=8"]
TINY_FUSION = [  # Its backbone is that of TINY_VOXELNEXT.
    *TINY,
    "model/lidar=voxelnext",
    *TINY_VOXELNEXT[1:4],
    *(each.replace("model.", "model.voxels.") for each in TINY_VOXELNEXT[-3:]),
]
ALL_SENSORS = [*TINY_FUSION, *TINY_RADAR[len(TINY) :], "model.grid.x=[-48,48,48]", "model.grid.y=[-32,32,32]"]
PILLARS = [*TINY, "model/lidar=pillars", "model/radar=pillars", "data.sweeps=1", "data.radar_sweeps=2"]
PILLARS += ["model/depth=objects", *ALL_SENSORS[-2:]]  # These are the parts that experiment=auto chooses.
SCORES = ("label_aps", "mean_dist_aps", "mean_ap", "label_tp_errors", "tp_errors", "tp_scores", "nd_score")


def train_config(*overrides):
    return deepcopy(_composed(*overrides))


@cache
def _composed(*overrides):
    with initialize_config_module("flashbev_det.configs", version_base="1.3"):
        config = compose("train", ["output_dir=unused", "data.root=unused", *overrides])
    values = OmegaConf.to_container(config, resolve=True)
    del values["output_dir"]
    values["model"] = model_settings(OmegaConf.to_container(config.model), values["model"])
    return values


def train_settings(*overrides):
    return parse(Train, train_config(*overrides))


def data_settings(*overrides):
    return train_settings(*overrides).data


def needs(grid, frame="ego", sensors=("cameras",), **tasks):
    """What a model with these tasks would need of a dataset."""
    return Needs(sensors, frame, grid, {name: task.targets for name, task in tasks.items()})


def box_task(grid, lidar_labels=False):
    return BoxTask(SparseHead(grid, 1, 1, 2, score_threshold=0.1, nms_threshold=0.2), 1, lidar_labels)


def model_and_batch(root, *overrides, samples=(0, 1), augment=False):
    settings = train_settings(*overrides)
    model = build_model(settings.model, pretrained=False)
    dataset = build_dataset(open_dataset(root, None), settings.data, model.needs(), "train", augment=augment)
    return model, collate([dataset[sample] for sample in samples])


def with_boxes(batch, count):
    """The batch with only the first `count` boxes of each sample."""
    own = batch.targets["boxes"]
    boxes = {name: values if name == "labelled" else values[:, :count] for name, values in own.items()}
    return batch._replace(targets=batch.targets | {"boxes": boxes})


def open_residual_blocks(model):
    """A block's last norm starts at zero, which hides the block from the gradient."""
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * (not weight.any())


def give_every_branch_a_say(model, frame):
    """Untrained norms hide a branch, by a scale of zero and by statistics that are not its own."""
    norms = [layer for layer in model.branches.modules() if hasattr(layer, "running_mean")]
    for norm in norms:
        norm.weight.data.fill_(1)
        norm.momentum = 1.0
    with torch.no_grad():
        for branch in model.branches.values():
            branch.train()(frame, TENSORIZED)
    open_residual_blocks(model)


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


def rerun(call):
    """Stands in for `deploy.frame.capture` on a CPU: a replay runs the call again."""
    outputs = call()

    def replay():
        with torch.autocast("cpu", torch.bfloat16):
            for static, new in zip(tree_leaves(outputs), tree_leaves(call()), strict=True):
                if static is not None:
                    static.copy_(new)

    return SimpleNamespace(replay=replay), outputs


def to_device(value, device):
    return map_tensors(lambda tensor: tensor.to(device), value)


def blocks(page, language):
    """The code blocks of a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def manual_camera(*, in_rig=False):
    """The YAML of the manual's camera, for a frame file or a rig file."""
    text = blocks("cameras.md", "yaml")[0]
    return re.sub(".*image:.*\n", "", text) if in_rig else text


def read_json(path):
    return json.loads(path.read_text())


def writable_copy(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for folder in (target, *target.rglob("*/")):
        folder.chmod(0o755)
    return target


def keyframes_with_radar(shared, target):
    """A copy of the real keyframes in which every radar has three sweeps, all of them the one real sweep."""
    root = writable_copy(shared / "nuscenes/keyframes", target)
    rows = read_json(shared / "radar/rows.json")
    for name, records in rows.items():
        edit_table(root / "v1.0-mini", name, lambda table, records=records: table.extend(records))
    for record in rows["sample_data"]:
        (root / record["filename"]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(shared / "radar/sweep.pcd", root / record["filename"])
    return root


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
