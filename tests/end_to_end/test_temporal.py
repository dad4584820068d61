"""A temporal model through the verbs, a stream and an export."""

import csv
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from exporting import tensorrt_builds
from helpers import blocks, flashbev, read_json, run_cli
from nuscenes import NuScenes
from PIL import Image
from pyquaternion import Quaternion
from recordings import write_csv, write_recordings

from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import collate
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.inference import Camera, Predictor, UserError

SCENE = "scene-0003"


@pytest.fixture(scope="module")
def temporal(tiny_run, tmp_path_factory):
    """A checkpoint in which the past counts for much."""
    folder = tmp_path_factory.mktemp("temporal")
    settings = [
        "model/time=aligned",
        "model/velocity=map",
        "model/position=bearing",
        "model.time.frames=2",
        "data.static_calibration=true",
    ]
    settings.append(
        "data.image_size=[32,160]"
    )  # At half size or less, a file would be decoded more coarsely.
    run_cli("train", *tiny_run, *settings, "trainer.max_steps=2", f"output_dir={folder}")
    stored = torch.load(path := folder / "checkpoints/last.ckpt", weights_only=True)
    assert stored["state_dict"]["model.stages.time.mix.weight"].any()
    stored["state_dict"]["model.stages.time.mix.weight"].normal_(0, 0.25, generator=torch.manual_seed(0))
    torch.save(stored, path)
    return path


@pytest.fixture(scope="module")
def recomputed(temporal, world):
    """The scene's frames with their past, their tokens, and the vehicle masks that they give."""
    predictor = Predictor(temporal, device="cpu")
    dataset = build_dataset(open_dataset(world, None), predictor.settings, predictor.model.needs(), [SCENE])
    frames = collate([dataset[sample] for sample in range(3)]).frame
    with torch.no_grad():
        masks, alone = [
            predictor.model(each, predictor.ops).masks["vehicle"].sigmoid().numpy()
            for each in (frames, frames._replace(past=()))
        ]
    assert (np.abs(masks - alone).max((1, 2)) > 0.02).tolist() == [False, True, True]
    return frames, dataset.split.keyframes.token.tolist(), masks


@pytest.mark.parametrize(
    ("changed", "max_gap", "warning"),
    [
        (dict, 1.5, None),
        (dict, 0.4, "typically 0.5 s apart, and model.time.max_gap is 0.4 s"),
        (lambda row: row | {"scene": row["frame"]}, 1.5, "no two samples share a scene"),
        (
            lambda row: row | dict.fromkeys(("x", "y", "z", "qx", "qy", "qz"), 0) | {"qw": 1},
            1.5,
            "pose never changes",
        ),
    ],
)
def test_training_warns_of_a_useless_past(cli, tiny_run, world, tmp_path, capsys, changed, max_gap, warning):
    table = write_recordings(world, tmp_path / "recorded") / "frames.csv"
    rows = [changed(row) for row in csv.DictReader(table.read_text().splitlines())]
    write_csv(table, ",".join(rows[0]), [row.values() for row in rows])
    cli("import", "source=recorded", "output_dir=yard")
    time = "model/time=aligned", f"model.time.max_gap={max_gap}"
    cli("train", *tiny_run, *time, "data.root=yard", "trainer.max_steps=0")
    said = [line for line in "".join(capsys.readouterr()).splitlines() if "temporal stage" in line]
    assert [warning in line for line in said] == ([True] if warning else [])


def test_a_stationary_rig_is_not_doubted(cli, tiny_run, world, tmp_path, capsys):
    source = write_recordings(world, tmp_path / "recorded")
    rows = csv.DictReader((source / "frames.csv").read_text().splitlines())
    columns = ["frame", "scene", "split", "timestamp"]
    write_csv(source / "frames.csv", ",".join(columns), [[row[name] for name in columns] for row in rows])
    (source / "rig.yaml").write_text("stationary: true\n" + (source / "rig.yaml").read_text())
    cli("import", "source=recorded", "output_dir=yard")
    cli("train", *tiny_run, "model/time=aligned", "data.root=yard", "trainer.max_steps=0")
    assert "temporal stage" not in "".join(capsys.readouterr())


def test_a_folder_without_poses_is_refused_unless_its_rig_is_stationary(cli, temporal, world, tmp_path):
    source = write_recordings(world, tmp_path / "recorded")
    rows = list(csv.DictReader((source / "frames.csv").read_text().splitlines()))[:2]
    columns = ["frame", "scene", "timestamp"]
    write_csv(source / "frames.csv", ",".join(columns), [[row[name] for name in columns] for row in rows])
    predict = "predict", f"checkpoint={temporal}", "source=recorded", "pictures=false", "output_dir=found"
    with pytest.raises(SystemExit, match=r"temporal model must know .* `stationary: true`"):
        cli(*predict)
    (source / "rig.yaml").write_text("stationary: true\n" + (source / "rig.yaml").read_text())
    cli(*predict)
    assert len(read_json(tmp_path / "found/detections.json")["frames"]) == 2


