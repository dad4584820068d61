"""The branches for radar and for a LiDAR beside cameras, alone and with the rest of the framework."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from helpers import (
    ALL_SENSORS,
    PILLARS,
    TINY,
    TINY_FUSION,
    TINY_RADAR,
    TINY_VOXELNEXT,
    give_every_branch_a_say,
    model_and_batch,
    open_residual_blocks,
    read_json,
    rerun,
    run_cli,
    to_device,
    train_settings,
)
from interruptions import as_tasks
from scipy.interpolate import RegularGridInterpolator

from flashbev_det.checkpoints.files import read_checkpoint, write_weights
from flashbev_det.core.batch import Frame
from flashbev_det.core.errors import UserError
from flashbev_det.inference.comparison import errors
from flashbev_det.inference.tuned import graphs as cloud
from flashbev_det.inference.tuned import graphs as frame_graph
from flashbev_det.inference.tuned import graphs as tuned
from flashbev_det.models import VoxelBackbone, Voxelizer
from flashbev_det.parts import DenseLidarBranch, RadarBranch
from flashbev_det.parts.build import build_model
from flashbev_det.parts.runner import Runner
from flashbev_det.settings.model import resolved
from flashbev_det.settings.ops import TENSORIZED, Ops
from flashbev_det.training.build import starting_model
from flashbev_ops import BEVGrid, Sites

TIME = "model/time=aligned"
GRID = BEVGrid((-8, 12, 20), (-6, 6, 24), (-1, 1, 1))


def test_a_radar_cell_has_the_mean_of_its_points_where_they_are_now():
    branch, points = RadarBranch(GRID, 4, 4), torch.zeros(2, 5, 19)
    points[..., :2] = torch.tensor([[3.2, 1.1], [3.7, 1.3], [0.5, -2.2], [12.5, 0], [torch.nan, 0]])
    points[:, 2, [8, 9, 18]] = torch.tensor([10.0, -5, 0.2])  # It has come to (2.5, -3.2) since.
    points[1, 1] = torch.nan
    cells = branch.cells(points)
    assert cells[0].any(0).nonzero().tolist() == [[10, 5], [11, 14]]
    assert cells[:, -1, 11, 14].expm1().tolist() == pytest.approx([2, 1])
    second = branch.cells(points[:1, 1:2])[0, :-1, 11, 14]
    torch.testing.assert_close(cells[0, :-1, 11, 14], (cells[1, :-1, 11, 14] + second) / 2)
    cells.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in branch.points.parameters())


def lidar_branch(mount):
    voxels = Voxelizer(BEVGrid((-8, 8, 128), (-10, 9, 152), (-2, 2, 8)), 5, 1000, 1000)
    return DenseLidarBranch(GRID, 4, voxels, VoxelBackbone([4, 4, 4, 4], 1), mount)


def test_the_backbones_cells_are_resampled_as_by_scipy():
    branch, used = lidar_branch([1.0, -0.5, 1.8, 30.0]), torch.rand(2, 19, 16) < 0.5
    dense = torch.randn(2, 19, 16, 3) * used[..., None]
    indices = torch.cat([used.nonzero(), torch.tensor([[2, 0, 0]] * 2)])
    rows = torch.cat([dense[used], torch.ones(2, 3)])
    got = branch.resampled(rows, Sites(indices, (19, 16), 2, padded=True), Ops())

    x, y, _ = GRID.centres()
    local = (x.numpy()[:, None] - 1 + 1j * (y.numpy() + 0.5)) * np.exp(-1j * np.radians(30))
    axes = [low + 0.0625 + np.arange(-1, cells + 1) for low, cells in ((-10, 19), (-8, 16))]
    for sample in range(2):
        values = np.pad(dense[sample].double().numpy(), [(1, 1), (1, 1), (0, 0)])
        want = RegularGridInterpolator(axes, values, bounds_error=False, fill_value=0)(
            (local.imag, local.real)
        )
        np.testing.assert_allclose(got[sample].permute(1, 2, 0), want, atol=1e-5)


@pytest.mark.parametrize("yaw", [0, -90, 140])
def test_a_lidar_points_features_lie_around_that_point(yaw):
    branch = lidar_branch([1.0, -0.5, 1.8, yaw]).eval()
    branch.mix = torch.nn.Identity()
    for name, weight in branch.named_parameters():
        weight.data.fill_(0.1 if name.endswith("conv.weight") else 1)
    point = torch.tensor([4.3, 1.6, 1.0, 50, 0])
    mass, (x, y, _) = branch(Frame(lidar=point[None, None]), Ops())[0].sum(0).detach(), GRID.centres()
    middle = torch.stack([mass.sum(1) @ x, mass.sum(0) @ y]) / mass.sum()
    assert (middle - point[:2]).norm() < 0.71  # Half the diagonal of the backbone's cell.


@pytest.mark.parametrize(("mount", "message"), [([0, 0, 0], "mount must be"), ([300, 0, 0, 0], "overlap")])
def test_a_wrong_mount_is_refused(mount, message):
    with pytest.raises(ValueError, match=message):
        lidar_branch(mount)


def test_fusion_starts_from_a_camera_and_a_lidar_checkpoint(cli, world, tmp_path):
    wide = ["model.channels=16", "model.head.channels=16"]
    models = {}
    for name, overrides in (("camera", [*TINY, *wide]), ("the lidar", TINY_VOXELNEXT)):
        models[name], _ = model_and_batch(world, *overrides, samples=(0,))
        open_residual_blocks(models[name])
        write_weights(tmp_path / f"{name}.ckpt", models[name], train_settings(*overrides).stored())
    run = [*TINY_FUSION, *wide, f"data.root={world}", "trainer.max_steps=0", "trainer.limit_val_batches=0"]
    cli("train", *run, "init_from=[the lidar.ckpt,camera.ckpt]", "trainer.accelerator=cpu", "output_dir=run")
    model = read_checkpoint(tmp_path / "run/checkpoints/last.ckpt").model().eval()

    # At first it is the camera model, while its backbone gives what the LiDAR model's does.
    frame = model_and_batch(world, *TINY_FUSION, samples=(1,))[1].frame
    backbones = []
    model.branches["lidar"].backbone.register_forward_hook(lambda *call: backbones.append(call[2]))
    torch.testing.assert_close(model(frame, Ops()), models["camera"].eval()(frame, Ops()), atol=0, rtol=0)
    alone = model_and_batch(world, *TINY_VOXELNEXT, samples=(1,))[1].frame
    rows, sites = models["the lidar"].eval().branches["lidar"](alone, Ops())
    assert torch.equal(backbones[0][1].indices, sites.indices)
    torch.testing.assert_close(backbones[0][0], rows, atol=1e-4, rtol=1e-4)

    twice = f"init_from=[{tmp_path}/camera.ckpt,{tmp_path}/camera.ckpt]"
    with pytest.raises(UserError, match=r"camera\.ckpt has no branch of the model that"):
        starting_model(train_settings(*TINY_FUSION, *wide, twice))


@pytest.mark.parametrize(
    "name", ["flashbev_radar", "flashbev_fusion", "synthetic_radar", "synthetic_fusion", "synthetic_lidar"]
)
def test_an_experiments_settings_suit_its_model(name):
    settings = train_settings(f"experiment={name}")
    model = build_model(settings.model, pretrained=False)
    settings.data.check_for(model.sensors, model.frame)
    want = {"radar": ("cameras", "radar"), "fusion": ("cameras", "lidar"), "lidar": ("lidar",)}
    assert model.sensors == want[name.partition("_")[2]]


def test_the_synthetic_experiments_share_a_schedule_and_a_backbone():
    camera = train_settings("experiment=synthetic")
    for name in ("radar", "lidar", "fusion"):
        other = train_settings(f"experiment=synthetic_{name}")
        assert (other.trainer, other.optimizer) == (camera.trainer, camera.optimizer)
        assert (other.data.batch_size, other.data.balance) == (camera.data.batch_size, camera.data.balance)
    for pair in (("synthetic_lidar", "synthetic_fusion"), ("voxelnext", "flashbev_fusion")):
        lidar, fusion = (train_settings(f"experiment={name}") for name in pair)
        assert fusion.model["voxels"]["voxels"] == 2**24  # So evaluation keeps every voxel.
        lidar.model["voxels"]["voxels"] = 2**24
        assert all(
            resolved(lidar.model)[part] == resolved(fusion.model)[part] for part in ("voxels", "backbone")
        )


def test_both_op_sets_agree_with_a_past(world, device):
    model, batch = model_and_batch(world, *ALL_SENSORS, TIME, "model.head.rows=32", samples=(1,))
    give_every_branch_a_say(model, batch.frame)
    frame = batch.frame._replace(lidar=batch.frame.lidar[:, :60])
    frame = frame._replace(past=tuple(each._replace(lidar=each.lidar[:, :60]) for each in frame.past))
    if (
        device.type == "cpu"
    ):  # The interpreter would take a minute for the cameras, which have their own tests.
        del model.branches["camera"]
    model, frame = model.eval().to(device), to_device(frame, device)
    with torch.no_grad():
        got, want = (model.features(frame, ops) for ops in (Ops(), TENSORIZED))
        for sensor in ("lidar", "radar"):
            past = tuple(each._replace(**{sensor: getattr(each, sensor)[:, :0]}) for each in frame.past)
            assert (model.features(frame._replace(past=past), TENSORIZED) - want).abs().max() > 1e-3
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("host", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("overrides", [TINY_RADAR, ALL_SENSORS, PILLARS], ids=["radar", "fusion", "pillars"])
def test_the_tuned_mode_follows_the_eager_one(world, monkeypatch, host, overrides):
    """On a CPU the model is traced but not compiled, and a stand-in for the CUDA graph reruns the call."""
    captures, capture = [], cloud.capture if host == "cuda" else rerun
    for module in (cloud, frame_graph):
        monkeypatch.setattr(module, "capture", lambda call: captures.append(call) or capture(call))
        if host == "cpu":
            monkeypatch.setattr(module, "check_tuned", lambda *_: None)
    if host == "cpu":
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
        autocast = torch.autocast
        monkeypatch.setattr(torch, "autocast", lambda _, *given, **named: autocast("cpu", *given, **named))
    model, batch = model_and_batch(world, *overrides, TIME, "model.tasks.boxes=null", samples=(1,))
    give_every_branch_a_say(model, batch.frame)
    model, frame = model.eval().to(host), to_device(batch.frame._replace(past=()), host)
    graph = tuned.TunedRunner(Runner(model, Ops()))

    def difference(frame):
        with torch.inference_mode():
            want, plain = model(frame, Ops()), torch.autocast(host, torch.bfloat16)(model)(frame, Ops())
        got = graph(frame)
        # It rounds in other places than plain bfloat16 does, and must be about as near to float32.
        for own, usual in zip(errors(got, want), errors(plain, want), strict=True):
            assert own.norm() <= 1.5 * usual.norm()
        return got.memory.maps

    whole = difference(frame)
    for sensor in set(model.sensors) - {"cameras"}:
        assert not torch.equal(difference(frame._replace(**{sensor: getattr(frame, sensor)[:, :0]})), whole)
    assert len(captures) == 1
    difference(
        frame._replace(radar=frame.radar.repeat(1, graph.radar_capacity // frame.radar.shape[1] + 1, 1))
    )
    assert len(captures) == 2


def test_two_processes_train_while_sensors_fail(world, tmp_path):
    """The processes lose different sensors, and must still meet in every norm and in every gradient."""
    lossy = [f"data.augmentation.drop_{sensor}=0.5" for sensor in ("cameras", "lidar", "radar")]
    run = [
        "trainer.devices=2",
        "trainer.sync_batchnorm=true",
        "trainer.accelerator=cpu",
        "trainer.max_steps=4",
    ]
    places = f"data.root={world}", f"output_dir={tmp_path}", "trainer.logger=false"
    as_tasks([2], run_cli, "train", *ALL_SENSORS, TIME, *lossy, *run, *places)
    assert read_json(tmp_path / "metrics.json")["samples"] == 6
    weights = read_checkpoint(tmp_path / "checkpoints/last.ckpt").weights
    assert weights["branches.radar.spread.3.1.weight"].all() and weights["branches.lidar.mix.1.weight"].all()


def test_ablate_and_export(cli, fused, tmp_path):
    cli(
        "ablate",
        f"checkpoint={fused}",
        "samples=1",
        "repeats=2",
        "data.sweeps=1",
        "without=[radar]",
        "output_dir=out",
    )
    table = (tmp_path / "out/ablation.md").read_text()
    assert all(text in table for text in ("sparse_conv", "view_transform", "ran without radar"))
    with pytest.raises(SystemExit, match="reads lidar and radar points"):
        cli("export", f"checkpoint={fused}", "format=onnx")
