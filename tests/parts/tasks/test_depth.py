"""The depth network and its task."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from exporting import tensorrt_builds
from helpers import (
    TINY,
    TINY_FUSION,
    model_and_batch,
    open_residual_blocks,
    read_json,
    run_cli,
    to_device,
    train_settings,
)
from nuscenes import NuScenes
from PIL import Image
from scipy.spatial.transform import Rotation

from flashbev_det.core.batch import Cameras, Frame, Prediction
from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.data.building import build_dataset
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.inference.export.fixed_rig import with_fixed_rig
from flashbev_det.models.camera.depth import DepthNet, bin_weights, mean_depth, ray_features
from flashbev_det.parts import DepthTask
from flashbev_det.parts.build import build_model
from flashbev_det.parts.tasks.depth import DepthLogits, ObjectDepthTask, centre_depths
from flashbev_det.settings.ops import TENSORIZED, Ops

DEPTH = ["model/depth=bins", "model.depth.bins=12"]
SMALL = [*TINY, *DEPTH, "model.grid.x=[-48,48,24]", "model.grid.y=[-32,32,16]"]


@pytest.fixture(scope="module")
def trained(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("depth")
    run_cli(
        "train",
        *tiny_run,
        *SMALL[len(TINY) :],
        "trainer.max_steps=40",
        "optimizer.lr=0.03",
        f"output_dir={folder}",
    )
    return folder / "checkpoints/last.ckpt"


@pytest.mark.parametrize("seed", range(5))
def test_ray_features_are_the_cameras_own_whatever_the_augmentation(seed):
    rng = np.random.default_rng(seed)
    focal, zoom, world_zoom = rng.uniform(200, 900), rng.uniform(0.5, 2), rng.uniform(0.8, 1.2)
    intrinsic = np.array([[focal, 0, 30], [0, focal, 10], [0, 0, 1]])
    warp = Rotation.from_rotvec([0, 0, rng.uniform(-1, 1)]).as_matrix() @ np.diag([-zoom, zoom, 1])
    axes, position = Rotation.random(random_state=seed).as_matrix(), rng.uniform(-2, 2, 3)
    grid_from_camera = np.eye(4)
    grid_from_camera[:3] = np.diag([1, -1, 1]) @ np.column_stack([axes, position]) * world_zoom
    projection = torch.tensor(warp @ intrinsic @ np.linalg.inv(grid_from_camera)[:3]).float()

    got = ray_features(torch.stack([projection, 0 * projection])[None], (32, 64), (4, 8))[0]
    ray = axes @ np.linalg.solve(warp @ intrinsic, [5 * 8 + 3.5, 2 * 8 + 3.5, 1])
    want = [np.log(focal * zoom / 500), position[2], ray[2], np.linalg.norm(ray)]
    np.testing.assert_allclose(got[0, :, 2, 5], want, atol=1e-4)
    assert not got[1].any()


def test_targets_are_the_nearest_of_the_points_that_the_devkit_projects(world):
    _, batch = model_and_batch(world, *SMALL, "data.image_size=[144,256]", samples=[0])
    devkit = NuScenes("v1.0-trainval", str(world), verbose=False)
    first = min(devkit.scene[:3], key=lambda scene: scene["name"])["first_sample_token"]
    sensors = devkit.get("sample", first)["data"]
    pixels, depths, image = devkit.explorer.map_pointcloud_to_image(
        sensors["LIDAR_TOP"], sensors["CAM_FRONT"]
    )
    assert image.size == (256, 144)
    want = np.full((18, 32), np.inf)
    for (u, v, _), depth in zip(pixels.T, depths, strict=True):
        cell = int(v + 0.5) // 8, int(u + 0.5) // 8
        want[cell] = min(want[cell], depth)
    inner = np.s_[1:-1, 1:-1]  # The devkit leaves out a margin.
    assert np.isfinite(want[inner]).sum() > 100
    np.testing.assert_allclose(batch.targets["depth"]["depth"][0, 0][inner], want[inner], atol=2e-3)


def test_a_model_with_lidar_reads_the_scan_once_for_the_same_targets(world, monkeypatch):
    _, want = model_and_batch(world, *SMALL, samples=[1])
    files, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: files.append(path) or read_bytes(path))
    settings = train_settings(*TINY_FUSION, *DEPTH)
    needs = build_model(settings.model, pretrained=False).needs()
    dataset = build_dataset(open_dataset(world, None), settings.data, needs, "train")
    files.clear()  # The check of the split reads a scan too.
    got = dataset[1].targets["depth"]["depth"]
    assert len(files) == len(set(files)) == settings.data.sweeps
    assert got.isfinite().any() and torch.equal(got, want.targets["depth"]["depth"][0])


def test_the_worlds_augmentation_leaves_the_targets_as_they_are(world):
    warps = [f"data.augmentation.{each}" for each in ("bev_zoom=0.3", "bev_rotation=180", "bev_shift=3")]
    plain, moved = [model_and_batch(world, *SMALL, *warps, augment=each)[1] for each in (False, True)]
    assert not torch.allclose(
        plain.frame.cameras.image_from_grid, moved.frame.cameras.image_from_grid, atol=1
    )
    same = torch.isclose(plain.targets["depth"]["depth"], moved.targets["depth"]["depth"], atol=1e-3)
    assert same.float().mean() > 0.99  # Rounding may move a point over a cell's edge.


@pytest.mark.parametrize("teacher", ["bins", "objects"])
def test_flips_that_the_model_undoes_leave_the_taught_depths_as_they_are(world, teacher):
    flips = ["data.augmentation.undo_flips=true", "data.augmentation.bev_flip=true", f"model/depth={teacher}"]
    flips += [f"data.augmentation.{each}=0" for each in ("image_zoom", "image_rotation", "image_shift")]
    flips += [f"data.augmentation.{each}=0" for each in ("bev_zoom", "bev_rotation", "bev_shift")]
    depths = []
    for augment in (False, True):
        _, batch = model_and_batch(world, *TINY, *flips, samples=[1] * 6, augment=augment)
        targets, cameras = batch.targets["depth"], batch.frame.cameras
        logits = DepthLogits(torch.zeros(6, 6, 1, 16, 32), (1, 60), cameras.image_from_grid, (32, 64))
        depths.append(targets["depth"] if teacher == "bins" else centre_depths(logits, targets["boxes"]))
    assert batch.frame.flipped.any() and depths[0].isfinite().any()
    assert torch.isclose(*depths, atol=1e-3).float().mean() > 0.999


def test_mixing_is_refused_where_a_scan_teaches_depth(world):
    with pytest.raises(UserError, match="model/depth=objects"):
        model_and_batch(world, *SMALL, "data.augmentation.mix=3", augment=True)


def as_sample(**given):
    return SimpleNamespace(as_sensed=lambda: SimpleNamespace(**given), **given)


def test_loss_and_errors_by_hand():
    task, probabilities = DepthTask(weight=2), torch.tensor([0.5, 0.25, 0.25])
    depth = DepthLogits(
        probabilities.log().view(1, 1, 3, 1, 1).expand(1, 1, 3, 1, 3), (10, 30), None, (8, 24)
    )
    targets = {"depth": torch.tensor([12.5, torch.inf, 70]).view(1, 1, 1, 3)}
    want = -(0.75 * np.log(0.5) + 0.25 * np.log(0.25) + np.log(0.25))
    assert float(task.losses(depth, targets, Ops())["depth"]) == pytest.approx(want)
    assert mean_depth(*depth[:2]).unique().tolist() == [17.5]
    measured = {name: each.numpy() for name, each in task.measure(task(depth, Ops()), targets).items()}
    assert task.score(measured) == pytest.approx({"depth_error": 28.75, "depth_relative_error": 0.575})


def test_without_points_there_is_no_loss_and_no_score():
    task, logits = DepthTask(weight=1), torch.randn(1, 2, 3, 2, 2, requires_grad=True)
    frame = Frame(Cameras(torch.zeros(2, 3, 16, 16), torch.eye(3, 4).expand(2, 3, 4)))
    targets = {
        "depth": torch.tensor(task.targets(as_sample(frame=frame, scan=lambda: np.zeros((0, 3))))["depth"])[
            None
        ]
    }
    task.losses(DepthLogits(logits, (1, 9), None, ()), targets, Ops())["depth"].backward()
    assert not logits.grad.any()
    measured = task.measure(Prediction(outputs={"camera_depth": torch.ones(1, 2, 2, 2)}), targets)
    assert task.score({name: each.numpy() for name, each in measured.items()}) == {}


def test_an_untrained_network_weights_every_depth_by_one():
    logits = DepthNet(3, 4, 7, [1, 9])(torch.randn(2, 1, 3, 4, 6), torch.randn(2, 1, 3, 4), (32, 48))
    torch.testing.assert_close(bin_weights(logits, (2, 3)), torch.ones(2, 1, 7, 2, 3))


@pytest.mark.parametrize(
    "settings",
    [
        [*SMALL, "model.encoder.pyramid=true", "model/time=aligned", "data.augmentation.drop_one_camera=1"],
        [*SMALL, "model.view.height=sum", "model.tasks.depth=null", "data.augmentation.undo_flips=true"],
    ],
    ids=["pyramid", "untaught"],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_op_sets_give_the_depth_network_the_same_gradient(world, device, settings):
    model, batch = model_and_batch(world, *settings, samples=[1], augment=True)
    open_residual_blocks(model.to(device))
    gradients = []
    for ops in (TENSORIZED, Ops(**vars(TENSORIZED) | {"view_transform": "fused"})):
        loss = model.losses(to_device(batch, device), ops)["vehicle"]  # It gets there only through the op.
        gradients.append(torch.autograd.grad(loss, model.branches["camera"].depth.layers[0].weight)[0])
    assert gradients[0].any()
    assert (gradients[1] - gradients[0]).norm() < 1e-2 * gradients[0].norm()


@pytest.mark.parametrize("height", ["sum", "stack"])
def test_a_fixed_rig_still_follows_each_frames_depth(world, height):
    model, batch = model_and_batch(world, *SMALL, f"model.view.height={height}", "model.encoder.pyramid=true")
    open_residual_blocks(model)
    model.branches["camera"].depth.layers[-1].weight.data *= 30
    images, projections, *_ = batch.frame.cameras
    first, later = [Frame(Cameras(each, projections[[0, 0]])) for each in (images, 255 - images)]
    with torch.no_grad():
        fixed = with_fixed_rig(model.eval(), first, TENSORIZED)
        got, want = [each.features(later, TENSORIZED) for each in (fixed, model)]
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)


def test_training_lowers_the_error(cli, tiny_run, trained, tmp_path):
    cli("train", *tiny_run, *SMALL[len(TINY) :], "trainer.max_steps=0", "output_dir=.")
    before, after = [
        read_json(each / "metrics.json")["depth_error"] for each in (tmp_path, trained.parents[1])
    ]
    assert after < 0.6 * before


def test_only_the_depths_own_score_needs_scans(cli, tiny_run, trained, world, tmp_path, capsys):
    shutil.copytree(world, "root")
    for scan in (scans := list(tmp_path.glob("root/samples/LIDAR_TOP/*"))):
        scan.write_bytes(b"cut")
    cli("predict", f"checkpoint={trained}", "data.root=root", "output_dir=pictures")
    depth = np.load("pictures/000_outputs.npz")["camera_depth"]
    assert depth.shape == (6, 4, 8) and depth[:, -1].mean() < depth[:, 1].mean()  # The ground comes closer.
    assert Image.open("pictures/000.png").height > 2 * 270 + 2 * 240 + 480
    with pytest.raises(SystemExit, match="samples/LIDAR_TOP"):
        cli("eval", f"checkpoint={trained}", "data.root=root")

    for scan in scans:
        scan.unlink()
    cli("eval", f"checkpoint={trained}", "data.root=root", "output_dir=scores")
    without, whole = [read_json(each / "metrics.json") for each in (tmp_path / "scores", trained.parents[1])]
    assert "depth_error" not in without and without["vehicle_iou"] == pytest.approx(whole["vehicle_iou"])
    cli("train", *tiny_run, *DEPTH, "data.root=root", "trainer.max_steps=1")
    assert "0 of the dataset's 15 samples have a LiDAR scan" in "".join(capsys.readouterr())


def test_it_exports_within_tensorrts_limits(cli, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("flashbev_det.models.heads.center.MAX_BOXES", 24)  # The exporter is then quicker.
    thinned = ["model.head.peak_window=3", "model.head.min_distance={car:4}"]
    cli("export", f"checkpoint={trained}", "format=onnx", *thinned, "output_dir=.")
    description = read_json(tmp_path / "model.json")
    assert "camera_depth" in description["outputs"] and description["check"]["largest"] < 0.01
    assert "TensorRT may refuse" not in "".join(capsys.readouterr())
    assert tensorrt_builds((tmp_path / "model.onnx").read_bytes())


@pytest.mark.parametrize(
    "override, message",
    [
        ("model.depth.depth_range=[9,1]", "depth_range must be"),
        ("model.depth.bins=1", "model.depth.bins must be a whole number from 2"),
        ("model/view=cross_attention", "depth needs model/view=sampling"),
        ("model.branches.camera.depth=null", "no key model.depth|needs just one branch that gives depth"),
    ],
)
def test_bad_settings_are_refused(world, override, message):
    with pytest.raises(UserError, match=message):
        model_and_batch(world, *SMALL, override)


def test_an_objects_pixels_are_taught_the_depth_of_its_centre():
    """The oracle walks along each pixel's ray."""
    intrinsic = np.array([[60.0, 0, 47.5], [0, 60, 23.5], [0, 0, 1]])
    camera_from_grid = np.array([[0.0, -1, 0, 0.2], [0, 0, -1, 1.5], [1, 0, 0, -1]])
    flat = np.array(
        [
            [9, 1, 0.8, 4, 2, 1.6, 0.6, 0, 0],
            [14, -1, 1.5, 7, 2.5, 3, -1.2, 0, 0],
            [-9, 0, 1, 4, 2, 2, 0, 0, 0],
        ]
    )
    boxes, steps = Cuboids.from_flat(flat), np.arange(0.1, 25, 0.01)
    want = np.full((6, 12), np.inf, np.float32)
    for row, column in np.ndindex(want.shape):
        ray = np.linalg.solve(intrinsic, [8 * column + 3.5, 8 * row + 3.5, 1])
        inside = boxes.contain((steps[:, None] * ray - camera_from_grid[:, 3]) @ camera_from_grid[:, :3])
        if inside.any():
            want[row, column] = flat[inside[:, inside.any(0).argmax()].argmax(), 0] - 1

    working = torch.tensor(intrinsic @ camera_from_grid).float()
    projections = torch.stack([working, 0 * working])[None]  # The second camera has failed.
    logits = torch.zeros(1, 2, 20, 6, 12, requires_grad=True)
    depth, task = DepthLogits(logits, (1, 20), projections, (48, 96)), ObjectDepthTask(2.0)
    targets = {"boxes": torch.tensor(task.targets(as_sample(cuboids=boxes))["boxes"]).float()[None]}
    found = centre_depths(depth, targets["boxes"])[0].numpy()
    np.testing.assert_allclose(found[0], want, atol=1e-4)
    assert set(want.ravel()) == {8, 13, np.inf} and np.isinf(found[1]).all()

    loss = task.losses(depth, targets, Ops())["depth"]
    loss.backward()
    assert loss.item() == pytest.approx(2 * np.log(20))
    np.testing.assert_array_equal(logits.grad[0, 0].argmin(0)[np.isfinite(want)] + 1, want[np.isfinite(want)])
    assert not logits.grad[0, 0][:, np.isinf(want)].any()
