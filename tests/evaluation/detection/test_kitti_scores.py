"""`score task=kitti`, against the C++ scorer's figures, and against its rules written out box by box."""

import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers import read_json
from overlap_oracle import shapely_iou
from shapely.geometry import box as rectangle

from flashbev_det.evaluation.detection.kitti_report import kitti_report
from flashbev_det.settings.schema import flatten

NAMES = ["Car", "Car", "Car", "Van", "Pedestrian", "Pedestrian", "Person_sitting", "Cyclist", "Tram"]
LEVELS = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}
CAR = "Car 0.00 0 1.5 100 100 200 160 1.5 1.6 4.0 2.0 1.6 20.0 0.3"


def write(folder, frames):
    Path(folder).mkdir(exist_ok=True)
    for number, rows in enumerate(frames):
        lines = [row if isinstance(row, str) else " ".join(map(str, row)) for row in rows]
        (Path(folder) / f"{number:06}.txt").write_text("".join(f"{line}\n" for line in lines))


def scored(cli, *overrides):
    cli("score", "task=kitti", "results=results", "labels=label_2", "output_dir=out", *overrides)
    return read_json(Path("out/metrics.json"))


def crowded_frames(seed):
    """Labels that overlap each other, with several results on each, tied scores and borderline heights."""
    rng = np.random.default_rng(seed)
    labels = []
    results = []
    for _ in range(60):
        own = []
        found = []
        for _ in range(rng.integers(9)):
            left = rng.integers(4) * 12
            height = rng.choice([24, 25, 26, 40, 41, 60, 60, 60])
            flags = [rng.choice([0, 0, 0, 0.15, 0.3, 0.6]), rng.choice([0, 0, 0, 1, 2, 3]), 0]
            box = np.array(
                [left, 100, left + 80, 100 + height, 1.5, 1.6, 4, rng.normal(0, 0.5), 1.6, 20, 0.3]
            )
            own.append((name := rng.choice(NAMES), *flags, *box.round(2)))
            for _ in range(rng.integers(4)):
                near = box + rng.normal(0, [2, 1, 2, 1, 0.05, 0.05, 0.2, 0.2, 0.1, 0.1, 0.05])
                called = name if rng.random() < 0.7 else rng.choice(NAMES)
                found.append((called, -1, -1, -10, *near.round(2), rng.integers(-5, 40) / 10))
        if rng.random() < 0.5:
            own.append(("DontCare", -1, -1, -10, 20, 90, 110, 150, -1, -1, -1, -1000, -1000, -1000, -10))
        labels.append(own)
        results.append(found)
    return labels, results


@cache
def overlap(kind, label, result):
    if kind == "image":
        a = rectangle(*label[4:8])
        b = rectangle(*result[4:8])
        return a.intersection(b).area / (b if label[0] == "DontCare" else a.union(b)).area
    boxes = [
        (x, z, y - h / 2, length, w, h, -turn) for h, w, length, x, y, z, turn in (label[8:], result[8:15])
    ]
    return 0 if label[0] == "DontCare" else shapely_iou(*boxes, kind == "3d")


def plain_ap(labels, results, name, kind, level):
    height, occlusion, truncation = LEVELS[level]
    least, neighbour = (0.7, "Van") if name == "Car" else (0.5, name == "Pedestrian" and "Person_sitting")

    def counts(row):
        return row[0] == name and row[7] - row[5] > height and row[2] <= occlusion and row[1] <= truncation

    def is_low(row):
        return row[7] - row[5] < height

    def one_pass(threshold):
        hits = []
        false = 0
        for own, found in zip(labels, results, strict=True):
            free = [row for row in found if row[0] == name or is_low(row)]
            free = [row for row in free if threshold is None or row[15] >= threshold]
            for label in (row for row in own if row[0] in (name, neighbour)):
                if near := [row for row in free if overlap(kind, label, row) > least]:
                    fits = [
                        r[15] if threshold is None else overlap(kind, label, r) * (not is_low(r))
                        for r in near
                    ]
                    free.remove(best := near[np.argmax(fits)])
                    hits += [best[15]] * bool(counts(label) and not is_low(best))
            regions = [row for row in own if row[0] == "DontCare"]
            false += sum(
                not is_low(r) and all(overlap(kind, each, r) <= least for each in regions) for r in free
            )
        return hits, false

    scores = sorted(one_pass(None)[0], reverse=True)
    total = sum(counts(row) for own in labels for row in own)
    precision = []
    recall = 0
    for n, score in enumerate(scores):
        if n + 1 == len(scores) or not (n + 2) / total - recall < recall - (n + 1) / total:
            hits, false = one_pass(score)
            precision.append(len(hits) / max(len(hits) + false, 1))
            recall += 1 / 40
    return sum(max(precision[n:]) for n in range(1, len(precision))) / 40


