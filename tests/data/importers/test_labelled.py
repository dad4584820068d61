"""Where objects are labelled: the inference, the region's geometry, and what reads it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import read_json
from PIL import Image

from flashbev_det.core.batch import Prediction
from flashbev_det.core.geometry.boxes import Cuboids, WorldBoxes
from flashbev_det.core.geometry.frames import affine, transform, yaw_matrices
from flashbev_det.core.geometry.region import Region
from flashbev_det.data.tables.labelled import infer_region, parse_region, region_value
from flashbev_det.data.tables.origin import is_imported
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.parts.tasks.masks import MaskTask
from flashbev_ops import BEVGrid

HALF_VIEW = np.degrees(np.arctan(0.64))  # Of the camera in `source`, which is 1.7 m ahead.
SEEDS = range(5)


def state(source, value):
    with (source / "rig.yaml").open("a") as file:
        file.write(f"labelled: {value}\n")
    return source


def bearing(places, apex=0.0):
    return np.degrees(np.arctan2(places[:, 1], places[:, 0] - apex))


def street(rng, count, width=10):
    """Objects along a road, which thin out with the distance."""
    return np.column_stack([rng.laplace(0, 30, count), rng.uniform(-width, width, count)])


def square(rng, count):
    return rng.normal(0, 25, (count, 2))


@pytest.fixture
def infer(imported, source):
    """Infers from places (M, 2), of which each is in a sample of its own unless `samples` says otherwise."""
    first = imported(source).keyframes

    def run(places, samples=None, cameras=True):
        samples = np.arange(len(places)) if samples is None else samples
        frames = first[np.zeros(samples.max() + 1, int)].with_cameras([0] if cameras else [])
        tokens = np.arange(len(frames)).astype(str)
        frames = replace(frames, token=tokens, global_from_ego=np.tile(np.eye(4), (len(frames), 1, 1)))
        cuboids = Cuboids.from_flat(np.pad(places, [(0, 0), (0, 7)], constant_values=1))
        return infer_region(frames, WorldBoxes(samples, cuboids, *[np.zeros(len(places))] * 4))

    return run


def test_labels_all_around_are_never_cut_down(infer):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        for count in (1, 3, 10, 30, 100, 2000):
            one_sided = street(rng, count, width=6) + np.array([0, 5])
            for places in (street(rng, count), street(rng, count, width=4), one_sided, square(rng, count)):
                assert infer(places) == Region(), (seed, count)


def test_a_few_objects_in_many_frames_are_few(infer):
    """Three cars ahead are no evidence, however long they stay there."""
    drift = np.linspace(0, 1, 300)[:, None, None] * [[20, 0], [-5, 1], [8, -2]]
    places = (np.array([[10, 0], [30, 3], [45, -3]]) + drift).reshape(-1, 2)
    assert infer(places, np.repeat(np.arange(300), 3)) == Region()


@pytest.mark.parametrize(("start", "end"), [(-60, 60), (-90, 90), (10, 100), (120, -120), (-15, 15)])
def test_a_sector_is_found_despite_strays(infer, start, end):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        places = square(rng, 20_000)
        kept = places[(bearing(places) - start) % 360 < (end - start) % 360][:600]
        region = infer(np.concatenate([kept, square(rng, 6)]))
        assert region.kind == "sector" and region.range is None
        assert region.bearing == pytest.approx((start, end), abs=5)


@pytest.mark.parametrize("beyond", [0, 0.15])
def test_labels_that_thin_out_beyond_the_camera_give_its_view(infer, beyond):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        places = street(rng, 3000)
        is_kept = (np.abs(bearing(places, 1.7)) < HALF_VIEW) | (rng.random(len(places)) < beyond)
        places = places[is_kept & (places[:, 0] > 0)]
        assert infer(places) == Region(cameras=True)
        assert infer(places, cameras=False).kind == "sector"


@pytest.mark.parametrize("blocks", [slice(None), slice(0, None, 2), slice(4), slice(-4, None)])
def test_real_labels_give_their_cameras_view(infer, shared, blocks):
    """These were labelled completely within the camera's 29 degrees to either side, and partly beyond."""
    numbers, x, y = np.loadtxt(shared / "astyx/boxes.csv", delimiter=",", skiprows=1, usecols=(0, 2, 3)).T
    is_kept = np.isin(numbers // 26, np.unique(numbers // 26)[blocks])
    widened = y * np.tan(np.radians(HALF_VIEW)) / np.tan(np.radians(29))
    assert infer(np.column_stack([x + 1.7, widened])[is_kept], numbers[is_kept].astype(int)).kind == "cameras"


def test_a_road_that_is_labelled_beyond_the_camera_keeps_that(infer):
    """Most of these labels are in the view too, but only because the road is."""
    for seed in SEEDS:
        places = street(np.random.default_rng(seed), 3000, width=8)
        region = infer(places[places[:, 0] > 0])
        assert region.bearing == pytest.approx((-90, 90), abs=5)


def test_an_abrupt_range_is_found_despite_strays(infer):
    for seed in SEEDS:
        places = np.random.default_rng(seed).uniform(-60, 60, (3000, 2))
        is_kept = (np.hypot(*places.T) < 40) | (np.arange(len(places)) < 6)
        assert infer(places[is_kept]).range in (40, 41)


@pytest.mark.parametrize(
    ("value", "oracle"),
    [
        ("cameras", lambda p: np.abs(bearing(p, 1.7)) < HALF_VIEW),
        (
            "{bearing: [-20, 45], range: 30}",
            lambda p: (abs(bearing(p) - 12.5) < 32.5) & (np.hypot(*p.T) < 30),
        ),
        ("{bearing: [150, -100]}", lambda p: (bearing(p) > 150) | (bearing(p) < -100)),
        ("{bearing: [-135, 135]}", lambda p: np.abs(bearing(p)) < 135),
        ("{range: 25}", lambda p: np.hypot(*p.T) < 25),
    ],
)
def test_a_stated_region_follows_the_labels_everywhere(imported, source, value, oracle):
    index = imported(state(source, value))
    assert parse_region(region_value(index.labelled)) == index.labelled != Region()
    split = select_split(index, "train")
    rng = np.random.default_rng(0)
    points = rng.uniform(-50, 50, (2000, 3)) * (1, 1, 0.1)
    want = oracle(points[:, :2])
    samples = rng.integers(2, size=len(points))
    world = transform(split.keyframes.global_from_ego[samples], points)
    assert np.sum(split.ground_truth().is_labelled(samples, world) != want) <= 1  # A view has steps.

    warp = affine(1.1 * yaw_matrices(2.0) * (1, -1, 1), (3, -4, 0.5))
    labels = split.labels(0).moved(np.linalg.inv(split.keyframes.global_from_ego[0])).moved(warp)
    everywhere = replace(labels, coverage=None)
    for own in (labels, labels[:0], labels[np.array([False, True])], labels + everywhere):
        assert not own.is_all_labelled and np.sum(own.is_labelled(transform(warp, points)) != want) <= 1
    assert (everywhere + labels).is_labelled(points).all()


def test_a_view_is_that_of_the_lens(imported, source):
    terms = [-0.3, 0.1, 0, 0, 0]
    rig = source / "rig.yaml"
    rig.write_text(rig.read_text().replace("lidar:", f"    distortion: {terms}\nlidar:"))
    index = imported(source, "labelled=cameras")
    intrinsic = index.keyframes.intrinsics[0, 0]
    rays = cv2.undistortPoints(np.array([[[127.5, 36], [-0.5, 36]]]), intrinsic, np.array(terms))
    want = -np.degrees(np.arctan(rays[:, 0, 0]))
    np.testing.assert_allclose(index.coverage.bearing[0, 0], want, atol=0.1)
    assert want[1] > HALF_VIEW + 2


def test_kittis_dont_care_rows_and_its_scorers_files(imported, shared):
    index = imported(shared / "kitti", "format=kitti")
    label_file = shared / "kitti/training/label_2/000001.txt"
    assert index.labelled.kind == "cameras"
    assert Path("out/kitti/label_2/000001.txt").read_bytes() == label_file.read_bytes()
    frame = read_json(Path("out/kitti/frames.json"))["000001"]
    assert tuple(frame["image_size"]) == Image.open(next(shared.glob("kitti/training/image_2/*"))).size
    truck = transform(np.array(frame["rectified_from_ego"]), index.annotations.boxes.cuboids.centre[0])
    np.testing.assert_allclose(truck, [0.47, 1.49 - 2.85 / 2, 69.44], atol=1e-6)

    points = np.random.default_rng(0).uniform((40, -2, -1), (90, 14, 4), (5000, 3))
    pixels = np.pad(points, [(0, 0), (0, 1)], constant_values=1) @ np.transpose(frame["rectified_from_ego"])
    pixels = pixels @ np.transpose(frame["P2"])
    pixels = pixels[:, None, :2] / pixels[:, None, 2:]
    boxes = np.loadtxt(label_file, usecols=range(4, 8))[3:]
    want = ~((pixels > boxes[:, :2]) & (pixels < boxes[:, 2:])).all(2).any(1)
    split = select_split(index, "val")
    assert 0.5 < want.mean() < 0.95
    np.testing.assert_array_equal(split.labels(0).is_labelled(points), want)
    np.testing.assert_array_equal(split.ground_truth().is_labelled(np.zeros(5000, int), points), want)


def test_kittis_layout_without_images_or_with_labels_all_around(imported, shared, tmp_path):
    source = shutil.copytree(shared / "kitti/training", tmp_path / "kitti", copy_function=shutil.copyfile)
    for folder in (source, *source.iterdir()):
        folder.chmod(0o755)
    shutil.rmtree(source / "image_2")
    assert imported(source, "format=kitti").labelled.bearing == pytest.approx((-40, 40), abs=1)
    labels = source / "label_2/000001.txt"
    labels.write_text(labels.read_text().replace(" 69.44", " -69.44").replace(" 58.49", " -58.49"))
    assert imported(source, "format=kitti", to="around").labelled == Region()


def test_a_dataset_that_states_no_region_gets_the_inferred_one(imported, source, capsys):
    places = np.abs(square(np.random.default_rng(0), 300))
    rows = [f"8,car,{x},{y},1,4,2,2,0" for x, y in places]
    (source / "boxes.csv").write_text("\n".join(["frame,class,x,y,z,length,width,height,yaw", *rows]))
    region = imported(source).labelled
    assert region.bearing == pytest.approx((0, 90), abs=2) and str(region) in capsys.readouterr().out
    stated = Path("out/v1.0-trainval/labelled.json")
    assert parse_region(read_json(stated)["labelled"]) == region
    stated.unlink()
    assert open_dataset("out", None).labelled == region
    stated.write_text(json.dumps({"labelled": "all"}))
    assert select_split(open_dataset("out", None), "val").labels(0).is_all_labelled


def test_only_imported_boxes_count_without_points(imported, source, world, tmp_path):
    for scan in source.glob("roof/*"):
        np.save(scan, [[40.0, 40, 0, 9]])
    index = imported(source)
    assert index.imported and select_split(index, "val").ground_truth().imported and is_imported("out")
    assert index.annotations.boxes.points.all() and not index.annotations.lidar_points.any()
    official = open_dataset(world, None)
    assert not official.imported and not official.annotations.boxes.points.all()
    Path("out/v1.0-trainval/log.json").write_text("[1]")
    assert not any(map(is_imported, ["out", world, tmp_path / "none", source, source / "rig.yaml"]))


def test_masks_are_learned_and_scored_only_where_labelled(imported, source):
    split = select_split(imported(state(source, "{bearing: [-90, 90]}")), "train")
    labels = split.labels(0).moved(np.linalg.inv(split.keyframes.global_from_ego[0]))
    task = MaskTask(BEVGrid((-16, 16, 32), (-16, 16, 32), (-1, 3, 2)), 4, ["forklift"], 1.0)
    targets = {name: torch.from_numpy(each)[None] for name, each in task.targets(labels).items()}
    assert targets["valid"][0, 0, 16:].all() and not targets["valid"][0, 0, :16].any()
    logits = targets["masks"][:, 0] * 2.0 - 1
    logits[:, :16] = 1
    measured = task.measure(Prediction(masks={"forklift": logits}), targets)
    assert task.score({"cells": measured["cells"].numpy()}) == {"forklift_iou": 1, "forklift_iou_all": 1}


def test_the_picture_tints_what_is_not_labelled(imported, source):
    imported(source, to="all")
    imported(source, "labelled={bearing:[0,180]}", to="left")
    whole, left = (np.asarray(Image.open(f"{name}/import.png")) for name in ("all", "left"))
    changed = (whole != left).any(-1)[-600:-100]
    assert changed[:, 730:1070].mean() > 0.8 and not changed[:, :715].any()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("front", "labelled must be all, cameras, or"),
        ("{angle: 3}", "labelled must be all, cameras, or"),
        ("{bearing: 30}", "the bearing of labelled must be 2 finite numbers"),
        ("{bearing: [30, 30]}", "between two different angles"),
        ("{range: -5}", "the range of labelled must be positive"),
    ],
)
def test_a_bad_region_is_refused(imported, source, value, message):
    with pytest.raises(SystemExit, match=rf"rig\.yaml: .*{message}"):
        imported(state(source, value))
