"""`data.root=[a,b]` joins datasets whose rigs and classes differ, and bags are predicted as their imports."""

import shutil

import bags
import numpy as np
import pytest
import turning
import yaml
from helpers import TINY, read_json, run_cli
from recordings import write_recordings

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.data.tables.root import open_data
from flashbev_det.data.tables.splits import select_split
from flashbev_det.settings.data import SourceWithRadar

QUICK = ["trainer.accelerator=cpu", "data.num_workers=0", "data.batch_size=4"]
SMALL = ["model.encoder.backbone=test_resnet", "model.encoder.pretrained=false", "data.image_size=[32,64]"]
SMALL += ["model.grid.x=[-40,40,32]", "model.grid.y=[-40,40,32]", "model.channels=8"]


@pytest.fixture(scope="module")
def roots(world, tmp_path_factory):
    """Four cameras and bare scans; a camera with two views alone; and two LiDARs, a camera and a radar."""
    folder = tmp_path_factory.mktemp("several")
    write_recordings(world, folder / "a")
    write_recordings(
        world, folder / "b", {"CAM_BACK": "stern"}, {"car": "tug", "barrier": "fence"}, lidar=None
    )
    rig = yaml.safe_load((folder / "b/rig.yaml").read_text())
    rig["cameras"][0]["pinhole_views"] = [{"yaw": -10, "field": 40}, {"yaw": 10, "field": 40}]
    (folder / "b/rig.yaml").write_text(yaml.safe_dump(rig | {"labelled": "cameras"}))
    bags.write_bag(folder / "c.mcap", turning.entries())
    labels = turning.write_labels(folder / "c.csv", range(6))
    for name, *keys in (("a",), ("b",), ("c.mcap", f"labels={labels}")):
        run_cli("import", f"source={folder / name}", f"output_dir={folder / 'sets' / name[0]}", *keys)
    return [str(folder / "sets" / name) for name in "abc"]


def test_each_sample_is_what_it_is_in_its_own_dataset(roots):
    joined = open_data(SourceWithRadar(root=roots))
    assert joined.classes.names == ("forklift", "tug", "worker", "fence", "post")
    assert joined.cameras == ("bow|front", "port", "right", "stern")
    for name in ("train", "val"):
        split = select_split(joined, name, images=True, sweeps=2, radar_sweeps=2)
        assert not any("were dropped" in note for note in split.notes)
        sample = 0
        for root in roots:
            own = select_split(open_data(SourceWithRadar(root=root)), name)
            for row, token in enumerate(own.keyframes.token):
                assert split.keyframes.token[sample] == f"{root[-1]}:{token}"
                got, want = split.labels(sample), own.labels(row)
                assert got.categories.tolist() == want.categories.tolist()
                np.testing.assert_array_equal(got.cuboids.centre, want.cuboids.centre)
                assert (got.coverage is None) == (want.coverage is None)
                images = [
                    {each.root / file.decode() for file in each.keyframes.image_file[at] if file}
                    for each, at in ((split, sample), (own, row))
                ]
                assert images[0] == images[1]
                assert split.has_scan[sample] == own.has_scan[row]
                if own.has_scan[row]:
                    np.testing.assert_array_equal(split.read_scan(sample), own.read_scan(row))
                sweeps = [
                    [sweep.points.tolist() for sweep in each.read_sweeps(at, 2, 0, np.eye(4))]
                    for each, at in ((split, sample), (own, row))
                ]
                assert sweeps[0] == sweeps[1]
                sample += 1
        assert sample == len(split.keyframes)


