"""Each pixel that a model gets shows the ray that its matrix says, whatever the lens."""

import re
from contextlib import nullcontext
from functools import partial

import cv2
import numpy as np
import pytest
from helpers import TINY, blocks, data_settings, edit_table, manual_camera, needs, read_json
from lens_oracle import AHEAD, CAMERA_FROM_EGO, INTRINSIC, LENSES, SIZE, colours, photograph, rays_of
from PIL import Image

from flashbev_det.core.errors import UserError
from flashbev_det.core.geometry.frames import quaternions
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import collate
from flashbev_det.data.readers import CameraImage, CameraReader
from flashbev_det.data.sensors import camera as resizing
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.inference import Camera, Predictor
from flashbev_det.inference.frame_file import read_frame
from flashbev_ops import BEVGrid

NO_TASKS = needs(BEVGrid((0, 1, 1), (0, 1, 1), (0, 1, 1)))


@pytest.fixture(scope="module")
def reader():
    return CameraReader(data_settings("data.image_size=[128,320]", "data.crop_top=0.5"))


def camera(intrinsic, coefficients, model, **more):
    image = photograph(SIZE, intrinsic, coefficients, model)
    return Camera("a", image, intrinsic, **AHEAD, distortion=coefficients, distortion_model=model, **more)


def prepared(reader, camera, seed=None, copies=1):
    """The images (N, H, W, 3) and their matrices (N, 3, 4)."""
    recorded = CameraImage(
        partial(nullcontext, camera.image), camera.intrinsic, camera.ego_from_camera, camera.lens
    )
    got = reader.prepare(
        [recorded] * copies, np.eye(4), None if seed is None else np.random.default_rng(seed)
    )
    return got.images.permute(0, 2, 3, 1).numpy(), got.image_from_grid.numpy()


def inner(image):
    """The pixels that are neither black nor blended with black."""
    return cv2.erode(image.any(-1).astype(np.uint8), np.ones((5, 5)), borderValue=0) > 0


def assert_shows_its_rays(image, matrix):
    """Returns the rays of the lit pixels, in the ego frame. A pixel's shift would change up to 5 levels."""
    rays = rays_of(image.shape[1::-1], np.eye(3)) @ np.linalg.inv(matrix[:, :3]).T
    error = np.abs(image - colours(rays @ CAMERA_FROM_EGO.T))[inner(image)]
    assert inner(image).mean() > 0.6 and error.max() < 2.5 and error.mean() < 0.5
    return rays[image.any(-1)]


@pytest.mark.parametrize("name", LENSES)
def test_with_and_without_augmentation(reader, name):
    real, ideal = camera(*LENSES[name]), camera(LENSES[name][0], [0] * 4, "pinhole")
    for seed in (None, 0, 1, 2):
        ([image], [matrix]), ([plain], [plain_matrix]) = [prepared(reader, c, seed) for c in (real, ideal)]
        assert_shows_its_rays(image, matrix)
        assert (matrix == plain_matrix).all() and image[inner(plain)].all() and plain[inner(image)].all()


def test_simplebevs_resize_gives_what_it_would_of_a_pinhole():
    reader = CameraReader(data_settings("experiment=simplebev", "data.image_size=[128,320]"))
    real, ideal = camera(*LENSES["pinhole8"]), camera(INTRINSIC, [0] * 4, "pinhole")
    for seed in (None, 0, 1):
        ([image], matrix), ([want], plain_matrix) = [prepared(reader, each, seed) for each in (real, ideal)]
        error = np.abs(image.astype(int) - want)[inner(want)]  # Each rounds by half a pixel of the source.
        assert (matrix == plain_matrix).all() and error.max() <= 4 and error.mean() < 0.7


def test_zero_coefficients_change_no_bit(reader):
    noise = np.random.default_rng(0).integers(256, size=(360, 640, 3), dtype=np.uint8)
    both = [Camera("a", noise, INTRINSIC, **AHEAD, distortion=each) for each in (None, np.zeros((1, 5)))]
    np.testing.assert_equal(*[prepared(reader, each, 0) for each in both])


def test_fine_detail_does_not_alias(reader):
    board = np.indices((720, 1280)).sum(0).astype(np.uint8) % 2 * 255
    lens = {"distortion": [-0.2, 0, 0, 0], "pinhole_views": [{"field": 60}]}
    [image], _ = prepared(reader, Camera("a", board, INTRINSIC * [[2], [2], [1]], **AHEAD, **lens))
    assert np.abs(image - 127.5).max() < 5


def test_beyond_a_fold_a_view_is_black(reader):
    white, lens = np.full((360, 640), 255, np.uint8), {"distortion": [-0.3, 0, 0, 0]}
    [image], [matrix] = prepared(
        reader, Camera("a", white, INTRINSIC, **AHEAD, **lens, pinhole_views=[{"field": 130}])
    )
    rays = rays_of((320, 128), np.eye(3))[64] @ np.linalg.inv(matrix[:, :3]).T
    angle = np.degrees(np.abs(np.arctan2(rays[:, 1], rays[:, 0])))
    assert (image[64, angle < 45] == 255).all() and not image[64, angle > 47].any()  # It folds at 46.5.


def test_augmented_samples_share_one_map(reader):
    resizing._map.cache_clear()
    prepared(reader, camera(*LENSES["fisheye"]), 0, copies=5)
    assert resizing._map.cache_info()[:2] == (4, 1)


