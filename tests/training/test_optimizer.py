import pytest
import torch
from helpers import train_settings
from torch.optim.lr_scheduler import OneCycleLR

from flashbev_det.training.optimizer import build_optimizer
from flashbev_det.training.schedule import Schedule


@pytest.mark.parametrize(
    ("experiment", "length", "published"),
    [
        (
            "simplebev",
            2510,
            {"max_lr": 5e-4, "pct_start": 0.05, "anneal_strategy": "linear", "cycle_momentum": False},
        ),
        ("voxelnext", 2500, {"max_lr": 1e-3, "pct_start": 0.4, "div_factor": 10}),
    ],
)
def test_the_recipes_follow_the_published_cycles(experiment, length, published):
    model = torch.nn.Linear(1, 1)
    run = train_settings(f"experiment={experiment}")
    samples = run.data.batch_size * run.trainer.accumulate_grad_batches
    ours, schedule = build_optimizer(model, run.optimizer, Schedule(2500, samples))
    theirs = torch.optim.AdamW(model.parameters())
    cycle = OneCycleLR(theirs, total_steps=length, **published)
    for _ in range(2499):
        got, want = ours.param_groups[0], theirs.param_groups[0]
        # OneCycleLR peaks one step earlier.
        assert got["lr"] == pytest.approx(want["lr"], abs=1e-2 * published["max_lr"])
        assert got["betas"][0] == pytest.approx(want["betas"][0], abs=1e-3)
        for each in (ours, theirs, schedule, cycle):
            each.step()
    assert got["lr"] == pytest.approx(want["lr"], abs=5e-4 * published["max_lr"])
