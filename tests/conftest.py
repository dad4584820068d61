import os
from pathlib import Path

import pytest
import torch

# Triton decides when it is imported whether its kernels are interpreted. Afterwards the variable only
# tells our ops to use them on a CPU, which the `kernel_device` fixture does for single tests.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    import flashbev_ops.decode  # noqa: F401

    del os.environ["TRITON_INTERPRET"]

from flashbev_det.data.synthetic.world import WorldSettings, generate_world


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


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
    generate_world(
        root, WorldSettings(seed=0, train_scenes=3, val_scenes=2, frames=3, image_width=256, workers=1)
    )
    return root
