"""Lightning's loggers and callbacks, and a user's own, named in the config."""

import csv

import pytest
import torch
from interruptions import Counting, logged

from flashbev_det.checkpoints.files import load_plain

CSV = "{_target_:pytorch_lightning.loggers.CSVLogger}"
BRIEF = ["trainer.max_steps=2", "trainer.limit_val_batches=1", "trainer.log_every_n_steps=1"]


def column(folder, name):
    files = sorted(folder.glob("lightning_logs/*/metrics.csv"))
    rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    return [float(row[name]) for row in rows if row.get(name)]


def test_a_logger_and_callbacks_join_a_run_and_its_resumption(cli, tiny_run, tmp_path):
    own = ["+trainer.callbacks.own._target_=interruptions.Counting"]
    bar = ["+trainer.callbacks.bar._target_=pytorch_lightning.callbacks.TQDMProgressBar"]
    cli("train", *tiny_run, *BRIEF, f"+trainer.logger={CSV}", *own, *bar, "output_dir=run")
    assert column(tmp_path / "run", "loss") == pytest.approx([*logged(tmp_path / "run", "loss").values()])

    longer = ["train", "resume=run/checkpoints/last.ckpt", "trainer.max_steps=3", "output_dir=run"]
    with pytest.raises(SystemExit, match=r"add trusted_targets=\[interruptions.Counting\]"):
        cli(*longer)
    cli(*longer, "trusted_targets=[interruptions.Counting]")
    assert len(column(tmp_path / "run", "loss")) == 3
    settings = (tmp_path / "run/tensorboard/hparams.yaml").read_text()
    assert "max_steps: 3\n" in settings and "CSVLogger" not in settings  # A logger's own may hold a key.
    assert load_plain(tmp_path / "run/checkpoints/last.ckpt")["callbacks"]["Counting"] == {"batches": 3}

    scored = [
        "checkpoint=run/checkpoints/last.ckpt",
        "trainer.accelerator=cpu",
        "trainer.limit_val_batches=1",
    ]
    cli("eval", *scored, f"+trainer.logger=[{CSV}]", "output_dir=eval")
    assert column(tmp_path / "eval", "val/nd_score") == column(tmp_path / "run", "val/nd_score")[-1:]


def test_lightnings_own_stopping_and_saving_see_the_scores(cli, tiny_run, tmp_path):
    watch = "monitor:val/vehicle_iou,mode:max"
    stop = f"{{_target_:pytorch_lightning.callbacks.EarlyStopping,{watch},min_delta:1,patience:1}}"
    save = f"{{_target_:pytorch_lightning.callbacks.ModelCheckpoint,{watch},dirpath:top,filename:iou}}"
    steps = ["trainer.max_steps=5", "trainer.limit_val_batches=1", "trainer.val_check_interval=1"]
    cli(
        "train",
        *tiny_run,
        *steps,
        f"trainer.callbacks=[{stop},{save}]",
        "trainer.logger=false",
        "output_dir=run",
    )
    assert load_plain(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == 2
    assert "flashbev" in load_plain(tmp_path / "top/iou.ckpt") and not (tmp_path / "run/tensorboard").exists()


def test_a_checkpoint_cannot_name_other_code_as_its_logger(cli, checkpoint, tmp_path):
    content = load_plain(checkpoint)
    nested = {"_target_": "pytorch_lightning.loggers.csv_logs.os.mkdir", "path": "made"}
    content["flashbev"]["config"]["trainer"]["logger"] = {
        "_target_": "pytorch_lightning.loggers.CSVLogger",
        "name": nested,
    }
    torch.save(content, tmp_path / "other.ckpt")
    with pytest.raises(SystemExit, match=r"wants to run pytorch_lightning\.loggers\.csv_logs\.os\.mkdir"):
        cli("train", "resume=other.ckpt")
    assert not (tmp_path / "made").exists()


def test_a_state_that_no_checkpoint_could_hold_is_refused_at_once(cli, tiny_run, monkeypatch):
    monkeypatch.setattr(Counting, "state_dict", lambda own: {"callback": own})
    with pytest.raises(SystemExit, match="the state of Counting must be tensors and plain data"):
        cli("train", *tiny_run, "trainer.callbacks={_target_:interruptions.Counting}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+trainer.logger=csv", "trainer.logger must name each class, as in {_target_:pytorch_lightning"),
        ("+trainer.logger=", "trainer.logger must name each class"),
        ("+trainer.logger.save_dir=logs", "trainer.logger must name each class"),
        ("+trainer.logger._target_=pytorch_lightning.loggers.CsvLogger", "trainer.logger: .*CsvLogger"),
        ("+trainer.logger._target_=pytorch_lightning.loggers.WandbLogger", "trainer.logger: .*wandb"),
        ("+trainer.logger={_target_:pytorch_lightning.loggers.CSVLogger,nme:a}", "argument 'nme'"),
        (f"+trainer.callbacks={CSV}", "CSVLogger is no Callback"),
        ("+trainer.callbacks._target_=pytorch_lightning.callbacks.EarlyStopping", "'monitor'"),
        ("+trainer.callbacks={_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:a,mode:b}", "mode"),
        (
            "+trainer.callbacks={_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:nds}",
            "metric `nds` which is not available.*val/nd_score",
        ),
    ],
)
def test_mistakes_are_named(cli, tiny_run, override, message):
    with pytest.raises(SystemExit, match=message):
        cli("train", *tiny_run, *BRIEF, "trainer.val_check_interval=1", override)
