import sys
import warnings

import pytest
from helpers import TINY

from flashbev_det.cli.main import main


def _run(*arguments):
    """The `flashbev` command in this process, which spares ten seconds of imports a call."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(sys, "argv", ["flashbev", *map(str, arguments)])
        patch.setenv("HYDRA_FULL_ERROR", "")
        main()


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return _run


@pytest.fixture(scope="session")
def tiny_run(world):
    return [*TINY, f"data.root={world}", "model.head.score_threshold=0.01", "trainer.accelerator=cpu"]


@pytest.fixture(scope="session")
def checkpoint(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    _run("train", *tiny_run, "trainer.max_steps=4", f"output_dir={folder}")
    return folder / "checkpoints/last.ckpt"
