"""Which torch scripts/install takes. It runs the real pip on empty packages, from indexes on this machine."""

import os
import shutil
import subprocess
import sys
import threading
import venv
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.metadata import distribution
from pathlib import Path

import pytest
from helpers import ROOT, train_settings

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists(),
    reason="needs a Linux machine without NVIDIA's driver",
)

BACKEND = """
import shutil
def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    return shutil.copy("project/project-1-py3-none-any.whl", wheel_directory).rpartition("/")[2]
build_wheel = build_editable
"""


def publish(index, name, version, *requirements):
    (index / name).mkdir(parents=True, exist_ok=True)
    fields = [f"Name: {name}", f"Version: {version}", "Provides-Extra: dev"]
    fields += [f"Requires-Dist: {each}" for each in requirements]
    info = {"METADATA": ["Metadata-Version: 2.1", *fields], "RECORD": []}
    info["WHEEL"] = ["Wheel-Version: 1.0", "Root-Is-Purelib: true", "Tag: py3-none-any"]
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(index / name / f"{stem}-py3-none-any.whl", "w") as wheel:
        for file, lines in info.items():
            wheel.writestr(f"{stem}.dist-info/{file}", "\n".join(lines))


def write_program(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


@pytest.fixture
def asked():
    """The paths that the indexes were asked for."""
    return []


@pytest.fixture
def indexes(tmp_path, asked):
    """The address under which usual/ stands for PyPI, and cpu/ for PyTorch's index."""
    root = tmp_path / "indexes"
    publish(root / "usual", "torch", "2.11.0", "triton")
    publish(root / "usual", "torchvision", "0.26.0", "torch==2.11.0")
    publish(root / "usual", "triton", "3.6.0")
    publish(root / "usual", "nuscenes-devkit", "1.2.0", "numpy<2")  # There is no such numpy.
    publish(root / "usual", "numpy", "2.5.0")
    publish(root / "usual", "numpy", "2.6.0")
    publish(root / "cpu", "torch", "2.11.0+cpu")
    publish(root / "cpu", "torchvision", "0.26.0+cpu", "torch==2.11.0")

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def install(tmp_path, indexes):
    """Runs the script in a project that needs only torch and torchvision. Returns what is then installed."""
    (tmp_path / "scripts").mkdir()
    for file in ("scripts/install", "requirements.txt"):
        shutil.copy(ROOT / file, tmp_path / file)
    publish(tmp_path, "project", "1", "torch", "torchvision")
    (tmp_path / "backend.py").write_text(BACKEND)
    (tmp_path / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    venv.create(tmp_path / ".venv", symlinks=True)  # Our own pip serves it, which is quicker than a new one.
    runner = distribution("pip").locate_file("pip/__pip-runner__.py")  # Importing pip would break setuptools.
    write_program(tmp_path / ".venv/bin/pip", f'exec .venv/bin/python "{runner}" "$@"')

    def run(*arguments, cpu_index="cpu"):
        environment = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_CACHE_DIR": "1",
            "PIP_INDEX_URL": f"{indexes}/usual",
            "TORCH_CPU_INDEX": f"{indexes}/{cpu_index}",
        }
        subprocess.run([tmp_path / "scripts/install", *arguments], env=environment, check=True)
        return {each.stem for each in tmp_path.glob(".venv/lib/*/site-packages/*.dist-info")} - {"project-1"}

    return run


USUAL = {"torch-2.11.0", "torchvision-0.26.0", "triton-3.6.0"}


def test_the_cpu_build_is_taken_until_there_is_a_gpu(install, tmp_path):
    assert install() == {"torch-2.11.0+cpu", "torchvision-0.26.0+cpu"}
    write_program(tmp_path / "nvidia-smi", "echo GPU 0")
    assert install() == USUAL
    assert train_settings("experiment=demo").trainer.accelerator == "auto"  # So the demo then uses the GPU.


def test_the_usual_build_is_taken_where_no_cpu_build_can_be_had(install, asked):
    assert install(cpu_index="missing") == USUAL
    assert 1 <= sum(path.startswith("/missing/") for path in asked) <= 2  # Once for each package.


def test_the_dev_install_has_what_the_checks_need_and_leaves_the_cpu_index_alone(install, asked, tmp_path):
    assert install("dev") == {*USUAL, "nuscenes_devkit-1.2.0"}
    assert [each.stem for each in tmp_path.glob(".venv/numpy-stubs/*.dist-info")] == ["numpy-2.5.0"]
    assert not any(path.startswith("/cpu/") for path in asked)
