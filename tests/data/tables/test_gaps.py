"""Tables that lack something, or word it differently, and are still usable."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from helpers import data_settings, edit_table, needs, read_json
from nuscenes import NuScenes

from flashbev_det.core.errors import UserError
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_ops import BEVGrid

GRID = BEVGrid(*[(-50, 50, 8)] * 3)


def assert_same_arrays(got, want):
    for name in ("keyframes", "scans", "annotations"):
        np.testing.assert_equal(asdict(getattr(got, name)), asdict(getattr(want, name)))


def drop(tables, name, unwanted):
    (tables / f"{name}.json").write_text(
        json.dumps([row for row in read_json(tables / f"{name}.json") if not unwanted(row)])
    )


@pytest.mark.parametrize(
    ("tokens", "levels"),
    [
        (["0", "1", "2", "3"], ["v0-40", "v40-60", "v60-80", "v80-100"]),
        (["4", "3", "2", "1"], ["none", "partial", "most", "full"]),
        ([7, 1, 9, 0], ["V20-40", "40-60%", "v60-80", "Full"]),
        (["d", "c", "b", "a"], [1, 2, 3, 4]),
    ],
    ids=["from_zero", "t4", "numbers", "truckscenes"],
)
def test_visibility_is_the_level_of_a_token(world, tables, tokens, levels):
    devkit = NuScenes("v1.0-trainval", str(world), verbose=False)
    rows = [{"token": token, "level": level} for token, level in zip(tokens, levels, strict=True)]
    (tables / "visibility.json").write_text(json.dumps(rows))
    edit_table(
        tables,
        "sample_annotation",
        lambda rows: [r.update(visibility_token=tokens[int(r["visibility_token"]) - 1]) for r in rows],
    )
    index = open_dataset(tables.parent, None)
    boxes = [box for token in index.keyframes.token for box in devkit.get("sample", token)["anns"]]
    want = [devkit.get("sample_annotation", box)["visibility_token"] == "1" for box in boxes]
    assert index.annotations.is_hidden.tolist() == want and any(want) and not index.remarks


@pytest.mark.parametrize("levels", [["poor", "fair", "good", "best"], [0, 1, 2, 3]])
def test_an_unknown_visibility_is_not_guessed(tables, levels):
    edit_table(tables, "visibility", lambda rows: [r.update(level=levels[n]) for n, r in enumerate(rows)])
    index = open_dataset(tables.parent, None)
    assert not index.annotations.is_hidden.any() and str(levels[0]) in index.remarks[0]


@pytest.mark.parametrize(("table", "notes"), [("log", 0), ("map", 0), ("visibility", 1)])
def test_a_table_that_is_not_needed_may_be_missing(world, tables, table, notes):
    (tables / f"{table}.json").unlink()
    index = open_dataset(tables.parent, None)
    assert_same_arrays(index, open_dataset(world, None))
    assert len(index.remarks) == notes


def test_labels_may_lack_attributes_or_be_missing(tables):
    (tables / "attribute.json").unlink()
    index = open_dataset(tables.parent, None)
    assert not index.annotations.boxes.attribute.any() and "attribute.json" in index.remarks[0]
    (tables / "instance.json").unlink()
    with pytest.raises(UserError, match=r"instance\.json is missing"):
        open_dataset(tables.parent, None)
    for table in ("sample_annotation", "category", "visibility"):
        (tables / f"{table}.json").unlink()
    split = select_split(open_dataset(tables.parent, None), "val", images=True)
    assert split.is_unlabelled and len(split.keyframes) == 6 and "has no labels" in split.notes[-1]


def test_repeated_records_and_windows_paths_read_the_same(world, tables):
    for table in ("sensor", "sample", "sample_annotation"):
        edit_table(tables, table, lambda rows: rows.extend(rows[:3]))
    edit_table(
        tables,
        "sample_data",
        lambda rows: [r.update(filename=r["filename"].replace("/", "\\")) for r in rows],
    )
    assert_same_arrays(open_dataset(tables.parent, None), open_dataset(world, None))


@pytest.mark.parametrize("table", ["scene", "sample"])
def test_an_excerpt_that_cuts_one_table_keeps_the_rest(world, tables, table):
    gone = read_json(tables / "scene.json")[0]["token"]
    drop(tables, table, lambda row: gone in (row["token"], row.get("scene_token")))
    got, want = (
        select_split(open_dataset(root, None), ["scene-0002"], sweeps=3) for root in (tables.parent, world)
    )
    columns = [asdict(split.annotations) for split in (got, want)]
    for each in columns:  # Objects are numbered within their whole dataset.
        each["instance"] = np.unique(each["instance"], return_inverse=True)[1]
    np.testing.assert_equal(*columns)
    clouds = [split.scans.file[split.scans.history(split.keyframes.scan, 3)] for split in (got, want)]
    np.testing.assert_array_equal(*clouds)
    assert any("records of sample_annotation.json belong to no" in note for note in got.notes)


def test_a_dangling_link_ends_its_track_as_an_empty_one_does_in_the_devkit(tables):
    def cut_tracks(link):
        edit_table(tables, "sample_annotation", lambda rows: [r.update(next=link) for r in rows[::2]])

    cut_tracks("")
    (tables.parent / "maps").symlink_to((tables.parent / "samples").readlink().with_name("maps"))
    devkit = NuScenes("v1.0-trainval", str(tables.parent), verbose=False)
    cut_tracks("left out")
    index = open_dataset(tables.parent, None)
    want = [
        devkit.box_velocity(box) for t in index.keyframes.token for box in devkit.get("sample", t)["anns"]
    ]
    np.testing.assert_allclose(index.annotations.boxes.cuboids.velocity[:, :2], np.array(want)[:, :2])
    assert "next links of sample_annotation.json" in index.remarks[0]


def test_sweeps_without_a_pose_end_their_chain(tables):
    unposed = {r["ego_pose_token"] for r in read_json(tables / "sample_data.json") if not r["is_key_frame"]}
    drop(tables, "ego_pose", lambda row: row["token"] in unposed)
    index = open_dataset(tables.parent, None)
    assert index.scans.previous.tolist() == list(range(15)) and "prev links" in index.remarks[0]


@pytest.mark.parametrize("marked", [False, True], ids=["no_record", "is_valid_false"])
@pytest.mark.parametrize(("channel", "frame"), [("CAM_FRONT", "camera"), ("LIDAR_TOP", "lidar")])
def test_a_grid_stays_on_a_sensor_that_dropped_a_frame(world, tables, channel, frame, marked):
    clean = select_split(open_dataset(world, None), "val")
    token = clean.keyframes.token[3]  # The first of its scene, after one with another calibration.

    def is_lost(row):
        return row["sample_token"] == token and f"/{channel}/" in row["filename"]

    if marked:
        edit_table(tables, "sample_data", lambda rows: [r.update(is_valid=not is_lost(r)) for r in rows])
    else:
        drop(tables, "sample_data", is_lost)
    index, settings = open_dataset(tables.parent, None), data_settings("data.image_size=[32,64]")
    got, want = (
        FrameDataset(split, settings, needs(GRID, frame))
        for split in (select_split(index, "val", images=True), clean)
    )
    np.testing.assert_allclose(got.ego_from_grid(3), want.ego_from_grid(3), atol=1e-9)
    seen, whole = got[3].frame.cameras, want[3].frame.cameras
    assert torch.equal(seen.images[1:], whole.images[1:])
    assert bool(seen.image_from_grid[0].any()) == (channel == "LIDAR_TOP")

    with_lidar = select_split(index, "val", sweeps=4)
    assert (token in with_lidar.keyframes.token) == (channel != "LIDAR_TOP")
    assert token in (with_lidar if channel == "LIDAR_TOP" else got.split).notes[-1]
    assert b"" not in set(index.scans.file[index.scans.history(with_lidar.keyframes.scan, 4)].flat)


def test_a_sample_without_any_record_is_left_out(world, tables):
    tokens = open_dataset(world, None).keyframes.token.tolist()
    drop(tables, "sample_data", lambda row: row["sample_token"] == tokens[1])
    index = open_dataset(tables.parent, None)
    assert index.keyframes.token.tolist() == [tokens[0], *tokens[2:]] and tokens[1] in index.remarks[0]


def test_a_scene_of_splits_json_that_does_not_exist_is_named(cli, tables, caplog, capsys):
    splits = {"night": ["scene-0003", "scene-003"], "rain": ["scene-0012 "]}
    (tables / "splits.json").write_text(json.dumps(splits))
    index = open_dataset(tables.parent, None)
    split = select_split(index, "night")
    assert len(split.keyframes) == 3 and "'scene-003'" in split.notes[-1] and "'scene-003'" in caplog.text
    with pytest.raises(UserError, match="do not exist: 'scene-0012 '"):
        select_split(index, "rain")
    cli("check", f"data.root={tables.parent}")
    assert "do not exist: 'scene-003'" in capsys.readouterr().out
