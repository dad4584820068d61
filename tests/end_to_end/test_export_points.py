"""Exports of models that read points. The traced graph stands in for the package, to spare the compiler."""

import json

import numpy as np
import pytest
import torch
from exporting import assert_as_eager, inputs_for, scattered, untrained
from helpers import (
    ALL_SENSORS,
    PILLARS,
    ROOT,
    TINY_RADAR,
    TINY_SIMPLEBEV,
    TINY_VOXELNEXT,
    read_json,
    writable_copy,
)

from flashbev_det.core.batch import map_tensors
from flashbev_det.core.geometry import radar
from flashbev_det.data.tables.origin import DEFAULTS
from flashbev_det.inference.export import exporter as export
from flashbev_det.inference.export.run_model import Model
from flashbev_det.settings.ops import Ops

BOXES = "model.head.score_threshold=0"
LIDAR = [*TINY_VOXELNEXT, BOXES, "model.voxels.voxels=1000"]


@pytest.fixture
def exported(cli, tmp_path, monkeypatch):
    """Returns `model.json`, and the module that would have been compiled."""
    monkeypatch.setattr(
        "flashbev_det.models.heads.center.CANDIDATES", 40
    )  # The tensorized NMS is then quick.

    def run(checkpoint, *keys, traced=False):
        modules = []

        def package(module, example, path):
            path.touch()
            modules.append(torch.export.export(module, tuple(example)).module() if traced else module)
            return modules[0]

        monkeypatch.setattr(export, "package", package)
        cli("export", f"checkpoint={checkpoint}", "format=aoti", "device=cpu", *keys, "output_dir=out")
        return read_json(tmp_path / "out/model.json"), modules[0]

    return run


@pytest.fixture(scope="module")
def lidar(world, tmp_path_factory):
    """A checkpoint, its model, and a batch of clouds that have more voxels than the model keeps."""
    path = tmp_path_factory.mktemp("lidar") / "last.ckpt"
    return path, *untrained(world, path, *LIDAR)


def call(description, module, frame):
    return dict(zip(description["outputs"], module(*inputs_for(description, frame)), strict=True))


@torch.no_grad()
def test_a_lidar_model_says_when_it_loses_voxels(exported, lidar, world):
    path, model, frame = lidar
    keys = f"data.root={world}", "room.samples=5", "room.margin=0.1", "batch_size=2"
    description, graph = exported(path, *keys, traced=True)
    assert description["outputs"] == ["boxes", "scores", "classes", "overflow", "dropped_voxels"]
    assert description["inputs"]["lidar"]["columns"] == ["x", "y", "z", "intensity", "age"]
    assert description["inputs"]["lidar"]["frame"] == "the LiDAR's" and description["rig"] is None

    whole = call(description, graph, frame)
    assert assert_as_eager(whole, model(frame, Ops())) > 100 and not whole["overflow"]
    assert whole["dropped_voxels"] == model.branches["lidar"].voxels.dropped > 0
    few = frame._replace(lidar=frame.lidar[:, :900])
    small = call(description, graph, few)
    assert assert_as_eager(small, model(few, Ops())) > 100
    assert not (small["overflow"] or small["dropped_voxels"])
    assert call(description, graph, frame._replace(lidar=scattered(frame.lidar[:, :1000])))["overflow"]


@torch.no_grad()
def test_each_capacity_is_watched(exported, lidar, world):
    path, _, frame = lidar
    description, module = exported(path, f"data.root={world}", "room.samples=1")
    frame, sites = frame._replace(lidar=frame.lidar[:1, :900]), description["room"]["sites"]
    assert len(sites) == 7 and not call(description, module, frame)["overflow"]
    for name, rows in sites.items():
        module.model.get_submodule(name).capacity = 3
        got = call(description, module, frame)
        assert got["overflow"] and (got["classes"] == -1).all(), name
        assert not (got["boxes"].any() or got["scores"].any()), name
        module.model.get_submodule(name).capacity = rows


@torch.no_grad()
def test_all_sensors_with_depth_a_memory_and_a_fixed_rig(exported, world, tmp_path):
    overrides = *ALL_SENSORS, BOXES, "model/depth=bins", "model/time=aligned", "data.static_calibration=true"
    model, frames = untrained(world, tmp_path / "last.ckpt", *overrides)
    description, graph = exported("last.ckpt", "data.scene=scene-0001", "raw_images=false", traced=True)
    assert list(description["inputs"])[:4] == ["images", "lidar", "radar", "previous_from_grid"]
    assert description["inputs"]["radar"]["columns"] == list(radar.COLUMNS)
    assert description["outputs"][-3:] == ["next_memory_ages", *export.OVERFLOW_OUTPUTS]
    frame = map_tensors(lambda tensor: tensor[:1], frames)
    frame = frame._replace(memory=model(frame, Ops()).memory)
    assert frame.motion.seconds > 0
    assert assert_as_eager(call(description, graph, frame), model(frame, Ops())) > 100

    cloud = scattered(frame.lidar.new_zeros(description["inputs"]["lidar"]["shape"]))
    got = call(description, graph, frame._replace(lidar=cloud))
    assert got["overflow"] and (got["classes"] == -1).all() and got["camera_depth"].isnan().all()
    assert not any(values.any() for name, values in got.items() if name.startswith("next_memory"))


@torch.no_grad()
def test_the_parts_of_a_planned_model(exported, world, tmp_path):
    model, frames = untrained(world, tmp_path / "last.ckpt", *PILLARS, BOXES, "model/objective=iou")
    description, graph = exported(
        "last.ckpt", f"data.root={world}", "fixed_rig=false", "cameras=6", traced=True
    )
    frame = map_tensors(lambda tensor: tensor[:1], frames)
    assert assert_as_eager(call(description, graph, frame), model(frame, Ops())) > 50


