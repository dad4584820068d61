"""Objects that are mixed into other frames, and images that are mirrored with the world."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from helpers import ALL_SENSORS, TINY, data_settings
from pytorch_lightning import Trainer
from shapely import MultiPoint

from flashbev_det.core.batch import Cameras, Frame
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import affine, transform, yaw_matrices
from flashbev_det.core.geometry.radar import GROUND_VELOCITY
from flashbev_det.data.augment.geometric import random_points, random_world_warp
from flashbev_det.data.augment.mix import ObjectPool
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import Needs
from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.tables.labels import Labels
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.settings.data import Augmentation
from flashbev_ops import BEVGrid

GRID = BEVGrid((-48, 48, 96), (-32, 32, 64), (-1, 3, 4))
RANGES = Augmentation(mix=4, bev_flip=True, flip_axes=["y"])
LIDAR = np.array([0.9, 0.1, 1.8])
ABOVE = np.array([20, 0, 1e4])  # From here, a box hides only what lies under it.
PROJECTION = np.array(
    [[200.0, -300, 0, 0], [60, 0, -300, 450], [1, 0, 0, 0]]
)  # It looks along x, from 1.5 m.


def _labels(*boxes):
    ones = np.ones(len(boxes), int)
    cuboids = Cuboids.from_flat(np.array(boxes, float).reshape(-1, 9))
    return Labels(cuboids, np.full(len(boxes), "car"), 0 * ones, ones < 0, ones, ones, 0 * ones)


def _pixels(points, projection=PROJECTION):
    scaled = points @ projection[:, :3].T + projection[:, 3]
    return (scaled[:, :2] / scaled[:, 2:]).round().astype(int)


def _ends(cuboids):
    """(M, 2, 3): points near each box's front and back."""
    return cuboids.centre[:, None] + 1.2 * np.array([[1], [-1]]) * cuboids.axes[:, None, :, 0]


def _lender():
    """A car across the view: red with a strong point in front, and blue with a weak one behind."""
    labels = _labels([20, 1, 0.8, 4, 1.8, 1.6, 1.4, 1, 5])
    ends, image = _ends(labels.cuboids)[0], np.zeros((3, 160, 400), np.uint8)
    for (column, row), channel in zip(_pixels(ends), (0, 2), strict=True):
        image[channel, row - 5 : row + 6, column - 5 : column + 6] = 255
    lidar = torch.tensor(np.column_stack([[*ends, [30, 9, 0]], [200, 10, 99], [0, 0, 0]])).float()
    radar = torch.zeros(1, 19)
    radar[0, :3], radar[0, GROUND_VELOCITY] = torch.tensor(ends[0]), torch.tensor([1.0, 5.0])
    cameras = Cameras(torch.from_numpy(image)[None], torch.tensor(PROJECTION).float()[None])
    return Frame(cameras, lidar, radar=radar), labels


@pytest.mark.parametrize("seed", range(12))
def test_every_sensor_shows_an_added_object_where_its_label_is(seed):
    rng, pool = np.random.default_rng(seed), ObjectPool(lambda _: _lender(), 1, GRID)
    warp = affine(1.05 * yaw_matrices(0.3), [0.2, -0.1, 0.1])
    projection = PROJECTION @ np.linalg.inv(warp)
    cameras = Cameras(
        torch.full((1, 3, 160, 400), 50, dtype=torch.uint8), torch.tensor(projection).float()[None]
    )
    drawn = pool.draw(warp, Augmentation(mix=200, bev_flip=True, flip_axes=["y"]), rng)[:1]
    frame, labels, _ = pool.add(
        Frame(cameras, torch.zeros(0, 5), radar=torch.zeros(0, 19)), _labels(), drawn, LIDAR, RANGES, rng
    )

    [ends] = labels.cuboids.centre + 1.05 * (_ends(labels.cuboids) - labels.cuboids.centre)
    np.testing.assert_allclose(frame.lidar[:, :4], np.column_stack([ends, [200, 10]]), atol=1e-4)
    np.testing.assert_allclose(frame.radar[:, :3], ends[:1], atol=1e-4)
    np.testing.assert_allclose(frame.radar[:, GROUND_VELOCITY], labels.cuboids.velocity[:, :2], atol=1e-4)
    colours = [frame.cameras.images[0, :, row, column].tolist() for column, row in _pixels(ends, projection)]
    assert colours == [[255, 0, 0], [0, 0, 255]] and frame.cameras.images[0, 0, 0, 0] == 50
    assert (cameras.images == 50).all()


