import pytest
from helpers import TINY, TINY_SIMPLEBEV, TINY_VOXELNEXT, run_cli


@pytest.fixture(scope="session")
def tiny_run(world):
    return [*TINY, f"data.root={world}", "model.head.score_threshold=0.01", "trainer.accelerator=cpu"]


@pytest.fixture(scope="session")
def checkpoint(tiny_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run_cli("train", *tiny_run, "trainer.max_steps=4", f"output_dir={folder}")
    return folder / "checkpoints/last.ckpt"


@pytest.fixture(scope="session")
def checkpoints(checkpoint, world, tmp_path_factory):
    """One of each pipeline. The two published kinds are untrained."""
    found = {"camera": checkpoint}
    for name, settings in (("simplebev", TINY_SIMPLEBEV), ("lidar", TINY_VOXELNEXT)):
        folder, rest = tmp_path_factory.mktemp(name), ["trainer.accelerator=cpu", "data.num_workers=0"]
        run_cli(
            "train", *settings, *rest, f"data.root={world}", "trainer.max_steps=0", f"output_dir={folder}"
        )
        found[name] = folder / "checkpoints/last.ckpt"
    return found
