"""`flashbev import format=kitti`, on a real frame whose boxes were worked out independently."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import read_json, writable_copy
from nuscenes import NuScenes
from nuscenes.utils.geometry_utils import view_points
from PIL import Image
from scipy.spatial.transform import Rotation

from flashbev_det.data.tables.labels import covers

# In the scan's frame: the centre, the length, width and height, and the yaw.
BOXES = [
    [69.71, -0.46, 0.58, 12.34, 2.63, 2.85, -0.011],
    [58.77, 16.55, -0.84, 3.69, 1.87, 1.67, -3.141],
    [46.12, -4.58, -0.03, 2.02, 0.60, 1.86, -0.021],
]


@pytest.fixture
def kitti(shared, tmp_path):
    return writable_copy(shared / "kitti", tmp_path / "kitti")


def assert_projects_as_kitti_does(training):
    """Each box's centre lands where P2 puts it, and its corners span the label's own 2D box."""
    projection = np.array((training / "calib/000001.txt").read_text().splitlines()[2].split()[1:], float)
    labels = np.loadtxt(training / "label_2/000001.txt", usecols=range(4, 14))[:3]
    devkit = NuScenes("v1.0-trainval", "out", verbose=False)
    _, boxes, intrinsic = devkit.get_sample_data(devkit.sample[0]["data"]["CAM_FRONT"])
    for box, (*outline, height, _, _, x, y, z) in zip(boxes, labels, strict=True):
        want = projection.reshape(3, 4) @ [x, y - height / 2, z, 1]
        np.testing.assert_allclose(
            view_points(box.center[:, None], intrinsic, True)[:, 0], want / want[2], atol=1e-3
        )
        corners = view_points(box.corners(), intrinsic, True)[:2]
        np.testing.assert_allclose([*corners.min(1), *corners.max(1)], outline, atol=2)


def test_the_real_frame(cli, imported, shared):
    index = imported(shared / "kitti", "format=kitti")
    annotations, lidar_from_global = index.annotations, np.linalg.inv(index.scans.global_from_lidar[0])
    assert index.categories[annotations.category].tolist() == ["Truck", "Car", "Cyclist"]
    flat = annotations.boxes.cuboids.moved(lidar_from_global).flat()
    np.testing.assert_allclose(flat[:, :6], np.array(BOXES)[:, :6], atol=0.005)
    np.testing.assert_allclose(flat[:, 6], np.array(BOXES)[:, 6], atol=0.0005)
    assert annotations.lidar_points.tolist() == [70, 9, 18] and np.isnan(flat[:, 7:]).all()
    assert lidar_from_global[2, 3] == pytest.approx(-1.73)
    assert covers("car", "Car") and covers("vehicle", "Truck")
    assert_projects_as_kitti_does(shared / "kitti/training")
    cli("check", "data.root=out")


def test_one_sensor_is_enough(imported, kitti):
    (kitti / "training/image_2").rename(kitti / "images")
    index = imported(kitti / "training", "format=kitti", "lidar_height=0", to="lidar")
    np.testing.assert_allclose(index.annotations.boxes.cuboids.centre, np.array(BOXES)[:, :3], atol=0.005)
    assert index.cameras == ()

    (kitti / "images").rename(kitti / "training/image_2")
    shutil.rmtree(kitti / "training/velodyne")
    calibration = kitti / "training/calib/000001.txt"
    calibration.write_text(calibration.read_text().partition("R0_rect")[0])
    assert not len(imported(kitti, "format=kitti").scans)
    assert_projects_as_kitti_does(kitti / "training")


def test_splits_are_kittis_own_or_the_last_frames(imported, kitti):
    shutil.copytree(kitti / "training", kitti / "testing", ignore=shutil.ignore_patterns("label_2"))
    for file in list(kitti.glob("training/*/*")):
        for name in ("000002", "000003"):
            file.with_stem(name).symlink_to(file)
    imported(kitti, "format=kitti")
    want = {"train": ["000001"], "val": ["000003"], "test": ["testing-000001"]}
    assert read_json(Path("out/v1.0-trainval/splits.json")) == want
    (kitti / "ImageSets").mkdir()
    for name, text in (("train", "000003\r\n"), ("val", "000001")):
        (kitti / f"ImageSets/{name}.txt").write_text(text)
    assert len(imported(kitti, "format=kitti", to="own").keyframes) == 3
    assert read_json(Path("own/v1.0-trainval/splits.json")) == want | {"train": ["000003"], "val": ["000001"]}
    (kitti / "ImageSets/train.txt").unlink()
    imported(kitti / "training", "format=kitti", to="beside")
    assert read_json(Path("beside/v1.0-trainval/splits.json")) == {
        "train": ["000002", "000003"],
        "val": ["000001"],
    }


def repeat_frame(kitti, count):
    """Give the frame 000001 copies up to the number `count`."""
    for file in list(kitti.glob("training/*/*")):
        for number in range(2, count + 1):
            shutil.copy(file, file.with_stem(f"{number:06d}"))


def test_shuffled_drives_are_not_split_by_name_unless_that_is_asked_for(imported, kitti):
    repeat_frame(kitti, 3)
    other_day = kitti / "training/calib/000002.txt"
    other_day.write_text(other_day.read_text().replace("P2: 7.2", "P2: 7.1"))
    with pytest.raises(SystemExit, match=r"ImageSets/val\.txt.* val_share="):
        imported(kitti, "format=kitti")
    imported(kitti, "format=kitti", "val_share=0.3")
    assert read_json(Path("out/v1.0-trainval/splits.json"))["val"] == ["000003"]


@pytest.mark.parametrize(
    ("listed", "want"),
    [
        ("3", {"train": ["000001"], "val": ["000002"], "test": ["000003"]}),
        ("1\n2\n3\n4", {"train": ["000001", "000003"], "val": ["000002"]}),  # These are of `testing`.
    ],
)
def test_listed_test_frames_are_not_trained_on(imported, kitti, listed, want):
    repeat_frame(kitti, 3)
    (kitti / "ImageSets").mkdir()
    (kitti / "ImageSets/val.txt").write_text("000002")
    (kitti / "ImageSets/test.txt").write_text(listed)
    imported(kitti, "format=kitti")
    assert read_json(Path("out/v1.0-trainval/splits.json")) == want


def test_folders_are_found_in_any_case(imported, kitti):
    for folder in [*kitti.glob("training/*"), kitti / "training"]:
        folder.rename(folder.with_name(folder.name.capitalize()))
    index = imported(kitti, "format=kitti")
    assert index.cameras == ("CAM_FRONT",) and index.annotations.lidar_points.tolist() == [70, 9, 18]


def test_the_tracking_sets_keys_and_rows_without_a_3d_box(imported, kitti):
    want = imported(kitti, "format=kitti")
    calibration, labels = (kitti / f"training/{name}/000001.txt" for name in ("calib", "label_2"))
    text = calibration.read_text().replace("R0_rect:", "R_rect").replace("Tr_velo_to_cam:", "Tr_velo_cam")
    calibration.write_text(text)
    rests = ["", "0 0 0 0 0 0 0", "-1 -1 -1 -1000 -1000 -1000 -10"]
    labels.write_text(labels.read_text() + "".join(f"cone 0 0 0 200 40 210 60 {rest}\n" for rest in rests))
    got = imported(kitti, "format=kitti", to="other")
    np.testing.assert_array_equal(*(each.annotations.boxes.cuboids.corners() for each in (got, want)))
    assert len(read_json(Path("other/v1.0-trainval/labelled.json"))["unlabelled"]) == 4 + len(rests)


@pytest.mark.parametrize(
    ("height", "camera_pitch", "lidar_pitch", "has_plane"),
    [(1.73, 7, 0, False), (2, 0, 20, False), (7, 12, 12, False), (16, 0, None, False), (7, 12, None, True)],
)
def test_boxes_stand_upright_on_the_ground_under_any_mount(
    imported, tmp_path, height, camera_pitch, lidar_pitch, has_plane
):
    def write(folder, rows):
        (tmp_path / folder).mkdir(parents=True)
        lines = [" ".join(map(str, row)) for row in rows]
        (tmp_path / folder / "0.txt").write_text("\n".join(lines))

    def pitched(degrees):
        return Rotation.from_euler("y", degrees, degrees=True).as_matrix()

    cars = np.array([[14, -2, 0.4], [22, 5, 1.3], [29, -6, -2.2], [40, 1, 0], [47, 7, 3]])
    cars = cars[:1] if has_plane else cars
    camera_from_ego = (pitched(camera_pitch) @ [[0, 0, 1], [-1, 0, 0], [0, -1, 0]]).T
    rows = [[*camera_from_ego @ [x, y, -height], -yaw - np.pi / 2] for x, y, yaw in cars]
    write("own/label_2", [["Car 0 0 0 1 1 9 9 1.5 1.8 4", *row] for row in rows])
    lines = [["P2: 100 0 64 0 0 100 36 0 0 0 1 0"]]
    if lidar_pitch is not None:
        camera_from_lidar = np.pad(camera_from_ego @ pitched(lidar_pitch), [(0, 0), (0, 1)])
        lines += [["R0_rect:", *np.eye(3).flat], ["Tr_velo_to_cam:", *camera_from_lidar.flat]]
    write("own/calib", lines)
    if has_plane:
        write("own/denorm", [[*camera_from_ego[:, 2], height]])
    (tmp_path / "own/image_2").mkdir()
    Image.new("RGB", (128, 72)).save(tmp_path / "own/image_2/0.png")

    index = imported(tmp_path / "own", "format=kitti")
    boxes = index.annotations.boxes.cuboids
    want = [[x, y, 0.75, 4, 1.8, 1.5, yaw] for x, y, yaw in cars]
    np.testing.assert_allclose(boxes.flat()[:, :7], want, atol=0.03)
    np.testing.assert_allclose(boxes.axes[:, :, 2], [[0, 0, 1]] * len(cars), atol=0.002)
    assert index.keyframes.ego_from_camera[0, 0, 2, 3] == pytest.approx(height, abs=0.03)


@pytest.mark.parametrize(
    ("folder", "old", "new", "message"),
    [
        ("label_2", "Car ", "Old Car 0 ", "line 2: a label is a class without spaces and 14 numbers"),
        ("label_2", "12.34", "12,34", "line 1: could not convert .*12,34"),
        ("label_2", "12.34", "-1", "line 1: height, width and length must be positive"),
        ("calib", "P2:", "P9:", "has no line P2"),
        ("calib", "R0_rect: ", "R0_rect: 1 ", "line 5: R0_rect has 10 numbers, not 9"),
        ("calib", "R0_rect: 9", "R0_rect: 1", "line 5: .* of R0_rect are no rotation"),
        ("calib", "P2: 7", "P2: -7", "line 3: intrinsic must have"),
    ],
)
def test_a_fault_is_named(imported, kitti, folder, old, new, message):
    file = kitti / "training" / folder / "000001.txt"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(SystemExit, match=rf"{folder}/000001\.txt,? {message}"):
        imported(kitti, "format=kitti")
    assert not Path("out").exists()


def test_the_format_is_suggested(imported, shared):
    with pytest.raises(SystemExit, match="format=kitti"):
        imported(shared / "kitti")