def test_views_count_as_cameras(reader):
    with pytest.raises(UserError, match="counting each of their pinhole_views, not 72"):
        prepared(reader, camera(*LENSES["fisheye"], pinhole_views=[{}] * 8), copies=9)


@pytest.mark.parametrize("kept", [190, 118])
def test_the_manuals_fisheye_in_a_frame_file_and_in_an_imported_rig(reader, cli, tmp_path, capsys, kept):
    intrinsic = np.array([[386, 0, 639.5], [0, 386, 359.5], [0, 0, 1]])
    text = re.sub(" +(intrinsic|distortion):.*\n", "", manual_camera()) + blocks("cameras.md", "yaml")[1]
    text = text if kept == 190 else text.partition("    pinhole_views")[0]
    (tmp_path / "yard/front").mkdir(parents=True)
    Image.fromarray(photograph((1280, 720), intrinsic, [0] * 4, "fisheye")).save("yard/front/0.png")
    (tmp_path / "frame.yaml").write_text(text.replace("front.jpg", "yard/front/0.png"))
    [front], _ = read_frame(tmp_path / "frame.yaml")
    images, matrices = prepared(reader, front)
    rays = np.concatenate(list(map(assert_shows_its_rays, images, matrices)))
    level = rays[np.abs(rays[:, 2]) < 0.01]
    bearings = np.sort(np.degrees(np.arctan2(level[:, 1], level[:, 0])))
    assert np.ptp(bearings) == pytest.approx(kept, abs=1) and np.diff(bearings).max() < 1

    (tmp_path / "yard/rig.yaml").write_text(re.sub(".*image:.*\n", "", text))
    (tmp_path / "yard/boxes.csv").write_text("frame,class,x,y,z,length,width,height,yaw\n0,car,4,6,1,4,2,2,0")
    cli("import", "source=yard", "format=folder", "output_dir=root")
    cli("check", "data.root=root")
    assert f"front sees 190 degrees across; undistorted, {kept} remain" in capsys.readouterr().out
    index = open_dataset("root", None)
    got = build_dataset(index, reader.settings, NO_TASKS, index.keyframes.scene.tolist())[0].frame.cameras
    np.testing.assert_equal(got.images.permute(0, 2, 3, 1).numpy(), images)
    np.testing.assert_allclose(got.image_from_grid, matrices, atol=1e-4)


def test_the_manuals_view_keeps_a_whole_barrel_lens(tmp_path):
    Image.new("RGB", (1600, 900)).save(tmp_path / "front.jpg")
    (tmp_path / "frame.yaml").write_text(manual_camera())
    [front], _ = read_frame(tmp_path / "frame.yaml")
    lens = {"distortion": front.lens.coefficients, "pinhole_views": [{"field": 76}]}
    wide = Camera("a", front.image, front.intrinsic, **AHEAD, **lens)
    fields = [each.lens.fields(front.intrinsic, (1600, 900)) for each in (front, wide)]
    np.testing.assert_allclose(fields, [(72, 65), (72, 72)], atol=0.5)


def test_a_dataset_and_a_predictor_give_the_same_views(tables, checkpoint, cli):
    lens = {"distortion": [0.1, 0, 0, 0], "distortion_model": "fisheye"}
    lens["pinhole_views"] = [{"yaw": 15, "field": 40}, {"yaw": -15, "pitch": 3, "field": 40}]
    front = next(row["token"] for row in read_json(tables / "sensor.json") if row["channel"] == "CAM_FRONT")
    edit_table(
        tables, "calibrated_sensor", lambda rows: [r.update(lens) for r in rows if r["sensor_token"] == front]
    )
    index, predictor = open_dataset(tables.parent, None), Predictor(checkpoint, device="cpu")
    dropped = index.keyframes.image_file[index.keyframes.scene == "scene-0003"][1, 0].decode()
    edit_table(
        tables, "sample_data", lambda rows: [r.update(is_valid=r["filename"] != dropped) for r in rows]
    )
    dataset = build_dataset(open_dataset(tables.parent, None), predictor.settings, NO_TASKS, ["scene-0003"])
    want = collate([dataset[0], dataset[1]]).frame.cameras
    assert want.image_from_grid.any((2, 3)).tolist() == [[True] * 7, [False] * 2 + [True] * 5]

    frames = dataset.split.keyframes
    image = Image.open(tables.parent / frames.image_file[0, 0].decode())
    pose = np.linalg.inv(frames.global_from_ego[0]) @ frames.global_from_camera[0, 0]
    own = Camera("a", image, frames.intrinsics[0, 0], pose[:3, 3], quaternions(pose[:3, :3]), **lens)
    got = predictor.prepare([own], None)[0].cameras
    np.testing.assert_allclose(got.image_from_grid, want.image_from_grid[0, :2], atol=1e-4)
    assert (got.images.float() - want.images[0, :2]).abs().mean() < 2  # A dataset's JPEG is decoded smaller.
    assert predictor([own]).boxes

    cli(
        "train",
        *TINY,
        f"data.root={tables.parent}",
        "trainer.max_steps=1",
        "data.batch_size=2",
        "trainer.accelerator=cpu",
        "output_dir=run",
    )
    trained = Predictor(tables.parents[1] / "run/checkpoints/last.ckpt", device="cpu")
    assert all(weight.isfinite().all() for weight in trained.model.parameters())
    assert set(read_json(tables.parents[1] / "run/metrics.json")["label_aps"]) == set(trained.classes.names)
