"""Folders that people have labelled in SUSTechPOINTS, and that no `predict` wrote."""

import json

import numpy as np
import pytest
from PIL import Image

EXTRINSIC = [0, -1, 0, 0, 0, 0, -1, -0.3, 1, 0, 0, -0.5, 0, 0, 0, 1]


def label(x=10, y=2, turn=(0, 0, 0.5), scale=(4, 2, 1.5), **others):
    vectors = {"position": (x, y, -1.05), "scale": scale, "rotation": turn}
    psr = {name: dict(zip("xyz", values, strict=True)) for name, values in vectors.items()}
    return {"psr": psr, "obj_type": "Car", "obj_id": "4", "obj_attr": "door open", "annotator": "i"} | others


@pytest.fixture
def scenes(tmp_path):
    """Two scenes, whose frames have the same names."""
    for scene in (tmp_path / "data/north", tmp_path / "data/south"):
        for folder in ("lidar", "label", "camera/front", "calib/camera"):
            (scene / folder).mkdir(parents=True)
        calibration = {"extrinsic": EXTRINSIC, "intrinsic": [100, 0, 64, 0, 100, 36, 0, 0, 1]}
        (scene / "calib/camera/front.json").write_text(json.dumps(calibration))
        for frame in ("0", "1", "2"):
            points = np.random.default_rng(0).uniform((-15, -8, -2, 0), (15, 8, 1, 1), (100, 4))
            points.astype("<f4").tofile(scene / f"lidar/{frame}.bin")
            Image.new("RGB", (128, 72)).save(scene / f"camera/front/{frame}.jpg")
            (scene / f"label/{frame}.json").write_text(json.dumps([label()]))
    return tmp_path / "data"


def test_both_branches_of_the_tool_are_read(imported, scenes):
    tilted = label(turn=(0.1, 0.2, 0.5), obj_id=4)
    loose = [label(y=side, obj_id="undefined") for side in (-4, -8)]
    (scenes / "north/label/0.json").write_text(json.dumps({"objs": [tilted, *loose], "frame": "0"}))
    (scenes / "north/label/1.json").write_text("[]")
    (scenes / "south/label/2.json").unlink()
    index = imported(scenes, "format=sustechpoints")

    labelled = index.keyframes.token[index.annotations.boxes.sample].tolist()
    assert labelled == ["north-0"] * 3 + ["north-2", "south-0", "south-1"]
    assert "north-1" in index.keyframes.token and len(set(index.annotations.instance)) == 4
    cuboids = index.annotations.boxes.cuboids
    [row] = np.flatnonzero(cuboids.axes[:, 2, 2] < 0.99)
    np.testing.assert_allclose(cuboids.centre[row], [10, 2, 0.75])
    cos, sin = np.cos([0.1, 0.2, 0.5]), np.sin([0.1, 0.2, 0.5])
    about_x = np.array([[1, 0, 0], [0, cos[0], -sin[0]], [0, sin[0], cos[0]]])
    about_y = np.array([[cos[1], 0, sin[1]], [0, 1, 0], [-sin[1], 0, cos[1]]])
    about_z = np.array([[cos[2], -sin[2], 0], [sin[2], cos[2], 0], [0, 0, 1]])
    np.testing.assert_allclose(cuboids.axes[row], about_x @ about_y @ about_z, atol=1e-9)
    np.testing.assert_allclose(
        index.keyframes.ego_from_camera[0, 0, :3, 2:], [[1, 0.5], [0, 0], [0, 1.5]], atol=1e-9
    )


def test_a_projection_and_a_frames_own_calibration_are_heeded(imported, scenes):
    own = {"extrinsic": EXTRINSIC, "intrinsic": [100, 0, 64, 20, 0, 100, 36, 0, 0, 0, 1, 0]}
    (scenes / "north/calib/camera/front").mkdir()
    (scenes / "north/calib/camera/front/1.json").write_text(json.dumps(own))
    index = imported(scenes, "format=sustechpoints")
    np.testing.assert_allclose(index.keyframes.ego_from_camera[:3, 0, 1, 3], [0, 0.2, 0], atol=1e-9)


def test_labels_of_unknown_clouds_are_not_added_to_other_recordings(imported, source, scenes):
    with pytest.raises(SystemExit, match=r"north has no flashbev\.json"):
        imported(source, f"labels={scenes}")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("label/1.json", '[{"psr": ', r"1\.json is not valid JSON"),
        ("label/1.json", [{"obj_type": "Car"}], r"1\.json is malformed.*psr"),
        ("label/1.json", [label(), label(scale=(4, 0, 1))], r"1\.json, box 2.*scale"),
        ("label/1.json", [label(), label(y=9)], r"1\.json, box 2.*track 4"),
        ("label/7.json", [label()], r"7\.json is of no scan"),
        ("calib/camera/front.json", {"extrinsic": [0] * 16, "intrinsic": [1] * 9}, r"front\.json.*rotation"),
        ("calib/camera/front.json", {"extrinsic": EXTRINSIC, "intrinsic": [1]}, r"front\.json.*intrinsic"),
    ],
)
def test_a_fault_is_named_by_its_file(imported, scenes, file, content, cause):
    (scenes / "north" / file).write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(SystemExit, match=cause):
        imported(scenes, "format=sustechpoints")
