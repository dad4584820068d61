import csv
from pathlib import Path

import pytest
from helpers import read_json

from flashbev_det.models.camera import view


def ablate(cli, checkpoint, *overrides):
    cli("ablate", f"checkpoint={checkpoint}", "repeats=2", *overrides, "output_dir=out")
    with Path("out/ablation.csv").open(newline="") as file:
        return {
            row.pop("Ops"): {key: float(value) for key, value in row.items()} for row in csv.DictReader(file)
        }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_row_has_evals_scores(cli, checkpoint, tmp_path, device):
    rows, want = (
        ablate(cli, checkpoint, f"device={device}"),
        read_json(checkpoint.parents[1] / "metrics.json"),
    )
    alone = ("view_transform", "sparse_conv", "branches", "decode", "nms", "row_selective")
    assert list(rows) == ["tensorized", *(f"{op} alone" for op in alone), "fused"]
    for row in rows.values():
        assert [row["IoU"], row["mAP"], row["NDS"]] == pytest.approx(
            [want["vehicle_iou"], want["mean_ap"], want["nd_score"]], abs=1e-3
        )
        assert row["Latency ms"] > 0 and row["Peak MiB"] > 0 and row["Largest difference"] < 1e-2
    assert "Synthetic val: 6 of 6 samples" in (tmp_path / "out/ablation.md").read_text("utf-8")
    assert (tmp_path / "out/ablation.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_op_shows_in_its_rows(cli, checkpoints, monkeypatch):
    right = view.view_transform
    monkeypatch.setattr(
        view, "view_transform", lambda *given: right(*given).roll(int(given[-1] == "fused"), -1)
    )
    rows = ablate(cli, checkpoints["simplebev"], "samples=1")
    assert {name: row["Largest difference"] > 0.1 for name, row in rows.items()} == {
        "tensorized": False,
        "view_transform alone": True,
        "fused": True,
    }


def test_a_sweep_of_training_runs_keeps_them_apart(cli, tiny_run, tmp_path):
    cli(
        "train",
        "-m",
        *tiny_run,
        "ops=fused,tensorized",
        "trainer.max_steps=1",
        "trainer.limit_val_batches=1",
        "output_dir=out",
    )
    assert len(list(tmp_path.glob("out/*/checkpoints/last.ckpt"))) == 2
