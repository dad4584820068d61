"""The oldest checkpoint of format 1, which lacks some later keys, keeps opening.

It is four steps of a tiny model, as format 1's first release wrote it. To make it compress, its
larger tensors were then cut to their signs or means. The expected values are from that release too.
"""

from pathlib import Path

import pytest
import torch
from helpers import read_json

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.cli.bench.cases import rig
from flashbev_det.models.ops import Ops

FORMAT_1 = Path(__file__).with_name("format_1") / "first.ckpt"


@torch.no_grad()
def test_format_1_gives_the_same_results():
    images = (torch.arange(6 * 3 * 32 * 64) * 7919 % 251).byte().view(1, 6, 3, 32, 64)
    model = read_checkpoint(FORMAT_1).model().eval()
    detections, logits, _ = model(images, torch.tensor(rig(6, 32, 64)).float()[None], Ops())
    assert logits[0, ::40, 20].tolist() == pytest.approx([-3.23394, -3.37634, -3.23189], abs=1e-4)
    assert detections.scores.max().item() == pytest.approx(0.0430707, abs=1e-5)
    assert detections.boxes[0, 0, :4].tolist() == pytest.approx(
        [-9.13174, 30.10193, 0.26589, 1.00651], abs=1e-4
    )


def test_format_1_evaluates_and_resumes(cli, world, tmp_path, capsys):
    cli("eval", f"checkpoint={FORMAT_1}", f"data.root={world}", "output_dir=out")
    assert read_json(tmp_path / "out/metrics.json")["samples"] == 6 and "plan" not in capsys.readouterr().out
    newer = ["data.balance=true", "trainer.sync_batchnorm=true"]
    cli("train", f"resume={FORMAT_1}", f"data.root={world}", "trainer.max_steps=6", *newer, "output_dir=run")
    resumed = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert (
        resumed["optimizer_states"][0]["state"][0]["step"] == resumed["lr_schedulers"][0]["last_epoch"] == 6
    )
