import os
from pathlib import Path

import numpy as np
import pytest
import triton
from torch._inductor.runtime import compile_tasks
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

from flashbev_det.core.errors import UserError
from flashbev_det.parts.capture import keeping_compiled
from flashbev_det.settings.ops import tuned_mode


@pytest.fixture(autouse=True)
def unchosen(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())  # As torch sets it on import.
    monkeypatch.setenv("FLASHBEV_CACHE", str(tmp_path / "cache"))


def test_the_compiler_uses_our_cache_within_the_block_only(tmp_path):
    before = dict(os.environ)
    with keeping_compiled():
        assert Path(cache_dir()).parent == tmp_path / "cache/compiled"
    assert dict(os.environ) == before


def test_a_folder_that_the_user_chose_stays(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "own"))
    with keeping_compiled():
        assert cache_dir() == str(tmp_path / "own")


def test_torchs_folder_serves_if_ours_cannot_be_made(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with keeping_compiled():
        assert cache_dir() == default_cache_dir()


def test_inductor_does_not_switch_the_assembler_that_tritons_cache_keys_name(monkeypatch, tmp_path):
    """A CUDA build of torch has a `ptxas` of its own, so the test gives it one too."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ptxas").touch(0o755)
    monkeypatch.setattr(compile_tasks, "__file__", str(tmp_path / "_inductor/runtime/compile_tasks.py"))
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "TRITON_PTXAS_PATH"})
    switch = compile_tasks._set_triton_ptxas_path.__wrapped__
    with keeping_compiled():
        switch()
        assert Path(os.environ["TRITON_PTXAS_PATH"]).is_relative_to(Path(triton.__file__).parent)
    switch()
    with keeping_compiled():  # A choice that was made before the block stays.
        assert os.environ["TRITON_PTXAS_PATH"] == str(tmp_path / "bin/ptxas")


def test_the_values_of_tuned():
    modes = [tuned_mode(value) for value in (True, "yes", np.True_, False, "off", 0, None, "graph")]
    assert modes == [True] * 3 + [False] * 4 + ["graph"]
    with pytest.raises(UserError, match="true, false or graph, not grpah"):
        tuned_mode("grpah")
