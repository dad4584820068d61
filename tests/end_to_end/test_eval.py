import csv
import json
import shutil
import zipfile

import pytest
import torch
from helpers import assert_same_scores, devkit_scores, edit_table, read_json, writable_copy
from nuscenes.utils import splits


def test_the_checkpoint_alone_repeats_trainings_scores(cli, checkpoint, tmp_path, capsys):
    cli("eval", f"checkpoint={checkpoint}", "trainer.accelerator=cpu", "data.batch_size=4", "output_dir=out")
    printed = capsys.readouterr().out
    assert printed.count("Ops on cpu") == 1 and "Synthetic val" in printed
    got, want = read_json(tmp_path / "out/metrics.json"), read_json(checkpoint.parents[1] / "metrics.json")
    assert_same_scores(got, want, ["mean_ap", "vehicle_iou", "vehicle_iou_all", "samples", "active_centres"])


def test_a_runs_scoring_is_stored_and_holds_unless_another_is_given(
    cli, tiny_run, checkpoint, tmp_path, capsys
):
    def protocol(folder):
        cfg = read_json(tmp_path / folder / "metrics.json")["cfg"]
        return cfg["class_range"]["car"], cfg["class_range"]["bus"], cfg["dist_ths"]

    train = ["train", *tiny_run, "trainer.max_steps=0", "output_dir=run"]
    with pytest.raises(SystemExit, match="max_distance names cra"):
        cli(*train, "scoring.max_distance={cra:20}")
    cli(*train, "scoring.max_distance={car:20}", "scoring.match_distances=[1,3]")
    stored = ["checkpoint=run/checkpoints/last.ckpt", "output_dir=out"]
    cli("eval", *stored)
    assert protocol("run") == protocol("out") == (20, 50, [1, 3])
    cli("eval", *stored, "scoring.max_distance={}")
    assert protocol("out") == (50, 50, [1, 3])
    cli("ablate", *stored, "samples=1", "repeats=2", "device=cpu", "scoring.match_distances=[5]")
    assert "within 20 m for car; boxes match within 5 m" in (tmp_path / "out/ablation.md").read_text("utf-8")

    content = torch.load(checkpoint, weights_only=True)
    del content["flashbev"]["config"]["scoring"]  # As an earlier release wrote it.
    torch.save(content, tmp_path / "old.ckpt")
    capsys.readouterr()
    cli("eval", "checkpoint=old.ckpt", "scoring.official=true", "output_dir=out")
    assert protocol("out") == (50, 50, [0.5, 1, 2, 4])
    printed, metrics = capsys.readouterr().out, read_json(tmp_path / "out/metrics.json")
    assert "largest difference from the devkit" in printed and "beyond the model's grid" in printed
    assert_same_scores(metrics, read_json(tmp_path / "out/metrics_official.json"))
    assert metrics["vehicle_iou_rule"]["grid"] == {"frame": "ego", "x": [-48, 48, 96], "y": [-32, 32, 64]}


def test_scoring_is_refused_for_a_model_without_boxes(cli, checkpoints):
    for setting, message in (("max_distance=9", "has no effect on"), ("official=true", "needs a model that")):
        with pytest.raises(SystemExit, match=message):
            cli("eval", f"checkpoint={checkpoints['simplebev']}", f"scoring.{setting}")


def test_the_devkit_and_score_agree_with_eval_on_a_real_keyframe(cli, checkpoint, shared, tmp_path):
    root, results = shared / "nuscenes/keyframes", tmp_path / "out/results_nusc.json"
    cli("eval", f"checkpoint={checkpoint}", f"data.root={root}", "output_dir=out")
    cli("score", f"results={results}", f"data.root={root}", "output_dir=scored")
    assert all(read_json(results)["results"].values())
    official = devkit_scores(root, "v1.0-mini", "mini_val", results, tmp_path)
    for folder in ("out", "scored"):
        metrics = read_json(tmp_path / folder / "metrics.json")
        assert_same_scores(metrics, official)
        assert "Only 1 of the 2 scenes of mini_val are present." in metrics["notes"]


def test_the_test_split_gives_a_submission_and_no_score(cli, checkpoint, world, tmp_path, capsys):
    root = writable_copy(world, tmp_path / "root")
    tables = (root / "v1.0-trainval").rename(root / "v1.0-test")
    for name in ("sample_annotation", "instance"):
        edit_table(tables, name, list.clear)
    edit_table(tables, "scene", lambda records: records[0].update(name=splits.test[0]))
    cli("eval", f"checkpoint={checkpoint}", f"data.root={root}", "output_dir=out")
    assert len(read_json(tmp_path / "out/results_nusc.json")["results"]) == 3
    assert not (tmp_path / "out/metrics.json").exists()
    with zipfile.ZipFile(tmp_path / "out/results_nusc.zip") as archive:
        [name] = archive.namelist()
        assert archive.read(name) == (tmp_path / "out" / name).read_bytes()
    assert "The server needs every sample" in capsys.readouterr().out

    (tmp_path / "out/metrics.json").write_bytes((checkpoint.parents[1] / "metrics.json").read_bytes())
    cli(
        "eval",
        f"checkpoint={checkpoint}",
        f"data.root={root}",
        "trainer.limit_val_batches=2",
        "output_dir=out",
    )
    assert "Only 2 of the 3 samples of test are covered." in capsys.readouterr().out
    assert not (tmp_path / "out/metrics.json").exists()

    zipfile.ZipFile(tmp_path / "out/results_nusc.zip", "w").close()  # A user's own.
    with pytest.raises(SystemExit, match=r"results_nusc\.zip is no output of an earlier run"):
        cli("eval", f"checkpoint={checkpoint}", f"data.root={root}", "output_dir=out")


