"""A run that is stopped and resumed ends bit for bit as one that was not."""

import pytest
import torch
from helpers import TINY_VOXELNEXT, read_json
from interruptions import TRUST, as_tasks, assert_same_ends, logged, train, whole_and_stopped

from flashbev_det.training.module import BEVModule

NOISY = "+model.stages.noisy={_target_:interruptions.Noisy}"
BRIEF = ["trainer.limit_val_batches=2", "trainer.log_every_n_steps=1", "trainer.enable_progress_bar=false"]


def samples_of(start):
    return [sample for stage, _, samples in start if stage == "train" for sample in samples]


def test_a_run_can_be_stopped_anywhere(tiny_run, tmp_path):
    # An epoch has five batches, in steps of 2, 2 and 1. The validation after batch 3 is inside a step.
    steps = ["data.batch_size=2", "trainer.accumulate_grad_batches=2", "trainer.val_check_interval=3"]
    length = ["trainer.max_steps=null", "trainer.max_epochs=2", "checkpoint_every=3"]
    settings = [*tiny_run, NOISY, "data.augmentation.bev_rotation=20", *steps, *length, *BRIEF]
    [whole] = train(tmp_path / "whole", settings)
    first, second = samples_of(whole)[:9], samples_of(whole)[9:]
    assert sorted(first) == sorted(second) == list(range(9)) and first != second

    stops = [
        ("kill", "train", 4),  # There is only best.ckpt, from inside a step.
        ("term", "validation", 3),
        ("term", "train", 5),  # The epoch's end.
        ("kill", "train", 7),
        ("term", "train", 8),
        ("term", "train", 9),  # A validation is due.
        ("term", "validation", 10),  # The one at the run's end.
    ]
    starts = train(tmp_path / "stopped", settings, stops)
    assert [(start[0][0][0], start[0][1]) for start in starts[1:]] == [
        *(("t", count) for count in (3, 3, 6, 6, 8)),
        *(("v", count) for count in (9, 10)),
    ]
    assert_same_ends(tmp_path / "stopped", tmp_path / "whole")
    for tag in ("val/nd_score", "lr-AdamW"):
        assert logged(tmp_path / "stopped", tag) == logged(tmp_path / "whole", tag)
    losses = logged(tmp_path / "whole", "loss")
    del losses[2], losses[4]  # SIGTERM ends the run before these steps are logged.
    assert logged(tmp_path / "stopped", "loss") == losses


def test_a_cpu_trains_with_deterministic_algorithms(tiny_run, tmp_path, monkeypatch):
    modes = []
    monkeypatch.setattr(
        BEVModule, "on_after_backward", lambda _: modes.append(torch.are_deterministic_algorithms_enabled())
    )
    train(tmp_path, [*tiny_run, "trainer.max_steps=1", "trainer.limit_val_batches=0"])
    assert modes == [True] and not torch.are_deterministic_algorithms_enabled()


def test_a_validation_at_the_end_of_a_limited_epoch_is_made_up_for(tiny_run, tmp_path):
    epochs = ["trainer.limit_train_batches=2", "trainer.check_val_every_n_epoch=1", "trainer.max_steps=4"]
    settings = [*tiny_run, *epochs, "checkpoint_every=1", *BRIEF]
    [whole] = train(tmp_path / "whole", settings)
    *_, rest = train(tmp_path / "stopped", settings, [("kill", "validation", 2)], ["data.num_workers=1"])
    assert rest == whole[2:] and rest[0][0] == "validation"
    assert_same_ends(tmp_path / "stopped", tmp_path / "whole")


def test_another_batch_size_finishes_the_epochs_on_their_schedule(tiny_run, tmp_path):
    settings = [*tiny_run, "trainer.max_steps=null", "trainer.max_epochs=2", "optimizer.fall=linear", *BRIEF]
    before, after = train(tmp_path, settings, [("term", "train", 7)], ["data.batch_size=3"])
    before, after = samples_of(before), samples_of(after)
    assert sorted(before + after[1:3]) == sorted(after[3:]) == list(range(9)) and after[0] == before[6]
    # Two epochs are now six steps, of which the first two count as done.
    rates = logged(tmp_path, "lr-AdamW")
    assert [rates[step] for step in range(7, 11)] == pytest.approx(
        [4e-3 * n / 6 / 0.95 for n in (4, 3, 2, 1)]
    )


def test_two_tasks_resume_with_workers_balancing_and_pasting(world, tmp_path):
    data = [f"data.root={world}", "data.batch_size=1", "data.num_workers=1", "trainer.accelerator=cpu"]
    steps = ["trainer.accumulate_grad_batches=2", "trainer.val_check_interval=3", "trainer.max_steps=3"]
    settings = [*TINY_VOXELNEXT, *data, *steps, *BRIEF]
    as_tasks([2], whole_and_stopped, tmp_path, settings, [("term", "validation", 3)])
    assert_same_ends(tmp_path / "stopped", tmp_path / "whole")


def test_unequal_nodes_resume_and_so_does_one_process_after_them(tiny_run, tmp_path):
    settings = [*tiny_run, NOISY, "trainer.max_steps=2", *BRIEF]
    as_tasks([2, 1], whole_and_stopped, tmp_path, settings, [("term", "train", 1)])
    assert_same_ends(tmp_path / "stopped", tmp_path / "whole")
    assert read_json(tmp_path / "whole/metrics.json")["samples"] == 6

    # Three processes have had six of the epoch's nine samples.
    longer = [f"resume={tmp_path}/whole/checkpoints/last.ckpt", TRUST, "trainer.max_epochs=1"]
    [rest] = train(tmp_path / "alone", [*longer, "trainer.max_steps=null"])
    [epoch] = train(tmp_path / "epoch", [*tiny_run, "trainer.max_epochs=1", "trainer.limit_val_batches=0"])
    assert samples_of(rest) == samples_of(epoch)[6:]


def test_another_batch_size_keeps_the_samples_and_scales_the_rate(tiny_run, tmp_path):
    length = ["trainer.max_steps=null", "trainer.max_samples=18", "optimizer.fall=linear"]
    rate = ["optimizer.lr=null", "optimizer.base_lr=1e-2", "optimizer.base_samples=12"]
    settings = [*tiny_run, *length, *rate, *BRIEF]
    before, after = train(tmp_path, settings, [("term", "train", 6)], ["data.batch_size=3"])
    assert (len(samples_of(before)), len(samples_of(after))) == (6, 12)
    rates = logged(tmp_path, "lr-AdamW")
    assert rates[3] == pytest.approx(1e-2 / 12**0.5 * 15 / 18 / 0.95)
    assert [rates[step] for step in range(6, 10)] == pytest.approx(
        [5e-3 * n / 6 / 0.95 for n in (4, 3, 2, 1)]
    )


def test_two_tasks_resume_in_the_middle_of_their_clips(tiny_run, tmp_path):
    steps = ["trainer.accumulate_grad_batches=2", "trainer.max_steps=3", "optimizer.lr=0.05"]
    settings = [*tiny_run, "model/time=recurrent", *steps, *BRIEF]
    as_tasks([2], whole_and_stopped, tmp_path, settings, [("term", "train", 2), ("term", "train", 4)])
    assert_same_ends(tmp_path / "stopped", tmp_path / "whole")
    carried = torch.load(tmp_path / "whole/checkpoints/last.ckpt", weights_only=True)["last_step"]["carried"]
    assert not torch.equal(carried[0][1], carried[1][1])
