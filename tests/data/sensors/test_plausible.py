"""Values that cannot be right are refused, and by the same rules in tables and in frame files."""

import json

import numpy as np
import pytest
from helpers import edit_table, read_json

from flashbev_det.core.errors import UserError
from flashbev_det.data.sensors import plausibility
from flashbev_det.data.synthetic.scale import write_scale_dataset
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.inference.frame_file import read_frame
from flashbev_ops import lowlevel


def change_all(tables, name, field, change):
    edit_table(tables, name, lambda rows: [row.update({field: change(row.get(field))}) for row in rows])


def times(factor):
    return lambda values: np.multiply(values, factor).tolist()


def w_last(rotation):
    return [*rotation[1:], rotation[0]]


def change_front_camera(tables, field, change):
    """Returns a frame file of the same camera."""
    shots = [row for row in read_json(tables / "sample_data.json") if "/CAM_FRONT/" in row["filename"]]
    tokens, changed = {shot["calibrated_sensor_token"] for shot in shots}, []

    def edit(rows):
        for row in rows:
            if row["token"] in tokens:
                row[field] = change(row.get(field))
                changed.append(row)

    edit_table(tables, "calibrated_sensor", edit)
    entry = {"name": "CAM_FRONT", "image": shots[0]["filename"], **changed[0]}
    entry["intrinsic"] = entry.pop("camera_intrinsic")
    (file := tables.parent / "rig.json").write_text(json.dumps({"cameras": [entry]}))
    return file


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("camera_intrinsic", times([[2.4], [2.4], [1]]), "image of 256 x 144: .* is outside"),
        ("camera_intrinsic", times([[1.5], [1.5], [1]]), r"suits one of about 39\d x 23\d"),
        ("camera_intrinsic", times([[0.5], [0.5], [1]]), r"suits one of about 13\d x 7\d"),
        ("camera_intrinsic", times([[1 / 256], [1 / 144], [1]]), "must be in pixels"),
        ("camera_intrinsic", lambda _: [[200, 0, 72], [0, 200, 128], [0, 0, 1]], "about 144 x 256"),
        ("camera_intrinsic", lambda matrix: np.transpose(matrix).tolist(), "must have the rows"),
        ("camera_intrinsic", times([[1, 1, 1], [1, 40, 1], [1, 1, 1]]), "must be about equal"),
        ("camera_distortion", lambda _: [-0.31, 0.11], r"\(camera_distortion\) must have 4, 5, .* not 2"),
        ("distCoeffs", lambda _: [[-30, 0, 0, 0]], "turns back 6 degrees from the axis"),
        ("distortion_model", lambda _: "fisheye624", "must be pinhole or fisheye"),
        ("pinhole_views", lambda _: [{"yaw": 0}, {"yaw": 120}], "view 2 misses the image"),
        ("translation", times(100), "translation must be in metres"),
        ("rotation", times(2), "its length is 2"),
        ("rotation", lambda _: [-90, 0, -90, 0], "must be a unit quaternion"),
    ],
)
def test_tables_and_frame_files_refuse_the_same_cameras(tables, field, change, message):
    file = change_front_camera(tables, field, change)
    with pytest.raises(UserError, match=f"CAM_FRONT.*{message}"):
        select_split(open_dataset(tables.parent, None), "val", images=True)
    with pytest.raises(UserError, match=f"CAM_FRONT.*{message}"):
        read_frame(file)


@pytest.mark.parametrize(
    ("field", "change", "doubt"),
    [
        ("camera_distortion", lambda _: [0, 0.0, -0.0, "0.000e+00", 0], None),
        ("D", lambda _: {"rows": 1, "cols": 5, "data": [0] * 5}, None),
        ("distortion_model", lambda _: "plumb_bob", None),
        ("camera_distortion", lambda _: [-0.31, 0.11, 0, 0, 0], None),
        ("distortion_model", lambda _: "equidistant", None),
        ("rotation", lambda values: np.round(values, 2).tolist(), None),
        ("camera_intrinsic", times([[1, 1, 1], [1, 1, 0.3], [1, 1, 1]]), None),  # The sky is cut off.
        ("camera_intrinsic", times([[1], [0.5], [1]]), "Were its images stretched"),
        ("camera_intrinsic", times([[40, 1, 1], [1, 40, 1], [1, 1, 1]]), "sees under 3 degrees"),
        ("rotation", lambda _: [0.5, 0.5, 0.5, 0.5], "stands on its head"),
        ("camera_intrinsic", times([[1.25], [1.25], [1]]), "far off centre"),
        ("rotation", lambda _: [1, 0, 0, 0], "looks straight up"),
    ],
)
def test_tables_and_frame_files_take_the_same_cameras(tables, caplog, field, change, doubt):
    [camera], _ = read_frame(change_front_camera(tables, field, change))
    warned = [line for line in caplog.messages if "is not used" not in line]
    split = select_split(open_dataset(tables.parent, None), "val", images=True)
    remarks = split.remarks
    assert split.keyframes.lenses(0) == [camera.lens, *[None] * 5]
    assert list(remarks) == warned and [doubt in remark for remark in remarks] == [True] * bool(doubt)


def test_a_cameras_records_must_agree_on_the_number_of_views(tables):
    edit_table(tables, "calibrated_sensor", lambda rows: rows[-1].update(pinhole_views=[{}, {"yaw": 20}]))
    with pytest.raises(UserError, match="must list equally many pinhole_views"):
        select_split(open_dataset(tables.parent, None), "val", images=True)


