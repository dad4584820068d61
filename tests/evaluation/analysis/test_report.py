"""`flashbev analyze`, from the command line to the page."""

import base64
import io
import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import assert_same_scores, edit_table, read_json, writable_copy
from PIL import Image

from flashbev_det.core.geometry.frames import transform
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.evaluation.analysis.drawing import draw_sample
from flashbev_det.evaluation.analysis.thresholds import Outcomes, WorstSample


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.attributes = []
        self.text = ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def check(self):
        """It needs no other file, its own links lead somewhere, and no undefined number is shown."""
        assert not {"script", "link", "iframe", "img"} & set(self.tags) and "url(" not in self.text
        anchors = {f"#{value}" for name, value in self.attributes if name == "id"}
        links = [value for name, value in self.attributes if name in ("href", "src")]
        assert all(link in anchors or link.startswith("data:image/") for link in links)
        values = [value for name, value in self.attributes if name != "href"]
        assert not re.search(r"\b(nan|inf|None)\b", " ".join([self.text, *values]))


def strict_json(path):
    return json.loads(Path(path).read_text("utf-8"), parse_constant=pytest.fail)


def with_nan(value):
    return (
        {key: with_nan(each) for key, each in value.items()}
        if isinstance(value, dict)
        else np.nan
        if value is None
        else value
    )


@pytest.fixture
def results(shared):
    return shared / "nuscenes/results/lidar_detector/results_nusc.json"


@pytest.fixture
def tables(shared, tmp_path):
    return writable_copy(shared / "nuscenes/mini_val_tables", tmp_path / "root") / "v1.0-mini"


@pytest.mark.parametrize("rules", [[], ["scoring.max_distance=22", "scoring.match_distances=[0.3,3]"]])
def test_the_overall_figures_are_those_of_score(cli, shared, results, rules):
    given = [f"results={results}", f"data.root={shared}/nuscenes/mini_val_tables", *rules, "output_dir=out"]
    cli("analyze", *given)
    cli("score", *given)
    got = strict_json("out/analysis.json")
    want = read_json(Path("out/metrics.json"))
    assert_same_scores(with_nan(got), want)
    assert all(
        got[key] == want[key] for key in ("mean_ap", "nd_score", "cfg", "notes", "label_counts", "boxes")
    )
    assert np.sum(got["confusion"]["counts"], 1)[:-1].tolist() == list(want["label_counts"].values())
    page = Page("out/report.html")
    page.check()
    assert f"{want['nd_score']:.3f}" in page.text and "no breakdown by light or weather" in page.text
    assert page.tags.count("figure") == len(got["worst_samples"]) == 6 and "image" not in page.tags


def test_night_and_rain_score_as_their_scenes_do_alone(cli, results, tables):
    said = {"scene-0103": "Night, a train on rough terrain, no rain", "scene-0916": "Rain, a knight"}
    edit_table(tables, "scene", lambda rows: [row.update(description=said[row["name"]]) for row in rows])
    levels = {row["level"]: row["token"] for row in read_json(tables / "visibility.json")}
    edit_table(
        tables,
        "sample_annotation",
        lambda rows: [r.update(visibility_token=levels["v40-60"]) for r in rows[::2]],
    )
    given = [f"results={results}", f"data.root={tables.parent}", "output_dir=out"]
    cli("analyze", *given, "worst=0")
    slices = strict_json("out/analysis.json")["slices"]
    parts = {part["name"]: part for dimension in slices.values() for part in dimension}
    assert [part["name"] for part in slices["visibility"]] == ["40 to 60%", "over 80%"]
    for scene, names in (("scene-0103", ["night", "dry"]), ("scene-0916", ["day", "rain"])):
        cli("score", *given, f"data.split=[{scene}]")
        want = read_json(Path("out/metrics.json"))
        for classes in (with_nan(parts[name]["classes"]) for name in names):
            assert {name: own["labels"] for name, own in classes.items()} == {
                n: c for n, c in want["label_counts"].items() if c
            }
            for name, own in classes.items():
                assert own["ap"] == pytest.approx(want["mean_dist_aps"][name])
                assert own["errors"] == pytest.approx(want["label_tp_errors"][name], nan_ok=True)


