import pytest
from helpers import TINY, run_cli


@pytest.fixture(scope="session")
def tiny_run(world):
    return [*TINY, f"data.root={world}", "model.head.score_threshold=0.01", "trainer.accelerator=cpu"]


@pytest.fixture(scope="session")
def checkpoint(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run_cli("train", *tiny_run, "trainer.max_steps=4", f"output_dir={folder}")
    return folder / "checkpoints/last.ckpt"
