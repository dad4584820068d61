"""A later start takes the stored trace only if it fits. The eager backend spares Inductor's compiler."""

import importlib
import linecache
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import TINY, train_settings

from flashbev_det.bench.frame import frame_inputs
from flashbev_det.deploy import traced
from flashbev_det.deploy.frame import frozen_copy
from flashbev_det.models.ops import Ops
from flashbev_ops.nms import tensorized

SOURCE = """
import torch

class Scaled(torch.nn.Linear):
    factor = 2

    def forward(self, values):
        return super().forward(values) * self.factor + {}
"""


@pytest.fixture
def traces(monkeypatch, tmp_path):
    """One entry for each time that a model is traced."""
    calls, trace = [], traced._compile_and_save
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(traced, "_compile_and_save", lambda *given: calls.append(1) or trace(*given))
    return calls


@pytest.fixture
def written(monkeypatch, tmp_path):
    """Writes a user's module with that offset, and returns a new model of it."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(offset):
        (tmp_path / "users_part.py").write_text(SOURCE.format(offset))
        sys.modules.pop("users_part", None)
        linecache.clearcache()
        return importlib.import_module("users_part").Scaled(3, 3)

    yield write
    del sys.modules["users_part"]


def assert_as_eager(model, *arguments):
    with torch.inference_mode():
        torch.testing.assert_close(traced.compiled_call(model, *arguments)()[:2], model(*arguments)[:2])


def test_other_weights_reuse_the_trace_and_other_settings_or_code_do_not(traces, written, tmp_path):
    model, values = written(1), torch.randn(2, 3)
    for each in (model, type(model)(3, 3)):
        assert_as_eager(each, values)
    assert len(traces) == 1
    model.factor = 3
    assert_as_eager(model, values)
    assert len(traces) == 2
    model = written(100)
    model.factor = 3
    assert_as_eager(model, values)
    assert len(traces) == 3
    for file in Path(tmp_path, "frames").iterdir():
        file.write_bytes(file.read_bytes()[:100])
    assert_as_eager(model, values)
    assert len(traces) == 4


def test_a_camera_model_is_stored_and_follows_its_threshold(traces, monkeypatch):
    monkeypatch.setattr(tensorized, "suppress", lambda boxes, valid, _, limit: valid[:, :limit].int() - 1)
    model, frame = frame_inputs(train_settings(*TINY, "model/time=aligned"), torch.device("cpu"))
    for threshold, count in ((0.1, 1), (0.1, 1), (0.9, 2)):
        model.box_head.score_threshold = threshold
        copy = frozen_copy(model).float()
        copy.prove()
        assert_as_eager(copy, copy.completed(frame), Ops())
        assert len(traces) == count
