import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import read_json
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flashbev_det.training.module import BEVModule


def load(path):
    return torch.load(path, weights_only=True)


def test_a_run_leaves_a_plain_checkpoint_scores_and_logs(checkpoint):
    content, folder = load(checkpoint), checkpoint.parents[1]
    assert (content["flashbev"]["format"], content["global_step"]) == (3, 4)
    assert content["flashbev"]["config"] == OmegaConf.to_container(OmegaConf.load(folder / "config.yaml"))
    metrics = read_json(folder / "metrics.json")
    assert (metrics["samples"], metrics["split"], metrics["synthetic"]) == (6, "val", True)
    [picture] = EventAccumulator(str(folder / "tensorboard")).Reload().Images("val/sample")
    assert (picture.step, picture.width) == (4, 1440)


def test_the_same_seed_gives_the_same_weights(cli, tiny_run, checkpoint):
    cli("train", *tiny_run, "trainer.max_steps=4", "checkpoint_every=2", "output_dir=again")
    torch.testing.assert_close(
        load("again/checkpoints/last.ckpt")["state_dict"], load(checkpoint)["state_dict"]
    )


def test_a_run_computes_on_its_own_number_of_threads(cli, tiny_run, monkeypatch):
    before = torch.get_num_threads()
    counts = []
    monkeypatch.setattr(BEVModule, "on_train_batch_start", lambda *_: counts.append(torch.get_num_threads()))
    for threads in (before + 1, "null"):
        cli("train", *tiny_run, "trainer.max_steps=1", "trainer.limit_val_batches=1", f"threads={threads}")
    assert counts == [before + 1, before]


def test_resume_needs_only_the_checkpoint(cli, checkpoint, tmp_path):
    shutil.copytree(checkpoint.parents[1], tmp_path / "run")
    cli(
        "train", "resume=run/checkpoints/last.ckpt", "output_dir=run", "trainer.max_steps=7", "ops=tensorized"
    )
    content = load("run/checkpoints/last.ckpt")
    assert content["global_step"] == content["optimizer_states"][0]["state"][0]["step"] == 7
    assert content["flashbev"]["config"]["ops"]["nms"] == "tensorized"
    assert content["flashbev"]["config"]["model"] == load(checkpoint)["flashbev"]["config"]["model"]


def test_resume_takes_the_original_command_line_too(cli, tiny_run, checkpoint):
    cli("train", *tiny_run, f"resume={checkpoint}", "trainer.max_steps=5", "output_dir=run")
    content, name = load("run/checkpoints/last.ckpt"), "model.tasks.boxes.head.conv.weight"
    assert content["global_step"] == 5
    # The one new step has the longer schedule's rate, not the 0 at which the first run ended.
    assert not torch.equal(content["state_dict"][name], load(checkpoint)["state_dict"][name])


def test_init_from_takes_the_weights_and_starts_afresh(cli, tiny_run, checkpoint):
    settings = ["seed=1", "trainer.max_steps=1", "optimizer.lr=1e-9", "output_dir=run"]
    cli("train", *tiny_run, f"init_from={checkpoint}", *settings)
    content, name = load("run/checkpoints/last.ckpt"), "model.tasks.boxes.head.conv.weight"
    assert content["global_step"] == 1
    torch.testing.assert_close(content["state_dict"][name], load(checkpoint)["state_dict"][name])


def test_epochs_can_end_a_run_that_validates_on_the_way(cli, tiny_run, capsys):
    cli(
        "train",
        *tiny_run,
        "trainer.max_epochs=1",
        "data.batch_size=2",
        "trainer.val_check_interval=3",
        "output_dir=run",
    )
    assert load("run/checkpoints/last.ckpt")["global_step"] == 5
    assert capsys.readouterr().out.count("   NDS ") == 2


