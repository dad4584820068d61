import json

import cv2
import numpy as np
import pytest
import torch
from helpers import read_json
from nuscenes import NuScenes
from PIL import Image
from pyquaternion import Quaternion

from flashbev_det.data.building import build_dataset
from flashbev_det.data.tables.index import CAMERAS
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.inference import Camera, Predictor, UserError

FRONT = {
    "intrinsic": [[100, 0, 64], [0, 100, 36], [0, 0, 1]],
    "translation": [1.7, 0, 1.5],
    "rotation": [0.5, -0.5, 0.5, -0.5],
}
YAML = """\
cameras:
  - name: front
    image: front.png
    intrinsic: [[100, 0, 64], [0, 100, 36], [0, 0, 1]]
    translation: [1.7, 0, 1.5]
    rotation: [0.5, -0.5, 0.5, -0.5]
"""
GREY = np.random.default_rng(0).integers(256, size=(72, 128), dtype=np.uint8)


@pytest.fixture(scope="module")
def devkit(world):
    return NuScenes("v1.0-trainval", str(world), verbose=False)


@pytest.fixture(scope="module")
def predictor(checkpoint):
    return Predictor(checkpoint, device="cpu")


@pytest.fixture
def rig(tmp_path):
    (tmp_path / "my rig").mkdir()
    Image.fromarray(GREY).convert("RGB").save(tmp_path / "my rig/front.png")
    return tmp_path / "my rig"


def boxes_of(cli, checkpoint, file):
    cli(
        "predict",
        f"checkpoint={checkpoint}",
        f"frame={file}",
        "pictures=false",
        "device=cpu",
        "output_dir=out",
    )
    return read_json(file.parents[1] / "out/detections.json")["frames"][0]["boxes"]


