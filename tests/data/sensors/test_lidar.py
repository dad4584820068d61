import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import box_task, data_settings, needs, writable_copy
from nuscenes import NuScenes
from nuscenes.utils.data_classes import LidarPointCloud
from scipy.spatial import KDTree
from shapely import Polygon

from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.data.augment.paste import points_inside
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.epochs import balanced_samples
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_ops import BEVGrid

WIDE = BEVGrid(*[(-200, 200, 8)] * 3)
NEEDS = needs(WIDE, "lidar", ("lidar",), boxes=box_task(WIDE, lidar_labels=True))


def dataset(root, *overrides, split="train", augment=False):
    settings = data_settings("experiment=voxelnext", "data.num_workers=0", *overrides)
    split = select_split(open_dataset(root, None), split, sweeps=settings.sweeps)
    return FrameDataset(split, settings, NEEDS, augment=augment)


def cloud(data, sample):
    return data.readers["lidar"].read(data.split, sample)


def objects(cloud, labels):
    """The points, and in their frame the boxes and classes of the objects that hold any."""
    hit = labels[(labels.classes >= 0) & (labels.lidar_points != 0)].moved(
        np.linalg.inv(cloud.world_from_lidar)
    )
    return SimpleNamespace(points=cloud.points, boxes=hit.cuboids.flat(), classes=hit.classes)


def test_sweeps_merge_as_in_the_devkit(world):
    devkit, data = NuScenes("v1.0-trainval", str(world), verbose=False), dataset(world, "data.sweeps=6")
    sample = devkit.get("sample", data.split.keyframes.token[2])
    want, lags = LidarPointCloud.from_file_multisweep(devkit, sample, "LIDAR_TOP", "LIDAR_TOP", 6)
    got = cloud(data, 2).points
    assert len(np.unique(lags)) == 6  # Past the previous keyframe.
    np.testing.assert_allclose(got, np.vstack([want.points, lags]).T, atol=1e-4)
    assert torch.equal(data[2].frame.lidar, data[2].frame.lidar) and not np.array_equal(
        data[2].frame.lidar, got
    )


def test_a_short_history_repeats_its_oldest_scan(world):
    data = dataset(world, "data.sweeps=6")
    lags, counts = np.unique(cloud(data, 1).points[:, 4], return_counts=True)
    np.testing.assert_allclose(lags, [0, 1 / 6, 1 / 3, 1 / 2], atol=1e-5)
    assert (counts / counts[0]).round().tolist() == [1, 1, 1, 3]
    assert not cloud(data, 0).points[:, 4].any()


def test_real_boxes_lie_where_the_devkit_puts_them(shared):
    root = shared / "nuscenes/keyframes"
    devkit, data = NuScenes("v1.0-mini", str(root), verbose=False), dataset(root, split="mini_train")
    path, boxes, _ = devkit.get_sample_data(
        devkit.get("sample", data.split.keyframes.token[0])["data"]["LIDAR_TOP"]
    )
    hit = [box for box in boxes if devkit.get("sample_annotation", box.token)["num_lidar_pts"]]
    want = [
        [*box.center, *box.wlh[[1, 0, 2]]]
        for box in hit
        if "pushable" not in box.name and "debris" not in box.name
    ]
    np.testing.assert_allclose(data[0].targets["boxes"]["boxes"][:, :6], want, atol=1e-4)
    scan = LidarPointCloud.from_file(path)
    whole = scan.nbr_points()
    scan.remove_close(1.0)
    assert len(data[0].frame.lidar) == whole + 9 * scan.nbr_points() < 10 * whole


