"""The two wheels: the framework with its ops, and the ops alone."""

import email
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, blocks


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Each wheel's unpacked folder. They are built from a copy, since a build leaves files behind."""
    scratch = tmp_path_factory.mktemp("wheels")
    leftovers = shutil.ignore_patterns(".*", "outputs", "build", "tests", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, scratch / "source", ignore=leftovers)
    for name, folder in (("det", source), ("ops", source / "ops")):
        script = f"from setuptools.build_meta import build_wheel; build_wheel({str(scratch)!r})"
        subprocess.run([sys.executable, "-c", script], cwd=folder, check=True, capture_output=True)
        with zipfile.ZipFile(*scratch.glob(f"flashbev_{name}-*.whl")) as wheel:
            wheel.extractall(scratch / name)
    return scratch / "det", scratch / "ops"


def files(folder, *patterns):
    return {file.relative_to(folder) for pattern in patterns for file in folder.rglob(pattern)}


def metadata(wheel):
    return email.message_from_bytes(next(wheel.glob("*.dist-info/METADATA")).read_bytes())


def test_each_wheel_holds_all_its_files(wheels):
    framework, ops = wheels
    for packed, source in [
        (framework / "flashbev_det/configs", ROOT / "configs"),
        (framework / "flashbev_ops", ROOT / "ops/flashbev_ops"),
        (ops / "flashbev_ops", ROOT / "ops/flashbev_ops"),
    ]:
        assert files(packed, "*.py", "*.yaml", "py.typed") == files(source, "*.py", "*.yaml", "py.typed")
    sources = "*.py", "*.html", "*.css"
    assert files(ROOT / "flashbev_det", *sources) <= files(framework / "flashbev_det", *sources)
    assert [folder.name for folder in ops.iterdir() if folder.suffix != ".dist-info"] == ["flashbev_ops"]
    assert next(ops.rglob("LICENSE")).read_bytes() == (ROOT / "LICENSE").read_bytes()


def test_the_ops_require_only_the_frameworks_torch(wheels):
    framework, ops = map(metadata, wheels)
    [required] = ops.get_all("Requires-Dist")
    assert required.startswith("torch>") and required in framework.get_all("Requires-Dist")
    assert ops["Version"] == framework["Version"]
    assert set(ops["Requires-Python"].split(",")) <= set(framework["Requires-Python"].split(","))


def test_the_ops_examples_run_without_numpy_scipy_and_triton(wheels):
    absent = ["numpy", "scipy", "triton", "flashbev_det"]
    script = [
        f"import sys; sys.modules.update(dict.fromkeys({absent}))",
        *blocks("ops.md", "python"),
        blocks("sparse.md", "python")[0],
        "print(sys.modules['flashbev_ops'].__file__)",
    ]
    command = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-c", "\n".join(script)]
    result = subprocess.run(command, cwd=wheels[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(wheels[1]))