def test_a_resumed_run_counts_the_steps_of_an_epoch_that_was_cut_short(cli, tiny_run, checkpoint, capsys):
    length = ["trainer.max_steps=null", "trainer.max_epochs=1", "trainer.check_val_every_n_epoch=1"]
    cli("train", f"resume={checkpoint}", *length, "output_dir=run")
    assert load("run/checkpoints/last.ckpt")["global_step"] == 9
    assert "No steps are left" not in capsys.readouterr().out
    cli("train", "resume=run/checkpoints/last.ckpt", "output_dir=run")
    assert load("run/checkpoints/last.ckpt")["global_step"] == 9
    assert "No steps are left after 9" in capsys.readouterr().out


def test_a_trial_run_leaves_no_checkpoint(cli, tiny_run, tmp_path):
    cli("train", *tiny_run, "+trainer.fast_dev_run=true", "output_dir=run")
    assert not list(tmp_path.rglob("*.ckpt"))


def test_the_dense_head_trains_and_evaluates(cli, tiny_run, tmp_path):
    cli("train", *tiny_run, "model/head=centerpoint", "trainer.max_steps=2", "output_dir=run")
    cli("eval", "checkpoint=run/checkpoints/last.ckpt", "ops=tensorized", "output_dir=out")
    assert load("run/checkpoints/last.ckpt")["state_dict"]["model.tasks.boxes.head.box.hidden"].shape == (
        240,
        8,
        3,
        3,
    )
    assert read_json(tmp_path / "out/metrics.json")["active_centres"] == 1


def test_divergence_stops_the_run_and_spares_the_last_checkpoint(cli, tiny_run):
    with pytest.raises(SystemExit, match=r"loss/\w+ is not finite at step \d+, on the samples \w{32}"):
        cli("train", *tiny_run, "optimizer.lr=1e30", "checkpoint_every=1", "output_dir=run")
    assert all(value.isfinite().all() for value in load("run/checkpoints/last.ckpt")["state_dict"].values())


def test_weights_that_are_not_finite_are_never_saved(cli, tiny_run, tmp_path):
    with pytest.raises(SystemExit, match=r"weight is not finite at step 1"):
        cli("train", *tiny_run, "optimizer.weight_decay=inf", "trainer.max_steps=1", "output_dir=run")
    assert not list(tmp_path.rglob("*.ckpt"))


def test_sigterm_saves_first_and_is_no_success(cli, tiny_run, monkeypatch):
    def terminate(self, *_):
        if self.global_step == 2:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="SIGTERM at step 3; continue with"):
        patch.setattr(BEVModule, "on_train_batch_start", terminate)
        cli("train", *tiny_run, "trainer.max_steps=5", "output_dir=run")
    assert load("run/checkpoints/last.ckpt")["global_step"] == 3
    cli("train", "resume=run/checkpoints/last.ckpt", "output_dir=run")
    assert load("run/checkpoints/last.ckpt")["optimizer_states"][0]["state"][0]["step"] == 5


def test_another_runs_checkpoint_is_never_overwritten(cli, tiny_run, checkpoint):
    with pytest.raises(SystemExit, match="exists: continue that run with resume="):
        cli("train", *tiny_run, f"output_dir={checkpoint.parents[1]}")


def test_the_best_checkpoint_outlives_worse_ones_and_a_resume(cli, tiny_run, monkeypatch):
    report, scores = BEVModule._report, {1: 0.2, 2: 0.5, 3: 0.3, 4: 0.4, 5: 0.6, 6: 0.1}

    def report_a_chosen_score(self, measured):
        report(self, measured | {"nd_score": scores[self.global_step]})

    monkeypatch.setattr(BEVModule, "_report", report_a_chosen_score)
    each = ["trainer.limit_val_batches=1", "output_dir=run"]
    cli("train", *tiny_run, "trainer.val_check_interval=1", "trainer.max_steps=3", *each)
    for steps, best in ((4, 2), (5, 5)):
        cli(
            "train",
            "resume=run/checkpoints/last.ckpt",
            f"trainer.max_steps={steps}",
            "trainer.val_check_interval=99",
            *each,
        )
        assert [load(f"run/checkpoints/{name}.ckpt")["global_step"] for name in ("last", "best")] == [
            steps,
            best,
        ]
    cli("train", "resume=run/checkpoints/best.ckpt", "trainer.max_steps=6", "output_dir=branch")
    assert load("branch/checkpoints/last.ckpt")["optimizer_states"][0]["state"][0]["step"] == 6