@pytest.mark.parametrize("sensor", ["lidar", "radar"])
@torch.no_grad()
def test_simplebev_without_real_frames(exported, world, tmp_path, capsys, sensor):
    sweeps = "data.sweeps=1" if sensor == "lidar" else "data.radar_sweeps=2"
    overrides = f"experiment=simplebev_{sensor}", *TINY_SIMPLEBEV[1:], sweeps
    model, frames = untrained(world, tmp_path / "last.ckpt", *overrides)
    description, graph = exported("last.ckpt", "cameras=1", traced=True)
    assert f"room for {sensor} points is measured on generated frames" in "".join(capsys.readouterr())
    assert description["outputs"] == ["vehicle_logits"] and description["room"]["sites"] == {}
    frame = map_tensors(lambda tensor: tensor[:1], frames)
    frame = frame._replace(cameras=map_tensors(lambda tensor: tensor[:, :1], frame.cameras))
    assert_as_eager(call(description, graph, frame), model(frame, Ops()))


def test_the_room_is_that_of_a_frame_file_with_its_margin(exported, lidar, tmp_path, capsys):
    """Each of the points opens a voxel of its own."""
    x, y = np.meshgrid(np.arange(20) + 5.5, np.arange(30) - 14.5)
    np.stack([x, y, 0 * x + 0.1, 0 * x + 40], -1).astype(np.float64).tofile("scan.bin")
    (tmp_path / "frame.json").write_text(json.dumps({"points": "scan.bin"}))
    keys = "frame=frame.json", "data.scan_columns=[x,y,z,intensity]", "data.scan_dtype=float64"
    room = exported(lidar[0], *keys, "room.margin=2", "batch_size=2")[0]["room"]
    assert "trained on 3 lidar sweeps, but frame.json has one" in "".join(capsys.readouterr())
    assert room["points"] == {"lidar": 3 * 600 + 256} and room["measured"]["generated"] == []
    assert room["sites"]["branches.lidar.voxels"] == 2 * (3 * 600 + 256)
    assert exported(lidar[0], *keys, "room.lidar_points=600")[0]["inputs"]["lidar"]["shape"] == [1, 600, 5]
    with pytest.raises(SystemExit, match="lidar_points is 599, but one of the frames has 600 points"):
        exported(lidar[0], *keys, "room.lidar_points=599")


def test_a_dataset_may_size_the_room_and_leave_the_rig_free(exported, world, tmp_path):
    untrained(world, tmp_path / "last.ckpt", *TINY_RADAR)
    description, _ = exported("last.ckpt", f"data.root={world}", "fixed_rig=false", "cameras=1")
    assert list(description["inputs"]) == ["images", "image_from_ego", "radar"]
    assert description["room"]["measured"]["frames"] == 15 and "overflow" not in description["outputs"]


def test_the_number_of_sweeps_alone_fixes_no_rig(exported, world, tmp_path):
    untrained(world, tmp_path / "last.ckpt", *TINY_RADAR)
    assert exported("last.ckpt", "data.radar_sweeps=1", "room.samples=1", "cameras=1")[0]["rig"] is None


def test_a_datasets_own_scan_layout_counts(exported, lidar, world, tmp_path):
    root = writable_copy(world, tmp_path / "root")
    for scan in root.rglob("*.pcd.bin"):
        np.fromfile(scan, np.float32).reshape(-1, 5)[:, :4].tofile(scan)
    (root / "v1.0-trainval" / DEFAULTS).write_text(json.dumps({"scan_columns": ["x", "y", "z", "intensity"]}))
    rooms = [exported(lidar[0], f"data.root={each}", "room.samples=1")[0]["room"] for each in (world, root)]
    assert rooms[0] == rooms[1]


def test_the_script_pads_a_cloud_and_refuses_one_that_does_not_fit(exported, lidar, world, monkeypatch):
    path, _, frame = lidar
    _, module = exported(path, f"data.root={world}", "room.samples=1")
    monkeypatch.setattr(torch._inductor, "aoti_load_package", lambda _: torch.no_grad()(module))
    model, points = Model("out"), frame.lidar[0, :1000]
    assert len(model.boxes(model(lidar=points))) > 50
    with pytest.raises(RuntimeError, match=r"larger room\.margin"):
        model(lidar=scattered(points))
    with pytest.raises(
        ValueError, match=r"lidar must be float32 \(1, \d+, 5\), not float32 \(1, 500000, 5\)"
    ):
        model(lidar=points.repeat(500, 1))


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ("lidar", "format=onnx", "reads lidar points, .* use format=aoti"),
        ("lidar", "format=aoti room.radar_points=9", "room.radar_points has no effect on this model"),
        ("lidar", "format=aoti room.margin=-1", "room.margin must be from 0 to 20"),
        ("lidar", "format=aoti cameras=4", "cameras has no effect on this model"),
        ("lidar", "format=aoti data.radar_sweeps=2", "data.radar_sweeps has no effect on this model"),
        ("camera", "format=aoti room.margin=3", "room.margin has no effect on this model"),
        ("camera", "format=aoti fixed_rig=false data.root=x", "data.root has no effect .* fixed_rig=false"),
        ("camera", "format=aoti frame=scan.json", "scan.json lists no cameras to fix"),
    ],
)
def test_refusals(cli, lidar, tmp_path, model, keys, message):
    checkpoint = lidar[0] if model == "lidar" else ROOT / "tests/checkpoints/released/format_1/first.ckpt"
    (tmp_path / "scan.bin").touch()
    (tmp_path / "scan.json").write_text(json.dumps({"points": "scan.bin"}))
    with pytest.raises(SystemExit, match=message):
        cli("export", f"checkpoint={checkpoint}", *keys.split())
