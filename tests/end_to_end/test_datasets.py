"""Datasets as users really have them."""

import json
import shutil

import pytest
from helpers import TINY, edit_table, read_json, writable_copy
from PIL import Image

SHORT = [*TINY, "trainer.max_steps=2", "trainer.accelerator=cpu", "model.head.score_threshold=0.005"]


@pytest.fixture
def root(world, tmp_path):
    return writable_copy(world, tmp_path / "données de test")


def test_check_passes_a_whole_dataset_and_a_partial_download(cli, root, tmp_path, capsys):
    cli("check", f"data.root={root}", "output_dir=out")
    assert read_json(tmp_path / "out/check.json") == []
    assert ["LiDAR", "sweeps", "20", "0", "0", "0"] in map(str.split, capsys.readouterr().out.splitlines())
    shutil.rmtree(root / "sweeps")
    for image in root.glob("samples/CAM_*/scene-0002__*"):
        image.unlink()
    cli("check", f"data.root={root}", "output_dir=out")
    assert "scene-0002, CAM_BACK: all 3 files are missing" in capsys.readouterr().out


def test_check_lists_faults_by_sensor_and_scene(cli, root, tmp_path, capsys):
    cut, small = (sorted(root.glob(f"samples/CAM_BACK/scene-000{n}__*"))[1] for n in (1, 3))
    gone, sweep = (
        sorted(root.glob("samples/CAM_FRONT/scene-0002__*"))[0],
        min(root.glob("sweeps/*/scene-0004__*")),
    )
    cut.write_bytes(cut.read_bytes()[:-300])
    gone.unlink()
    Image.new("RGB", (8, 8)).save(small)
    sweep.write_bytes(b"odd")
    with pytest.raises(SystemExit, match="missing or undecodable"):
        cli("check", f"data.root={root}", "output_dir=out")
    printed, report = capsys.readouterr().out, read_json(tmp_path / "out/check.json")
    assert all(file.name in printed for file in (cut, gone, small, sweep))
    assert [(f["scene"], f["sensor"], len(f["missing"]), len(f["undecodable"])) for f in report] == [
        ("scene-0001", "CAM_BACK", 0, 1),
        ("scene-0002", "CAM_FRONT", 1, 0),
        ("scene-0003", "CAM_BACK", 0, 1),
        ("scene-0004", "LiDAR sweeps", 0, 1),
    ]
    with pytest.raises(SystemExit, match=f"{gone.name} of sample .* flashbev check lists them"):
        cli("train", *SHORT, f"data.root={root}")


def test_symlinks_and_chosen_scenes(cli, root, tmp_path):
    linked = tmp_path / "linked"
    linked.mkdir()
    for name in ("samples", "v1.0-trainval"):
        (linked / name).symlink_to(root / name)
    (root / "v1.0-trainval/splits.json").write_text(json.dumps({"2024": ["scene-0003"]}), "utf-8-sig")
    cli(
        "train",
        *SHORT,
        "data.root=linked",
        "data.train_split=2024",
        "data.split=[scene-0001,scene-0012]",
        "output_dir=run",
    )
    scores = read_json(tmp_path / "run/metrics.json")
    assert scores["samples"] == 6 and any("official split" in note for note in scores["notes"])


def test_another_dataset_in_the_same_table_format(cli, root, tmp_path):
    """Three cameras of other names and two sizes, no LiDAR, float timestamps, and classes of its own."""
    tables = (root / "v1.0-trainval").rename(root / "annotation")
    names = {"CAM_FRONT": "nose", "CAM_BACK": "tail", "CAM_BACK_LEFT": "flank"}

    def change_captures(records):
        records[:] = [record for record in records if record["filename"].split("/")[1] in names]
        for record in records:
            record["timestamp"] += 0.5
            if (
                "/CAM_BACK/" in record["filename"]
            ):  # Cutting at the right and the bottom keeps the intrinsics.
                Image.open(root / record["filename"]).crop((0, 0, 200, 130)).save(root / record["filename"])
                record.update(width=200, height=130)

    categories = {
        "vehicle.car": "car",
        "movable_object.barrier": "machine.forklift",
        "human.pedestrian.adult": "worker",
    }
    edit_table(tables, "sample_data", change_captures)
    edit_table(
        tables, "sensor", lambda rows: [r.update(channel=names.get(r["channel"], r["channel"])) for r in rows]
    )
    edit_table(tables, "sample", lambda rows: [r.update(timestamp=r["timestamp"] + 0.5) for r in rows])
    edit_table(
        tables, "category", lambda rows: [r.update(name=categories.get(r["name"], r["name"])) for r in rows]
    )
    edit_table(tables, "scene", lambda rows: [r.update(name=f"yard {n}") for n, r in enumerate(rows)])
    edit_table(
        tables,
        "sample_annotation",
        lambda rows: [r.update(num_lidar_pts=-1, visibility_token="") for r in rows],
    )
    with pytest.raises(SystemExit, match=r"has no scene of the split val: .* add a splits.json"):
        cli("train", *SHORT, f"data.root={root}")

    (tables / "splits.json").write_text(
        json.dumps({"train": ["yard 0", "yard 1"], "val": ["yard 3", "yard 4"]})
    )
    classes = "data.classes=[[car,machine],worker]"
    cli("train", *SHORT, f"data.root={root}", classes, "output_dir=run")
    cli("eval", "checkpoint=run/checkpoints/last.ckpt", "data.cameras=[tail,nose]", "output_dir=out")
    cli("score", "results=out/results_nusc.json", f"data.root={root}", classes, "output_dir=scored")
    evaluated, scored = (read_json(tmp_path / name / "metrics.json") for name in ("out", "scored"))
    assert (
        set(evaluated["label_counts"]) == {"car", "machine", "worker"}
        and min(evaluated["label_counts"].values()) > 0
    )
    assert evaluated["label_aps"] == scored["label_aps"] and evaluated["samples"] == 6
    found = [
        box for boxes in read_json(tmp_path / "out/results_nusc.json")["results"].values() for box in boxes
    ]
    assert {box["detection_name"] for box in found} == {"car", "machine", "worker"}
    with pytest.raises(SystemExit, match="has no LiDAR, which this model needs"):
        cli("train", "experiment=voxelnext", f"data.root={root}")


def test_categories_of_no_class_are_refused(cli, root):
    edit_table(
        root / "v1.0-trainval", "category", lambda rows: [r.update(name=r["name"].upper()) for r in rows]
    )
    with pytest.raises(SystemExit, match=r"no annotation is of the classes car, .* set data.classes"):
        cli("train", *SHORT, f"data.root={root}")


def test_unlabelled_scenes_get_no_score(cli, checkpoint, root, tmp_path):
    edit_table(root / "v1.0-trainval", "sample_annotation", list.clear)
    cli("eval", f"checkpoint={checkpoint}", f"data.root={root}", "data.split=[scene-0003]", "output_dir=out")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["results_nusc.json"]


@pytest.mark.parametrize(("pipeline", "unused"), [("lidar", "CAM_BACK"), ("camera", "LIDAR_TOP")])
def test_a_damaged_file_that_only_the_picture_uses_stops_nothing(cli, checkpoints, root, pipeline, unused):
    for file in root.glob(f"samples/{unused}/*"):
        file.write_bytes(b"odd")
    cli("predict", f"checkpoint={checkpoints[pipeline]}", f"data.root={root}")
    with pytest.raises(SystemExit, match=unused):
        cli("show", f"data.root={root}")