def test_two_runs_and_empty_results(cli, shared, results):
    Path("none.json").write_text('{"meta": {}, "results": {}}')
    data = f"data.root={shared}/nuscenes/mini_val_tables"
    cli("analyze", "results=none.json", f"against={results}", data, "output_dir=out")
    got = strict_json("out/analysis.json")
    page = Page("out/report.html")
    official = read_json(results.with_name("metrics_summary.json"))
    assert got["nd_score"] == 0 and got["against"]["nd_score"] == pytest.approx(official["nd_score"])
    own = got["differences"]["mean_ap"]
    assert own["low"] < own["difference"] == -got["against"]["mean_ap"] < own["high"] < 0
    assert "There are no predicted boxes." in got["notes"] and "only 2 scenes" in got["findings"][0]
    assert got["causes"]["missed"]["count"] == sum(got["label_counts"].values())
    page.check()
    assert "There are no predicted boxes." in page.text and "A against B" in page.text

    for scoring in ([], ["scoring.max_distance=0.1"]):  # The second leaves no label either.
        cli("analyze", "results=none.json", "against=none.json", data, *scoring, "worst=1", "output_dir=out")
        Page("out/report.html").check()


def test_files_that_cannot_be_compared_are_refused(cli, shared, results):
    content = read_json(results)
    Path("part.json").write_text(json.dumps({"results": dict(list(content["results"].items())[:40])}))
    given = ["analyze", f"results={results}", f"data.root={shared}/nuscenes/mini_val_tables"]
    with pytest.raises(
        SystemExit, match=r"part\.json do not cover the same samples of mini_val \(81 and 40\)"
    ):
        cli(*given, "against=part.json")
    with pytest.raises(SystemExit, match=r"against: no, \[such\]\.json is not a file"):
        cli(*given, "against=no, [such].json")


def test_no_folder_is_named(cli, shared, results, tmp_path):
    file = tmp_path / "ada_lovelace/found.json"
    file.parent.mkdir()
    file.write_text(json.dumps(read_json(results) | {"meta": {"use_lidar": True, "model": str(file.parent)}}))
    data = f"data.root={shared}/nuscenes/mini_val_tables"
    cli("analyze", f"results={file}", f"against={results}", data, "worst=1", "output_dir=out")
    for verb in ("score", "track"):
        cli(verb, f"results={file}", data, "output_dir=out")
    for name in ("analysis.json", "report.html", "metrics.json", "results_tracking.json"):
        text = Path("out", name).read_text("utf-8")
        assert "ada_lovelace" not in text and str(shared) not in text
    assert strict_json("out/analysis.json")["results"] == "found.json"
    assert strict_json("out/analysis.json")["meta"] == {"use_lidar": True}


def test_errors_that_the_labels_lack_are_dashes(cli, results, tables, capsys):
    bare = {"prev": "", "next": "", "attribute_tokens": []}
    edit_table(tables, "sample_annotation", lambda rows: [row.update(bare) for row in rows])
    given = f"results={results}", f"against={results}", f"data.root={tables.parent}"
    cli("analyze", *given, "worst=0", "output_dir=out")
    page = Path("out/report.html").read_text("utf-8")
    tiles = re.findall(r"(?:Velocity|Attribute) error[^<]*</span>(.*?)</", page)
    rows = re.findall(r'class="figures [ab]">(?:<span>[^<]*</span>){4}(.*?)</div>', page)
    assert tiles == ["<b>\N{EN DASH}"] * 2 and len(rows) > 20
    assert set(rows) == {"<span>\N{EN DASH}</span>" * 2}

    cli("score", given[0], given[2], "output_dir=out")
    table = re.findall(r"^\w+ +\d+ +\d\.\d{3} .* (\S+) +(\S+)$", capsys.readouterr().out, re.MULTILINE)
    assert table == [("-", "-")] * 22  # Both verbs print ten classes and their mean.
    official = read_json(Path("out/metrics.json"))["tp_errors"]
    assert official["vel_err"] == official["attr_err"] == 1