def test_a_stored_plan_is_a_record_and_never_trusted(cli, checkpoint, tmp_path, capsys):
    content = torch.load(checkpoint, weights_only=True)
    plan = content["flashbev"]["plan"]
    assert (len(plan["ranking"]), len(plan["deferred"])) == (6, 30)
    plan["deferred"] += plan.pop("ranking")
    torch.save(content, tmp_path / "edited.ckpt")
    for name, file in (("stored", checkpoint), ("edited", "edited.ckpt")):
        cli("eval", f"checkpoint={file}", "tuned=no", f"output_dir={name}")
        assert ("is not the one proved for its head" in capsys.readouterr().out) == (name == "edited")
    assert read_json(tmp_path / "edited/results_nusc.json") == read_json(
        tmp_path / "stored/results_nusc.json"
    )


def test_a_sweep_keeps_its_outputs_apart(cli, checkpoint, tmp_path):
    cli("eval", "-m", f"checkpoint={checkpoint}", "ops=fused,tensorized")
    assert len(list(tmp_path.glob("outputs/eval/*/*/metrics.json"))) == 2
    [folder] = tmp_path.glob("outputs/eval/*")
    rows = list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))
    assert [(row["job"], row["ops"]) for row in rows] == [("0", "fused"), ("1", "tensorized")]
    assert float(rows[1]["vehicle_iou"]) == read_json(folder / "1/metrics.json")["vehicle_iou"]
    assert "checkpoint" not in rows[0]


def test_paths_need_no_quoting(cli, checkpoint, tmp_path):
    shutil.copy(checkpoint, tmp_path / "José's epoch=3 (best), [a].ckpt")
    cli("eval", "checkpoint=José's epoch=3 (best), [a].ckpt", "output_dir=2026")
    assert (tmp_path / "2026/metrics.json").exists()


def test_no_predictions_and_a_subset_give_a_score_and_a_note(cli, shared, tmp_path):
    content = read_json(shared / "nuscenes/results/lidar_detector/results_nusc.json")
    subset = dict(list(content["results"].items())[:40])
    for name, results in (("none", {}), ("subset", subset)):
        (tmp_path / f"{name}.json").write_text(json.dumps(content | {"results": results}), "utf-8-sig")
        cli(
            "score",
            f"results={name}.json",
            f"data.root={shared}/nuscenes/mini_val_tables",
            f"output_dir={name}",
        )
    none, part = (read_json(tmp_path / name / "metrics.json") for name in ("none", "subset"))
    assert none["nd_score"] == 0 and "There are no predicted boxes." in none["notes"]
    assert part["mean_ap"] > 0 and "Only 40 of the 81 samples of mini_val are covered." in part["notes"]


def test_an_unknown_sample_is_refused_unless_the_tables_are_an_excerpt(cli, shared, tmp_path):
    results = shared / "nuscenes/results/lidar_detector/results_nusc.json"
    cli("score", f"results={results}", f"data.root={shared}/nuscenes/keyframes", "output_dir=out")
    assert "80 samples of the file are not in mini_val" in str(
        read_json(tmp_path / "out/metrics.json")["notes"]
    )
    content = read_json(results)
    content["results"]["stray"] = []
    (tmp_path / "stray.json").write_text(json.dumps(content))
    with pytest.raises(SystemExit, match=r"stray.json has sample tokens that .* \(1, such as stray\)"):
        cli("score", "results=stray.json", f"data.root={shared}/nuscenes/mini_val_tables")


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["camera", "lidar"])
def test_the_tuned_mode_reports_what_it_does_to_the_scores(cli, checkpoints, tmp_path, model):
    cli("eval", f"checkpoint={checkpoints[model]}", "tuned=true", "data.batch_size=4", "output_dir=out")
    tuned, plain = (read_json(tmp_path / folder / "metrics.json") for folder in ("out", "out/plain"))
    assert tuned["samples"] == plain["samples"] == 6  # The last batch is smaller than the graph's.
    assert any(f"NDS {tuned['nd_score'] - plain['nd_score']:+.4f}" in note for note in tuned["notes"])
