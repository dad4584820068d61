"""SimpleBEV's radar cells against values from the published code, and the import of its variants."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY_SIMPLEBEV, keyframes_with_radar, model_and_batch, train_settings
from hydra.utils import instantiate
from nuscenes import NuScenes
from nuscenes.utils.data_classes import LidarPointCloud
from pyquaternion import Quaternion

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import Needs
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.parts import SimpleBEVPoints
from flashbev_det.settings.model import resolved
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

pytestmark = pytest.mark.reference

SAMPLE = "3e8750f331d7499e9b5123e9eb70f2e2"


@pytest.fixture(scope="module")
def root(shared, tmp_path_factory):
    return keyframes_with_radar(shared, tmp_path_factory.mktemp("radar") / "root")


@pytest.fixture(scope="module")
def published(shared):
    return np.load(shared / "radar/simplebev_radar.npz")


def branch_and_points(root, experiment, *overrides, frame="camera"):
    settings = train_settings(f"experiment={experiment}", *overrides)
    branch = instantiate(resolved(settings.model)["branches"]["points"], _convert_="all")
    needs = Needs(("cameras", *branch.sensors), frame, branch.grid, {})
    dataset = build_dataset(open_dataset(root, None), settings.data, needs, "mini_val")
    assert dataset.split.keyframes.token.tolist() == [SAMPLE]
    return branch, getattr(dataset[0].frame, branch.sensors[0])


def test_the_points_are_the_published_ones(root, published):
    _, points = branch_and_points(
        root, "simplebev_radar", "data.augmentation.any_reference=false", frame="ego"
    )
    # Their order of radars is back right, back left, front, front left and front right.
    got = points[:-1].view(5, 375, 19)[[4, 3, 0, 1, 2]].flatten(0, 1)
    np.testing.assert_allclose(got, published["points"], atol=2e-5, rtol=0)
    np.testing.assert_allclose(points[-1], 0, atol=1e-6)


def test_the_cells_are_the_published_ones(root, published):
    branch, points = branch_and_points(root, "simplebev_radar")
    volume = branch.volume(points[None])[0].unflatten(0, (16, 8))
    (forward, down, right), count = published["cells"].astype(int).T, published["count"]
    got = volume[:, down, forward, right].T.numpy()
    assert (count == 1).sum() == 937
    np.testing.assert_allclose(got[count == 1], published["features"][count == 1], atol=1e-6, rtol=0)
    assert got.any(1).tolist() == (count < 1625).tolist()  # The padding's cell is zeros.
    assert volume.any(0).sum() == len(count) - 1
    # In a shared cell, all 16 values are of one point.
    assert all((row == points[:, 3:].numpy()).all(1).any() for row in got[count > 1])

    branch, points = branch_and_points(root, "simplebev_radar_binary")
    want = torch.zeros(1, 1, 200, 200)
    want[0, 0, forward, right] = 1
    assert torch.equal(branch.volume(points[None]), want)


def test_the_lidars_occupancy_is_that_of_the_devkits_points(root):
    devkit = NuScenes("v1.0-mini", str(root), verbose=False)
    sample = devkit.get("sample", SAMPLE)
    cloud, _ = LidarPointCloud.from_file_multisweep(devkit, sample, "LIDAR_TOP", "LIDAR_TOP", 5, 2.2)
    lidar, camera = (
        devkit.get(
            "calibrated_sensor", devkit.get("sample_data", sample["data"][name])["calibrated_sensor_token"]
        )
        for name in ("LIDAR_TOP", "CAM_FRONT")
    )
    in_ego = cloud.points[:3].T @ Quaternion(lidar["rotation"]).rotation_matrix.T + lidar["translation"]
    in_ego = np.vstack([in_ego, np.zeros(3)])  # The padding.
    right, down, forward = (
        (in_ego - camera["translation"]) @ Quaternion(camera["rotation"]).rotation_matrix
    ).T
    want = np.histogramdd((down, forward, right), (8, 200, 200), [(-4, 6), (-50, 50), (-50, 50)])[0] > 0

    branch, points = branch_and_points(root, "simplebev_lidar")
    assert want.sum() > 1000
    np.testing.assert_array_equal(branch.volume(points[None])[0], want)


def test_the_first_voxel_and_the_cameras_own_place_stay_empty():
    branch = SimpleBEVPoints(BEVGrid((-2, 2, 4), (-2, 2, 4), (-1, 1, 2)), 1, "lidar")
    points = torch.tensor(
        [[[-1.5, -1.5, -0.5], [0.05, 0.05, 0.05], [-0.1, 0.1, 0.1], [torch.nan] * 3, [2, 0, 0]]]
    )
    assert branch.volume(points).nonzero().tolist() == [[0, 1, 1, 2]]


@pytest.mark.parametrize("experiment", ["simplebev_radar", "simplebev_radar_binary", "simplebev_lidar"])
def test_the_two_branches_equal_one_compressor_of_both_volumes(world, experiment):
    model, batch = model_and_batch(world, f"experiment={experiment}", *TINY_SIMPLEBEV[1:], augment=True)
    camera, points, volumes, joined = *model.branches.values(), [], []
    for layer in (camera.view.compressor, points.compressor):
        layer.register_forward_pre_hook(lambda _, given: volumes.append(given[0].flatten(1, -3)))
    model.stages["join"].register_forward_hook(lambda *call: joined.append(call[2]))
    sum(model.losses(batch, Ops()).values()).backward()

    weight = torch.cat([camera.view.compressor[0].weight, points.compressor.weight], 1)
    want = F.gelu(F.instance_norm(F.conv2d(torch.cat(volumes, 1), weight, padding=1)))
    torch.testing.assert_close(joined[0], want, atol=1e-4, rtol=1e-4)
    assert volumes[1].any() and points.compressor.weight.grad.any()


@pytest.fixture(scope="module")
def content(seeded):
    return seeded("simplebev_compress")


@pytest.mark.parametrize(("inputs", "kind"), [(1152, "radar"), (1025, "radar_binary"), (1032, "lidar")])
def test_convert_knows_a_variant_by_its_compressor(cli, content, capsys, inputs, kind):
    weight = content["model_state_dict"]["bev_compressor.0.weight"] = torch.randn(128, inputs, 3, 3)
    torch.save(content, "model.pth")
    cli("convert", "source=model.pth", "model=simplebev", "output_dir=out")
    assert f"experiment=simplebev_{kind} " in capsys.readouterr().out
    stored = read_checkpoint("out/checkpoints/last.ckpt")
    assert stored.config["model"]["branches"]["points"]["kind"] == kind
    assert torch.equal(stored.weights["branches.camera.view.compressor.0.weight"], weight[:, :1024])
    assert torch.equal(stored.weights["branches.points.compressor.weight"], weight[:, 1024:])
