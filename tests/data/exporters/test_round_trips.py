"""What is written as labels comes back from `import` as it was, with its scans, images and calibration."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from lens_oracle import LENSES, SIZE, colours, photograph
from PIL import Image
from recordings import write_csv
from scipy.spatial.transform import Rotation

from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import transform
from flashbev_det.data.exporters.shared import LabelledSamples, file_names
from flashbev_det.data.importers.recordings import LabelledBoxes
from flashbev_det.data.tables.root import open_data
from flashbev_det.data.tables.splits import select_split
from flashbev_det.inference.prelabels import LABEL_FORMATS
from flashbev_det.settings.data import SensorSource

FRAMES = ["8", "9", "10", "11"]  # As text, these sort otherwise.
CLASSES = ["=cart", 'vélo, "cargo"', "car"]
AHEAD = Rotation.from_quat([-0.5, 0.5, -0.5, 0.5])


def mount(translation, rotation):
    return {"translation": translation, "rotation": np.roll(rotation.as_quat(), 1).tolist()}


def record(folder, camera_pitch):
    """A tilted LiDAR that faces left, a camera with a lens that looks ahead, and a plain one behind."""
    rng = np.random.default_rng(0)
    intrinsic, distortion, _ = LENSES["pinhole5"]
    bow = mount([1.5, 0.2, 1.4], Rotation.from_euler("ZY", [10, camera_pitch], degrees=True) * AHEAD)
    stern = mount([-1, 0, 1.4], Rotation.from_euler("Z", np.pi) * AHEAD)
    rig = {
        "cameras": [
            {"name": "aft", "intrinsic": intrinsic.tolist(), **stern},
            {"name": "bow", "intrinsic": intrinsic.tolist(), "distortion": distortion, **bow},
        ],
        "lidar": {"name": "roof", **mount([1, 0.3, 2.1], Rotation.from_euler("ZY", [90, 12], degrees=True))},
    }
    for sensor in ("aft", "bow", "roof"):
        (folder / sensor).mkdir(parents=True)
    (folder / "rig.yaml").write_text(yaml.safe_dump(rig))
    picture = Image.fromarray(photograph(SIZE, *LENSES["pinhole5"]))
    for frame in FRAMES:
        picture.save(folder / f"bow/{frame}.png", compress_level=1)
        picture.save(folder / f"aft/{frame}.jpg")
        np.save(folder / f"roof/{frame}.npy", rng.uniform((-15, -8, -2, 0), (15, 8, 1, 255), (500, 4)))
    poses = [
        [frame, f"day/{1 + n // 3}", 1.7e9 + n / 2, 5e5 + n, 5e6, 0, np.cos(n / 9), 0, 0, np.sin(n / 9)]
        for n, frame in enumerate(FRAMES)
    ]
    write_csv(folder / "frames.csv", "frame,scene,timestamp,x,y,z,qw,qx,qy,qz", poses)
    rows = [[frame, "car", 9, 0, 1, 4, 2, 2, 0] for frame in FRAMES]
    write_csv(folder / "boxes.csv", "frame,class,x,y,z,length,width,height,yaw", rows)
    return bow


def opened(cli, source, name, *overrides):
    cli("import", f"source={source}", f"output_dir={name}", *overrides)
    index = open_data(SensorSource(root=name))
    return select_split(index, sorted(set(index.keyframes.scene.tolist())))


def some_boxes():
    flat = np.random.default_rng(1).uniform(
        [-30, -30, 0, 2, 1, 1, -3.1, 0, 0], [30, 30, 2, 5, 2, 2, 3.1, 0, 0], (12, 9)
    )
    text = np.full(12, "")
    tracks = np.tile(["1", "2", "3"], 4)
    return LabelledBoxes(
        np.repeat(FRAMES, 3), text, np.tile(CLASSES, 4), Cuboids.from_flat(flat), tracks, text
    )


def points_in_ego_frame(split, sample):
    frames = split.keyframes
    pose = np.linalg.inv(frames.global_from_ego[sample]) @ split.scans.global_from_lidar[frames.scan[sample]]
    return transform(pose, split.read_scan(sample)[:, :3])


@pytest.mark.parametrize(
    ("form", "camera_pitch"), [("csv", 1), ("sustechpoints", 1), ("kitti", 1), ("kitti", 20)]
)
def test_labels_and_sensors_come_back(cli, tmp_path, form, camera_pitch):
    bow = record(tmp_path / "log", camera_pitch)
    before = opened(cli, "log", "before")
    boxes = some_boxes()
    target = tmp_path / ("log/boxes.csv" if form == "csv" else "labels")
    LABEL_FORMATS[form].write(target, LabelledSamples(before, [0, 1, 2, 3], boxes))
    after = opened(cli, "log", "after") if form == "csv" else opened(cli, target, "after", f"format={form}")

    assert sorted(after.keyframes.token) == sorted(FRAMES)
    for sample, name in enumerate(after.keyframes.token):
        want = boxes[boxes.frame == name]
        got = after.labels(sample).moved(np.linalg.inv(after.keyframes.global_from_ego[sample]))
        names = [each.replace(" ", "_") if form == "kitti" else each for each in want.category]
        assert sorted(got.categories) == sorted(names)
        got = got[np.array([got.categories.tolist().index(each) for each in names])]
        np.testing.assert_allclose(got.cuboids.flat()[:, :7], want.cuboids.flat()[:, :7], atol=1e-5)
        original = points_in_ego_frame(before, FRAMES.index(name))
        np.testing.assert_allclose(points_in_ego_frame(after, sample), original, atol=1e-4)

    frames = after.keyframes
    camera = after.cameras.index("CAM_FRONT" if form == "kitti" else "bow")
    np.testing.assert_allclose(frames.ego_from_camera[0, camera, :3, 3], bow["translation"], atol=1e-5)
    np.testing.assert_allclose(
        frames.ego_from_camera[0, camera], before.keyframes.ego_from_camera[0, 1], atol=1e-5
    )
    if form != "csv":  # The image has lost its distortion.
        x, y = np.meshgrid(*map(np.arange, SIZE))
        rays = np.dstack([x, y, np.ones(x.shape)]) @ np.linalg.inv(frames.intrinsics[0, camera]).T
        pixels = np.asarray(Image.open(after.root / frames.image_file[0, camera].decode()))
        assert np.abs(pixels - colours(rays))[20:-20, 20:-20].mean() < 1.5
    if form != "kitti":  # That layout has no scenes, times, poses and tracks.
        for field in ("token", "scene", "timestamp"):
            assert getattr(frames, field).tolist() == getattr(before.keyframes, field).tolist()
        np.testing.assert_allclose(frames.global_from_ego, before.keyframes.global_from_ego, 0, 1e-7)
        assert len(set(after.annotations.instance)) == 6 and after.has_motion
    if form == "csv":
        assert ",=" not in target.read_text("utf-8")


def test_a_folder_is_as_sustechpoints_reads_it(cli, tmp_path):
    """The tool lists frames by sorting lidar/, reads rows of float32, and multiplies matrices row by row."""
    record(tmp_path / "log", 0)
    split = opened(cli, "log", "dataset")
    flat = np.array([[12.0, 2, 1, 4, 2, 1.5, 0.3, 0, 0]] * 12)
    boxes = replace(some_boxes(), cuboids=Cuboids.from_flat(flat))[::3]
    LABEL_FORMATS["sustechpoints"].write(tmp_path / "data", LabelledSamples(split, [0, 1, 2, 3], boxes))
    assert sorted(each.name for each in (tmp_path / "data").iterdir()) == ["day_1", "day_2"]
    scene = tmp_path / "data/day_1"
    stems = [file.stem for file in sorted((scene / "lidar").iterdir())]
    assert [stem.split("_")[1] for stem in stems] == FRAMES[:3]
    assert not any(each.is_symlink() for each in scene.rglob("*"))
    assert sorted(each.name for each in (scene / "calib/camera").iterdir()) == ["aft.json", "bow.json"]
    assert (scene / f"camera/aft/{stems[0]}.jpg").read_bytes() == (tmp_path / "log/aft/8.jpg").read_bytes()

    header, rows = (scene / f"lidar/{stems[0]}.pcd").read_bytes().split(b"\nDATA binary\n")
    assert b"FIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\n" in header
    points = np.frombuffer(rows, "<f4").reshape(500, 4)
    np.testing.assert_allclose(points[:, 3], np.load(tmp_path / "log/roof/8.npy")[:, 3], 1e-5)

    [label] = json.loads((scene / f"label/{stems[0]}.json").read_text())
    assert label["obj_type"] == "=cart" and label["obj_id"] == "1"
    assert label["psr"]["scale"] == {"x": 4, "y": 2, "z": 1.5}
    assert label["psr"]["rotation"] == pytest.approx({"x": 0, "y": 0, "z": 0.3 - np.pi / 2}, abs=1e-5)
    position = [label["psr"]["position"][axis] for axis in "xyz"]
    assert position == pytest.approx([1.7, -11, -1.1], abs=1e-5)
    calibration = json.loads((scene / "calib/camera/bow.json").read_text())
    in_camera = np.reshape(calibration["extrinsic"], (4, 4)) @ [*position, 1]
    want = (Rotation.from_euler("Z", 10, degrees=True) * AHEAD).inv().apply([10.5, 1.8, -0.4])
    np.testing.assert_allclose(in_camera[:3], want, atol=1e-4)
    np.testing.assert_allclose(np.reshape(calibration["intrinsic"], (3, 3)), LENSES["pinhole5"][0])


def test_a_box_from_the_tools_menu_joins_the_models_class(cli, tmp_path):
    record(tmp_path / "log", 0)
    labelled = LabelledSamples(opened(cli, "log", "dataset"), [0, 1, 2, 3], some_boxes()[2::3])
    LABEL_FORMATS["sustechpoints"].write(tmp_path / "data", labelled)
    file = tmp_path / "data/day_2/label/11.json"
    [label] = json.loads(file.read_text())
    file.write_text(json.dumps([label, label | {"obj_type": "Car", "obj_id": ""}]))
    after = opened(cli, "data", "after", "format=sustechpoints")
    assert after.categories.tolist() == ["car"] and len(after.annotations) == 5
    assert "scan_columns" not in (tmp_path / "after/v1.0-trainval/flashbev.json").read_text()


def test_names_that_would_collide_or_leave_the_folder_are_changed():
    assert file_names(["a/b", "a_b", "..", "é"]) == ["0_a_b", "1_a_b", "2__.", "3_é"]
    assert file_names(["b", "a"]) == ["b", "a"] and file_names(["a", "A"]) == ["0_a", "1_A"]


@pytest.mark.parametrize("form", list(LABEL_FORMATS))
def test_predict_writes_whole_tracks_and_never_replaces_them(cli, world, checkpoint, form):
    command = "predict", f"checkpoint={checkpoint}", f"data.root={world}", "data.scene=scene-0003"
    command += "pictures=false", "output_dir=out", "label_above=0.01"
    cli(*command, f"labels={form}")
    files = sorted(Path("out").glob("boxes.csv" if form == "csv" else f"{form}/**/label*/*"))
    assert len(files) == (1 if form == "csv" else 3) and all(file.stat().st_size > 500 for file in files)
    if form == "sustechpoints":
        labels = [label for file in files for label in json.loads(file.read_text())]
        kinds = {(each["obj_id"], each["obj_type"], *each["psr"]["scale"].values()) for each in labels}
        assert len(kinds) == len({each["obj_id"] for each in labels}) < len(labels)
        imported = opened(cli, "out/sustechpoints", "dataset", "format=sustechpoints")
        assert len(imported.annotations) == len(labels)

    files[0].write_text("corrected")
    with pytest.raises(SystemExit, match="corrected labels"):
        cli(*command, f"labels={form}")
    cli(*command)
    assert files[0].read_text() == "corrected"


def test_sustechpoints_needs_scans(cli, checkpoint, tmp_path):
    record(tmp_path / "log", 0)
    shutil.rmtree("log/roof")
    rig = yaml.safe_load(Path("log/rig.yaml").read_text())
    Path("log/rig.yaml").write_text(yaml.safe_dump({"cameras": rig["cameras"]}))
    with pytest.raises(SystemExit, match="needs a LiDAR"):
        cli("predict", f"checkpoint={checkpoint}", "source=log", "labels=sustechpoints")
