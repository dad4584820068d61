"""What scripts/install takes. It runs the real pip on empty packages, from indexes on this machine."""

import ast
import configparser
import os
import re
import shutil
import subprocess
import sys
import threading
import venv
import zipfile
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.metadata import distribution, distributions
from pathlib import Path

import pytest
from helpers import ROOT, train_settings
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

without_a_gpu = pytest.mark.skipif(
    sys.platform != "linux" or shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists(),
    reason="needs a Linux machine without NVIDIA's driver",
)

STUBS = re.search(r"^stubs=\((.*)\)", (ROOT / "scripts/install").read_text(), re.MULTILINE)[1].split()

PINS = """
builder==1
nuscenes-devkit==1.2.0 ; python_full_version < '3'
torch==2.11.0
torchvision==0.26.0
triton==3.6.0
"""

BACKEND = """
import importlib.metadata, pathlib, shutil
def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    pathlib.Path("built-with").write_text(importlib.metadata.version("builder"))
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
    publish(root / "usual", "builder", "1")
    for pin in STUBS:
        publish(root / "usual", canonicalize_name(pin.partition("==")[0]), pin.partition("==")[2])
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
    (tmp_path / "constraints.txt").write_text(PINS)
    (tmp_path / "backend.py").write_text(BACKEND)
    (tmp_path / "pyproject.toml").write_text(
        '[build-system]\nrequires = ["builder"]\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    venv.create(tmp_path / ".venv", symlinks=True)  # Our own pip serves it, which is quicker than a new one.
    runner = distribution("pip").locate_file("pip/__pip-runner__.py")  # Importing pip would break setuptools.
    write_program(tmp_path / ".venv/bin/pip", f'exec .venv/bin/python "{runner}" "$@"')

    def run(*arguments, cpu_index="cpu", **variables):
        environment = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_CACHE_DIR": "1",
            "PIP_INDEX_URL": f"{indexes}/usual",
            "TORCH_CPU_INDEX": f"{indexes}/{cpu_index}",
            **variables,
        }
        subprocess.run([tmp_path / "scripts/install", *arguments], env=environment, check=True)
        return {each.stem for each in tmp_path.glob(".venv/lib/*/site-packages/*.dist-info")} - {"project-1"}

    return run


USUAL = {"torch-2.11.0", "torchvision-0.26.0", "triton-3.6.0"}


@without_a_gpu
def test_the_cpu_build_is_taken_until_there_is_a_gpu(install, tmp_path):
    assert install() == {"torch-2.11.0+cpu", "torchvision-0.26.0+cpu"}
    write_program(tmp_path / "nvidia-smi", "echo GPU 0")
    assert install() == USUAL
    assert train_settings("experiment=demo").trainer.accelerator == "auto"  # So the demo then uses the GPU.


@without_a_gpu
def test_the_usual_build_is_taken_where_no_cpu_build_can_be_had(install, asked):
    assert install(cpu_index="missing") == USUAL
    assert 1 <= sum(path.startswith("/missing/") for path in asked) <= 2  # Once for each package.


def test_the_dev_install_has_what_the_checks_need_and_leaves_the_cpu_index_alone(install, asked, tmp_path):
    assert install("dev") == {*USUAL, "nuscenes_devkit-1.2.0"}
    stubs = {each.stem for each in tmp_path.glob(".venv/*-stubs/*.dist-info")}
    assert stubs == {pin.replace("==", "-") for pin in STUBS}
    assert not any(path.startswith("/cpu/") for path in asked)


def test_new_releases_reach_the_plain_install_but_not_the_dev_one(install, tmp_path):
    for name, version in (("triton", "3.7.0"), ("builder", "2"), ("nuscenes-devkit", "1.2.1")):
        publish(tmp_path / "indexes/usual", name, version)
    assert "triton-3.7.0" in install(TORCH_BUILD="cuda")
    assert (tmp_path / "built-with").read_text() == "2"
    assert install("dev") == {*USUAL, "nuscenes_devkit-1.2.0"}
    assert (tmp_path / "built-with").read_text() == "1"


def test_an_environment_of_another_python_is_refused(install, tmp_path, capfd):
    write_program(tmp_path / "other-python", "echo 3.12.99")
    with pytest.raises(subprocess.CalledProcessError):
        install(PYTHON="other-python")
    assert "but PYTHON names 3.12.99" in capfd.readouterr().err
    assert install(PYTHON=sys.executable, TORCH_BUILD="cuda") == USUAL


@pytest.mark.parametrize("version", ["3.9.18", "3.14.0"])
def test_an_unsupported_python_is_refused(install, tmp_path, capfd, version):
    write_program(tmp_path / "other-python", f"echo {version}")
    with pytest.raises(subprocess.CalledProcessError):
        install(PYTHON="other-python", VENV="other")
    assert f"needs Python 3.10 to 3.13, not {version}" in capfd.readouterr().err


def requirements(text, python=None):
    """Those of a requirements file, or only those that apply to one Python on x86-64 Linux."""
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    found = [Requirement(line) for line in lines if line]
    if python is None:
        return found
    machine = {"sys_platform": "linux", "platform_machine": "x86_64"}
    environment = machine | {"python_version": python, "python_full_version": f"{python}.0"}
    return [each for each in found if each.marker is None or each.marker.evaluate(environment)]


@pytest.fixture
def setup():
    parser = configparser.ConfigParser()
    parser.read(ROOT / "setup.cfg")
    return parser


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13"])
def test_the_pins_meet_the_requirements(setup, python):
    pinned = requirements((ROOT / "constraints.txt").read_text(), python)
    pins = {each.name: str(each.specifier).removeprefix("==") for each in pinned}
    wanted = (ROOT / "requirements.txt").read_text() + setup["options.extras_require"]["dev"]
    for each in requirements(wanted, python):
        version = pins.get(canonicalize_name(each.name))
        assert version and version in each.specifier, f"refresh constraints.txt for {each}"


def test_mypy_reads_one_version_of_each_library_on_every_python(setup):
    imported = set()
    for file in (*ROOT.glob("flashbev_det/**/*.py"), *ROOT.glob("ops/flashbev_ops/**/*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    [unread] = [name for name in setup.sections() if setup[name].get("follow_imports") == "skip"]
    imported -= set(re.findall(r"(\w+)\.\*", unread))
    read = {
        canonicalize_name(each.metadata["Name"])
        for each in distributions()
        if imported & {file.parts[0] for file in each.files or ()}
    }

    pins = Counter(each.name for each in requirements((ROOT / "constraints.txt").read_text()))
    copied = [pin.partition("==")[0] for pin in STUBS]
    assert "torch" in read
    assert {name for name in read if pins[name] > 1} <= set(map(canonicalize_name, copied))
    assert all(f".venv/{name}-stubs" in setup["mypy"]["mypy_path"] for name in copied)
