"""scripts/prepare-astyx, on one original frame of each calibration, against the frames that we score on."""

import csv
import json
import runpy
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import yaml
from helpers import ROOT, writable_copy
from PIL import Image

SCRIPT = ROOT / "scripts/prepare-astyx"
FRAMES = ["000100", "000530"]


def prepare(source, destination):
    return subprocess.run([sys.executable, SCRIPT, source, destination], capture_output=True, text=True)


def rows(file):
    return list(csv.DictReader(file.read_text().splitlines()))


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def wanted(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wanted")
    subprocess.run([sys.executable, shared / "astyx/unpack.py", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def made(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("made") / "new/recordings"
    result = prepare(shared / "astyx/original", folder)
    assert result.returncode == 0, result.stderr
    assert "2 of the 546 frames" in result.stdout and "Astyx GmbH, CC BY-NC-SA 4.0" in result.stdout
    return folder


@pytest.fixture
def download(shared, tmp_path):
    return writable_copy(shared / "astyx/original", tmp_path / "download")


def test_the_rig_is_the_same(made, wanted):
    got, want = (yaml.safe_load((folder / "rig.yaml").read_text()) for folder in (made, wanted))
    assert got == want


@pytest.mark.parametrize("table", ["boxes.csv", "frames.csv"])
def test_the_tables_are_the_same(made, wanted, table):
    want = [row for row in rows(wanted / table) if row["frame"] in FRAMES]
    assert want and rows(made / table) == want


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("sensor", ["lidar", "radar"])
def test_the_scans_are_the_same(made, wanted, sensor, frame):
    got, want = (np.load(folder / sensor / f"{frame}.npy") for folder in (made, wanted))
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("frame", FRAMES)
def test_the_images_are_the_same(made, wanted, frame):
    got, want = (np.array(Image.open(folder / f"front/{frame}.jpg"), int) for folder in (made, wanted))
    # JPEG libraries may differ a little. Any other of Pillow's filters is off by over 0.7.
    assert got.shape == want.shape and np.abs(got - want).mean() < 0.25


def test_every_frame_gets_its_scene_and_the_rest_are_the_test_split(wanted):
    scene_and_split = runpy.run_path(str(SCRIPT))["scene_and_split"]
    got = {f"{number:06}": scene_and_split(f"{number:06}") for number in range(546)}
    for row in rows(wanted / "frames.csv"):
        assert got.pop(row["frame"]) == (row["scene"], row["split"])
    assert Counter(got.values()) == {(f"block{block:02}", "test"): 26 for block in (6, 13, 15, 19)}


def test_a_class_of_two_words_gets_one_name(download, tmp_path):
    file = download / "groundtruth_obj3d/000100.json"
    file.write_text(file.read_text().replace('"Car"', '"Towed Object"', 1))
    assert prepare(download, tmp_path / "out").returncode == 0
    assert [row["class"] for row in rows(tmp_path / "out/boxes.csv")[:2]] == ["towed_object", "car"]


@pytest.mark.parametrize("lost", ["groundtruth_obj3d/000100.json", "radar_6455/000100.txt"])
def test_an_incomplete_frame_is_left_out_and_the_second_calibration_alone_gives_the_same(
    download, made, tmp_path, lost
):
    (download / lost).unlink()
    (download / "camera_front/Thumbs.db").touch()
    result = prepare(download, tmp_path / "out")
    assert result.returncode == 0
    assert result.stderr == f"Frame 000100 is left out: it has no file in {lost.partition('/')[0]}/\n"
    want = {file: content for file, content in contents(made).items() if file.stem != "000100"}
    for file, content in want.items():
        if file.suffix == ".csv":
            want[file] = b"".join(line for line in content.splitlines(True) if b"000100," not in line)
    assert contents(tmp_path / "out") == want


def test_nothing_is_overwritten(shared, made):
    before = contents(made)
    result = prepare(shared / "astyx/original", made)
    assert result.returncode == 1 and "exists already" in result.stderr
    assert contents(made) == before


def refusal(source, tmp_path):
    """The message of a run that fails and leaves nothing behind."""
    result = prepare(source, tmp_path / "out")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert [each.name for each in tmp_path.iterdir()] == ["download"]
    return result.stderr


@pytest.mark.parametrize(
    "broken",
    [
        "calibration/000530.json",
        "camera_front/000530.jpg",
        "groundtruth_obj3d/000530.json",
        "lidar_vlp16/000530.txt",
        "radar_6455/000530.txt",
    ],
)
def test_a_truncated_file_is_named(download, tmp_path, broken):
    file = download / broken
    file.write_bytes(file.read_bytes()[:45])
    assert f"cannot read {file}" in refusal(download, tmp_path)


def test_another_camera_is_refused(download, tmp_path):
    file = download / "calibration/000530.json"
    calibration = json.loads(file.read_text())
    calibration["sensors"][2]["calib_data"]["K"][0][0] += 10
    file.write_text(json.dumps(calibration))
    assert "intrinsics differ between frames 000100 and 000530" in refusal(download, tmp_path)
    Image.new("RGB", (1024, 309)).save(download / "camera_front/000100.jpg")
    assert "000100.jpg: its size is (1024, 309)" in refusal(download, tmp_path)


def test_a_folder_without_frames_is_refused(download, tmp_path):
    assert "name the folder dataset_astyx_hires2019" in refusal(tmp_path, tmp_path)
    shutil.rmtree(download / "lidar_vlp16")
    assert "has no lidar_vlp16/:" in refusal(download, tmp_path)
    (download / "lidar_vlp16").mkdir()
    assert "no frame of" in refusal(download, tmp_path)
