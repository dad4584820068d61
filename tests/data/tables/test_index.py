import json
import shutil

import numpy as np
import pytest
from helpers import edit_table, writable_copy
from nuscenes import NuScenes

from flashbev_det.core.errors import UserError
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split


@pytest.fixture
def copy(world, tmp_path):
    return writable_copy(world, tmp_path / "copy")


def test_annotations_equal_the_devkits(shared):
    root = shared / "nuscenes/mini_val_tables"
    devkit, index = NuScenes("v1.0-mini", str(root), verbose=False), open_dataset(root, None)
    tokens = index.keyframes.token.tolist()
    samples = [devkit.get("sample", token) for token in tokens]
    assert [tokens[row] if row >= 0 else "" for row in index.keyframes.previous] == [
        s["prev"] for s in samples
    ]

    boxes, cuboids = (
        [devkit.get_box(token) for s in samples for token in s["anns"]],
        index.annotations.boxes.cuboids,
    )
    assert len(boxes) == 4514
    np.testing.assert_allclose(cuboids.corners()[:, 0], [box.corners()[:, 0] for box in boxes], atol=1e-9)
    velocities = np.array([devkit.box_velocity(box.token) for box in boxes])
    assert np.isnan(velocities).any()
    np.testing.assert_allclose(cuboids.velocity[:, :2], velocities[:, :2], atol=1e-12)


def test_an_absent_scene_is_left_out_and_counted(copy, caplog):
    for image in copy.glob("samples/CAM_*/scene-0001__*"):
        image.unlink()
    shutil.rmtree(copy / "samples/LIDAR_TOP")
    index = open_dataset(copy, None)
    with caplog.at_level("INFO"):
        split = select_split(index, "train", images=True)
    assert "train: 2 of 700 scenes, 6 samples" in caplog.text
    assert split.keyframes.previous.tolist() == [-1, 0, 1, -1, 3, 4]
    assert set(split.annotations.boxes.sample) == set(range(6))
    assert len(select_split(index, "train", images=False).keyframes) == 9


def test_a_missing_image_is_named(copy):
    image = next(copy.glob("samples/CAM_BACK/scene-0001__*"))
    image.unlink()
    with pytest.raises(UserError, match=image.name):
        select_split(open_dataset(copy, None), "train", images=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_tables_saved_by_an_editor_read_the_same(world, copy, encoding):
    for table in copy.glob("v1.0-trainval/*.json"):
        table.write_text(json.dumps(json.loads(table.read_text()), indent=1), encoding, newline="\r\n")
    got, want = (open_dataset(root, None).annotations.boxes.cuboids.flat() for root in (copy, world))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        ("sample_annotation", lambda records: records[0].pop("size"), "'size'"),
        (
            "sample_annotation",
            lambda records: records[0].update(instance_token="lost"),
            r"sample_annotation.json: record \w+ names the token 'lost', which is not in instance.json",
        ),
        (
            "ego_pose",
            lambda records: records[0].update(translation=[0, None, 0]),
            "translation is not finite",
        ),
        ("ego_pose", lambda records: records.pop(0), "which is not in ego_pose.json"),
        ("sample_data", list.clear, "has no record with is_key_frame"),
    ],
)
def test_a_broken_table_is_explained(copy, table, change, message):
    edit_table(copy / "v1.0-trainval", table, change)
    with pytest.raises(UserError, match=message):
        select_split(open_dataset(copy, None), "train", images=True)


def test_a_missing_table_and_a_wrong_root_are_named(copy):
    with pytest.raises(UserError, match=f"is not a nuScenes root, .* try {copy}$"):
        open_dataset(copy / "v1.0-trainval", None)
    (copy / "v1.0-trainval/ego_pose.json").unlink()
    with pytest.raises(UserError, match=r"the table .*ego_pose\.json is missing"):
        open_dataset(copy, None)


def test_a_truncated_table_is_named(copy):
    (copy / "v1.0-trainval/scene.json").write_text('[{"token": "a", ')
    with pytest.raises(UserError, match=r"scene\.json is not valid JSON"):
        open_dataset(copy, None)


def test_a_visibility_may_be_a_number(world, copy):
    edit_table(
        copy / "v1.0-trainval",
        "sample_annotation",
        lambda rows: [r.update(visibility_token=int(r["visibility_token"])) for r in rows],
    )
    got, want = (open_dataset(root, None).annotations.is_hidden for root in (copy, world))
    assert want.any() and (got == want).all()
