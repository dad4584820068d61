"""`flashbev bench experiments=[evaluation]`, with a tiny model in place of `plain_r50`."""

from itertools import count

import pytest
from helpers import TINY, read_json, train_settings

from flashbev_det.cli.bench import evaluation


@pytest.fixture(autouse=True)
def tiny_model(monkeypatch):
    run = train_settings(*TINY, "model.grid.x=[-48,48,24]", "model.grid.y=[-32,32,16]", "data.batch_size=2")
    monkeypatch.setattr("flashbev_det.cli.bench.experiment_settings", lambda _: run.stored())


def test_it_counts_the_batches_after_the_warm_up_and_the_gaps_between_them(cli, world, tmp_path, monkeypatch):
    ticks = count()  # Each batch takes a second, and so does each gap.
    monkeypatch.setattr(evaluation, "perf_counter", lambda: float(next(ticks)))
    cli("bench", "device=cpu", "experiments=[evaluation]", f"root={world}", "repeats=2", "output_dir=out")
    pace = {"samples_per_second": 1, "data_wait": 0.5}
    assert read_json(tmp_path / "out/bench.json")["evaluation"]["runs"] == {
        "32-true": pace,
        "bf16-mixed": pace,
    }
    assert "| bf16-mixed" in (tmp_path / "out/bench.md").read_text("utf-8")


def test_a_root_without_a_dataset_is_refused(cli, tmp_path):
    with pytest.raises(SystemExit, match="root must be a dataset"):
        cli("bench", "device=cpu", "experiments=[evaluation]", f"root={tmp_path}", "output_dir=out")