def test_scores_do_not_depend_on_the_batch_size_or_the_processes(cli, temporal, tmp_path):
    common = [f"checkpoint={temporal}", "data.split=train", "trainer.accelerator=cpu"]
    cli("eval", *common, "output_dir=one")
    flashbev("eval", tmp_path / "two", *common, "data.batch_size=2", "trainer.devices=2")
    one, two = [read_json(tmp_path / name / "results_nusc.json")["results"] for name in ("one", "two")]
    assert len(one) == 9 and set(one) == set(two)
    for token in one:
        best = [sorted(box["detection_score"] for box in each[token])[-20:] for each in (one, two)]
        assert len(best[0]) == 20 and best[0] == pytest.approx(best[1], abs=1e-4)


def test_predict_gives_one_result_for_a_sample_alone_and_in_its_scene(cli, temporal, recomputed):
    _, tokens, masks = recomputed
    cli("predict", f"checkpoint={temporal}", f"data.scene={SCENE}", "output_dir=scene")
    cli("predict", f"checkpoint={temporal}", f"data.sample={tokens[2]}", "output_dir=alone")
    for file in ("scene/002_vehicle.png", "alone/000_vehicle.png"):
        np.testing.assert_allclose(np.asarray(Image.open(file)) / 255, masks[2], atol=0.003)


def test_a_stream_equals_recomputing_the_past(temporal, world, recomputed):
    _, tokens, masks = recomputed
    devkit, stream = (
        NuScenes("v1.0-trainval", str(world), verbose=False),
        Predictor(temporal, device="cpu").stream(),
    )
    for token, want in zip(tokens, masks, strict=True):
        sample, cameras = devkit.get("sample", token), []
        captures = {name: devkit.get("sample_data", each) for name, each in sample["data"].items()}
        for name, capture in captures.items():
            if name.startswith("CAM"):
                mount = devkit.get("calibrated_sensor", capture["calibrated_sensor_token"])
                calibration = mount["camera_intrinsic"], mount["translation"], mount["rotation"]
                cameras.append(Camera(name, Image.open(world / capture["filename"]), *calibration))
        ego = devkit.get("ego_pose", captures["LIDAR_TOP"]["ego_pose_token"])
        pose = Quaternion(ego["rotation"]).transformation_matrix
        pose[:3, 3] = ego["translation"]
        got = stream(cameras, pose=pose, timestamp=sample["timestamp"] / 1e6)
        np.testing.assert_allclose(got.vehicle, want, atol=5e-3)
    restarted = stream(cameras, pose=pose, timestamp=0)
    assert np.abs(restarted.vehicle - want).max() > 0.02


def test_a_stream_needs_timestamps_and_poses_unless_its_rig_is_stationary(temporal):
    predictor = Predictor(temporal, device="cpu")
    image = np.random.default_rng(0).integers(256, size=(90, 160, 3), dtype=np.uint8)
    intrinsic = [[120, 0, 80], [0, 120, 45], [0, 0, 1]]
    cameras = [Camera("front", image, intrinsic, [1, 0, 1.5], [0.5, -0.5, 0.5, -0.5])]
    moving = predictor.stream()
    fixed = predictor.stream(stationary=True)
    with pytest.raises(UserError, match=r"pose=.*stationary=True"):
        moving(cameras, timestamp=0)
    for stream, pose in ((moving, np.eye(4)), (fixed, None)):
        with pytest.raises(UserError, match="timestamp="):
            stream(cameras, pose=pose)
    for seconds in (0, 0.1):
        got = fixed(cameras, timestamp=seconds).vehicle
        np.testing.assert_array_equal(got, moving(cameras, pose=np.eye(4), timestamp=seconds).vehicle)
    assert not np.array_equal(got, predictor(cameras).vehicle)


def test_an_exported_model_takes_and_gives_the_memory(cli, temporal, recomputed, monkeypatch):
    monkeypatch.setattr("flashbev_det.models.heads.center.MAX_BOXES", 24)  # The exporter is then quicker.
    cli("export", f"checkpoint={temporal}", "format=onnx", "output_dir=.")
    frames, _, masks = recomputed
    fields = *frames.cameras[:2], *frames.motion
    recording = [[field[step, None].contiguous().numpy() for field in fields] for step in range(3)]
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "run_model", raising=False)
    exec(blocks("temporal.md", "python")[-1], example := {"recording": recording})
    got = torch.tensor(example["outputs"]["vehicle_logits"][0]).sigmoid()
    np.testing.assert_allclose(got, masks[2], atol=1e-3)
    assert tensorrt_builds(Path("model.onnx").read_bytes())
