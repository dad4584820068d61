"""Recordings are imported without labels, which are then added round by round."""

import bags
import numpy as np
import pytest
import turning
from helpers import read_json

from flashbev_det.data.tables.clouds import read_cloud


def test_a_folder_without_labels_is_imported_and_shown(cli, imported, source, tmp_path):
    (source / "boxes.csv").rename(tmp_path / "later.csv")
    index = imported(source)
    assert len(index.keyframes) == 3 and not len(index.annotations)
    cli("show", "data.root=out", "output_dir=shown")
    assert (tmp_path / "shown/000.png").is_file() and (tmp_path / "out/import.png").is_file()

    later = imported("out", "labels=later.csv", to="later")
    (tmp_path / "later.csv").rename(source / "boxes.csv")
    at_once = imported(source, to="at_once")
    for table in ("sample", "sample_data", "splits", "flashbev", "labelled"):
        assert read_json(later.root / f"v1.0-trainval/{table}.json") == read_json(
            at_once.root / f"v1.0-trainval/{table}.json"
        )
    np.testing.assert_allclose(
        later.annotations.boxes.cuboids.flat(), at_once.annotations.boxes.cuboids.flat(), atol=1e-9
    )


def test_each_round_keeps_the_earlier_labels_and_their_splits(imported, tmp_path):
    def frames(index, split):
        scenes = read_json(index.root / "v1.0-trainval/splits.json")[split]
        times = index.keyframes.timestamp[np.isin(index.keyframes.scene, scenes)]
        return ((times - bags.START // 1000) // 100_000).tolist()

    imported(bags.write_bag(tmp_path / "drive.mcap", turning.entries(12)))
    (tmp_path / "drive.mcap").unlink()
    turning.write_labels(tmp_path / "first.csv", [0, 2, 4, 7, 9])
    first = imported("out", "labels=first.csv", to="first")
    assert (frames(first, "train"), frames(first, "val")) == ([0, 2, 4], [9])
    assert (
        first.scans.timestamp[first.scans.previous[first.keyframes.scan[-2]]]
        == first.keyframes.timestamp[-2] - 100_000
    )

    turning.write_labels(tmp_path / "second.csv", [1, 2, 5, 11], "pole")
    second = imported("first", "labels=second.csv", to="second")
    assert (frames(second, "train"), frames(second, "val")) == ([0, 1, 2, 4], [9, 11])
    classes = second.categories[second.annotations.category][second.keyframes.timestamp.argsort()]
    assert classes.tolist() == ["post", "pole", "pole", "post", "pole", "post", "post", "pole"]
    assert second.annotations.lidar_points.tolist() == [40] * 8
    turning.check_geometry(second)


def test_a_thinned_log_keeps_its_sweeps_when_labels_are_added(imported, tmp_path):
    imported(bags.write_bag(tmp_path / "drive.mcap", turning.entries(19)), "rate=3.34")
    turning.write_labels(tmp_path / "boxes.csv", [0, 6, 9, 15, 18])
    index = imported("out", "labels=boxes.csv", to="later")
    sample = index.keyframes.token.tolist().index(str(turning.nanoseconds(0.6) // 1000))
    points = read_cloud(index.root, index.scans[index.scans.history(index.keyframes.scan[sample], 7)])
    post = points[points[:, 3] == 200]
    assert np.abs(post[:, :3] - turning.seen("roof", 0.6, turning.POST)).max() < 0.08
    np.testing.assert_allclose(np.unique(post[:, 4])[1::2], np.arange(7) / 10, atol=1e-6)


def test_an_import_is_never_replaced_and_labels_must_be_of_its_frames(imported, source, tmp_path):
    imported(source)
    turning.write_labels(tmp_path / "other.csv", [0])
    with pytest.raises(SystemExit, match="exists already"):
        imported("out", "labels=other.csv")
    with pytest.raises(SystemExit, match=r"other\.csv, line 2: no sensor has a file of the frame"):
        imported("out", "labels=other.csv", to="new")
