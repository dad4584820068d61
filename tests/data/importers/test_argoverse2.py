"""Part of a real log is imported, and compared with its own tables."""

import json

import numpy as np
import pytest
from map_oracle import LAYERS, devkit_masks
from matplotlib.path import Path
from nuscenes.map_expansion.map_api import NuScenesMap
from PIL import Image
from pyarrow import feather
from scipy.spatial.transform import Rotation

from flashbev_det.core.errors import UserError
from flashbev_det.data.maps import Maps
from flashbev_det.data.sensors import scan_formats
from flashbev_ops import BEVGrid

FIRST = 315966265259836000


@pytest.fixture
def log(shared):
    return next(shared.glob("argoverse2/val/*"))


def pose(row):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat([row[key] for key in ("qx", "qy", "qz", "qw")]).as_matrix()
    matrix[:3, 3] = [row[key] for key in ("tx_m", "ty_m", "tz_m")]
    return matrix


def rows(path):
    return feather.read_table(path).to_pylist()


def test_boxes_tracks_and_point_counts(imported, log):
    index = imported(log.parents[1], "format=argoverse2")
    names = index.keyframes.token.tolist()
    theirs = [row for row in rows(log / "annotations.feather") if str(row["timestamp_ns"]) in names]
    poses = {row["timestamp_ns"]: pose(row) for row in rows(log / "city_SE3_egovehicle.feather")}
    ours = index.annotations
    centres = np.array([(poses[row["timestamp_ns"]] @ pose(row))[:3, 3] for row in theirs])
    distances = np.linalg.norm(centres[:, None] - ours.boxes.cuboids.centre, axis=2)
    order = (
        distances
        + np.not_equal.outer(
            [str(row["timestamp_ns"]) for row in theirs], index.keyframes.token[ours.boxes.sample]
        )
    ).argmin(1)
    assert len(ours) == len(theirs) == 162 and distances[np.arange(162), order].max() < 1e-3
    assert ours.lidar_points[order].tolist() == [row["num_interior_pts"] for row in theirs]
    assert index.categories[ours.category[order]].tolist() == [row["category"] for row in theirs]
    assert len(set(ours.instance)) == len({row["track_uuid"] for row in theirs})
    assert np.isfinite(ours.boxes.cuboids.velocity).all() and len(index.read_scan(0)) == 99_229


def test_a_ring_camera_has_the_pose_of_its_own_time(imported, log, tmp_path):
    copy = tmp_path / "log"
    (copy / "sensors/cameras/ring_front_center").mkdir(parents=True)
    for name in ("calibration", "city_SE3_egovehicle.feather", "sensors/lidar"):
        (copy / name).symlink_to(log / name)
    moment = next(
        row for row in rows(log / "city_SE3_egovehicle.feather") if row["timestamp_ns"] > FIRST + 15e6
    )
    Image.new("RGB", (1550, 2048)).save(
        copy / f"sensors/cameras/ring_front_center/{moment['timestamp_ns']}.jpg"
    )
    frames = imported(copy, "format=argoverse2").keyframes
    mount = rows(log / "calibration/egovehicle_SE3_sensor.feather")[0]
    np.testing.assert_allclose(frames.global_from_camera[0, 0], pose(moment) @ pose(mount), atol=1e-4)
    assert frames.lenses(0) == [None] and frames.image_file[1, 0] == b""


def test_without_pyarrow_the_command_to_install_it_is_given(monkeypatch):
    monkeypatch.setattr(scan_formats, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install 'flashbev-det\[argoverse2\]'"):
        scan_formats.all_fields(b"ARROW1", "Feather")


def test_the_format_is_told_and_a_lower_rate_keeps_the_scans_as_sweeps(imported, log, tmp_path):
    copy = tmp_path / "log"
    (copy / "sensors/lidar").mkdir(parents=True)
    for name in ("annotations.feather", "city_SE3_egovehicle.feather"):
        (copy / name).symlink_to(log / name)
    times = sorted({row["timestamp_ns"] for row in rows(log / "annotations.feather")})[:11]
    for time in times:
        (copy / f"sensors/lidar/{time}.feather").symlink_to(log / f"sensors/lidar/{FIRST}.feather")
    index = imported(copy, "rate=2")
    assert sorted(index.keyframes.token) == list(map(str, times[::5]))
    scans = index.scans[index.scans.history(index.keyframes.scan[index.keyframes.token.argsort()[1]], 5)]
    assert scans.timestamp.tolist() == [time // 1000 for time in times[5:0:-1]]


def test_the_vector_map_lies_under_the_traffic_and_equals_the_devkits_drawing(imported, log, tmp_path):
    index = imported(log.parents[1], "format=argoverse2")
    scene, ego = index.keyframes.scene[0], index.keyframes.global_from_ego[0]
    grid = BEVGrid((-50, 50, 200), (-50, 50, 200), (0, 1, 1))
    masks = Maps(index.root, index.version).draw(scene, np.linalg.inv(ego), grid, LAYERS)
    assert masks.any((1, 2)).tolist() == [True, True, False, False, False, True, True]

    (tmp_path / "maps/expansion").mkdir(parents=True)
    (tmp_path / "maps/expansion/boston-seaport.json").symlink_to(index.root / f"maps/expansion/{scene}.json")
    np.testing.assert_array_equal(masks, devkit_masks(NuScenesMap(str(tmp_path), "boston-seaport"), ego))

    areas = json.loads(next(log.glob("map/*.json")).read_text())["drivable_areas"].values()
    outlines = [Path([(point["x"], point["y"]) for point in area["area_boundary"]]) for area in areas]
    places = (np.indices((200, 200)).reshape(2, -1).T / 2 - 50) @ ego[:2, :2].T + ego[:2, 3]
    inside = np.any([outline.contains_points(places) for outline in outlines], 0).reshape(200, 200)
    assert (masks[0] & inside).sum() > 0.9 * (masks[0] | inside).sum()
    assert masks[0, 100, 100] and masks[0][masks[1]].mean() > 0.9

    again = imported(index.root, to="again")
    np.testing.assert_array_equal(
        Maps(again.root, again.version).draw(scene, np.linalg.inv(ego), grid, LAYERS), masks
    )