def test_names_stay_text(cli, shared, results, tmp_path):
    root = writable_copy(shared / "nuscenes/keyframes", tmp_path / "root")
    name = '<script>"{{ 7*7 }}" &amp; Fußgänger'
    scene = "</svg><img src=x>"
    file = "<iframe> &lt;.json"
    edit_table(
        root / "v1.0-mini",
        "category",
        lambda rows: [r.update(name=name) for r in rows if r["name"] == "vehicle.car"],
    )
    edit_table(
        root / "v1.0-mini", "scene", lambda rows: rows[1].update(name=scene, description="<script> night")
    )
    edit_table(
        root / "v1.0-mini",
        "sensor",
        lambda rows: [r.update(channel='"><link>') for r in rows if r["channel"] == "CAM_BACK"],
    )
    (root / "v1.0-mini/splits.json").write_text(json.dumps({"mini_val": [scene]}))
    boxes = {
        token: [box | {"detection_name": name} for box in own if box["detection_name"] == "car"]
        for token, own in read_json(results)["results"].items()
    }
    Path(file).write_text(json.dumps({"results": boxes}))
    cli(
        "analyze",
        f"results={file}",
        f"against={file}",
        f"data.root={root}",
        f"data.classes=['{name}',pedestrian]",
        "output_dir=out",
    )
    page = Page("out/report.html")
    page.check()
    assert all(text in page.text for text in (name, scene, file, '"><link>'))
    assert page.tags.count("image") == 7 and name in strict_json("out/analysis.json")["mean_dist_aps"]


@pytest.mark.parametrize("distortion", [[], [-0.3, 0.1, 0.002, -0.001, 0]])
def test_a_box_is_drawn_where_opencv_projects_it(shared, tmp_path, distortion):
    root = writable_copy(shared / "nuscenes/keyframes", tmp_path / "root")
    edit_table(
        root / "v1.0-mini",
        "calibrated_sensor",
        lambda rows: [r.update(camera_distortion=distortion) for r in rows if r["camera_intrinsic"]],
    )
    split = select_split(open_dataset(root, None, cameras=["CAM_FRONT"]), None)
    frames = split.keyframes
    labels = split.annotations.boxes
    Image.new("RGB", (1600, 900)).save(root / frames.image_file[0, 0].decode())
    camera_from_global = np.linalg.inv(frames.global_from_camera[0, 0])
    x, _, z = transform(camera_from_global, labels.cuboids.centre).T
    box = labels[
        np.array([np.where((z > 5) & (np.abs(x) < 0.5 * z), np.abs(x / z), 0).argmax()])
    ]  # Near the rim.
    none = labels[:0]
    corners = transform(camera_from_global, box.cuboids.corners()[0])
    picture = draw_sample(
        split,
        WorstSample(0, "", "", Outcomes(none, none, replace(box, score=np.array([0.25])), none, none)),
        50,
    )

    [camera] = picture.cameras
    assert camera.width == picture.above.width
    image = np.array(Image.open(io.BytesIO(base64.b64decode(camera.image.partition(",")[2]))))
    drawn = np.argwhere(image[..., 0] > 100)[:, ::-1]
    want = cv2.projectPoints(
        corners, np.zeros(3), np.zeros(3), frames.intrinsics[0, 0], np.array(distortion or [0.0] * 4)
    )[0][:, 0]
    want = (want + 0.5) * image.shape[1] / 1600 - 0.5
    np.testing.assert_allclose([drawn.min(0), drawn.max(0)], [want.min(0), want.max(0)], atol=1.5)
    assert [tag.text for tag in (*camera.tags, *picture.above.tags)] == ["0.25", "0.25"]

    # From above, ahead is up and left is left.
    ahead, left, _ = transform(np.linalg.inv(frames.global_from_ego[0]), box.cuboids.centre[0])
    metres = (picture.outlines[0][1][0] - picture.origin) * 10 / picture.rings[10]
    np.testing.assert_allclose(metres, [-left, -ahead], atol=0.1)