def test_scans_of_other_layouts_and_scales_come_out_alike(roots, world, cli, tmp_path):
    source = write_recordings(world, tmp_path / "other", {})
    for file in source.glob("roof/*"):
        points = np.fromfile(file, "<f4").reshape(-1, 5)[:, :4] / (1, 1, 1, 255)
        file.unlink()
        points.tofile(file)
    layout = ["data.scan_columns=[x,y,z,intensity]", "data.scan_dtype=float64"]
    cli("import", f"source={source}", "output_dir=a", *layout)
    joined = open_data(SourceWithRadar(root=[roots[0], str(tmp_path / "a")]))
    assert joined.keyframes.token[[0, 15]].tolist() == ["a-1:000000", "a-2:000000"]
    np.testing.assert_allclose(joined.read_scan(0), joined.read_scan(15), atol=1e-6)


def test_a_planned_run_resumes_and_is_scored_after_its_datasets_have_moved(roots, cli, tmp_path, capsys):
    shutil.copytree(f"{roots[0]}/..", tmp_path / "here/sets", symlinks=True)
    listed = "data.root=[here/sets/a,here/sets/b,here/sets/c]"
    cli("train", listed, *QUICK, *SMALL, "trainer.max_steps=2", "output_dir=here/run")
    assert "c has no label of forklift, tug, worker, fence" in "".join(capsys.readouterr()).replace(
        "tug, forklift", "forklift, tug"
    )
    assert yaml.safe_load((tmp_path / "here/run/recipe.yaml").read_text())["data"]["sensors"] == [
        "cameras",
        "lidar",
        "radar",
    ]
    for file in ("recipe.yaml", "metrics.json", ".paths.json", "checkpoints/last.ckpt"):
        assert bytes(tmp_path) not in (tmp_path / "here/run" / file).read_bytes()

    (tmp_path / "here").rename(tmp_path / "there")
    last = "there/run/checkpoints/last.ckpt"
    cli("eval", f"checkpoint={last}", *QUICK[:2], "output_dir=scored")
    assert {token[0] for token in read_json(tmp_path / "scored/results_nusc.json")["results"]} == set("abc")
    cli(
        "analyze",
        listed.replace("here", "there"),
        "results=scored/results_nusc.json",
        "worst=1",
        "output_dir=report",
    )
    cli("predict", f"checkpoint={last}", "data.scene=c:c-val", "output_dir=boxes")
    cli("train", f"resume={last}", "trainer.max_steps=3", "output_dir=more")
    assert read_checkpoint(tmp_path / "more/checkpoints/last.ckpt").data.root == [
        str(tmp_path / "there/sets" / name) for name in "abc"
    ]


def test_a_smaller_rig_is_not_said_to_have_dropped_frames(roots, cli, capsys):
    for verb, *keys in (("check",), ("show", "data.scene=c:c-val")):
        cli(verb, f"data.root=[{','.join(roots)}]", *keys)
    said = "".join(capsys.readouterr())
    assert "bow|front" in said and "dropped" not in said and "images are there" not in said


def test_a_dataset_without_labels_is_not_joined(roots, cli, tmp_path):
    cli("import", f"source={bags.write_bag(tmp_path / 'd.mcap', turning.entries(2))}", "output_dir=d")
    with pytest.raises(SystemExit, match="d has no labels"):
        cli("train", *TINY, f"data.root=[{roots[0]},d]")


def test_a_bag_gets_the_boxes_of_its_import(world, checkpoint, cli, tmp_path):
    bags.write_bag(tmp_path / "drive.mcap", bags.world_entries(world))
    cli("import", "source=drive.mcap", "output_dir=drive")
    sources = {
        "bag": ["source=drive.mcap"],
        "again": ["source=drive"],
        "dataset": ["data.root=drive", "data.scene=drive"],
    }
    for name, keys in sources.items():
        cli("predict", f"checkpoint={checkpoint}", *keys, "pictures=false", f"output_dir={name}")
    bag, again, dataset = (
        [each["boxes"] for each in read_json(tmp_path / name / "detections.json")["frames"]]
        for name in sources
    )
    assert len(bag) == 3 and all(bag) and bag == dataset and list(map(len, again)) == list(map(len, bag))
    assert not list(tmp_path.glob("bag/.*"))
