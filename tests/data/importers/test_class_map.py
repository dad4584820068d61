"""`data.class_map`, and the labels that belong to no class."""

from collections import Counter
from pathlib import Path

import pytest
from helpers import TINY, read_json

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.core.classes import NUSCENES
from flashbev_det.core.errors import UserError
from flashbev_det.data.tables.root import open_data
from flashbev_det.settings.data import SensorSource

NAMES = ["Car", "Car", "Van", "Person", "Tram"]


def label(source, names):
    rows = [f"{frame},{name},{9 + 5 * n},2,1,4,2,2,0" for frame in (8, 10) for n, name in enumerate(names)]
    (source / "boxes.csv").write_text("\n".join(["frame,class,x,y,z,length,width,height,yaw", *rows]))
    return source


def counts(index):
    return Counter([*index.classes.names, None][each] for each in index.annotations.boxes.label)


@pytest.mark.parametrize(
    ("class_map", "want"),
    [
        ({"Person": "pedestrian", "Van": "car"}, {"car": 6, "pedestrian": 2, "Tram": 2}),
        ({"van": "Car"}, {"Car": 6, "Person": 2, "Tram": 2}),
        ({"Van": "Car", "Car": "Van"}, {"Van": 4, "Person": 2, "Tram": 2, "Car": 2}),
    ],
)
def test_default_classes_follow_the_map(imported, source, class_map, want):
    imported(label(source, NAMES))
    index = open_data(SensorSource(root="out", class_map=class_map))
    assert index.classes.names == tuple(want) and counts(index) == want


def test_nuscenes_classes_merge_within_their_groups(world):
    before = counts(open_data(SensorSource(root=str(world))))
    index = open_data(SensorSource(root=str(world), class_map={"truck": "car", "vehicle.bicycle": "bike"}))
    assert index.classes.groups[:2] == (("car",), ("construction_vehicle",))
    assert index.classes.groups[4] == ("motorcycle", "bike")
    assert len(index.classes.names) == len(NUSCENES.names) - 1
    assert counts(index)["car"] == before["car"] + before["truck"] > before["car"]
    assert counts(index)["bike"] == before["bicycle"] > 0


def test_labels_of_no_class_are_reported(cli, imported, source, capsys):
    imported(label(source, NAMES))
    cli("check", "data.root=out", "data.classes=[Person]", "data.class_map={Van:Car}")
    printed = capsys.readouterr().out
    assert "8 labels belong to no class" in printed and "Car (6), Tram (2)." in printed


def test_only_a_checkpoints_map_may_name_what_a_dataset_lacks(cli, imported, source):
    imported(label(source, NAMES))
    with pytest.raises(UserError, match=r"class_map: Bus is none of the dataset's categories: Car, Van"):
        open_data(SensorSource(root="out", class_map={"Bus": "Car"}))
    quick = "trainer.accelerator=cpu", "trainer.max_steps=1", "data.num_workers=0", "output_dir=run"
    cli("train", *TINY, "data.root=out", "data.class_map={Van:car,Tram:car}", *quick)
    assert read_checkpoint("run/checkpoints/last.ckpt").data.classes == ["car", "Person"]

    imported(label(source, ["Van", "Person"]), to="other")
    evaluation = "eval", "checkpoint=run/checkpoints/last.ckpt", "data.root=other"
    cli(*evaluation, "output_dir=eval")
    assert read_json(Path("eval/metrics.json"))["label_counts"] == {"car": 1, "Person": 1}
    with pytest.raises(SystemExit, match="Tram is none of"):
        cli(*evaluation, "data.class_map={Tram:car}")
