import numpy as np
import pytest
from nuscenes import NuScenes
from nuscenes.utils.data_classes import LidarPointCloud
from nuscenes.utils.geometry_utils import points_in_box, view_points
from PIL import Image

from flashbev_det.core.errors import UserError
from flashbev_det.data.synthetic.world import generate_world
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.settings.verbs import Generate


@pytest.fixture(scope="module")
def devkit(world):
    return NuScenes("v1.0-trainval", str(world), verbose=False)


def test_scans_hold_the_points_that_the_annotations_count(devkit):
    for sample in devkit.sample[::4]:
        path, boxes, _ = devkit.get_sample_data(sample["data"]["LIDAR_TOP"])
        points = LidarPointCloud.from_file(path).points[:3]
        counts = [devkit.get("sample_annotation", box.token)["num_lidar_pts"] for box in boxes]
        assert sum(counts) > 100
        assert [points_in_box(box, points).sum() for box in boxes] == counts


def test_cones_are_drawn_where_the_devkit_projects_them(devkit):
    colours = []
    for record in (each for each in devkit.sample_data if each["sensor_modality"] == "camera"):
        path, boxes, intrinsics = devkit.get_sample_data(record["token"])
        for box in boxes:
            visible = devkit.get("sample_annotation", box.token)["visibility_token"] == "4"
            if visible and "trafficcone" in box.name and 4 < box.center[2] < 16:
                u, v, _ = view_points(box.center[:, None] + [[0], [0.25], [0]], intrinsics, True)[
                    :, 0
                ].round()
                if 0 <= u < record["width"] and 0 <= v < record["height"]:
                    colours.append(Image.open(path).getpixel((int(u), int(v))))
    assert len(colours) >= 3
    assert all(red > blue + 50 for red, _, blue in colours)


def test_the_world_is_varied(world, devkit):
    index = open_dataset(world, None)
    boxes = index.annotations.boxes
    assert index.synthetic
    assert set(boxes.label) == set(range(10))
    assert {record["visibility_token"] for record in devkit.sample_annotation} == set("1234")
    assert 3 < np.linalg.norm(boxes.cuboids.velocity, axis=1).max() < 15
    assert (
        len({devkit.get("sample_data", token)["timestamp"] for token in devkit.sample[0]["data"].values()})
        == 8  # The radars share one.
    )
    assert np.linalg.norm(np.diff(index.keyframes.global_from_ego[:2, :3, 3], axis=0)) > 1
    train, val = (
        select_split(index, name, images=True).annotations.boxes.cuboids for name in ("train", "val")
    )
    assert not np.isin(val.size, train.size).all(1).any()


def test_a_seed_fixes_every_byte_whatever_the_workers(tmp_path):
    def files(seed, workers):
        root = tmp_path / f"{seed}-{workers}"
        generate_world(root, Generate(seed, 1, 1, frames=1, image_width=64, workers=workers))
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*.*") if path.is_file()}

    assert files(1, workers=1) == files(1, workers=2) != files(2, workers=1)


def test_a_dataset_is_never_overwritten(world):
    with pytest.raises(UserError, match="exists already"):
        generate_world(world, Generate(1, 1, 1, 1, 64, 1))