def test_added_boxes_overlap_nothing_and_replace_the_points_under_them():
    def read(_):
        frame, labels = _lender()
        return Frame(lidar=frame.lidar), labels

    rng, pool = np.random.default_rng(0), ObjectPool(read, 1, GRID)
    grass = np.column_stack([rng.uniform((10, -9, 0.2), (30, 9, 1), (3000, 3)), np.zeros((3000, 2))])
    own, counts = _labels([22, 0, 0.8, 4, 2, 1.6, 0.5, 0, 0]), []
    for _ in range(20):
        frame, labels, _ = pool.add(
            Frame(lidar=torch.tensor(grass).float()),
            own,
            pool.draw(np.eye(4), RANGES, rng),
            ABOVE,
            RANGES,
            rng,
        )
        outlines = [MultiPoint(corners[:4, :2]).convex_hull for corners in labels.cuboids.corners()]
        assert not any(a.intersects(b) for a, b in combinations(outlines, 2))
        inside = labels.cuboids.contain(frame.lidar[:, :3].numpy()).sum(1)
        assert inside[0] == own.cuboids.contain(grass[:, :3]).sum() and (inside[1:] == 2).all()
        counts.append(len(labels) - 1)
    assert min(counts) == 0 and max(counts) == 2  # On its arc, the object has a place on either side.


@pytest.mark.parametrize("seed", range(4))
def test_an_added_object_keeps_its_range_and_hides_what_the_lidar_saw_behind_it(seed):
    def read(_):
        frame, labels = _lender()
        return Frame(lidar=frame.lidar), labels

    rng, pool = np.random.default_rng(seed), ObjectPool(read, 1, GRID)
    scene = np.column_stack([rng.uniform((-40, -14, -1), (45, 14, 3), (6000, 3)), -np.ones((6000, 2))])
    drawn = pool.draw(np.eye(4), Augmentation(mix=200), rng)[:1]
    frame, labels, _ = pool.add(
        Frame(lidar=torch.tensor(scene).float()), _labels(), drawn, LIDAR, RANGES, rng
    )
    box = labels.cuboids
    assert np.hypot(*box.centre[0, :2]) == pytest.approx(np.hypot(20, 1))

    def is_crossed(points, scale):
        """Walk along each ray in small steps."""
        walks = LIDAR + np.linspace(0, 1, 300)[:, None, None] * (points[:, :3] - LIDAR)
        inside = replace(box, size=scale * box.size).contain(walks.reshape(-1, 3))
        return inside.reshape(300, -1).any(0)

    kept = frame.lidar[frame.lidar[:, 3] < 0].numpy()
    assert is_crossed(scene, 0.75).sum() > 30 and not is_crossed(kept, 0.75).any()
    assert (~is_crossed(kept, 1.3)).sum() == (~is_crossed(scene, 1.3)).sum()


def test_an_object_that_no_sensor_shows_is_not_lent():
    pool = ObjectPool(lambda _: (Frame(lidar=torch.zeros(1, 5)), _lender()[1]), 1, GRID)
    assert not len(pool.draw(np.eye(4), RANGES, np.random.default_rng(0)))


def _dataset(world, sensors, *overrides, past=None):
    def targets(labels):
        return {"boxes": labels.cuboids.flat()}

    needs = Needs(sensors, "ego", GRID, {"boxes": targets}, past)
    return build_dataset(open_dataset(world, None), data_settings(*overrides), needs, "train", augment=True)


def test_an_added_object_was_in_the_earlier_frame_where_its_velocity_says(world):
    sensors = "cameras", "lidar", "radar"
    dataset = _dataset(world, sensors, *ALL_SENSORS, "data.augmentation.mix=30", past=1)
    for cutout in dataset.pool.cutouts:  # The intensity marks each lent object's points.
        cutout.points["lidar"][:, 3] = 1000
    checked = 0
    for sample in (1, 2, 4, 5):
        frame, _, targets = dataset[sample]
        boxes = targets["boxes"]["boxes"][len(dataset.split.labels(sample)) :].numpy()
        boxes[:, :2] -= 0.5 * np.nan_to_num(boxes[:, 7:])
        boxes[:, 3:6] += 0.5
        before = Cuboids.from_flat(boxes).moved(frame.motion.previous_from_grid.numpy())
        earlier = frame.past[0].lidar.numpy()
        marked = earlier[earlier[:, 3] == 1000, :3]
        assert before.contain(marked).any(0).all()
        checked += len(marked)
    assert checked > 100


