"""A missing compiler or missing headers are named before Triton fails on them."""

import sys

import pytest
import torch

from flashbev_ops import toolchain
from flashbev_ops.backend import uses_kernels

GPU = torch.device("cuda")
HEADERS = "python{}.{}-dev".format(*sys.version_info)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A folder that stands for both the PATH and Python's headers. Triton cannot build its launcher."""

    def fail():
        raise RuntimeError("the build failed")

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(toolchain.sysconfig, "get_paths", lambda **_: {"include": str(tmp_path)})
    monkeypatch.setattr(toolchain, "_load_launcher", fail)
    toolchain.check_toolchain.cache_clear()
    yield lambda *names: [(tmp_path / name).touch(0o755) for name in names]
    toolchain.check_toolchain.cache_clear()


@pytest.mark.parametrize(
    ("present", "packages"),
    [([], f"build-essential {HEADERS}"), (["Python.h"], "build-essential"), (["clang"], HEADERS)],
)
def test_only_what_is_missing_is_named(machine, present, packages):
    machine(*present)
    with pytest.raises(OSError, match=f"apt install {packages}\n"):  # The command line prints these briefly.
        uses_kernels("fused", GPU)
    assert not uses_kernels("tensorized", GPU) and not uses_kernels("fused", torch.device("cpu"))


def test_the_compiler_in_cc_is_the_one_that_counts(machine, monkeypatch):
    machine("gcc", "Python.h")
    monkeypatch.setenv("CC", "icx")
    with pytest.raises(RuntimeError, match="CC=icx is not a program"):
        uses_kernels("fused", GPU)
    machine("icx")
    assert uses_kernels("fused", GPU)


def test_a_launcher_from_tritons_cache_will_do_and_is_checked_once(machine, monkeypatch):
    loads = []
    monkeypatch.setattr(toolchain, "_load_launcher", lambda: loads.append(1))
    assert uses_kernels("fused", GPU) and uses_kernels("fused", GPU) and loads == [1]


def test_the_check_runs_under_torch_compile_without_a_graph_break(machine):
    torch.compiler.reset()
    step = torch.compile(lambda x: x + uses_kernels("fused", GPU), backend="eager", fullgraph=True)
    with pytest.raises(Exception, match="apt install build-essential"):
        step(torch.ones(1))
    machine("gcc", "Python.h")
    assert step(torch.ones(1)) == 2
