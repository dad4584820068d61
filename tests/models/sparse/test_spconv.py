"""`ops.sparse_conv=spconv`, the only setting that needs that library."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import TINY, TINY_VOXELNEXT, model_and_batch, to_device

from flashbev_det.core.errors import UserError
from flashbev_det.models.sparse.spconv import check_spconv
from flashbev_det.parts.runner import describe_ops
from flashbev_det.settings.ops import TENSORIZED, Ops


@pytest.mark.parametrize(
    ("release", "numpy", "device", "message"),
    [
        ("2.3.6", "2.1.0", "cuda", "spconv 2.3.6 crashes beside numpy 2.1.0"),
        ("2.3.6", "1.26.4", "cuda", None),
        ("2.3.8", "2.1.0", "cuda", None),
        ("2.10.0", "2.1.0", "cuda", None),
        ("2.3.8", "2.1.0", "cpu", "wrong results on a CPU"),
        (None, "2.1.0", "cuda", "spconv cannot be imported"),
    ],
)
def test_an_unusable_spconv_is_refused(monkeypatch, request, release, numpy, device, message):
    check_spconv.cache_clear()
    request.addfinalizer(check_spconv.cache_clear)
    monkeypatch.setitem(sys.modules, "spconv", release and SimpleNamespace(__version__=release))
    monkeypatch.setattr(np, "__version__", numpy)
    assert "sparse_conv: spconv" not in describe_ops(Ops(), torch.device("cpu"))
    if message is None:
        check_spconv(device)
    else:
        with pytest.raises(UserError, match=f"{message}.*ops.sparse_conv=fused"):
            describe_ops(Ops(sparse_conv="spconv"), torch.device(device))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fused", "spconv"])
@pytest.mark.parametrize("settings", [TINY, TINY_VOXELNEXT], ids=["camera", "lidar"])
def test_one_model_has_the_same_losses_and_gradients_on_each_backend(world, monkeypatch, settings, backend):
    if backend == "spconv":
        pytest.importorskip("spconv")
    else:
        monkeypatch.setitem(sys.modules, "spconv", None)  # Importing it would now fail.
    model, batch = model_and_batch(world, *settings, samples=(1, 5))
    model, batch = model.cuda(), to_device(batch, "cuda")
    weights = [weight for name, weight in model.named_parameters() if name.endswith("conv.weight")]
    losses = [sum(model.losses(batch, ops).values()) for ops in (Ops(sparse_conv=backend), TENSORIZED)]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    for got, want in zip(*[torch.autograd.grad(loss, weights) for loss in losses], strict=True):
        assert (got - want).norm() < 1e-2 * want.norm()  # A value within rounding of a ReLU's edge may flip.
