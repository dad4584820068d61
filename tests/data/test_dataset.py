import json

import numpy as np
import pytest
import torch
from helpers import data_settings
from nuscenes import NuScenes
from nuscenes.utils.geometry_utils import BoxVisibility
from PIL import Image

from flashbev_det.data.augment import random_image_warp
from flashbev_det.data.datasets import CameraDataset
from flashbev_det.data.images import fit, load_image
from flashbev_det.data.index import CAMERAS
from flashbev_det.data.masks import vehicle_masks
from flashbev_det.data.splits import open_dataset, select_split
from flashbev_det.errors import UserError
from flashbev_det.geometry.boxes import Cuboids
from flashbev_det.geometry.frames import affine, rotation_matrices
from flashbev_ops import BEVGrid

GRID = BEVGrid((-50, 50, 200), (-50, 50, 200), (-5, 5, 8))


def project(item, points):
    """(N, M, 3) homogeneous pixels."""
    return np.pad(
        points, [(0, 0), (0, 1)], constant_values=1
    ) @ item.image_from_ego.double().numpy().swapaxes(1, 2)


def test_boxes_project_where_the_devkit_puts_them(shared):
    root = shared / "nuscenes/keyframes"
    devkit, split = (
        NuScenes("v1.0-mini", str(root), verbose=False),
        select_split(open_dataset(root, None), "mini_train", images=True),
    )
    item = CameraDataset(split, data_settings("data.image_size=[256,704]"), GRID, augment=False)[0]
    assert item.images.shape == (6, 3, 256, 704)
    annotations = split.annotations.boxes
    trained = (annotations.label >= 0) & (annotations.points > 0)
    assert 0 < trained.sum() < len(trained)
    for camera, got in zip(CAMERAS, project(item, item.labels.boxes[:, :3].numpy()), strict=True):
        shot = devkit.get("sample", split.keyframes.token[0])["data"][camera]
        _, boxes, intrinsics = devkit.get_sample_data(shot, BoxVisibility.NONE)
        # 1600 x 900 shrinks by 0.44 to 704 x 396, and loses its top 140 rows.
        resize = np.array([[0.44, 0, -0.28], [0, 0.44, -140.28], [0, 0, 1]])
        want = np.array([resize @ intrinsics @ box.center for box in boxes])[trained]
        np.testing.assert_allclose(got, want, atol=1e-2)


@pytest.mark.parametrize("seed", range(6))
def test_bev_augmentation_changes_nothing_that_a_camera_sees(world, seed):
    """Each box's nose and roof, and its place a second later, stay at their pixels."""
    still = [f"data.augmentation.image_{key}" for key in ("zoom=0", "shift=0", "rotation=0", "flip=false")]
    settings = data_settings("data.image_size=[32,64]", *still)
    split = select_split(open_dataset(world, None), "train", images=True)
    torch.manual_seed(seed)
    plain, moved = (CameraDataset(split, settings, GRID, augment=augment)[1] for augment in (False, True))

    def landmarks(item):
        boxes = Cuboids.from_flat(item.labels.boxes.double().numpy())
        offsets = [boxes.axes[..., axis] * boxes.size[:, axis, None] for axis in (0, 2)] + [boxes.velocity]
        return project(item, np.concatenate([boxes.centre + offset for offset in offsets]))

    assert (plain.labels.boxes[:, 7:].abs() > 1).any() and (
        plain.labels.boxes - moved.labels.boxes
    ).abs().max() > 1
    np.testing.assert_allclose(landmarks(moved), landmarks(plain), atol=2e-3)
    trucks = moved.labels.boxes[(moved.labels.classes <= 4) & (moved.labels.boxes[:, :2].abs() < 49).all(1)]
    assert moved.labels.vehicle[(trucks[:, :2] * 2 + 100).long().unbind(1)].all()


@pytest.mark.parametrize("seed", range(6))
def test_pixels_move_as_the_calibration_says(tmp_path, seed):
    rng = np.random.default_rng(seed)
    spot, (u, v) = rng.uniform((650, 500), (950, 650)), np.meshgrid(np.arange(1600), np.arange(900))
    blob = 255 * np.exp(-((u - spot[0]) ** 2 + (v - spot[1]) ** 2) / 800)
    Image.fromarray(blob.round().astype(np.uint8)).save(tmp_path / "spot.jpg", quality=98)
    size = (704, 256) if seed % 2 else (160, 64)  # The second is decoded at an eighth.
    warp = random_image_warp(data_settings().augmentation, size, rng) @ fit((1600, 900), size, 1.0)
    image = load_image(tmp_path / "spot.jpg", (1600, 900), size, warp)[..., 0]
    centroid = [(index * image).sum() / image.sum() for index in np.indices(image.shape)[::-1]]
    np.testing.assert_allclose(centroid, (warp @ [*spot, 1])[:2], atol=0.06)


def test_an_unusable_image_is_named(tmp_path):
    Image.effect_noise((64, 36), 50).save(path := tmp_path / "front.jpg")
    with pytest.raises(UserError, match=r"front\.jpg is 64 x 36, but its calibration is for 1600 x 900"):
        load_image(path, (1600, 900), (32, 32), np.eye(3))
    path.write_bytes(path.read_bytes()[:700])
    with pytest.raises(UserError, match=r"front\.jpg cannot be read"):
        load_image(path, (64, 36), (32, 32), np.eye(3))


@pytest.mark.reference
def test_vehicle_masks_equal_simplebevs(shared):
    golden = np.load(shared / "reference/simplebev_labels.npz")
    front = json.loads((shared / "reference/simplebev.json").read_text())["calibration"]["CAM_FRONT"]
    camera_from_ego = np.linalg.inv(affine(rotation_matrices(front["rotation"]), front["translation"]))
    size, axes = golden["size_wlh"][:, [1, 0, 2]], rotation_matrices(golden["rotation_wxyz"])
    boxes = Cuboids(golden["centre"], size, axes, golden["centre"] * 0).moved(camera_from_ego[[2, 0, 1, 3]])
    vehicle, valid = vehicle_masks(boxes, golden["visibility"] == 1, GRID)
    np.testing.assert_array_equal(vehicle, golden["segmentation"])
    np.testing.assert_array_equal(valid, golden["valid"])
