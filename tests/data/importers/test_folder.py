"""What `flashbev import format=folder` writes, against the devkit and against values worked out by hand."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from faults import die, file_size_limit, run_until_killed
from helpers import TINY, TINY_VOXELNEXT, read_json
from nuscenes import NuScenes
from nuscenes.utils.data_classes import LidarPointCloud
from nuscenes.utils.geometry_utils import points_in_box
from PIL import Image
from recordings import YARD_CAMERAS, YARD_CLASSES, write_recordings

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.data.importers.recordings import LabelledBoxes, RecordedFrame, Recordings
from flashbev_det.data.importers.splits import split_scenes
from flashbev_det.data.tables.root import open_dataset

TABLES = Path("out/v1.0-trainval")
QUICK = ["trainer.accelerator=cpu", "trainer.max_steps=1", "data.num_workers=0", "output_dir=run"]


def replace_in(file, old, new):
    text = file.read_text("utf-8")
    assert old in text
    file.write_text(text.replace(old, new), "utf-8")


def keep_columns(file, *columns):
    rows = [line.split(",") for line in file.read_text("utf-8").splitlines()]
    file.write_text(
        "\n".join(",".join(row[rows[0].index(name)] for name in columns) for row in rows), "utf-8"
    )


def next_command(capsys):
    return shlex.split(capsys.readouterr().out.rpartition("  flashbev ")[2].splitlines()[0])


def test_a_world_comes_back_as_it_was(imported, world, tmp_path):
    index = imported(write_recordings(world, tmp_path / "source"))
    ours, original = (NuScenes("v1.0-trainval", str(root), verbose=False) for root in ("out", world))
    assert read_json(TABLES / "splits.json") == {
        "train": ["scene-0001", "scene-0002", "scene-0004"],
        "val": ["scene-0003", "scene-0012"],
    }
    assert index.classes.names == ("forklift", "tug", "worker") and set(index.cameras) == {
        *YARD_CAMERAS.values()
    }
    kept = ("vehicle.car", "vehicle.truck", "human.pedestrian.adult")
    renamed, velocities = dict(zip(kept, YARD_CLASSES.values(), strict=True)), []
    for token in index.keyframes.token:
        sample, first = ours.get("sample", token), original.sample[int(token)]
        path, got, _ = ours.get_sample_data(sample["data"]["roof"])
        first_path, want, _ = original.get_sample_data(first["data"]["LIDAR_TOP"])
        assert Path(path).is_symlink() and Path(path).samefile(first_path)
        points = LidarPointCloud.from_file(path).points[:3]
        for box, truth in zip(got, [box for box in want if box.name in kept], strict=True):
            assert box.name == renamed[truth.name]
            np.testing.assert_allclose([box.center, box.wlh], [truth.center, truth.wlh], atol=1e-6)
            # The format has only a yaw, so a box leans with the vehicle, by under a degree.
            np.testing.assert_allclose(box.rotation_matrix, truth.rotation_matrix, atol=np.radians(1))
            # The generated points lie on the surface, where rounding decides.
            fewest, most = (points_in_box(box, points, factor).sum() for factor in (0.9999, 1.0001))
            assert fewest <= ours.get("sample_annotation", box.token)["num_lidar_pts"] <= most
            velocities.append(original.box_velocity(truth.token))
            np.testing.assert_allclose(ours.box_velocity(box.token), velocities[-1], atol=1e-6)
    np.testing.assert_allclose(index.annotations.boxes.cuboids.velocity, velocities, atol=1e-6)
    assert np.abs(velocities).max() > 1 and index.annotations.lidar_points.max() > 100


def test_every_verb_opens_it_without_more_keys(cli, imported, source, capsys):
    imported(source)
    verb, *keys = next_command(capsys)
    cli(verb, *TINY, *keys, *QUICK, "model.head.score_threshold=0.01")
    assert read_checkpoint("run/checkpoints/last.ckpt").data.classes == ["forklift", "vélo cargo"]
    cli("eval", "checkpoint=run/checkpoints/last.ckpt", "output_dir=eval")
    cli("score", "results=eval/results_nusc.json", "data.root=out", "output_dir=score")
    scores = [read_json(Path(name, "metrics.json"))["label_aps"] for name in ("eval", "score")]
    assert scores[0] == scores[1] and set(scores[0]) == {"forklift", "vélo cargo"}
    cli("check", "data.root=out")
    cli("show", "data.root=out", "data.sample=0008", "output_dir=show")
    cli("predict", "checkpoint=run/checkpoints/last.ckpt", "output_dir=predict")
    assert read_json(Path("predict/detections.json"))["frames"][0]["name"] == "0010"


def test_an_older_model_keeps_its_own_classes(cli, imported, source, checkpoint):
    imported(source)
    cli("eval", f"checkpoint={checkpoint}", "data.root=out", "output_dir=eval")
    assert len(read_json(Path("eval/metrics.json"))["label_aps"]) == 10


def test_boxes_velocities_and_points_by_hand(imported, source, capsys):
    index = imported(source)
    assert index.keyframes.token.tolist() == ["0010", "0008", "0009"]
    assert read_json(TABLES / "splits.json") == {"train": ["yard 9"], "val": ["yard 10"]}
    boxes = index.annotations.boxes
    np.testing.assert_allclose(
        boxes.cuboids.flat(),
        [
            [23.125, 6, 1.375, 3, 1.5, 1.75, 3.1, 0, 0],
            [1207.75, -2298.25, 1.1, 3.2, 1.25, 2.2, 0.35 + np.pi / 2, 0, 4],
            [1198, -2314.875, 0.6, 1.6, 0.7, 1.2, np.pi / 2 - 1.571, -0.5, 2],
            [1207.75, -2296.25, 1.1, 3.2, 1.25, 2.2, 0.35 + np.pi / 2, 0, 4],
        ],
        atol=1e-5,
    )
    assert len(set(index.annotations.instance)) == 3  # Track 7 of another scene is another object.
    devkit = NuScenes("v1.0-trainval", "out", verbose=False)
    for sample in devkit.sample:
        path, own, _ = devkit.get_sample_data(sample["data"]["roof"])
        counts = [devkit.get("sample_annotation", box.token)["num_lidar_pts"] for box in own]
        assert counts == [points_in_box(box, np.load(path)[:, :3].T).sum() for box in own] and all(counts)
    assert "forklift 2 1 3.20 x 1.25 x 2.20 14" in " ".join(capsys.readouterr().out.split())
    assert Image.open("out/import.png").width == 1440


@pytest.mark.parametrize("columns", [["timestamp"], []])
def test_tracks_without_poses_or_times(cli, imported, source, capsys, columns):
    keep_columns(source / "frames.csv", "frame", "scene", *columns)
    index = imported(source)
    np.testing.assert_allclose(index.annotations.boxes.cuboids.velocity[:, 0], [0, np.nan, 2, np.nan])
    assert "no velocities without" in capsys.readouterr().out and len(set(index.annotations.instance)) == 3
    assert index.scans.previous.tolist() == [0, 1, 2]  # They cannot be joined as sweeps.
    with pytest.raises(SystemExit, match=r"temporal model must know .* `stationary: true`"):
        cli("train", *TINY, "model/time=aligned", "data.root=out", *QUICK)


def test_a_stationary_rig_needs_no_poses(imported, source):
    replace_in(source / "rig.yaml", "lidar:", "stationary: true\nlidar:")
    with pytest.raises(SystemExit, match=r"it gives a pose, but rig\.yaml has `stationary: true`"):
        imported(source)
    keep_columns(source / "frames.csv", "frame", "scene", "timestamp")
    index = imported(source)
    np.testing.assert_allclose(index.annotations.boxes.cuboids.velocity[:, 0], [0, 2, 2, 2])
    assert index.has_motion and index.scans.previous.tolist() == [0, 0, 2]


def test_frames_without_a_box_are_unlabelled_unless_they_are_called_empty(imported, source):
    replace_in(source / "boxes.csv", "0009,forklift,13.5,-3.25,1.1,3.2,1.25,2.2,0.35,,,7\n", "")
    assert sorted(imported(source).keyframes.token) == ["0008", "0010"]
    assert len(imported(source, "empty_frames=true", to="empty").keyframes) == 3
    (source / "frames.csv").write_text("frame,scene,split\n8,a,train\n9,b,test\n10,c,val")
    assert len(imported(source, to="test").keyframes) == 3


@pytest.mark.parametrize(("step", "gap"), [(None, 10), (1, 5), (0.1, 20), (8, 0)])
def test_a_lone_scene_is_cut_with_a_gap(step, gap):
    frames = [RecordedFrame(str(n), "", {}, "a", microseconds=step and n * step * 1e6) for n in range(100)]
    boxes = replace(LabelledBoxes.none(), frame=np.array(["0"]))
    assert split_scenes(Recordings(frames, boxes), None) == {"train": ["a-train"], "val": ["a-val"]}
    assert [each.scene for each in frames] == ["a-train"] * (80 - gap) + ["a-gap"] * gap + ["a-val"] * 20


def test_files_are_found_in_any_case(imported, source):
    for old, new in (("frames.csv", "Frames.csv"), ("boxes.csv", "BOXES.CSV"), ("rig.yaml", "Rig.yml")):
        (source / old).rename(source / new)
    assert set(imported(source).keyframes.scene) == {"yard 9", "yard 10"}
    (source / "Frames.csv").rename(source / "frames.xlsx")
    with pytest.raises(SystemExit, match=r"frames\.xlsx cannot be read: save it as frames\.csv"):
        imported(source, to="other")


def test_the_scans_of_unlabelled_frames_remain_as_sweeps(cli, imported, source):
    lines = (source / "boxes.csv").read_text("utf-8").splitlines()
    (source / "boxes.csv").write_text("\n".join(line for line in lines if not line.startswith("0008")))
    index = imported(source)
    assert index.keyframes.token.tolist() == ["0010", "0009"]
    scans = index.scans[index.scans.history(index.keyframes.scan[1], 2)]
    assert scans.file.tolist() == [b"samples/roof/0009.npy", b"samples/roof/0008.npy"]
    assert np.diff(scans.timestamp) == -500_000 and np.diff(scans.global_from_lidar[:, 1, 3]) == -1
    assert len(NuScenes("v1.0-trainval", "out", verbose=False).sample) == 2
    cli("check", "data.root=out")


def test_point_counts_follow_a_linked_scan(imported, source):
    before = imported(source).annotations.lidar_points
    for count in (3, 5):
        np.save(source / "roof/0010.npy", [[-7.0, -2, -1, 9]] * count)  # In that frame's one box.
        annotations = open_dataset("out", None).annotations
        assert annotations.lidar_points.tolist() == annotations.boxes.points.tolist() == [count, *before[1:]]
    (TABLES / "counted.json").unlink()
    assert open_dataset("out", None).annotations.lidar_points.tolist() == [5, *before[1:]]


@pytest.mark.parametrize(
    ("table", "want"),
    [
        (None, {"train": ["0008"], "val": ["0010"]}),
        ("frame,timestamp\n8,3\n9,1\n10,2", {"train": ["0009"], "val": ["0008"]}),
        ("frame,split\n8,Validation\n9,train\n10,", {"train": ["0009", "0010"], "val": ["0008"]}),
        ("frame,scene,split\n8,a,test\n9,b,\n10,c,", {"train": ["0009"], "val": ["0010"], "test": ["0008"]}),
        ("frame,scene,split\n8,a,train\n9,a,\n10,c,test", {"train": ["0008", "0009"], "test": ["0010"]}),
        ("frame\n9", {"val": ["0009"]}),
    ],
    ids=["no_table", "one_scene", "no_scenes", "some_named", "no_val", "one_frame"],
)
def test_splits(imported, source, capsys, table, want):
    (source / "frames.csv").write_text(table) if table else (source / "frames.csv").unlink()
    frames, splits = imported(source).keyframes, read_json(TABLES / "splits.json")
    assert {name: sorted(frames.token[np.isin(frames.scene, own)]) for name, own in splits.items()} == want
    assert ("data.split=test" in next_command(capsys)) == ("val" not in want)


def test_a_rig_of_cameras_alone(cli, imported, source):
    shutil.rmtree(source / "roof")
    (source / "rig.yaml").write_text((source / "rig.yaml").read_text().partition("lidar")[0])
    index = imported(source)
    assert not len(index.scans) and index.annotations.boxes.points.tolist() == [-1] * 4
    cli("train", *TINY, "data.root=out", *QUICK)
    assert len(NuScenes("v1.0-trainval", "out", verbose=False).sample_data) == 3


def test_a_lidar_alone_needs_no_rig_and_keeps_its_layout(cli, imported, source, capsys):
    shutil.rmtree(source / "bow")
    (source / "rig.yaml").unlink()
    for file in list(source.glob("roof/*")):
        np.load(file).tofile(file.with_suffix(".bin"))
        file.unlink()
    with pytest.raises(SystemExit, match=r"0008\.bin cannot hold .* data\.scan_columns="):
        imported(source)
    index = imported(source, "data.scan_columns=[x,y,z,intensity]", "data.scan_dtype=float64")
    assert index.cameras == () and index.scan_layout.dtype == "float64"
    verb, *keys = next_command(capsys)
    assert verb == "train" and [key.partition("=")[0] for key in keys] == ["data.root"]
    cli(verb, *TINY_VOXELNEXT, *keys, *QUICK)
    cli("check", "data.root=out")
    cli("predict", "checkpoint=run/checkpoints/last.ckpt", f"source={source}", "pictures=false")


def test_dropped_frames_and_stray_files(imported, source, capsys):
    (source / "bow/0009.png").rename(source / "bow/._0009.png")
    (source / "bow/0008.png").rename(source / "bow/0008.PNG")
    (source / "roof/0010.npy").rename(source / "roof/notes.txt")
    index = imported(source)
    assert (index.keyframes.image_file[:, 0] != b"").tolist() == [True, True, False]
    assert (index.annotations.boxes.points < 0).tolist() == [True, False, False, False]
    assert "bow has no file of 1 frames, such as 0009" in capsys.readouterr().out


def turned(file):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.new("RGB", (128, 72)).save(file, exif=exif)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("bow/0009.png", Image.new("RGB", (64, 36)).save, r"0009\.png is 64 x 36 and 0008\.png is 128 x 72"),
        ("bow/0009.png", Image.new("I;16", (128, 72)).save, r"0009\.png has 16 bits"),
        ("bow/0009.png", turned, r"0009\.png is turned by its EXIF"),
        ("bow/0009.jpg", Path.touch, r"0009\.jpg and 0009\.png are of the same frame"),
        ("bow/0009.png", lambda file: file.write_text("no"), "neither a JPEG nor a PNG"),
        ("bow/0008.png", lambda file: file.write_bytes(file.read_bytes()[:999]), r"0008\.png cannot be read"),
        (
            "roof/0010.npy",
            lambda file: file.write_bytes(file.read_bytes()[:999]),
            r"0010\.npy cannot be used",
        ),
        ("roof", lambda own: [f.rename(own / f"1{f.name}") for f in [*own.iterdir()]], "no two of bow, roof"),
        ("rig.yaml", Path.unlink, r"has no rig\.yaml"),
        ("rig.yaml", ("name: bow", "name: ../bow"), r"rig\.yaml: camera 1 needs a name"),
        ("rig.yaml", ("name: bow", "name: aft"), r"rig\.yaml: camera aft: .*aft must be a folder"),
        ("rig.yaml", ("lidar:", "lidarr:"), "no key lidarr; is that meant to be lidar"),
        ("rig.yaml", ("name: roof", "name: bow"), "two sensors are called bow"),
        ("rig.yaml", ("0, 64]", "0, 640]"), r"rig\.yaml: camera bow: the intrinsic cannot belong"),
        (
            "rig.yaml",
            ("translation: [1, ", "position: [1, "),
            r"rig\.yaml: lidar roof: it has no translation",
        ),
        ("frames.csv", ("0.5,1,0,0,0", "0.5,0,1,0,0"), r"frames\.csv, line 4: the vehicle leans by 180"),
        ("boxes.csv", ("3,1.5,1.75", "300,150,175"), "line 5: its length, width .* 300, 150 and 175.*centim"),
        ("boxes.csv", ("8,2,0.875", "8000,2000,875"), "line 5: .* must be metres in the ego frame"),
        ("boxes.csv", ("0009,", "0008,"), r"line 4: the track 7 of forklift has another box .*line 2"),
        ("boxes.csv", ("0009,forklift", "0009,Forklift"), "line 4: the class Forklift is also written"),
    ],
)
def test_a_failed_import_names_the_cause_and_leaves_nothing(imported, source, file, change, message):
    replace_in(source / file, *change) if isinstance(change, tuple) else change(source / file)
    with pytest.raises(SystemExit, match=message):
        imported(source)
    assert not Path("out").exists()


def test_a_full_disk_a_kill_and_an_existing_dataset(imported, source, monkeypatch):
    def import_and_die():
        rename = Path.rename
        monkeypatch.setattr(Path, "rename", lambda path, to: (die if to.name == "maps" else rename)(path, to))
        imported(source)

    with file_size_limit(500), pytest.raises(SystemExit, match="cannot be written"):
        imported(source)
    assert not Path("out").exists()
    run_until_killed(import_and_die)
    assert Path("out/samples").exists() and not TABLES.exists()
    imported(source)
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "import.png",
        "maps",
        "samples",
        TABLES.name,
    ]
    with pytest.raises(SystemExit, match="exists already: choose another output_dir"):
        imported(source)
    assert len(open_dataset("out", None).keyframes) == 3 and len(list(source.glob("*/00*"))) == 6


def test_keys_without_effect_are_refused(imported, source):
    with pytest.raises(SystemExit, match="lidar_height is for the format"):
        imported(source, "lidar_height=2")
    (source / "frames.csv").write_text("frame,scene,split\n8,a,train\n9,a,val")
    with pytest.raises(SystemExit, match=r"line 3: the scene a is in val here, and in train in .*line 2"):
        imported(source)
    replace_in(source / "frames.csv", "9,a", "9,b")
    with pytest.raises(SystemExit, match="val_share has no effect"):
        imported(source, "val_share=0.5")


def test_a_default_mask_that_covers_no_class_is_pointed_out(cli, imported, source, capsys):
    imported(source)
    cli("train", *TINY, "data.root=out", "trainer.max_steps=0")
    assert "A mask will be empty, since the mask class vehicle is none of" in capsys.readouterr().out
