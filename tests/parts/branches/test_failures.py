"""Several sensors in `Predictor` and in frame files, and what happens when some of them fail."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from helpers import (
    ALL_SENSORS,
    TINY,
    TINY_FUSION,
    TINY_RADAR,
    blocks,
    edit_table,
    manual_camera,
    model_and_batch,
    read_json,
    train_settings,
    writable_copy,
)
from nuscenes import NuScenes
from nuscenes.utils.data_classes import RadarPointCloud
from nuscenes.utils.geometry_utils import transform_matrix
from PIL import Image
from pyquaternion import Quaternion

from flashbev_det.core.geometry.frames import quaternions
from flashbev_det.data.augment.dropout import Failure
from flashbev_det.data.building import build_dataset
from flashbev_det.data.sensors.lidar import ScanLayout
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.inference import Camera, Predictor, Radar, UserError
from flashbev_det.inference.frame_file import read_frame
from flashbev_det.parts.build import build_model
from flashbev_det.settings.data import Augmentation
from flashbev_det.settings.ops import Ops

STILL = [0, 0, 0], [1, 0, 0, 0]


@pytest.fixture
def predictor(fused):
    predictor = Predictor(fused, device="cpu")
    predictor.settings = replace(predictor.settings, sweeps=1)
    return predictor


def dataset_for(predictor, root, **options):
    return build_dataset(
        open_dataset(root, None), predictor.settings, predictor.model.needs(), "val", **options
    )


@pytest.fixture(scope="module")
def entries(world):
    """The first validation sample as a frame file's content, with every pose from the devkit's tables."""
    devkit = NuScenes("v1.0-trainval", str(world), verbose=False)
    scene = next(each for each in devkit.scene if each["name"] == "scene-0003")
    sample = devkit.get("sample", scene["first_sample_token"])

    def pose(table, record):
        found = devkit.get(table, record[f"{table}_token"])
        return transform_matrix(found["translation"], Quaternion(found["rotation"]))

    def entry(token, key="file"):
        record, now = devkit.get("sample_data", token), devkit.get("sample_data", sample["data"]["LIDAR_TOP"])
        mount = (
            np.linalg.inv(pose("ego_pose", now))
            @ pose("ego_pose", record)
            @ pose("calibrated_sensor", record)
        )
        own = {key: str(world / record["filename"]), "translation": mount[:3, 3].tolist()}
        own["rotation"] = quaternions(mount[:3, :3]).tolist()
        if key == "image":
            own["intrinsic"] = devkit.get("calibrated_sensor", record["calibrated_sensor_token"])[
                "camera_intrinsic"
            ]
        elif record["sensor_modality"] == "radar":
            own["age"] = (now["timestamp"] - record["timestamp"]) / 1e6
        return own

    cameras, radars = ([t for name, t in sample["data"].items() if kind in name] for kind in ("CAM", "RADAR"))
    radars += [devkit.get("sample_data", token)["prev"] for token in radars]
    return {
        "cameras": [entry(token, "image") for token in cameras],
        "points": entry(sample["data"]["LIDAR_TOP"]),
        "radars": [entry(token) for token in radars],
    }


@pytest.fixture(scope="module")
def inputs(entries):
    cameras = [
        Camera("camera", Image.open(c["image"]), c["intrinsic"], c["translation"], c["rotation"])
        for c in entries["cameras"]
    ]
    points = np.fromfile(entries["points"]["file"], np.float32).reshape(-1, 5)[:, :4]
    points[:, :3] = points[:, [1, 0, 2]] * [1, -1, 1] + entries["points"]["translation"]
    radar = [
        Radar("radar", r["file"], r["translation"], r["rotation"], age=r["age"]) for r in entries["radars"]
    ]
    return {"cameras": cameras, "points": points, "radar": radar}


def test_python_a_frame_file_and_the_dataset_give_the_same(
    cli, fused, predictor, world, entries, inputs, tmp_path
):
    frame = dataset_for(predictor, world)[0].frame
    got = predictor.prepare(inputs["cameras"], inputs["points"], inputs["radar"])[0]
    for sensor in ("radar", "lidar"):
        np.testing.assert_allclose(
            *[np.sort(getattr(each, sensor), axis=0) for each in (got, frame)], atol=1e-4
        )

    want = predictor(**inputs).vehicle
    np.testing.assert_allclose(predictor.stream(stationary=True)(**inputs, timestamp=0.0).vehicle, want)
    for columns in (slice(None), [0, 1, 2, 5, 8, 9, 18]):
        np.testing.assert_allclose(
            predictor(**inputs | {"radar": got.radar[:, columns]}).vehicle, want, atol=1e-5
        )
    first = entries["radars"][0]
    as_array = Radar("front", RadarPointCloud.from_file(first["file"]).points.T, *STILL)
    torch.testing.assert_close(
        *[predictor.prepare(None, None, [r])[0] for r in (as_array, Radar("front", first["file"], *STILL))]
    )

    (tmp_path / "frame.json").write_text(json.dumps(entries))
    cli("predict", f"checkpoint={fused}", "frame=frame.json", "device=cpu", "output_dir=out")
    scores = [box["score"] for box in read_json(tmp_path / "out/detections.json")["frames"][0]["boxes"]]
    assert scores[:20] == pytest.approx([box.score for box in predictor(**inputs).boxes[:20]], abs=1e-4)


def test_a_frame_files_lidars_form_one_cloud_on_one_scale(cli, checkpoints, entries, tmp_path):
    """Half of a scan is given as that of a second LiDAR, which faces left and has intensities up to 1."""
    first = entries["points"]
    points = np.fromfile(first["file"], "<f4").reshape(-1, 5)
    ego_from_first = transform_matrix(first["translation"], Quaternion(first["rotation"]))
    own, other = np.array_split(points, 2)
    x, y, z = ego_from_first[:3, :3] @ other[:, :3].T + ego_from_first[:3, 3:]
    np.save("own.npy", own[:, :4])
    np.save("other.npy", np.column_stack([y - 1, 2 - x, z - 0.5, other[:, 3] / 255]))
    second = {"file": "other.npy", "translation": [2, 1, 0.5], "rotation": [0.5**0.5, 0, 0, 0.5**0.5]}
    (tmp_path / "frame.json").write_text(json.dumps({"points": [first | {"file": "own.npy"}, second]}))
    cloud = read_frame(tmp_path / "frame.json")[1].read_cloud(ScanLayout(), 255)
    np.testing.assert_allclose(cloud[:, :4], points[:, :4], atol=1e-4)
    cli(
        "predict",
        f"checkpoint={checkpoints['lidar']}",
        "frame=frame.json",
        "pictures=false",
        "output_dir=out",
    )
    assert read_json(tmp_path / "out/detections.json")["frames"][0]["boxes"]


def test_a_lidar_models_boxes_follow_the_mount_of_a_frame_file(cli, checkpoints, entries, tmp_path):
    centres = []
    for points in (entries["points"]["file"], entries["points"]):
        (tmp_path / "frame.json").write_text(json.dumps({"points": points}))
        cli(
            "predict",
            f"checkpoint={checkpoints['lidar']}",
            "frame=frame.json",
            "pictures=false",
            "output_dir=out",
        )
        centres.append(
            [box["centre"] for box in read_json(tmp_path / "out/detections.json")["frames"][0]["boxes"]]
        )
    want = np.array(centres[0])[:, [1, 0, 2]] * [1, -1, 1] + entries["points"]["translation"]
    np.testing.assert_allclose(centres[1], want, atol=1e-4)


def test_a_model_with_dropout_copies_was_trained_to_do_without(predictor, inputs, caplog, monkeypatch):
    monkeypatch.setattr(predictor.model, "also_without", ("lidar",))
    monkeypatch.setattr(predictor, "_missed", set())
    predictor(**inputs | {"points": None})
    assert "A frame has no points, so the model does without." in caplog.text


@pytest.mark.parametrize(("argument", "sensor"), [("cameras",) * 2, ("points", "lidar"), ("radar",) * 2])
def test_a_missing_sensor_means_the_same_everywhere(predictor, world, inputs, caplog, argument, sensor):
    """That is in `Predictor`, in an evaluation without it, and in training."""
    got = predictor(**inputs | {argument: None}).vehicle
    predictor(**inputs | {argument: None})
    assert caplog.text.count(f"A frame has no {argument}, so the model does without, though it was not") == 1
    assert np.abs(got - predictor(**inputs).vehicle).max() > 1e-3

    whole = predictor.prepare(inputs["cameras"], inputs["points"], inputs["radar"])[0]
    evaluated = getattr(dataset_for(predictor, world, without=[sensor])[0].frame, sensor)
    for frame in (Failure((sensor,)).applied(whole), whole._replace(**{sensor: evaluated})):
        np.testing.assert_allclose(predictor.run(frame, np.eye(4)).vehicle, got, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda predictor: predictor(), "this model needs cameras or points or radar"),
        (lambda predictor: predictor(radar=np.zeros((3, 5))), r"rows of x, y, z, rcs.* not float64 \(3, 5\)"),
        (lambda predictor: predictor(radar=[[1, 2], [3]]), "equally long"),
        (lambda predictor: predictor(radar="sweep.pcd"), "radar must be a list of Radar"),
        (lambda predictor: predictor(radar=np.full((1, 6), 9e4)), "position is 9e.04, but must be within"),
        (lambda _: Radar("left", "none.pcd", *STILL), "radar left: the radar sweep none.pcd cannot be read"),
        (lambda _: Radar("left", np.zeros((0, 6)), [0, 0, 0], [0, 0, 90, 0]), "radar left: rotation must be"),
        (lambda _: Radar("left", np.zeros((0, 6)), *STILL, age=75_000), "radar left: age must be in seconds"),
    ],
)
def test_bad_input_is_explained(predictor, call, message):
    with pytest.raises(UserError, match=message):
        call(predictor)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"file": "none.pcd"}, "none.pcd is not a file"),
        ({"ag": 1}, "but not ag"),
        ({"age": "old"}, "age must"),
    ],
)
def test_a_bad_radar_of_a_frame_file_is_explained(entries, tmp_path, change, message):
    (tmp_path / "frame.yaml").write_text(yaml.safe_dump({"radars": [entries["radars"][0] | change]}))
    with pytest.raises(UserError, match=f"frame.yaml: radar 1: .*{message}"):
        read_frame(tmp_path / "frame.yaml")


def test_the_manuals_examples_run(cli, fused, entries, tmp_path):
    (tmp_path / "last.ckpt").symlink_to(fused)
    for name in ("front.pcd", "front_before.pcd"):
        (tmp_path / name).symlink_to(entries["radars"][0]["file"])
    (tmp_path / "scan.bin").symlink_to(entries["points"]["file"])
    Image.new("RGB", (1600, 900)).save("front.jpg")
    exec(*blocks("sensors.md", "python"), example := {})
    assert example["result"].boxes
    (tmp_path / "rig.yaml").write_text(manual_camera() + blocks("sensors.md", "yaml")[0])
    cameras, others = read_frame(tmp_path / "rig.yaml")
    assert (len(cameras), len(others.radars)) == (1, 2) and others.ego_from_lidar[2, 3] == 1.84


def test_sensors_fail_as_often_as_asked_and_never_all():
    ranges, rng = (
        Augmentation(drop_cameras=0.2, drop_lidar=0.5, drop_one_camera=0.3),
        np.random.default_rng(0),
    )
    drawn = [Failure.drawn(ranges, ("cameras", "lidar"), rng) for _ in range(5000)]
    shares = [np.mean([each.sensors == lost for each in drawn]) for lost in (("cameras",), ("lidar",), ())]
    assert shares == pytest.approx([0.1, 0.4, 0.5], abs=0.02)
    assert np.mean([each.view is not None for each in drawn]) == pytest.approx(0.3, abs=0.02)
    state = rng.bit_generator.state
    assert Failure.drawn(Augmentation(), ("cameras", "lidar"), rng) == Failure()
    assert rng.bit_generator.state == state


def test_a_failure_lasts_through_the_past_and_leaves_every_weight_a_gradient(world):
    lossy = [
        "data.augmentation.drop_lidar=0.5",
        "data.augmentation.drop_radar=0.5",
        "data.augmentation.drop_one_camera=1",
    ]
    model, batch = model_and_batch(
        world, *ALL_SENSORS, "model/time=aligned", *lossy, samples=[1] * 6, augment=True
    )

    def working(frame):
        points = [getattr(frame, sensor).isfinite().all(-1).any(-1) for sensor in ("lidar", "radar")]
        return torch.column_stack([*points, frame.cameras.image_from_grid.flatten(2).any(-1)])

    now = working(batch.frame)
    assert torch.equal(now, working(batch.frame.past[0])) and (now[:, 2:].sum(1) == 5).all()
    assert now[:, :2].any(0).all() and not now[:, :2].all(0).any()

    cameras = batch.frame.cameras._replace(image_from_grid=0 * batch.frame.cameras.image_from_grid)
    empty = {
        "cameras": cameras,
        "lidar": batch.frame.lidar[:, :0],
        "radar": batch.frame.radar[:, :0],
        "past": (),
    }
    sum(model.losses(batch._replace(frame=batch.frame._replace(**empty)), Ops()).values()).backward()
    assert [
        name for name, w in model.named_parameters() if w.grad is None or not w.grad.isfinite().all()
    ] == []


def test_objects_are_pasted_only_where_no_camera_could_contradict_them(world):
    settings = train_settings(*TINY_FUSION, "data.augmentation.paste=9", "data.augmentation.drop_cameras=0.5")
    needs = replace(
        build_model(settings.model).needs(), targets={"all": lambda labels: {"count": len(labels)}}
    )
    dataset = build_dataset(open_dataset(world, None), settings.data, needs, "train", augment=True)
    items, recorded = [dataset[0] for _ in range(8)], len(dataset.split.labels(0))
    blind = [not item.frame.cameras.image_from_grid.any() for item in items]
    assert [bool(item.targets["all"]["count"] > recorded) for item in items] == blind
    assert 0 < sum(blind) < 8


@pytest.mark.parametrize(
    ("model", "override", "sensors"),
    [
        (TINY, "data.radar_sweeps=2", ["cameras"]),
        (TINY, "data.radar_filters=false", ["cameras"]),
        (TINY, "data.augmentation.drop_cameras=0.1", ["cameras"]),
        (TINY_RADAR, "data.augmentation.drop_lidar=0.1", ["cameras", "radar"]),
        (TINY_FUSION, "data.augmentation.paste=2", ["cameras", "lidar"]),
    ],
)
def test_a_key_without_effect_is_refused(model, override, sensors):
    with pytest.raises(UserError, match=f"{override.partition('=')[0]} has no effect without"):
        train_settings(*model, override).data.check_for(sensors, "ego")


def test_eval_leaves_sensors_out_and_says_so(cli, fused, world, tmp_path):
    root = writable_copy(world, tmp_path / "root")
    for path in (*root.glob("*/LIDAR_TOP/*"), *root.glob("*/CAM_BACK/*"), *root.glob("*/RADAR_FRONT/*")):
        path.unlink()
    given = [f"checkpoint={fused}", f"data.root={root}", "trainer.accelerator=cpu", "data.batch_size=2"]
    cli("eval", *given, "without=[lidar,CAM_BACK,RADAR_FRONT]", "data.num_workers=1", "output_dir=out")
    scores = read_json(tmp_path / "out/metrics.json")
    assert scores["samples"] == 6 and "The model ran without lidar, CAM_BACK, RADAR_FRONT." in scores["notes"]
    meta = read_json(tmp_path / "out/results_nusc.json")["meta"]
    assert [name for name, used in meta.items() if used] == ["use_camera", "use_radar"]
    for names, message in (("[sonar]", "and not sonar"), ("[lidar,radar,cameras]", "at least one sensor")):
        with pytest.raises(SystemExit, match=f"without: .*{message}"):
            cli("eval", *given, f"without={names}")


def test_a_sample_stays_when_one_of_its_sensors_recorded_nothing(predictor, world, tmp_path):
    root = writable_copy(world, tmp_path / "root")
    tokens = dataset_for(predictor, world).split.keyframes.token.tolist()
    gaps = set(zip(tokens, ("LID", "RAD", "CAM"), strict=False))

    def drop(rows):
        rows[:] = [
            row for row in rows if (row["sample_token"], row["filename"].split("/")[1][:3]) not in gaps
        ]

    edit_table(root / "v1.0-trainval", "sample_data", drop)
    dataset = dataset_for(predictor, root)
    frames = [dataset[sample].frame for sample in range(3)]
    working = [[len(f.lidar) > 0, len(f.radar) > 0, bool(f.cameras.image_from_grid.any())] for f in frames]
    assert len(dataset) == 6 and working == (~np.eye(3, dtype=bool)).tolist()
    assert sum("have the other sensors only" in note for note in dataset.split.notes) == 3
