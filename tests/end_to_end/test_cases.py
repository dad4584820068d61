"""The real keyframes, each time changed in one way, through every verb that the change concerns."""

import runpy

import cv2
import numpy as np
import pytest
from helpers import TINY, TINY_VOXELNEXT, data_settings, needs, read_json, run_cli
from PIL import Image

from flashbev_det.data.building import build_dataset
from flashbev_det.data.tables.root import open_dataset
from flashbev_ops import BEVGrid

QUICK = ["trainer.accelerator=cpu", "data.num_workers=0"]


@pytest.fixture(scope="module")
def case(shared, tmp_path_factory):
    script = runpy.run_path(str(shared / "cases/make.py"))
    return lambda name: script["write"](tmp_path_factory.mktemp("case"), script["CASES"][name])


@pytest.fixture(scope="module")
def run(checkpoints, tmp_path_factory):
    """Runs a verb on a root, and returns its output folder."""

    def run(verb, root, *overrides, model="camera"):
        folder, stored = tmp_path_factory.mktemp(verb), f"checkpoint={checkpoints[model]}"
        own = {
            "train": [*(TINY if model == "camera" else TINY_VOXELNEXT), *QUICK, "trainer.max_steps=1"],
            "eval": [stored, *QUICK],
            "predict": [stored, "device=cpu", "pictures=false"],
        }
        run_cli(verb, f"data.root={root}", f"output_dir={folder}", *own.get(verb, []), *overrides)
        return folder

    return run


@pytest.fixture(scope="module")
def clean(shared, run):
    return run("eval", shared / "nuscenes/keyframes")


def scores(folder):
    """As text, in which NaN equals NaN."""
    report = read_json(folder / "metrics.json")
    return repr({key: value for key, value in report.items() if key not in ("eval_time", "notes")})


def test_visibility_tokens_from_zero(case, run, clean):
    got, want = (run("eval", case(name)) for name in ("visibility_tokens_from_zero", "some_hidden"))
    assert scores(got) == scores(want)
    assert len({read_json(each / "metrics.json")["vehicle_iou"] for each in (got, clean)}) == 2


@pytest.mark.parametrize(("name", "notes"), [("no_log_table", 0), ("dangling_links", 4)])
def test_a_usable_excerpt_gives_the_clean_result(case, run, clean, capsys, name, notes):
    root = case(name)
    assert read_json(run("check", root) / "check.json") == []
    assert capsys.readouterr().out.count("lead to records that are missing") == notes
    evaluated = run("eval", root)
    got, want = (read_json(folder / "metrics.json") for folder in (evaluated, clean))
    assert scores(evaluated) == scores(clean) and len(got["notes"]) == len(want["notes"]) + notes
    scored = run("score", root, f"results={clean / 'results_nusc.json'}")
    assert read_json(scored / "metrics.json")["label_aps"] == want["label_aps"]


@pytest.mark.parametrize("verb", ["check", "train", "eval", "predict", "show"])
@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("intrinsics_of_larger_images", "camera", "camera CAM_FRONT .* an image of 1600 x 900"),
        ("boxes_in_millimetres", "camera", r"its size is [\d.]+ x .* in millimetres"),
        ("float64_scans", "lidar", r"\.pcd\.bin cannot hold float32 points .* data\.scan_dtype="),
        ("four_column_scans", "lidar", r"\.pcd\.bin cannot hold float32 points .* data\.scan_columns="),
    ],
)
def test_an_impossible_dataset_is_refused(case, run, verb, name, model, message):
    with pytest.raises(SystemExit, match=message):
        run(verb, case(name), model=model)


