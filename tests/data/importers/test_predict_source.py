"""`flashbev predict source=`."""

import shutil
import weakref
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import read_json
from nuscenes import NuScenes
from PIL import Image, ImageSequence

from flashbev_det.inference import Camera, Predictor
from flashbev_det.viz import video as videos

FRONT = [[100, 0, 64], [0, 100, 36], [0, 0, 1]], [1.7, 0, 1.5], [0.5, -0.5, 0.5, -0.5]


@pytest.fixture
def predict(cli):
    def run(checkpoint, *overrides):
        cli("predict", f"checkpoint={checkpoint}", "device=cpu", "output_dir=found", *overrides)
        return read_json(Path("found/detections.json"))["frames"]

    return run


def summary(boxes):
    boxes = [box if isinstance(box, dict) else vars(box) for box in boxes]
    return [[box["score"], *box["centre"]] for box in boxes]


@pytest.mark.parametrize("model", ["camera", "lidar"])
def test_a_folder_gives_the_boxes_of_its_imported_dataset(predict, imported, source, checkpoints, model):
    imported(source)
    scenes = [["data.root=out", f"data.scene={name}", "pictures=false"] for name in ("yard 9", "yard 10")]
    want = [frame for scene in scenes for frame in predict(checkpoints[model], *scene)]
    (source / "boxes.csv").write_text("not read")
    before = sorted(source.rglob("*"))
    got = predict(checkpoints[model], f"source={source}", "draw_above=1")
    assert [(frame["name"], frame["scene"], frame["picture"]) for frame in got] == [
        ("0008", "yard 9", "000.png"),
        ("0009", "yard 9", "001.png"),
        ("0010", "yard 10", "002.png"),
    ]
    assert [frame["boxes"] for frame in got] == [frame["boxes"] for frame in want]
    assert all(frame["boxes"] for frame in got) and sorted(source.rglob("*")) == before
    assert Image.open("found/scene.gif").n_frames == 3


def test_boxes_are_a_streams_and_the_video_has_the_recordings_rate(predict, source, checkpoint):
    (source / "frames.csv").write_text("frame,scene,timestamp\n8,a,0\n9,a,0.1\n10,b,0.2")
    untracked = predict(checkpoint, f"source={source}", "pictures=false")
    assert {box["track"] for frame in untracked for box in frame["boxes"]} == {None}  # It may have moved.
    with (source / "rig.yaml").open("a") as rig:
        rig.write("stationary: true\n")
    for name in ("0009", "0010"):
        shutil.copy(source / "bow/0008.png", source / f"bow/{name}.png")
    got = predict(checkpoint, f"source={source}", "video=mp4", "draw_above=1")
    stream, front = (
        Predictor(checkpoint, device="cpu").stream(stationary=True),
        Camera("", Image.open(source / "bow/0008.png"), *FRONT),
    )
    first, second = (stream([front], timestamp=time).boxes for time in (0, 0.1))
    for frame, want in zip(got, (first, second, first), strict=True):
        assert [box["track"] for box in frame["boxes"]] == [box.track for box in want]
        np.testing.assert_allclose(summary(frame["boxes"]), summary(want), atol=1e-5)
    assert {box.track for box in first} & {box.track for box in second} - {None}
    video = cv2.VideoCapture("found/scene.mp4")
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (3, 10)


def test_an_import_without_poses_is_not_tracked(cli, imported, source):
    (source / "frames.csv").write_text("frame,scene,timestamp\n8,a,0\n9,a,0.1\n10,b,0.2")
    imported(source)
    with pytest.raises(SystemExit, match="stationary: true"):
        cli("track", "results=unread.json", "data.root=out", "data.split=[a]", "output_dir=tracks")


@pytest.mark.parametrize(
    ("model", "values"), [("pinhole", [-0.2, 0.03, 0.01, 0]), ("fisheye", [0.1, 0, 0, 0])]
)
def test_a_lens_goes_through_import_and_predict(predict, imported, source, checkpoint, model, values):
    lens, rig = f"    distortion: {values}\n    distortion_model: {model}\nlidar:", source / "rig.yaml"
    rig.write_text(rig.read_text().replace("lidar:", lens))
    imported(source)
    record = NuScenes("v1.0-trainval", "out", verbose=False).calibrated_sensor[0]
    assert (record["camera_distortion"], record["distortion_model"]) == (values, model)

    predictor, image = Predictor(checkpoint, device="cpu"), Image.open(source / "bow/0010.png")
    want = summary(predictor([Camera("", image, *FRONT, distortion=values, distortion_model=model)]).boxes)
    assert want != summary(predictor([Camera("", image, *FRONT)]).boxes)
    for choice in (f"source={source}", "data.root=out"):
        assert summary(predict(checkpoint, choice, "pictures=false")[-1]["boxes"]) == want


def test_what_a_folder_cannot_do(predict, source, checkpoints):
    with pytest.raises(SystemExit, match=r"data\.scene has no effect with source="):
        predict("unread", f"source={source}", "data.scene=a")
    with pytest.raises(SystemExit, match="source: nowhere is not a folder"):
        predict("unread", "source=nowhere")
    cameras, _, lidar = (source / "rig.yaml").read_text().partition("lidar")
    for rig, model, message in ((cameras, "lidar", "LiDAR"), (f"lidar{lidar}", "camera", "camera")):
        (source / "rig.yaml").write_text(rig)
        with pytest.raises(SystemExit, match=f"my recordings has no {message}, which this model needs"):
            predict(checkpoints[model], f"source={source}")


def test_results_are_let_go_of_frame_by_frame(predict, source, checkpoint, monkeypatch):
    (source / "frames.csv").unlink()
    for number in range(11, 18):
        shutil.copy(source / "bow/0008.png", source / f"bow/{number:04d}.png")
    run, masks, alive = Predictor.run, [], []

    def watched(*arguments):
        result = run(*arguments)
        masks.append(weakref.ref(result.vehicle))
        alive.append(sum(mask() is not None for mask in masks))
        return result

    monkeypatch.setattr(Predictor, "run", watched)
    assert len(predict(checkpoint, f"source={source}", "pictures=false")) == 10 and max(alive) <= 2


def test_a_gif_has_each_pictures_own_colours(tmp_path):
    rng = np.random.default_rng(0)
    pictures = [rng.integers(256, size=(10, 12, 3), dtype=np.uint8) for _ in range(4)]
    files = [tmp_path / f"{number}.png" for number in range(4)]
    for picture, file in zip(pictures, files, strict=True):
        Image.fromarray(picture).save(file)
    videos.write_video(tmp_path / "film.gif", files, 10)
    gif = Image.open(tmp_path / "film.gif")
    assert (gif.info["duration"], gif.info["loop"]) == (100, 0)
    np.testing.assert_array_equal(
        [np.asarray(each.convert("RGB")) for each in ImageSequence.Iterator(gif)], pictures
    )
