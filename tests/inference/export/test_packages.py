"""LiDAR, radar and fusion models as packages for a GPU, which hold the kernels. Each case compiles one."""

import subprocess
import sys
import zipfile

import pytest
import torch
from exporting import assert_as_eager, inputs_for, local_folders_in, run_script, scattered, untrained
from helpers import ALL_SENSORS, TINY_SIMPLEBEV, TINY_VOXELNEXT, read_json, to_device

from flashbev_det.core.batch import map_tensors
from flashbev_det.settings.ops import Ops

pytestmark = pytest.mark.gpu

RUNTIME = """
import sys, torch
sys.modules["flashbev_det"] = sys.modules["flashbev_ops"] = None
torch.backends.cudnn.allow_tf32 = False
run = torch._inductor.aoti_load_package("out/model.pt2")
calls = [[each.cuda() for each in inputs] for inputs in torch.load("inputs.pt")]
torch.save([[each.cpu() for each in run(*inputs)] for inputs in calls], "outputs.pt")
"""
BOXES = "model.head.score_threshold=0"
SPARSE_KERNELS = {"point_keys", "voxel_starts", "voxel_means", "indices", "reach", "table", "sum_rows"}
SPARSE_KERNELS |= {"narrow_convolve"}


@pytest.fixture
def exported(cli, world, tmp_path):
    """Exports a model for batches of two. Returns the eager one on the GPU, and a batch on the CPU."""

    def export(*overrides):
        model, frame = untrained(world, tmp_path / "last.ckpt", *overrides)
        keys = "format=aoti", "device=cuda", "batch_size=2", f"data.root={world}", "fixed_rig=false"
        cli("export", "checkpoint=last.ckpt", *keys, "room.margin=0.1", "output_dir=out")
        assert "All outputs are as expected" in run_script("out").stdout
        return model.cuda(), frame

    return export


def run_alone(folder, *frames):
    """The package's outputs by name, for each batch, from a process that cannot import this project."""
    description = read_json(folder / "out/model.json")
    torch.save([inputs_for(description, frame) for frame in frames], folder / "inputs.pt")
    subprocess.run([sys.executable, "-c", RUNTIME], check=True)
    return [
        dict(zip(description["outputs"], each, strict=True)) for each in torch.load(folder / "outputs.pt")
    ]


@torch.no_grad()
def eager(model, frame):
    return to_device(model(to_device(frame, "cuda"), Ops()), "cpu")


def assert_holds_kernels(folder, names):
    with zipfile.ZipFile(folder / "out/model.pt2") as package:
        cubins = b"".join(package.read(name) for name in package.namelist() if name.endswith(".cubin"))
    assert {name for name in names if f"{name}_kernel".encode() not in cubins} == set()


def test_a_lidar_model(exported, tmp_path):
    """The real clouds have more voxels than this model keeps."""
    model, frame = exported(*TINY_VOXELNEXT, BOXES, "model.voxels.voxels=1000")
    few, none, spread = [
        frame._replace(lidar=points)
        for points in (frame.lidar[:, :900], frame.lidar[:, :0], scattered(frame.lidar[:, :1000]))
    ]
    too_many, whole, small, empty = run_alone(tmp_path, spread, frame, few, none)
    assert (too_many["classes"] == -1).all()
    assert too_many["overflow"]  # The calls after it show that it leaves nothing behind.
    assert assert_as_eager(whole, eager(model, frame)) > 100 and not whole["overflow"]
    assert whole["dropped_voxels"] == int(model.branches["lidar"].voxels.dropped) > 0
    assert assert_as_eager(small, eager(model, few)) > 100
    assert not (small["overflow"] or small["dropped_voxels"])
    assert (empty["classes"] == -1).all() and not empty["overflow"]
    assert_holds_kernels(tmp_path, SPARSE_KERNELS)
    assert local_folders_in(tmp_path / "out/model.pt2") == []


def test_simplebev_with_radar(exported, tmp_path):
    model, frame = exported("experiment=simplebev_radar", *TINY_SIMPLEBEV[1:])
    blind = frame._replace(radar=frame.radar[:, :0])
    seeing, without = run_alone(tmp_path, frame, blind)
    assert_as_eager(seeing, eager(model, frame))
    assert_as_eager(without, eager(model, blind))
    assert (seeing["vehicle_logits"] - without["vehicle_logits"]).abs().max() > 0.05
    assert_holds_kernels(tmp_path, {"gather"})


def test_all_sensors_with_depth_and_a_memory(exported, tmp_path):
    model, frame = exported(*ALL_SENSORS, BOXES, "model/depth=bins", "model/time=aligned")
    first = model.completed(frame)
    second = map_tensors(lambda tensor: tensor.flip(0), frame)._replace(memory=eager(model, first).memory)
    spread = first._replace(lidar=scattered(frame.lidar))
    too_many, *outputs = run_alone(tmp_path, spread, first, second)
    assert too_many["overflow"] and (too_many["classes"] == -1).all()
    assert too_many["vehicle_logits"].isnan().all() and not too_many["next_memory_ages"].any()
    for got, given in zip(outputs, (first, second), strict=True):
        assert assert_as_eager(got, eager(model, given)) > 100
        assert not (got["overflow"] or got["dropped_voxels"])
    assert_holds_kernels(tmp_path, {*SPARSE_KERNELS, "gather"})
