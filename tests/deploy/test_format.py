"""Checkpoints of released formats keep opening."""

from pathlib import Path

import torch
from helpers import read_json

from flashbev_det.data.settings import parse_data
from flashbev_det.deploy.checkpoint import read_checkpoint


def test_format_1_opens_whole(tmp_path):
    stored = read_json(Path(__file__).with_name("format_1.json"))
    weights = {name: torch.rand(shape).mul(9).round() for name, shape in stored["shapes"].items()}
    content = {"flashbev": stored["flashbev"], "state_dict": weights, "global_step": 7}
    torch.save(content, tmp_path / "old.ckpt")

    checkpoint = read_checkpoint(tmp_path / "old.ckpt")
    loaded = {f"model.{name}": value.float() for name, value in checkpoint.model().state_dict().items()}
    torch.testing.assert_close(loaded, weights)
    assert parse_data(checkpoint.config["data"]).image_size == [64, 320]