@pytest.mark.parametrize("pipeline", ["camera", "lidar"])
def test_a_scenes_boxes_are_evals_in_the_ego_frame(cli, checkpoints, devkit, tmp_path, pipeline):
    cli(
        "eval",
        f"checkpoint={checkpoints[pipeline]}",
        "trainer.accelerator=cpu",
        "data.batch_size=1",
        "output_dir=scores",
    )
    cli(
        "predict",
        f"checkpoint={checkpoints[pipeline]}",
        "data.scene=scene-0012",
        "device=cpu",
        "output_dir=out",
    )
    frames, submitted = (
        read_json(tmp_path / "out/detections.json")["frames"],
        read_json(tmp_path / "scores/results_nusc.json"),
    )
    assert len(frames) == Image.open(tmp_path / "out/scene.gif").n_frames == 3
    for frame in frames:
        scan = devkit.get("sample_data", devkit.get("sample", frame["name"])["data"]["LIDAR_TOP"])
        pose = devkit.get("ego_pose", scan["ego_pose_token"])
        want = sorted(submitted["results"][frame["name"]], key=lambda box: -box["detection_score"])
        assert [box["name"] for box in frame["boxes"]] == [box["detection_name"] for box in want] != []
        got = [
            Quaternion(pose["rotation"]).rotate(box["centre"]) + np.array(pose["translation"])
            for box in frame["boxes"]
        ]
        np.testing.assert_allclose(got, [box["translation"] for box in want], atol=1e-4)
    assert (tmp_path / "scores/pr_curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_mask_model_gives_its_mask_and_a_video(cli, checkpoints, tmp_path):
    cli(
        "predict",
        f"checkpoint={checkpoints['simplebev']}",
        "data.scene=scene-0003",
        "video=mp4",
        "output_dir=out",
    )
    frame = read_json(tmp_path / "out/detections.json")["frames"][0]
    mask = frame["masks"]["vehicle"]
    assert frame["boxes"] == [] and "vehicle" not in frame
    assert Image.open(tmp_path / "out" / mask["file"]).size == (32, 24)
    np.testing.assert_allclose(np.diag(mask["ego_from_grid"]), [1, -1, -1, 1], atol=0.01)
    assert cv2.VideoCapture(str(tmp_path / "out/scene.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 3


@pytest.mark.parametrize("pipeline", ["camera", "simplebev"])
def test_cameras_in_memory_are_prepared_as_the_dataset_does(checkpoints, devkit, shared, pipeline):
    root, predictor = shared / "nuscenes/keyframes", Predictor(checkpoints[pipeline], device="cpu")
    dataset = build_dataset(open_dataset(root, None), predictor.settings, predictor.model.needs(), None)
    devkit, frames = NuScenes("v1.0-mini", str(root), verbose=False), dataset.split.keyframes
    cameras = []
    for place, name in enumerate(CAMERAS):
        shot = devkit.get("sample_data", devkit.get("sample", frames.token[0])["data"][name])
        mount = devkit.get("calibrated_sensor", shot["calibrated_sensor_token"])
        pose = mount["translation"], mount["rotation"]
        if pipeline == "camera":  # With the car's motion since the image was taken.
            matrix = np.linalg.inv(frames.global_from_ego[0]) @ frames.global_from_camera[0, place]
            pose = matrix[:3, 3], Quaternion(matrix=matrix[:3, :3]).elements
        cameras.append(
            Camera(name, np.asarray(Image.open(root / shot["filename"])), mount["camera_intrinsic"], *pose)
        )
    (frame, ego_from_grid), want = predictor.prepare(cameras, None), dataset[0].frame.cameras
    torch.testing.assert_close(frame.cameras.image_from_grid, want.image_from_grid, atol=1e-3, rtol=1e-5)
    np.testing.assert_allclose(ego_from_grid, dataset.ego_from_grid(0), atol=1e-9)
    # The dataset decodes a JPEG at a reduced size.
    assert (frame.cameras.images.float() - want.images).abs().mean() <= (1 if pipeline == "camera" else 0)


def test_any_number_of_cameras_of_any_size(predictor):
    tall = Camera(
        "tall",
        np.zeros((300, 100, 4), np.uint8),
        [[90, 0, 50], [0, 90, 150], [0, 0, 1]],
        [0, 0, 2],
        [0.71, -0.71, 0, 0],
    )
    for cameras in ([tall], [Camera("front", GREY, **FRONT), tall] * 5):
        result = predictor(cameras)
        scores = [box.score for box in result.boxes]
        assert result.vehicle.shape == result.grid.shape[:2] and scores == sorted(scores, reverse=True) != []
    with pytest.raises(UserError, match="1 to 64 cameras, not 65"):
        predictor([tall] * 65)
    with pytest.raises(UserError, match="camera front: the image must have 8 or 16 bits"):
        Camera("front", Image.fromarray(GREY).convert("I"), **FRONT)
    with pytest.raises(UserError, match="this is a camera model"):
        predictor(points=np.zeros((1, 4)))


def test_a_point_cloud(cli, checkpoints, world, rig):
    predictor, scan = Predictor(checkpoints["lidar"], device="cpu"), min(world.glob("samples/LIDAR_TOP/*"))
    points = np.fromfile(scan, np.float32).reshape(-1, 5)
    result = predictor(points=points[:, :4].astype(float))
    assert result.boxes and result.vehicle is None and predictor(points=points[:0]).boxes == []
    with pytest.raises(UserError, match="A scan's is its ring"):
        predictor(points=points)
    (rig / "scan.yaml").write_text(f"points: {scan}")
    assert [box["score"] for box in boxes_of(cli, checkpoints["lidar"], rig / "scan.yaml")] == [
        box.score for box in result.boxes
    ]


@pytest.mark.gpu
def test_the_tuned_predictor_takes_clouds_of_any_size(checkpoints):
    plain, tuned = (Predictor(checkpoints["lidar"], tuned=tuned) for tuned in (False, True))
    for count in (30, 3000, 0, 2500):
        points = np.random.default_rng(count).uniform(-1, 1, (count, 4)) * (40, 30, 2, 0)
        best = [[box.score for box in each(points=points).boxes[:5]] for each in (plain, tuned)]
        assert best[1] == pytest.approx(best[0], abs=0.01) and bool(best[0]) == bool(count)


@pytest.mark.gpu
def test_the_tuned_predictor_follows_the_plain_one(checkpoint):
    plain, tuned = (
        Predictor(checkpoint, tuned=tuned)([Camera("front", GREY, **FRONT)]) for tuned in (False, True)
    )
    assert tuned.boxes and np.abs(tuned.vehicle - plain.vehicle).max() < 0.02


def turned(file):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(file, exif=exif)


@pytest.mark.parametrize(
    ("name", "text", "encoding", "save"),
    [
        (
            "rig.yaml",
            YAML.replace("100", "1e2").replace("0.5,", ".5,").replace("\n", "\r\n"),
            "utf-8-sig",
            None,
        ),
        (
            "rig.yml",
            YAML.replace("name: front", "name: no").replace("front.png", r"..\my rig\front.png"),
            "utf-16",
            None,
        ),
        ("rig.yaml", f"mount: &m {FRONT}\ncameras: [{{<<: *m, image: front.png}}]", "utf-8", None),
        (
            "rig.JSON",
            json.dumps({"cameras": [{"name": "é", "image": "front.png", **FRONT}]}, indent="\t"),
            "utf-8-sig",
            None,
        ),
        ("rig.yaml", YAML, "utf-8", Image.fromarray(GREY).save),
        ("rig.yaml", YAML, "utf-8", Image.fromarray(GREY).convert("LA").save),
        ("rig.yaml", YAML, "utf-8", Image.fromarray(GREY).convert("RGBA").save),
        ("rig.yaml", YAML, "utf-8", Image.fromarray(GREY).convert("P").save),
        ("rig.yaml", YAML, "utf-8", Image.fromarray(GREY.astype(np.uint16) * 257).save),
        ("rig.yaml", YAML, "utf-8", turned),
    ],
    ids=["numbers", "windows", "merge", "json", "grey", "grey_alpha", "alpha", "palette", "16_bits", "exif"],
)
def test_files_as_people_save_them(cli, checkpoint, predictor, rig, name, text, encoding, save):
    (rig / name).write_bytes(text.encode(encoding))
    if save:
        save(rig / "front.png")
    want = predictor([Camera("front", GREY, **FRONT)]).boxes
    assert [(box["score"], *box["centre"]) for box in boxes_of(cli, checkpoint, rig / name)] == [
        (box.score, *box.centre) for box in want
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[0.5, -0.5, 0.5, -0.5]", "[0, 0, 0, 0]", "camera front: rotation must be a unit quaternion"),
        ("[0.5, -0.5, 0.5, -0.5]", "[90, 0, 0]", "camera front: rotation must be 4 finite numbers"),
        ("[1.7, 0, 1.5]", "[1,7, 0, 1,5]", "camera front: translation must be 3 finite numbers"),
        ("[1.7, 0, 1.5]", "[1700, 0, .nan]", "camera front: translation must be 3 finite"),
        ("[1.7, 0, 1.5]", "[1700, 0, 1500]", "camera front: translation must be in metres"),
        (
            "0, 64]",
            "0, 816]",
            r"camera front: the intrinsic .* 128 x 72.* \(816, 36\)",
        ),
        (
            "[[100, 0, 64], [0, 100, 36]",
            "[[0.8, 0, 0.5], [0, 1.4, 0.5]",
            "camera front: .* must be in pixels",
        ),
        (
            "64], [0, 100, 36], [0, 0, 1]",
            "0], [0, 100, 0], [64, 36, 1]",
            "camera front: intrinsic must have the rows",
        ),
        ("    translation", "    position", "camera front: it has no translation"),
        ("front.png", "back.png", r"camera front: .*back\.png is not a file"),
        ("front.png", "rig.yaml", "camera front: rig.yaml is neither a JPEG nor a PNG"),
        ("front.png", "cut.jpg", "camera front: its image cut.jpg is damaged"),
        (
            "front.png",
            "wide.png",
            "camera front: .*9000 x 1000.*8192",
        ),
        ("    image:", "    name: back\n    image:", "the key name stands twice"),
        ("cameras:\n", "cameras:\n" + "  - {}\n" * 64, "1 to 64 cameras, not 65"),
        ("cameras:", "points: a.bin\ncameras:", "a.bin is not a file"),
        ("cameras:", "camera:", "it must list `cameras:`"),
        ("front.png", "!!python/name:os.getcwd", "cannot be parsed"),
        ("[0, 0, 1]]", "[0, 0, 1]", "(?s)cannot be parsed.*line 5"),
    ],
)
def test_a_bad_frame_file_is_explained(cli, rig, old, new, message):
    Image.new("1", (9000, 1000)).save(rig / "wide.png")
    Image.fromarray(GREY).save(rig / "cut.jpg")
    (rig / "cut.jpg").write_bytes((rig / "cut.jpg").read_bytes()[:900])
    (rig / "rig.yaml").write_text(YAML.replace(old, new))
    with pytest.raises(SystemExit, match=message):
        cli("predict", "checkpoint=unread", f"frame={rig}/rig.yaml")


def test_pictures_of_a_rig_and_of_labels_alone(cli, checkpoint, rig, world, devkit, tmp_path):
    (rig / "rig.yaml").write_text(YAML)
    cli("predict", f"checkpoint={checkpoint}", f"frame={rig}/rig.yaml", "draw_above=0", "output_dir=out")
    cli("show", f"data.root={world}", f"data.sample={devkit.sample[4]['token']}", "output_dir=labels")
    assert [Image.open(tmp_path / name / "000.png").width for name in ("out", "labels")] == [1440, 1440]
    with pytest.raises(SystemExit, match="has no sample 1e5"):
        cli("show", f"data.root={world}", "data.sample=1e5")