@pytest.mark.parametrize("seed", range(4))
def test_augmentation_keeps_points_and_motion_with_their_boxes(world, seed):
    torch.manual_seed(seed)
    settings = ["data.sweeps=1", "data.augmentation.paste=0"]
    plain, moved = (dataset(world, *settings, augment=augment)[1] for augment in (False, True))

    def facts(item):
        boxes = item.targets["boxes"]["boxes"].double().numpy()
        boxes[:, 3:6] *= 1.001
        ahead = boxes[:, 7] * np.cos(boxes[:, 6]) + boxes[:, 8] * np.sin(boxes[:, 6])
        return np.column_stack(
            [list(map(len, points_inside(boxes, item.frame.lidar.numpy()))), ahead / boxes[:, 3]]
        )

    assert (plain.targets["boxes"]["boxes"] - moved.targets["boxes"]["boxes"])[
        :, :3
    ].abs().max() > 1 and facts(plain).min(0)[0] >= 1
    np.testing.assert_allclose(facts(moved), facts(plain), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_pasting_tops_classes_up_with_whole_objects_on_free_ground(world, seed):
    data = dataset(world, "data.sweeps=2", augment=True)
    sample = cloud(data, seed * 3 + 1), data.split.labels(seed * 3 + 1)
    before, after = objects(*sample), objects(*data.bank.paste(*sample, 4, np.random.default_rng(seed)))
    old, had = len(before.boxes), np.bincount(before.classes, minlength=10)
    assert (
        len(after.boxes) > old + 3 and (np.bincount(after.classes, minlength=10) <= np.maximum(had, 4)).all()
    )

    outlines = [Polygon(corners[:4, :2]) for corners in Cuboids.from_flat(after.boxes).corners()]
    for place, outline in enumerate(outlines[old:], old):
        assert not any(outline.intersects(other) for other in outlines[:place])
    sources = [objects(cloud(data, sample), data.split.labels(sample)) for sample in range(len(data))]
    for box in after.boxes[old:]:
        [source] = [each for each in sources if (np.abs(each.boxes - box)[:, :7] < 1e-6).all(1).any()]
        got, want = (
            c.points[Cuboids.from_flat(box[None]).contain(c.points[:, :3])[0]] for c in (after, source)
        )
        assert len(got) >= 5
        np.testing.assert_array_equal(got, want)
    outside = ~Cuboids.from_flat(after.boxes[old:]).contain(before.points[:, :3]).any(0)
    assert not KDTree(after.points).query(before.points[outside])[0].any()


def test_damage_that_a_start_does_not_see_is_found_when_pasting(world, tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHBEV_CACHE", str(tmp_path))
    monkeypatch.setattr("flashbev_det.data.cache._BLOCK_BYTES", 4)
    monkeypatch.setattr("flashbev_det.data.cache._CHECKED_BYTES", 64)  # Every file now counts as huge.
    file = dataset(world, augment=True).bank.folder / "points.bin"
    whole = np.fromfile(file, np.uint8)
    spoilt = whole.copy()
    spoilt.reshape(-1, 4)[np.arange(len(whole) // 4) % (1 + len(whole) // 64) != 0] = 0
    spoilt.tofile(file)
    data = dataset(world, augment=True)
    with pytest.raises(UserError, match="is damaged: run the command again"):
        data.bank.paste(*data._cloud(0), 99, np.random.default_rng(0))
    dataset(world, augment=True)
    assert file.read_bytes() == whole.tobytes()


def test_the_object_bank_is_cut_once_for_each_setting(world):
    first, again, other = (dataset(world, f"data.sweeps={n}", augment=True).bank.folder for n in (2, 2, 1))
    assert first == again != other and world not in first.parents


def test_the_object_bank_follows_the_scans_and_is_pruned(world, tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHBEV_CACHE", str(tmp_path / "cache"))
    root = shutil.copytree(world, tmp_path / "world")
    before = dataset(root, augment=True).bank.folder
    for file in root.glob("*/LIDAR_TOP/*"):
        points = np.fromfile(file, np.float32).reshape(-1, 5)
        points[:, 3] = 77
        points.tofile(file)
    os.utime(before, (0, 0))
    assert (dataset(root, augment=True).bank.points[:, 3] == 77).all() and not before.exists()


def test_balancing_gives_each_class_an_equal_share(world):
    boxes = open_dataset(world, None).annotations.boxes[:110]
    labels = np.array([0] * 90 + [3] * 9 + [7] + [-1] * 10)
    boxes = replace(boxes, sample=np.arange(110), points=np.ones(110), label=labels)
    epoch = balanced_samples(boxes, 10, np.random.default_rng(0))
    assert np.bincount(boxes.label[epoch]).tolist() == [10, 0, 0, 10, 0, 0, 0, 10]


def test_a_damaged_or_missing_scan_is_named_and_an_empty_one_is_valid(world, tmp_path):
    root = writable_copy(world, tmp_path / "root")
    sweep = sorted(root.glob("sweeps/LIDAR_TOP/scene-0001__*"))[0]
    points = len(cloud(dataset(root), 1).points)
    sweep.write_bytes(b"")
    assert 0 < len(cloud(dataset(root), 1).points) < points
    sweep.write_bytes(bytes(48))
    with pytest.raises(UserError, match=f"{sweep.name} has 48 bytes"):
        dataset(root)[1]
    sweep.unlink()
    with pytest.raises(UserError, match=rf"{sweep.name} of sample .* data\.sweeps=1 does without"):
        dataset(root)
    assert len(dataset(root, "data.sweeps=1")) == 9