def test_distortion_in_tables_is_applied(case, run, shared, capsys):
    """The reference is a copy whose images OpenCV has undistorted."""
    root, reference = case("distortion_in_tables"), case("no_log_table")
    frames = open_dataset(root, None).keyframes
    for file, intrinsic in zip(frames.image_file.flat, frames.intrinsics.reshape(-1, 3, 3), strict=True):
        image = np.asarray(Image.open(root / file.decode()))
        straight = cv2.undistort(image, intrinsic, np.array([-0.31, 0.11, 0, 0, 0]))
        Image.fromarray(straight).save(reference / file.decode(), quality=98)

    settings, cameras = data_settings(), needs(BEVGrid((0, 1, 1), (0, 1, 1), (0, 1, 1)))
    got, want, ignored = (
        build_dataset(open_dataset(each, None), settings, cameras, None)[0].frame.cameras
        for each in (root, reference, shared / "nuscenes/keyframes")
    )
    assert got.image_from_grid.equal(want.image_from_grid)
    error, change = [(each.images.float() - want.images).abs().mean() for each in (got, ignored)]
    assert error < 1.2 and change > 8

    for verb in ("check", "train", "eval", "predict", "show"):
        run(verb, root)
    assert "CAM_FRONT sees 72 degrees across; undistorted, 65 remain" in capsys.readouterr().out


def test_score_refuses_only_what_would_change_a_score(case, run, clean):
    results = f"results={clean / 'results_nusc.json'}"
    with pytest.raises(SystemExit, match="in millimetres"):
        run("score", case("boxes_in_millimetres"), results)
    got = read_json(run("score", case("distortion_in_tables"), results) / "metrics.json")
    assert got["label_aps"] == read_json(clean / "metrics.json")["label_aps"]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("float64_scans", "data.scan_dtype=float64"),
        ("four_column_scans", "data.scan_columns=[x,y,z,intensity]"),
    ],
)
def test_a_stated_layout_gives_the_clean_result_and_is_stored(case, run, name, layout):
    root, usual = case(name), case("no_log_table")
    if name == "four_column_scans":  # That case also cuts off the last points.
        for scan in usual.glob("samples/LIDAR_TOP/*"):
            points = np.fromfile(scan, np.float32).reshape(-1, 5)
            points[: len(points) // 5 * 5].tofile(scan)
    run("check", root, layout, "data.cameras=[]")
    got, want = run("show", root, layout, "data.cameras=[]"), run("show", usual, "data.cameras=[]")
    assert (got / "000.png").read_bytes() == (want / "000.png").read_bytes()

    trained = run("train", root, layout, "data.sweeps=1", "data.cameras=[]", model="lidar")
    stored = f"checkpoint={trained / 'checkpoints/last.ckpt'}"
    usual_layout = "data.scan_dtype=float32", "data.scan_columns=[x,y,z,intensity,ring]"
    got, want = (
        read_json(folder / "detections.json")["frames"][0]["boxes"]
        for folder in (run("predict", root, stored), run("predict", usual, stored, *usual_layout))
    )
    assert got == want != []


def test_a_dropped_frame_is_the_same_as_leaving_its_camera_out(case, run, capsys):
    root = case("dropped_camera_frame")
    [finding] = read_json(run("check", root) / "check.json")
    assert (finding["sensor"], finding["dropped"], finding["missing"]) == ("CAM_BACK_LEFT", 1, [])
    trained = run("train", root, "data.split=mini_train")
    assert "dropped, the first by CAM_BACK_LEFT" in " ".join(read_json(trained / "metrics.json")["notes"])
    run("show", root, "data.split=mini_train")
    assert "only 5 of 6 images" in capsys.readouterr().out

    five = "data.cameras=[CAM_FRONT,CAM_FRONT_LEFT,CAM_FRONT_RIGHT,CAM_BACK,CAM_BACK_RIGHT]"
    got, want = (
        read_json(run("predict", root, "data.split=mini_train", *rest) / "detections.json")["frames"][0]
        for rest in ([], [five])
    )
    got, want = ([[box["score"], *box["centre"]] for box in each["boxes"][:10]] for each in (got, want))
    assert len(got) == 10
    np.testing.assert_allclose(got, want, atol=1e-5)