def test_a_bad_lens_stops_only_what_uses_it(tables, caplog):
    change_front_camera(tables, "camera_distortion", lambda _: [0.1])
    assert len(select_split(open_dataset(tables.parent, None), "val", sweeps=2).keyframes) == 6
    assert "Pictures leave out camera CAM_FRONT" in caplog.text
    others = open_dataset(tables.parent, None, cameras=["CAM_BACK"])
    assert len(select_split(others, "val", images=True).keyframes) == 6


@pytest.mark.parametrize(
    ("table", "field", "change", "message"),
    [
        ("sample_annotation", "size", times(1000), r"size is \d.* in millimetres"),
        ("sample_annotation", "size", times(100), "in centimetres"),
        ("sample_annotation", "size", times(1 / 0.0254), "in inches"),
        ("sample_annotation", "size", times(1 / 0.3048), "in feet"),
        ("sample_annotation", "size", times(0.001), "in kilometres"),
        ("sample_annotation", "size", times([1, -1, 1]), "must be positive"),
        ("sample_annotation", "size", lambda size: [size[1], size[0], size[2]], "width, length, height"),
        ("sample_annotation", "translation", times(100), "translation must be in metres"),
        ("sample_annotation", "rotation", w_last, r"must be \(w, x, y, z\)"),
        ("sample_annotation", "rotation", lambda _: [0, 0, 0, 45], "must be a unit quaternion"),
        ("ego_pose", "translation", times(1000), "ego_pose.json: .* must be in metres"),
        ("ego_pose", "translation", lambda _: [42.35, -71.05, 0], "the same global frame"),
        ("ego_pose", "rotation", w_last, "the vehicle leans by"),
        ("ego_pose", "rotation", times(0.5), "its length is 0.5"),
        ("ego_pose", "rotation", times(np.nan), "rotation is not finite"),
        ("sample", "timestamp", times(1000), "must be in microseconds, .* 500 seconds"),
        ("sample", "timestamp", times(1e-3), "must be in microseconds"),
        ("sample", "timestamp", times(1e-6), "must be in microseconds"),
        ("sample_data", "timestamp", times(1e-6), "must be in microseconds, .* successive scans"),
        ("sample_data", "width", lambda _: 0, "have no width or height"),
        ("sample_data", "width", lambda _: 250, "is 256 x 144, but its calibration is for 250 x 144"),
        ("instance", "token", lambda _: "same", "different records have the token same"),
        ("sample_annotation", "sample_token", str.upper, "take all tables from one release"),
    ],
)
def test_a_wrong_unit_or_convention_is_named(tables, table, field, change, message):
    change_all(tables, table, field, change)
    with pytest.raises(UserError, match=message):
        select_split(open_dataset(tables.parent, None), "val", images=True, sweeps=2)


def test_ships_are_long_but_no_pallet_in_centimetres_is_one(tables):
    change_all(tables, "category", "name", lambda _: "thing")
    change_all(tables, "sample_annotation", "size", lambda _: [1.5, 38, 12])
    assert set(open_dataset(tables.parent, None).annotations.boxes.cuboids.size[:, 0]) == {38}
    change_all(tables, "sample_annotation", "size", lambda _: [80, 120, 15])
    with pytest.raises(UserError, match="sizes must be in metres"):
        open_dataset(tables.parent, None)


def test_a_split_of_the_tables_next_door_names_their_version(tables):
    (tables.parent / "v1.0-test").mkdir()
    with pytest.raises(UserError, match=r"no scene of the split test: .* add data\.version=v1\.0-test"):
        select_split(open_dataset(tables.parent, None), "test")


def test_swapped_image_sizes_are_refused(tables):
    edit_table(
        tables, "sample_data", lambda rows: [r.update(width=r["height"], height=r["width"]) for r in rows]
    )
    with pytest.raises(UserError, match=r"cannot belong to an image of 144 x 256: .* about 2\d\d x 1\d\d"):
        select_split(open_dataset(tables.parent, None), "val", images=True)


def test_one_scene_in_another_unit_is_found_but_one_odd_box_is_no_fault(tables):
    scene = read_json(tables / "scene.json")[1]["token"]
    own = {row["token"] for row in read_json(tables / "sample.json") if row["scene_token"] == scene}
    odd = {"size": [40, 3, 9], "rotation": [0, 1, 0, 0], "translation": [9000, 0, 0]}
    edit_table(tables, "sample_annotation", lambda rows: rows[0].update(odd))
    assert open_dataset(tables.parent, None).annotations.boxes.cuboids.size.max() == 40
    edit_table(
        tables,
        "sample_annotation",
        lambda rows: [r.update(size=times(100)(r["size"])) for r in rows if r["sample_token"] in own],
    )
    with pytest.raises(UserError, match="in centimetres"):
        open_dataset(tables.parent, None)


@pytest.mark.parametrize("name", ["keyframes", "mini_val_tables"])
def test_real_tables_raise_no_doubt(shared, name):
    index = open_dataset(shared / "nuscenes" / name, None)
    assert index.remarks == () and set(index.keyframes.lens_fault.flat) == {b""}


def test_the_benchmarks_tables_raise_no_doubt(tmp_path):
    write_scale_dataset(tmp_path, 0.003)
    split = select_split(open_dataset(tmp_path, None), "train", images=True)
    assert split.remarks == () and len(split.keyframes) == 80


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_table_in_another_encoding_is_named(tables, encoding):
    file = tables / "scene.json"
    file.write_text(file.read_text().replace("Synthetic", "Été"), encoding)
    with pytest.raises(UserError, match=r"scene\.json.* save it as UTF-8"):
        open_dataset(tables.parent, None)


def test_the_limit_of_cameras_is_that_of_the_ops():
    assert plausibility.MAX_CAMERAS == lowlevel.MAX_CAMERAS