@pytest.mark.parametrize("together", [True, False])
def test_images_can_be_mirrored_just_when_the_world_is(world, together):
    flips = ["image_flip=true", "flip_axes=[y]", f"flip_together={together}", "bev_shift=0"]
    dataset = _dataset(world, ("cameras",), *TINY, *[f"data.augmentation.{each}" for each in flips])
    plain = transform(dataset.grid_from_global[0], dataset.split.labels(0).cuboids.centre)
    handedness, mirrored = set(), set()
    for _ in range(16):
        frame, _, targets = dataset[0]
        handedness |= set(torch.linalg.det(frame.cameras.image_from_grid[..., :3]).sign().tolist())
        centres = targets["boxes"]["boxes"][:, :3].numpy()
        np.testing.assert_allclose(centres[:, 0], plain[:, 0], atol=1e-4)
        mirrored.add(bool(centres[0, 1] * plain[0, 1] < 0))
    assert mirrored == {True, False} and handedness == ({1} if together else {1, -1})


@pytest.mark.parametrize(
    "length", [{"max_steps": 4, "accumulate_grad_batches": 2}, {"max_epochs": 2, "max_steps": 1000}]
)
def test_mixing_ends_after_its_share_of_the_run(world, length):
    def targets(sample):
        return {"count": len(sample.classes)}

    settings = data_settings(
        "data.augmentation.mix=60", "data.augmentation.mix_until=0.5", "data.batch_size=1", *ALL_SENSORS
    )
    data = NuScenesData(
        open_dataset(world, None),
        settings,
        Needs(("cameras", "lidar", "radar"), "ego", GRID, {"a": targets}),
        0,
    )
    data.trainer = Trainer(accelerator="cpu", logger=False, **length)
    epochs = data.train_dataloader().dataset
    total = 2 * len(epochs) if "max_epochs" in length else 8
    batches = [epochs[position] for position in range(total)]
    mixed = [
        bool(each.targets["a"]["count"] > len(data.train.split.labels(int(each[1])))) for each in batches
    ]
    assert any(mixed[: total // 2]) and not any(mixed[total // 2 :])


def test_points_are_dropped_shifted_and_scaled_as_far_as_asked():
    frame = Frame(lidar=torch.ones(4000, 5), radar=torch.ones(4000, 19))
    ranges = Augmentation(point_dropout=0.3, point_noise=0.02, lidar_gain=0.25)
    rng = np.random.default_rng(0)
    frames = [random_points(ranges, frame, rng) for _ in range(60)]
    for clouds in ([each.lidar for each in frames], [each.radar for each in frames]):
        shares = [len(cloud) / 4000 for cloud in clouds]
        assert 0.67 < min(shares) < 0.75 and max(shares) > 0.95
        assert torch.cat(clouds)[:, :3].std().item() == pytest.approx(0.02, rel=0.02)
        assert (torch.cat(clouds)[:, 4:] == 1).all()
    gains = torch.stack([each.lidar[0, 3] for each in frames])
    assert 0.75 <= gains.min() < 0.8 and 1.2 < gains.max() <= 1.25
    assert all((each.radar[:, 3] == 1).all() for each in frames) and (frame.lidar == 1).all()


def test_the_world_is_tilted_rigidly_and_no_further_than_asked():
    rng = np.random.default_rng(0)
    warps = np.array([random_world_warp(Augmentation(bev_tilt=2), rng)[:3, :3] for _ in range(200)])
    np.testing.assert_allclose(
        warps @ warps.swapaxes(1, 2), np.broadcast_to(np.eye(3), warps.shape), atol=1e-9
    )
    np.testing.assert_allclose(np.degrees(np.abs(warps[:, :2, 2]).max(0)), 2, atol=0.06)