@pytest.mark.reference
def test_a_real_detector_gets_the_figures_of_the_cpp_scorer(cli, shared, capsys):
    with tarfile.open(shared / "kitti/scoring.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            Path(member.name).parent.mkdir(exist_ok=True)
            Path(member.name).write_bytes(archive.extractfile(member).read())
    got = scored(cli)
    want = read_json(shared / "kitti/scoring.json")
    assert dict(flatten(got["kitti"])) == pytest.approx(dict(flatten(want)), abs=1e-5)
    assert (got["samples"], got["notes"]) == (1000, [])
    assert "Car 3D IoU 0.7 80.58 64.86 58.14" in " ".join(capsys.readouterr().out.split())
    perfect = scored(cli, "results=label_2")["kitti"]
    assert set(dict(flatten(perfect)).values()) == {1}


@pytest.mark.parametrize("seed", range(4))
def test_crowded_frames_get_the_figures_of_the_rules_written_out(tmp_path, seed):
    labels, results = crowded_frames(seed)
    write(tmp_path / "labels", labels)
    write(tmp_path / "results", results)
    got = dict(flatten(kitti_report(tmp_path / "results", tmp_path / "labels", None)["kitti"]))
    assert got == pytest.approx({key: plain_ap(labels, results, *key.split(".")) for key in got}, abs=1e-12)
    assert len(set(got.values())) > 12


@pytest.fixture
def cars(cli):
    """Fifty frames with one car each, which is found."""
    write("label_2", [[CAR]] * 50)
    write("results", [[f"{CAR} 0.{n + 10}"] for n in range(50)])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: b"\n  " + text.replace(b" ", b"\t ").replace(b"Car", b"CAR").rstrip(),
        lambda text: text + text.replace(b"Car", b"Truck"),
    ],
)
def test_files_are_read_as_people_save_them(cli, cars, saved):
    for file in Path().glob("*/*.txt"):
        file.write_bytes(saved(file.read_bytes()))
    Path("results").rename("data")
    Path("data/._000001.txt").write_bytes(b"\0\5\xff")
    Path("stats_car_detection.txt").write_text("1 1 1")
    assert scored(cli, "results=.")["kitti"]["Car"]["3d"] == dict.fromkeys(LEVELS, 1)


def test_a_frame_without_results_counts_if_it_has_a_file_or_is_listed(cli, cars):
    for number in range(5):
        Path(f"results/{number:06}.txt").write_text("")
    empty = scored(cli)
    assert empty["kitti"]["Car"]["bev"]["easy"] == pytest.approx(0.9)
    for number in range(5):
        Path(f"results/{number:06}.txt").unlink()
    partial = scored(cli)
    assert partial["kitti"]["Car"]["bev"]["easy"] == 1 and "Only the 45 of 50" in partial["notes"][-1]
    Path("val.txt").write_text("\n".join(f"{number:06}" for number in range(50)))
    assert scored(cli, "frames=val.txt")["kitti"] == empty["kitti"]


def test_results_without_3d_boxes_are_scored_in_the_image(cli, cars):
    write("results", [["Car -1 -1 -10 100 100 200 160 -1 -1 -1 -1000 -1000 -1000 -10 0.9"]] * 50)
    got = scored(cli)
    assert [own["easy"] for own in got["kitti"]["Car"].values()] == [1, 0, 0]
    assert "no 3D boxes" in str(got["notes"]) and "without results: Pedestrian, Cyclist" in str(got["notes"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{CAR} 0.5\n{CAR} 0,5".encode(), ", line 2: could not convert .*0,5"),
        (f"\n{CAR} nan".encode(), ", line 2: its numbers must be finite"),
        (f"Old {CAR} 0.5".encode(), ", line 1: a line is a class without spaces, .* 16 values follow"),
        (CAR.encode(), ", line 1: it has no score"),
        (f"Vélo {CAR} 0.5".encode("cp1252"), ", line 1: it is not Unicode text"),
    ],
)
def test_a_fault_in_a_file_is_named(cli, cars, content, message):
    Path("results/000007.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=rf"results/000007\.txt{message}"):
        scored(cli)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("labels=null", "labels= is needed"),
        ("labels=.", "has no file such as 000001.txt; try label_2"),
        ("labels=results results=label_2", "swap results= and labels="),
        ("labels=thin", "thin has no file for 49 of the frames of results, such as 000001.txt"),
        ("results=thin", "no line in thin has a 2D box"),
        ("scoring.iou=0.5", "scoring.iou has no effect with task=kitti"),
        ("task=detection", "are for task=kitti"),
    ],
)
def test_a_mistake_is_explained(cli, cars, overrides, message):
    write("thin", [[CAR.replace("100 100 200 160", "0 0 0 0") + " 0.5"]])
    with pytest.raises(SystemExit, match=message):
        scored(cli, *overrides.split())
