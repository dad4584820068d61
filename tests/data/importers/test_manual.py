"""What docs/import.md says is enough, is enough."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, blocks, manual_camera, read_json
from PIL import Image

from flashbev_det.core.errors import UserError
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.usable import check_lenses


def test_the_examples_import(imported, tmp_path):
    source = tmp_path / "recordings"
    for sensor in ("front", "roof"):
        (source / sensor).mkdir(parents=True)
    for frame in ("000123", "000124"):
        Image.new("RGB", (1600, 900)).save(source / f"front/{frame}.jpg")
        np.save(source / f"roof/{frame}.npy", [[12, -3, -1, 50]])
    [lidar] = blocks("import.md", "yaml")
    texts = [manual_camera(in_rig=True) + lidar, *blocks("import.md", "csv")]
    for name, text in zip(("rig.yaml", "boxes.csv", "frames.csv"), texts, strict=True):
        (source / name).write_text(text)
    boxes = imported(source).annotations.boxes
    np.testing.assert_allclose(boxes.cuboids.velocity, [[3, 0.4, 0]] * 2)
    assert boxes.points.tolist() == [1, 1]


def test_the_optional_keys_import(imported, source):
    for sensor in ("nose", "corner"):
        shutil.copytree(source / "roof", source / sensor)
    (source / "bow").rename(source / "front")
    for name, old, new in (("rig.yaml", "bow", "front"), ("frames.csv", "yard 10", "north")):
        (source / name).write_text((source / name).read_text().replace(old, new))
    with (source / "rig.yaml").open("a") as file:
        file.write(*blocks("import.md", "yml"))
    index = imported(source)
    assert index.radars.channels.tolist() == ["nose"] and index.labelled.range == 80
    assert index.scans.lidar_count == 2
    assert index.keyframes.ego_from_camera[:, 0, 0, 3].tolist() == [1.72, 1.7, 1.7]


def test_the_listed_fields_are_enough_and_needed(cli, imported, source):
    want, bare = imported(source), Path("out/bare")
    rows = re.findall(r"(?m)^\| `(\w+\.json)` \| (`.*?) \|", (ROOT / "docs/import.md").read_text("utf-8"))
    needed = {table: ["token", *re.findall(r"`(\w+)`", fields)] for table, fields in rows}

    def write(table, fields):
        records = read_json(Path("out/v1.0-trainval", table))
        (bare / table).write_text(json.dumps([{name: each[name] for name in fields} for each in records]))

    bare.mkdir()
    for table, fields in needed.items():
        write(table, fields)
    shutil.copy("out/v1.0-trainval/splits.json", bare)
    cli("check", "data.root=out", "data.version=bare")
    got = open_dataset("out", "bare").annotations.boxes.cuboids
    np.testing.assert_array_equal(got.corners(), want.annotations.boxes.cuboids.corners())
    for table, fields in needed.items():
        for field in fields:
            write(table, set(fields) - {field})
            with pytest.raises(UserError):
                check_lenses(open_dataset("out", "bare", cached=False), slice(None))
        write(table, fields)


def test_a_datasets_defaults_are_checked(cli, imported, source):
    imported(source)
    for content, message in (('{"clases": []}', "unknown field 'clases'"), ('{"classes": 3}', "must list")):
        Path("out/v1.0-trainval/flashbev.json").write_text(content)
        with pytest.raises(SystemExit, match=rf"flashbev\.json.* {message}"):
            cli("check", "data.root=out")
