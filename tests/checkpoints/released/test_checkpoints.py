"""Checkpoints of release 0.1.0 give the results that they gave under it. These tests stay for good."""

from pathlib import Path

import pytest
import released_cases
import torch
from helpers import read_json
from released_cases import CASES, FOLDER, RESUMABLE, RUN, STEPS, TRUST, assert_holds

OUTPUTS = read_json(FOLDER / "outputs.json")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_it_evaluates_to_the_same_values(name, world, capsys):
    got, want = released_cases.evaluation(name, world), dict(OUTPUTS[name]["evaluation"])
    assert set(got["keys"]) >= set(want.pop("keys")) and "stored plan" not in capsys.readouterr().out
    assert_holds(got, want)


@pytest.mark.parametrize("name", CASES)
def test_it_predicts_the_same(name, world):
    assert_holds(released_cases.prediction(name, world), OUTPUTS[name]["prediction"])


@pytest.mark.parametrize("name", RESUMABLE)
def test_it_resumes_to_the_same_losses(name, world):
    got, want = released_cases.next_losses(name, world), OUTPUTS[name]["next_losses"]
    assert got == {tag: pytest.approx(values, rel=1e-3, abs=1e-5) for tag, values in want.items()}


@pytest.mark.parametrize("name", ["sum_sparse", "simplebev"])
def test_it_exports_the_same_tensors(name):
    assert_holds(released_cases.exported(name), OUTPUTS[name]["exported"])


@pytest.mark.parametrize("name", RESUMABLE)
def test_its_command_line_still_resumes_it_and_starts_from_it(cli, name, world):
    command = [*CASES[name], *RUN, TRUST, f"data.root={world}", "trainer.limit_val_batches=1"]
    stored = f"{FOLDER / name}.ckpt"
    cli("train", *command, f"resume={stored}", f"trainer.max_steps={STEPS + 1}", "output_dir=resumed")
    cli("train", *command, f"init_from={stored}", "trainer.max_steps=0", "output_dir=started")
    assert torch.load("resumed/checkpoints/last.ckpt", weights_only=True)["global_step"] == STEPS + 1
    # What was written from a released checkpoint opens in its turn.
    for run in ("resumed", "started"):
        cli("eval", f"checkpoint={run}/checkpoints/last.ckpt", TRUST, f"output_dir={run}/eval")
    want = OUTPUTS[name]["evaluation"]["scores"]
    assert_holds(read_json(Path("started/eval/metrics.json")), want)