def test_a_failed_write_leaves_the_last_checkpoint(cli, checkpoint, tmp_path, monkeypatch):
    def fill_the_disk(content, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    shutil.copytree(checkpoint.parents[1], tmp_path / "run")
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(SystemExit, match=r"last.ckpt cannot be written, and is left as it was: .*No space"):
        cli("train", "resume=run/checkpoints/last.ckpt", "trainer.max_steps=5", "output_dir=run")
    assert load("run/checkpoints/last.ckpt")["global_step"] == 4 and not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(("ending", "every"), [(signal.SIGKILL, 4), (signal.SIGTERM, 0)])
def test_a_job_that_is_ended_mid_epoch_resumes_on_its_schedule(cli, tiny_run, tmp_path, ending, every):
    """As a scheduler does it: the data workers get the signal too."""
    settings = [
        "data.num_workers=1",
        f"checkpoint_every={every}",
        "trainer.log_every_n_steps=1",
        "output_dir=run",
    ]
    command = [sys.executable, "-m", "flashbev_det.cli.train", *tiny_run, "trainer.max_steps=9999", *settings]
    job = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    )

    def is_under_way():
        if every:
            return (tmp_path / "run/checkpoints/last.ckpt").exists()
        return any(
            b"speed/data_wait" in log.read_bytes() for log in tmp_path.glob("run/tensorboard/events.*")
        )

    while not is_under_way():
        assert job.poll() is None, job.communicate()
        time.sleep(0.1)
    os.killpg(job.pid, ending)
    errors = job.communicate(timeout=60)[1]
    assert every or ("stopped by SIGTERM" in errors and "Traceback" not in errors)

    step, length = (
        load("run/checkpoints/last.ckpt")["global_step"],
        ["trainer.limit_val_batches=1", "data.num_workers=0"],
    )
    cli(
        "train",
        "resume=run/checkpoints/last.ckpt",
        f"trainer.max_steps={step + 2}",
        *length,
        "output_dir=run",
    )
    resumed = load("run/checkpoints/last.ckpt")
    assert (
        resumed["optimizer_states"][0]["state"][0]["step"]
        == resumed["lr_schedulers"][0]["last_epoch"]
        == step + 2
    )
    logs = EventAccumulator("run/tensorboard").Reload()
    assert all(0 < event.value < 1 for event in logs.Scalars("speed/data_wait"))
    assert logs.Scalars("speed/samples_per_second")[-1].step == step + 2


@pytest.mark.parametrize(
    "override",
    [
        *(f"trainer.{name}=0" for name in ("devices", "num_nodes", "max_epochs", "limit_train_batches")),
        *(f"trainer.{name}=-2" for name in ("devices", "max_steps", "max_epochs", "num_sanity_val_steps")),
        *(f"trainer.{name}=-1" for name in ("limit_val_batches", "log_every_n_steps", "val_check_interval")),
        *(f"+trainer.{name}=-1" for name in ("min_steps", "overfit_batches", "fast_dev_run")),
        "+trainer.reload_dataloaders_every_n_epochs=-1",
        "optimizer.warmup=0",
        "optimizer.weight_decay=-1",
    ],
)
def test_a_count_that_cannot_be_right_is_refused_by_its_key(cli, override):
    with pytest.raises(SystemExit, match=f"{override.lstrip('+').partition('=')[0]} must be"):
        cli("train", override)


def test_a_strategy_that_would_lose_the_run_is_refused(cli, tiny_run):
    with pytest.raises(SystemExit, match=r"set trainer\.strategy=auto"):
        cli("train", *tiny_run, "trainer.devices=2", "trainer.strategy=ddp_spawn")
