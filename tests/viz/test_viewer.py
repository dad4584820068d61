"""`rerun=true`, whose file is read back with Rerun's own reader."""

import io
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from faults import file_size_limit
from helpers import TINY, read_json
from lens_oracle import CAMERA_FROM_EGO, LENSES, SIZE, colours, photograph
from nuscenes import NuScenes
from nuscenes.utils.data_classes import LidarPointCloud
from nuscenes.utils.geometry_utils import transform_matrix
from PIL import Image
from pyquaternion import Quaternion
from rerun.chunk import RrdReader

from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.lens import Lens, PinholeView
from flashbev_det.viz.scene import Moment, Objects, Raster, Scene, View
from flashbev_det.viz.viewer import viewer_file

EGO = "/world/ego"


def read_back(path):
    """Give the values by entity, by component and by the second on the timeline."""
    found = defaultdict(lambda: defaultdict(dict))
    for chunk in RrdReader(path).stream():
        if not chunk.is_static:
            assert chunk.timeline_names == ["time"]
            for row in chunk.to_record_batch().drop_columns("rerun.controls.RowId").to_pylist():
                seconds = round(row.pop("time").total_seconds(), 3)
                for name, value in row.items():
                    if value is not None:
                        found[chunk.entity_path][name][seconds] = value
    return found


def written(path, scenes):
    with viewer_file(path) as viewer:
        for scene in scenes:
            viewer.add(scene)
    return read_back(path)


def matrix(entity, component, seconds=0):
    return np.reshape(entity[component][seconds], (3, 3)).T  # Rerun stores columns.


def pose(entity, seconds=0):
    result = np.eye(4)
    result[:3, :3] = matrix(entity, "Transform3D:mat3x3", seconds)
    result[:3, 3] = entity["Transform3D:translation"][seconds][0]
    return result


def image_of(entity):
    return np.asarray(Image.open(io.BytesIO(bytes(entity["EncodedImage:blob"][0][0]))))


def layout_origins(path):
    reader = RrdReader(path)
    rows = [
        row
        for chunk in reader.stream(store=reader.blueprints()[-1])
        for row in chunk.to_record_batch().to_pylist()
    ]
    return {"/" + row[key][0] for row in rows for key in row if key.endswith(":space_origin") and row[key]}


def test_a_scene_is_where_the_devkit_has_it(cli, world):
    cli("show", f"data.root={world}", "data.scene=scene-0003", "rerun=true", "video=null", "output_dir=out")
    found = read_back("out/scene.rrd")
    devkit = NuScenes("v1.0-trainval", str(world), verbose=False)
    [scene] = [each for each in devkit.scene if each["name"] == "scene-0003"]
    first, last = (devkit.get("sample", scene[f"{end}_sample_token"]) for end in ("first", "last"))

    def placed(table, sample, channel):
        record = devkit.get(table, devkit.get("sample_data", sample["data"][channel])[f"{table}_token"])
        return transform_matrix(record["translation"], Quaternion(record["rotation"]))

    now = round((last["timestamp"] - first["timestamp"]) / 1e6, 3)
    assert len(found["/frame"]["TextDocument:text"]) == 3
    assert last["token"] in found["/frame"]["TextDocument:text"][now][0]
    global_from_ego = pose(found[EGO], now)
    global_from_ego[:3, 3] += placed("ego_pose", first, "LIDAR_TOP")[:3, 3]
    np.testing.assert_allclose(global_from_ego, placed("ego_pose", last, "LIDAR_TOP"), atol=1e-4)

    cloud = LidarPointCloud.from_file(devkit.get_sample_data_path(last["data"]["LIDAR_TOP"]))
    cloud.transform(placed("calibrated_sensor", last, "LIDAR_TOP"))
    np.testing.assert_allclose(
        found[f"{EGO}/lidar"]["Points3D:positions"][now], cloud.points[:3].T, atol=1e-3
    )
    want = placed("ego_pose", last, "CAM_BACK") @ placed("calibrated_sensor", last, "CAM_BACK")
    np.testing.assert_allclose(global_from_ego @ pose(found[f"{EGO}/cameras/CAM_BACK"], now), want, atol=1e-3)

    shown = found[f"{EGO}/labels"]
    columns = (shown[f"Boxes3D:{name}"][now] for name in ("centers", "half_sizes", "quaternions"))
    boxes = list(map(devkit.get_box, last["anns"]))
    for centre, half, (x, y, z, w) in zip(*columns, strict=True):
        [box] = [box for box in boxes if np.allclose(box.center, global_from_ego[:3] @ [*centre, 1], 0, 1e-3)]
        np.testing.assert_allclose(2 * np.array(half), box.wlh[[1, 0, 2]], atol=1e-4)
        axes = global_from_ego[:3, :3] @ Quaternion(w, x, y, z).rotation_matrix
        np.testing.assert_allclose(axes, box.rotation_matrix, atol=1e-4)
    assert found[f"{EGO}/radar"] and max(map(len, found["/world/tracks"]["LineStrips3D:strips"][now])) == 3

    cameras = {path for path in found if "/cameras/" in path}
    assert len(cameras) == 6 and layout_origins("out/scene.rrd") == {*cameras, EGO, "/frame"}
    assert str(world).encode() not in Path("out/scene.rrd").read_bytes()


