import gc
import logging
import os
from pathlib import Path

import pytest
import torch
from composition import compose_sooner
from interpreter import load_interpreted_kernels

from flashbev_det.data.synthetic.world import generate_world
from flashbev_det.settings.verbs import Generate

if not torch.cuda.is_available():
    load_interpreted_kernels()

SLOWEST_FILES = ("test_compilation", "test_distributed", "test_export", "test_resume", "test_simplebev")


def pytest_collection_modifyitems(items):
    """A slow file that came last would leave the other processes idle."""
    items.sort(key=lambda item: item.path.stem not in SLOWEST_FILES)
    # Else the collector would go through all that the imports have made, again and again.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def composing_sooner():
    with pytest.MonkeyPatch.context() as patch:
        compose_sooner(patch)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLASHBEV_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def loggers_enabled():
    """Hydra silences all logging at the end of a sweep, which would blind a later test's `caplog`."""
    logging.root.setLevel(min(logging.root.level, logging.WARNING))
    for logger in logging.root.manager.loggerDict.values():
        if isinstance(logger, logging.Logger):
            logger.disabled = False


@pytest.fixture(autouse=True)
def seeded_and_exact():
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request, monkeypatch):
    """A device on which backend="fused" runs the real kernels."""
    return _device(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """One device for each meaning of backend="fused"."""
    return _device(request.param, monkeypatch)


def _device(mode, monkeypatch):
    if mode == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("the kernels are compiled in this process")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return torch.device("cuda" if mode == "cuda" else "cpu")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    from helpers import run_cli

    monkeypatch.chdir(tmp_path)
    return run_cli


@pytest.fixture(scope="session")
def shared():
    """Real nuScenes excerpts and values from published code, which are not ours to ship."""
    folder = Path(os.environ.get("FLASHBEV_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (folder / "nuscenes").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"no test data in {folder}: set FLASHBEV_TEST_DATA"
        )
    return folder.resolve()


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """Nine training and six validation keyframes. Tests that change them work on a copy."""
    root = tmp_path_factory.mktemp("world")
    settings = Generate(seed=0, train_scenes=3, val_scenes=2, frames=3, image_width=256, workers=1, sweeps=2)
    generate_world(root, settings)
    return root


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    """Two training and two validation keyframes on streets that bend and cross, with occupancy labels."""
    root = tmp_path_factory.mktemp("town")
    generate_world(root, Generate(0, 2, 2, 1, 128, 1, radar_sweeps=0, roads="town", occupancy=True))
    return root


@pytest.fixture(scope="session")
def tiny_run(world):
    from helpers import TINY

    return [*TINY, f"data.root={world}", "model.head.score_threshold=0.01", "trainer.accelerator=cpu"]


@pytest.fixture(scope="session")
def checkpoint(tiny_run, tmp_path_factory):
    from helpers import run_cli

    folder = tmp_path_factory.mktemp("run")
    run_cli("train", *tiny_run, "trainer.max_steps=4", f"output_dir={folder}")
    return folder / "checkpoints/last.ckpt"


@pytest.fixture(scope="session")
def checkpoints(checkpoint, world, tmp_path_factory):
    """One of each built-in model. The two published kinds are untrained."""
    from helpers import TINY_SIMPLEBEV, TINY_VOXELNEXT, run_cli

    found = {"camera": checkpoint}
    for name, settings in (("simplebev", TINY_SIMPLEBEV), ("lidar", TINY_VOXELNEXT)):
        folder, rest = tmp_path_factory.mktemp(name), ["trainer.accelerator=cpu", "data.num_workers=0"]
        run_cli(
            "train", *settings, *rest, f"data.root={world}", "trainer.max_steps=0", f"output_dir={folder}"
        )
        found[name] = folder / "checkpoints/last.ckpt"
    return found
