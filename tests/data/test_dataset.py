import numpy as np
import pytest
import torch
from helpers import box_task, data_settings, needs, writable_copy
from nuscenes import NuScenes
from nuscenes.utils.geometry_utils import BoxVisibility
from PIL import Image

from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.data.augment.geometric import random_image_warp
from flashbev_det.data.dataset import FrameDataset, Needs, collate
from flashbev_det.data.sensors.camera import fit, warp_image
from flashbev_det.data.sensors.image_files import open_image
from flashbev_det.data.tables.index import CAMERAS
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.parts import MaskTask, SimpleBEVTask
from flashbev_ops import BEVGrid

GRID = BEVGrid((-50, 50, 200), (-50, 50, 200), (-5, 5, 8))
NEEDS = needs(GRID, boxes=box_task(GRID), masks=MaskTask(GRID, 1, ["vehicle"], 1))


def load_image(path, source, target, warp):
    with open_image(path, source) as image:
        return warp_image(image, target, warp)


def project(item, points):
    """(N, M, 3) homogeneous pixels."""
    return np.pad(
        points, [(0, 0), (0, 1)], constant_values=1
    ) @ item.frame.cameras.image_from_grid.double().numpy().swapaxes(1, 2)


def test_boxes_project_where_the_devkit_puts_them(shared):
    root = shared / "nuscenes/keyframes"
    devkit, split = (
        NuScenes("v1.0-mini", str(root), verbose=False),
        select_split(open_dataset(root, None), "mini_train", images=True),
    )
    item = FrameDataset(split, data_settings("data.image_size=[256,704]"), NEEDS, augment=False)[0]
    assert item.frame.cameras.images.shape == (6, 3, 256, 704)
    annotations = split.annotations.boxes
    trained = (annotations.label >= 0) & (annotations.points > 0)
    assert 0 < trained.sum() < len(trained)
    for camera, got in zip(
        CAMERAS, project(item, item.targets["boxes"]["boxes"][:, :3].numpy()), strict=True
    ):
        record = devkit.get("sample", split.keyframes.token[0])["data"][camera]
        _, boxes, intrinsics = devkit.get_sample_data(record, BoxVisibility.NONE)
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
    plain, moved = (FrameDataset(split, settings, NEEDS, augment=augment)[1] for augment in (False, True))

    def landmarks(item):
        boxes = Cuboids.from_flat(item.targets["boxes"]["boxes"].double().numpy())
        offsets = [boxes.axes[..., axis] * boxes.size[:, axis, None] for axis in (0, 2)] + [boxes.velocity]
        return project(item, np.concatenate([boxes.centre + offset for offset in offsets]))

    assert (plain.targets["boxes"]["boxes"][:, 7:].abs() > 1).any() and (
        plain.targets["boxes"]["boxes"] - moved.targets["boxes"]["boxes"]
    ).abs().max() > 1
    np.testing.assert_allclose(landmarks(moved), landmarks(plain), atol=2e-3)
    trucks = moved.targets["boxes"]["boxes"][
        (moved.targets["boxes"]["classes"] <= 4) & (moved.targets["boxes"]["boxes"][:, :2].abs() < 49).all(1)
    ]
    assert moved.targets["masks"]["masks"][0][(trucks[:, :2] * 2 + 100).long().unbind(1)].all()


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


@pytest.mark.parametrize("seed", range(4))
def test_simplebevs_augmentation_moves_pixels_and_labels_with_the_calibration(world, tmp_path, seed):
    root = writable_copy(world, tmp_path / "root")
    u, v = np.meshgrid(np.arange(256), np.arange(144))
    for file in root.glob("samples/CAM_*/scene-0001__*"):  # Each pixel says where it was.
        Image.fromarray(np.dstack([u, v, u * 0 + 1]).astype(np.uint8)).save(file, "BMP")
    split, grid = (
        select_split(open_dataset(root, None), "train", images=True),
        BEVGrid(GRID.x, GRID.y, (-4, 6, 8)),
    )
    torch.manual_seed(seed)
    settings = data_settings("experiment=simplebev", "data.augmentation.bev_flip=false")
    item = FrameDataset(split, settings, needs(grid, "camera", masks=SimpleBEVTask(grid, 1)), augment=True)[0]

    # A camera sits at its matrix's null vector, and the reference camera at the origin.
    [reference] = np.flatnonzero(item.frame.cameras.image_from_grid[:, :, 3].norm(dim=1) < 1e-2)
    grid_from_ego = np.linalg.inv(split.keyframes.ego_from_camera[0, reference])[[2, 0, 1, 3]]
    for camera, image in enumerate(item.frame.cameras.images.numpy()):
        grid_from_camera = grid_from_ego @ split.keyframes.ego_from_camera[0, camera]
        ray = np.linalg.solve(split.keyframes.intrinsics[0, camera], [128.5, 70.5, 1])
        x, y, depth = item.frame.cameras.image_from_grid[camera].numpy() @ grid_from_camera @ [*ray, 1]
        assert image[:, int(y / depth), int(x / depth)].tolist() == [128, 70, 1]
    centres = (
        split.labels(0)
        .of_class("vehicle")
        .cuboids.moved(grid_from_ego @ np.linalg.inv(split.keyframes.global_from_ego[0]))
        .centre
    )
    cells = (centres[np.abs(centres).max(1) < 49, :2] * 2 + 100).astype(int)
    assert len(cells) > 5 and (item.targets["masks"]["centre"][tuple(cells.T)] == 1).all()


@pytest.mark.parametrize("frame", ["ego", "camera", "lidar"])
@pytest.mark.parametrize("seed", range(2))
def test_one_augmentation_moves_cameras_points_and_labels_together(world, frame, seed):
    """In every frame, each point keeps its pixels, and each box keeps its points."""
    still = [f"data.augmentation.image_{key}" for key in ("zoom=0", "shift=0", "rotation=0", "flip=false")]
    settings = data_settings("data.image_size=[32,64]", "data.sweeps=1", *still)
    split = select_split(open_dataset(world, None), "train", images=True, sweeps=1)

    def facts(frame, augment):
        wanted = Needs(("cameras", "lidar"), frame, GRID, {"all": lambda labels: vars(labels.cuboids)})
        item = FrameDataset(split, settings, wanted, augment=augment)[1]
        points, boxes = item.frame.lidar[:, :3].double().numpy(), item.targets["all"]
        cuboids = Cuboids(**{name: values.double().numpy() for name, values in boxes.items()})
        return np.sort(project(item, points), axis=1), cuboids.contain(points).sum(1), points.mean(0)

    torch.manual_seed(seed)
    (pixels, counts, middle), (want_pixels, want_counts, plain_middle) = (
        facts(frame, True),
        facts("ego", False),
    )
    assert np.abs(middle - plain_middle).max() > 0.05 and want_counts.sum() > 100
    np.testing.assert_allclose(pixels, want_pixels, atol=5e-3)
    np.testing.assert_allclose(counts, want_counts, atol=1)


def test_a_batch_pads_by_type():
    items = [
        {"x": torch.ones(n, 2), "n": torch.ones(n, dtype=torch.long), "b": torch.ones(n) > 0} for n in (2, 0)
    ]
    batch = collate(items)
    assert batch["x"][1].isnan().all() and batch["n"].tolist() == [[1, 1], [-1, -1]]
    assert batch["b"].tolist() == [[True, True], [False, False]]
