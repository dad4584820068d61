"""What makes runs comparable: logged settings and scores, a sweep's table, and notes on unfair scores."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from helpers import data_settings, read_json
from interruptions import logged
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from flashbev_det.cli.sweep import SweepTables
from flashbev_det.data.tables.labels import SPLITS
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.evaluation.server import broken_rules


def test_loggers_get_the_settings_each_classs_ap_and_the_errors(checkpoint, world):
    run = checkpoint.parents[1]
    text = (run / "tensorboard/hparams.yaml").read_text()
    settings = yaml.safe_load(text)
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert str(world) not in text
    assert all(settings[group] == stored[group] for group in ("data", "model", "optimizer", "seed"))
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    start = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert (
        parse_session_start_info_plugin_data(start).hparams["optimizer.lr"].number_value
        == stored["optimizer"]["lr"]
    )

    scores = read_json(run / "metrics.json")
    for group, count in ("mean_dist_aps", 10), ("tp_errors", 5):
        assert len(scores[group]) == count
        for name, value in scores[group].items():
            assert [*logged(run, f"val/{group}/{name}").values()] == pytest.approx([value])


def test_a_sweeps_table_has_each_job_and_the_mean_over_seeds(tmp_path):
    sweep = SweepTables()
    scores = {("a", 0): 0.1, ("b", 0): 0.5, ("a", 1): 0.2, ("b", 1): np.nan, ("a", 2): 0.6}
    for job, ((start, seed), score) in enumerate(scores.items()):
        (tmp_path / str(job)).mkdir()
        report = {
            "mean_ap": score,
            "mean_dist_aps": {"car": 0.25},
            "notes": ["Of all.", *["Odd."] * (job == 3)],
        }
        (tmp_path / f"{job}/metrics.json").write_text(json.dumps(report))
        sweep.add(
            tmp_path, str(job), [f"init_from='{tmp_path}/{start}/last.ckpt'", f"seed={seed}", "+ema=0.9"]
        )
    table, _, notes = (tmp_path / "sweep.md").read_text("utf-8").strip().split("\n\n")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    assert rows[0] == ["job", "init_from", "seed", "mAP"]
    assert [row[0] for row in rows[2:]] == ["0", "2", "4", "mean", "1", "3", "mean"]
    assert rows[5] == ["mean", "a/last.ckpt", "3 seeds", f"0.3000 ± {np.std([0.1, 0.2, 0.6], ddof=1):.4f}"]
    assert rows[-1][-1] == "-"
    assert notes == "- Of all.\n- Only job 3: Odd."
    sheet = (tmp_path / "sweep.csv").read_text().splitlines()
    assert sheet[:2] == ["job,init_from,seed,mean_ap,mean_dist_aps/car", "0,a/last.ckpt,0,0.1,0.25"]


def test_a_list_of_splits_has_the_scenes_of_all(world):
    index = open_dataset(world, None)
    assert len(select_split(index, ["train", "val"]).keyframes) == 15
    assert len(select_split(index, ["val", SPLITS["train"][0], SPLITS["val"][0]]).keyframes) == 9


def test_scores_on_scenes_that_were_trained_on_say_so(cli, tiny_run, checkpoint, tmp_path, capsys):
    brief = "trainer.max_steps=0", "trainer.limit_val_batches=1"
    cli("train", *tiny_run, *brief, "data.train_split=[train,val]", "output_dir=run")
    assert "5 of 5 scenes, 15 samples" in capsys.readouterr().out
    cli("eval", "checkpoint=run/checkpoints/last.ckpt", brief[1], "output_dir=out")
    for folder in "run", "out":
        assert "trained on 2 of these 2 scenes" in str(read_json(tmp_path / folder / "metrics.json")["notes"])
    assert "trained on" not in str(read_json(checkpoint.parents[1] / "metrics.json")["notes"])


@pytest.mark.parametrize(
    ("experiment", "past", "seconds"),
    [
        ("flashbev_r50", 1, None),
        ("flashbev_r50", 2, "1.00"),
        ("voxelnext", 0, None),
        ("voxelnext", 1, "0.95"),
    ],
)
def test_the_test_servers_rule_on_past_data(experiment, past, seconds):
    keyframes = np.rec.fromarrays([list(SPLITS["test"])], names="scene")
    split = SimpleNamespace(keyframes=keyframes)
    faults = broken_rules(split, len(keyframes), data_settings(f"experiment={experiment}"), past)
    assert [f"looks {seconds} s back" in fault for fault in faults] == [True] * bool(seconds)
