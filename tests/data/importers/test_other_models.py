"""An imported dataset with a model, or a submission file, that was made for another one."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import TINY, TINY_VOXELNEXT, read_json
from PIL import Image

from flashbev_det.core.classes import NUSCENES
from flashbev_det.inference.export import exporter as export

UNTRAINED = ["trainer.max_steps=0", "trainer.accelerator=cpu", "data.num_workers=0"]
CAMERA_RUN = [*TINY, *UNTRAINED, "model.tasks.masks=null", "model.head.score_threshold=0.001"]


def test_a_test_set_need_not_have_every_class(cli, imported, source):
    imported(source)
    cli("train", *CAMERA_RUN, "data.root=out", "output_dir=run")
    table = source / "boxes.csv"
    table.write_text(table.read_text("utf-8").replace("vélo cargo", "forklift"), "utf-8")
    imported(source, to="other")

    model = "checkpoint=run/checkpoints/last.ckpt", "data.root=other"
    cli("predict", *model, "pictures=false")
    cli("eval", *model, "output_dir=scores")
    results = "results=scores/results_nusc.json", "data.root=other", "data.classes=[forklift,vélo cargo]"
    cli("score", *results, "output_dir=again")
    for folder in ("scores", "again"):
        scores = read_json(Path(folder, "metrics.json"))
        assert scores["label_counts"] == {"forklift": 1, "vélo cargo": 0}
        assert any("left out of the means: vélo cargo." in note for note in scores["notes"])
    for verb in (["train", *CAMERA_RUN], ["show", *TINY], ["show"], ["check"]):
        with pytest.raises(SystemExit, match="vélo cargo is none of the dataset's categories"):
            cli(*verb, *results[1:])


def test_a_datasets_scan_layout_comes_before_the_checkpoints(cli, imported, source):
    imported(source, "data.scan_columns=[x,y,z,intensity]")
    cli("train", *TINY_VOXELNEXT, *UNTRAINED, "data.root=out", "output_dir=run")
    model = "checkpoint=run/checkpoints/last.ckpt", "model.head.score_threshold=0.001"
    cli("eval", *model, "output_dir=want")
    for scan in source.glob("roof/*"):
        np.save(scan, np.load(scan)[:, [1, 0, 2, 3]])
    imported(source, "data.scan_columns=[y,x,z,intensity]", to="other")
    cli("eval", *model, "data.root=other", "output_dir=got")
    got, want = (read_json(Path(folder, "results_nusc.json"))["results"] for folder in ("got", "want"))
    assert got == want and want["0010"]


def one_box_as(name):
    """A submission file with the box of the frame 0010, which is all of val."""
    box = {"translation": [23.125, 6, 1.375], "size": [1.5, 3, 1.75], "rotation": [0, 0, 0, 1]}
    box |= {"velocity": [0, 0], "detection_name": name, "detection_score": 0.5, "attribute_name": ""}
    Path("results.json").write_text(json.dumps({"results": {"0010": [box]}}))
    return "results=results.json", "data.root=out", "output_dir=scores"


def test_a_file_of_other_classes_is_told_the_setting(cli, imported, source):
    imported(source)
    for verb in ("analyze", "track", "score"):
        with pytest.raises(SystemExit, match=r"'car', which is none of .* with data\.classes") as refusal:
            cli(verb, *one_box_as("car"))
    cli("score", *one_box_as("car"), str(refusal.value).split()[-1])
    assert len(read_json(Path("scores/metrics.json"))["label_counts"]) == 10

    # Only the first scene has a vélo cargo, so it lowers the score only where that scene is scored.
    both = "data.split=[yard 9,yard 10]"
    for overrides, mean_ap in (([], 1), ([both], 0.5), ([both, "data.classes=[forklift]"], 1)):
        arguments = one_box_as("forklift")
        content = read_json(Path("results.json"))
        first = {"translation": [1207.75, -2298.25, 1.1], "rotation": [1, 0, 0, 1]}
        content["results"]["0008"] = [content["results"]["0010"][0] | first]
        Path("results.json").write_text(json.dumps(content))
        cli("score", *arguments, *overrides)
        scores = read_json(Path("scores/metrics.json"))
        assert scores["mean_ap"] == pytest.approx(mean_ap)
        assert ("no box of vélo cargo. If its model has fewer" in str(scores["notes"])) == (mean_ap < 1)


@pytest.mark.parametrize("task", ["detection", "tracking"])
@pytest.mark.parametrize(
    ("category", "message"),
    [("Car", "the categories Car: it knows only"), ("vehicle.car", "a split val of other")],
)
def test_what_the_devkit_cannot_score_is_refused_at_once(cli, imported, source, task, category, message):
    table = source / "boxes.csv"
    table.write_text(table.read_text("utf-8").replace("forklift", category), "utf-8")
    imported(source)
    official = "scoring.official=true", f"data.classes=[{','.join(NUSCENES.names)}]"
    with pytest.raises(SystemExit, match=f"the devkit cannot score {message}"):
        cli("score", *one_box_as("car"), f"task={task}", *official)


def test_a_camera_model_without_objects_or_cameras(cli, imported, source, checkpoint, capsys):
    imported(source)
    cli("eval", f"checkpoint={checkpoint}", "data.root=out")
    assert "centre cell" not in capsys.readouterr().out
    (source / "rig.yaml").write_text("lidar: {name: roof}")
    imported(source, to="scans")
    with pytest.raises(SystemExit, match=r"needs cameras, but scans/v1\.0-trainval has none"):
        cli("train", *CAMERA_RUN, "data.root=scans")


@pytest.mark.parametrize("rig", ["data.root=out", "frame=frame.yaml"])
def test_an_export_takes_each_view_of_a_lens(cli, imported, source, checkpoint, monkeypatch, rig):
    monkeypatch.setattr(export, "package", lambda module, _, path: path.touch() or module)  # No compiler.
    camera = yaml.safe_load((source / "rig.yaml").read_text())["cameras"][0]
    camera |= {"distortion": [-0.1, 0, 0, 0], "pinhole_views": [{"yaw": 20}, {"yaw": -20}]}
    (source / "rig.yaml").write_text(yaml.safe_dump({"cameras": [camera]}))
    Path("frame.yaml").write_text(yaml.safe_dump({"cameras": [camera | {"image": f"{source}/bow/0008.png"}]}))
    imported(source)
    cli(
        "export",
        f"checkpoint={checkpoint}",
        "format=aoti",
        "device=cpu",
        "batch_size=2",
        rig,
        "output_dir=to",
    )
    description = read_json(Path("to/model.json"))
    assert description["rig"]["cameras"] == ["bow, view 1", "bow, view 2"]
    height, width = np.asarray(Image.open(source / "bow/0008.png")).shape[:2]
    assert (
        description["inputs"]["image_bow"]["shape"] == [2, height, width, 3]
        and len(description["inputs"]) == 1
    )


def test_a_class_that_no_model_can_have_is_refused(imported, source):
    table = source / "boxes.csv"
    table.write_text(table.read_text("utf-8").replace("vélo cargo", "${x}"), "utf-8")
    with pytest.raises(SystemExit, match=r"boxes\.csv, line 3: the class \$\{x\} contains"):
        imported(source)
