"""Muon, against PyTorch's own, which takes only matrices."""

import pytest
import torch
from interruptions import assert_same_ends, train
from torch import nn

from flashbev_det.training.optimizer import Muon


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_step_as_matrices_do_and_other_weights_as_in_adamw(device):
    shapes = (32, 16, 3, 3), (32, 20, 1, 1), (16, 3, 3, 3, 16), (2, 32, 1, 1), (32, 32), (32,)
    ours = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    ours[0].data = ours[0].data.to(memory_format=torch.channels_last)
    before = [weight.detach().clone() for weight in ours]
    theirs = [
        nn.Parameter(weight.flatten(1).clone() if n < 3 else weight.clone())
        for n, weight in enumerate(before)
    ]
    optimizers = [
        Muon(ours, 0.01, weight_decay=0.1),
        torch.optim.Muon(theirs[:3], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[3:], 0.01, weight_decay=0.1),
    ]
    for _ in range(3):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    for own, other, first in zip(ours, theirs, before, strict=True):
        got, want = own - first, other.view_as(own) - first
        assert (got - want).norm() < 0.03 * want.norm()  # Theirs iterates in bfloat16.


def test_a_run_with_muon_and_mixing_resumes_exactly(tiny_run, tmp_path):
    run = [*tiny_run, "optimizer.method=muon", "data.augmentation.mix=5", "model/objective=iou"]
    run += ["trainer.max_steps=4", "trainer.limit_val_batches=1"]
    train(tmp_path / "whole", run)
    train(tmp_path / "stopped", run, [("term", "train", 2)])
    assert_same_ends(tmp_path / "stopped", tmp_path / "whole")
    [optimizer] = torch.load(tmp_path / "whole/checkpoints/last.ckpt")["optimizer_states"]
    assert any("momentum" in state for state in optimizer["state"].values())