def test_predictions_are_shown_without_pictures_and_replaced_with_the_run(cli, world, checkpoint):
    command = "predict", f"checkpoint={checkpoint}", f"data.root={world}", "pictures=false", "output_dir=out"
    cli(*command, "rerun=true", "draw_above=0", "data.scene=scene-0003")
    found = read_back("out/scene.rrd")
    boxes = read_json(Path("out/detections.json"))["frames"][0]["boxes"]
    shown = found[f"{EGO}/predictions"]
    np.testing.assert_allclose(shown["Boxes3D:centers"][0], [box["centre"] for box in boxes], atol=1e-4)
    assert shown["Boxes3D:labels"][0][0] == "{name} {track} ({score:.2f})".format(**boxes[0])
    assert {f"{EGO}/masks/predicted/vehicle", f"{EGO}/masks/labelled/vehicle", f"{EGO}/labels"} <= set(found)

    cli(*command)
    assert not Path("out/scene.rrd").exists()
    Path("out/scene.rrd").write_text("another program's")
    with pytest.raises(SystemExit, match=r"scene\.rrd.*would be replaced"):
        cli(*command, "rerun=true")
    assert Path("out/scene.rrd").read_text() == "another program's"


def test_training_samples_are_shown_too(cli, world):
    cli("show", *TINY[:2], f"data.root={world}", "samples=2", "rerun=true", "video=null", "output_dir=out")
    assert len(read_back("out/scene.rrd")[f"{EGO}/labels"]["Boxes3D:centers"]) == 2


@pytest.mark.parametrize(("name", "yaws"), [("pinhole5", ()), ("fisheye", (-40, 40))])
def test_a_lens_gives_images_that_fit_their_frusta(tmp_path, name, yaws):
    intrinsic, coefficients, model = LENSES[name]
    lens = Lens(tuple(coefficients), model == "fisheye", tuple(PinholeView(yaw, 0, 70) for yaw in yaws))
    projection = np.pad(intrinsic @ CAMERA_FROM_EGO, [(0, 0), (0, 1)])
    view = View("wide/left", photograph(SIZE, *LENSES[name]), projection, lens, intrinsic)
    found = written(tmp_path / "scene.rrd", [Scene("", (), views=[view])])
    cameras = [entity for path, entity in found.items() if "/cameras/" in path]
    assert len(cameras) == max(len(yaws), 1)
    for camera in cameras:
        x, y = np.meshgrid(*map(np.arange, SIZE))
        pixels = np.dstack([x + 0.5, y + 0.5, np.ones(x.shape)])
        ray_from_pixel = pose(camera)[:3, :3] @ np.linalg.inv(matrix(camera, "Pinhole:image_from_camera"))
        error = image_of(camera) - colours(pixels @ (CAMERA_FROM_EGO @ ray_from_pixel).T)
        assert np.abs(error[20:-20, 20:-20]).mean() < 1.5


def test_a_mask_lies_on_its_cells(tmp_path):
    values = np.zeros((4, 3))
    values[3, 0] = 1
    mask = Raster(values, np.array([[0, -2.0, 10], [0.5, 0, 20]]))
    found = written(tmp_path / "scene.rrd", [Scene("", (), predicted_masks={"road": mask})])
    sheet = found[f"{EGO}/masks/predicted/road"]
    [[row, column]] = np.argwhere(np.reshape(sheet["GridMap:data"][0], (3, 4, 4))[..., 3])
    np.testing.assert_allclose((pose(sheet) @ [column + 0.5, 3 - row - 0.5, 0, 1])[:2], [10, 21.5])


def test_a_long_log_on_a_map_keeps_its_precision_and_forgets_what_is_gone(tmp_path):
    car = Objects(Cuboids.from_flat(np.array([[5.0, 0, 1, 4, 2, 2, 0, 0, 0]])), np.zeros(1, int), [7])

    def scene(second):
        global_from_ego = np.eye(4)
        global_from_ego[:2, 3] = 500_000 + 0.01 * second, 5_000_000
        return Scene("", ("car",), predicted=car, moment=Moment("log", 1.7e9 + second, global_from_ego))

    scenes = [*map(scene, range(20)), replace(scene(30), predicted=None)]
    found = written(tmp_path / "scene.rrd", scenes)
    [trail] = found["/world/tracks"]["LineStrips3D:strips"][19]
    np.testing.assert_allclose(np.array(trail)[:, 0], 5 + 0.01 * np.arange(14, 20), atol=1e-5)
    assert all(30 in found[path]["Clear:is_recursive"] for path in ("/world/tracks", f"{EGO}/predictions"))


def test_a_full_disk_is_an_error_and_leaves_the_earlier_file(tmp_path):
    (path := tmp_path / "scene.rrd").write_text("earlier")
    scene = Scene("", (), points=np.random.default_rng(0).random((20_000, 3)))
    with file_size_limit(50_000), pytest.raises(UserError, match="cannot be written"):
        written(path, [scene] * 4)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("command", [("show", "data.root=absent"), ("predict", "checkpoint=absent")])
def test_without_the_extra_its_command_is_given_at_once(cli, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "rerun", None)
    with pytest.raises(SystemExit, match=r"pip install .*\[rerun\]"):
        cli(*command, "rerun=true")
