"""The Python API does what `flashbev train` does, in a notebook or under a user's own Trainer."""

import random
import subprocess
import sys

import hydra
import numpy as np
import pytest
import torch
from helpers import TINY, TINY_VOXELNEXT, blocks, read_json
from hydra.core.hydra_config import HydraConfig
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint

import flashbev_det as fb
from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.training.resume import deterministic_on_cpu

EXTRAS = ["ema=0.9", "freeze=[encoder]", "loss_weights={heat:2}", "seed=3", "data.num_workers=0"]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def built(*overrides):
    run = fb.experiment(*overrides)
    model = fb.build_model(run)
    data = fb.build_data(run, model)
    return fb.build_module(run, model, data), data


def plain_trainer(**given):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", enable_checkpointing="callbacks" in given, **quiet, **given)


def assert_same_weights(got, want):
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


def test_the_manuals_page_runs_and_eval_opens_its_checkpoint(cli, world, tmp_path, monkeypatch):
    (tmp_path / "world").symlink_to(world)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    page = {}
    first, *others = blocks("python.md", "python")
    exec(first, page)
    assert [each.name for each in tmp_path.iterdir()] == ["world"]
    assert page["prediction"].detections.boxes.shape[::2] == (len(page["batch"].samples), 9)
    for block in others:
        exec(block, page)
    cli("eval", f"checkpoint={page['best'].best_model_path}", "trainer.accelerator=cpu", "output_dir=scores")
    scores = read_json(tmp_path / "scores/metrics.json")
    assert scores["nd_score"] == pytest.approx(float(page["best"].best_model_score), abs=1e-5)
    assert len(page["metric"].ids) == scores["samples"]


def test_a_plain_trainer_gives_the_commands_weights_and_resumes_exactly(cli, tiny_run, tmp_path):
    cli("train", *tiny_run, *EXTRAS, "trainer.max_steps=6", "output_dir=run")
    want = fb.load_model("run/checkpoints/last.ckpt")
    clip = fb.experiment(*tiny_run).trainer.gradient_clip_val

    module, data = built(*tiny_run, *EXTRAS)
    module.model.eval()  # As after a look at a prediction.
    plain_trainer().validate(module, data, verbose=False)
    savers = [
        ModelCheckpoint("own", name, every_n_train_steps=4, save_weights_only=name == "weights")
        for name in ("whole", "weights")
    ]
    savers[1].__class__ = type("WeightsOnly", (ModelCheckpoint,), {})  # Lightning tells them apart by name.
    trainer = plain_trainer(max_steps=6, gradient_clip_val=clip, callbacks=savers)
    with deterministic_on_cpu(trainer):
        trainer.fit(module, data)
    assert_same_weights(module.model, want)
    trainer.validate(module, data, verbose=False)
    assert module.scores["vehicle_iou"] == read_json(tmp_path / "run/metrics.json")["vehicle_iou"]
    assert_same_weights(fb.load_model("own/weights.ckpt"), fb.load_model("own/whole.ckpt"))
    trainer.validate(module, data, ckpt_path="own/whole.ckpt", verbose=False)
    assert_same_weights(module.model, fb.load_model("own/whole.ckpt"))
    assert trainer.global_step == 6

    other, data = built("resume=own/whole.ckpt")
    trainer.validate(other, data, verbose=False)  # The first module's average must not reach this one.
    assert_same_weights(other.model, fb.load_model("own/whole.ckpt"))
    trainer = plain_trainer(max_steps=6, gradient_clip_val=clip)
    with deterministic_on_cpu(trainer):
        trainer.fit(other, data, ckpt_path="own/whole.ckpt")
    assert_same_weights(other.model, want)
    assert {each.name for each in tmp_path.iterdir()} == {"run", "own"}


def test_a_loaded_model_is_stored_with_its_own_settings(checkpoint, world):
    run = fb.experiment(*TINY[:2], f"data.root={world}")  # Its own model would be wider.
    model = fb.load_model(checkpoint)
    data = fb.build_data(run, model)
    trainer = plain_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(fb.build_module(run, model, data), data.train_dataloader())
    trainer.save_checkpoint("tuned.ckpt")
    assert_same_weights(fb.load_model("tuned.ckpt"), model)
    assert read_checkpoint("tuned.ckpt").config["model"] == read_checkpoint(checkpoint).config["model"]


def test_a_plain_loop_gets_new_epochs_and_keeps_its_random_numbers(world):
    def draw():
        return random.random(), np.random.rand(), float(torch.rand(()))

    run = fb.experiment(*TINY_VOXELNEXT, f"data.root={world}", "data.num_workers=0", "data.balance=false")
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    want = draw()
    random.setstate(states[0]), np.random.set_state(states[1]), torch.set_rng_state(states[2])
    model = fb.build_model(run)
    data = fb.build_data(run, model)
    data.epochs[0]
    assert draw() == want
    assert_same_weights(fb.build_model(run), model)
    assert run == fb.experiment(
        *TINY_VOXELNEXT, f"data.root={world}", "data.num_workers=0", "data.balance=false"
    )
    loader = data.train_dataloader()
    first, second = [torch.cat([batch.samples for batch in loader]).tolist() for _ in range(2)]
    assert first != second and sorted(first) == sorted(second) == list(range(9))


def test_auto_and_its_recipe_file_give_the_commands_settings(cli, world, tmp_path):
    given = [f"data.root={world}", "data.sensors=[lidar]", "trainer.accelerator=cpu", "trainer.max_steps=0"]
    given += ["trainer.limit_val_batches=1", "data.batch_size=1", "data.num_workers=0"]
    run = fb.experiment("auto", *given)
    assert not list(tmp_path.iterdir())
    cli("train", "experiment=auto", *given, "output_dir=run")
    assert fb.experiment(tmp_path / "run/recipe.yaml") == run
    assert_same_weights(fb.build_model(run), fb.load_model("run/checkpoints/last.ckpt"))


def test_it_finds_own_configs_and_leaves_a_users_hydra_as_it_was(tmp_path):
    (tmp_path / "my configs/experiment").mkdir(parents=True)
    (tmp_path / "my configs/experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults: [demo]\nseed: 7"
    )
    (tmp_path / "my configs/app.yaml").write_text("name: mine")
    before = HydraConfig.instance().cfg
    with hydra.initialize_config_dir(str(tmp_path / "my configs"), job_name="app", version_base="1.2"):
        assert fb.experiment("mine", config_dir="my configs").seed == 7
        assert hydra.compose("app", return_hydra_config=True).hydra.job.name == "app"
        assert str(hydra.version.getbase()) == "1.2" and HydraConfig.instance().cfg is before


@pytest.mark.parametrize(
    "arguments",
    [
        ["experiment=dmo"],
        ["experiment=missing/recipe.yaml"],
        ["experiment=auto"],
        ["experiment=demo", "data.batchsize=2"],
        ["experiment=demo", "+model.head.chanels=2"],
        ["experiment=demo", "optimizer.lr=-1"],
        ["experiment=demo", "freeze=[a"],
        ["experiment=demo", "data.root=nowhere"],
        ["experiment=demo"],
        ["resume=missing.ckpt"],
    ],
    ids=" ".join,
)
def test_a_mistake_gets_the_command_lines_message(cli, arguments):
    with pytest.raises(SystemExit) as want:
        cli("train", *arguments)
    with pytest.raises(fb.UserError) as got:
        built(*arguments)
    assert f"flashbev train: {got.value}" == str(want.value)


def test_what_does_not_belong_together_is_refused(tiny_run, checkpoint):
    module, data = built(*tiny_run)
    _, other = built(*tiny_run)
    cars = fb.experiment(*tiny_run, "data.classes=[car]")
    for cause, call in {
        "must come from experiment": lambda: fb.build_model("demo"),
        "must come from build_model": lambda: fb.build_data(cars, torch.nn.Identity()),
        r"the data has \[car\]": lambda: fb.build_data(cars, fb.load_model(checkpoint)),
        "output_dir has no effect": lambda: fb.experiment("demo", "output_dir=run"),
        "each override must be a text": lambda: fb.experiment("demo", ["seed=1"]),
        "built for other data": lambda: plain_trainer().validate(module, other),
        "max_steps or max_epochs": lambda: plain_trainer(max_epochs=-1).fit(module, data),
        "precision must be": lambda: plain_trainer(precision="bf16-true").fit(module, data),
    }.items():
        with pytest.raises(fb.UserError, match=cause):
            call()


def test_the_package_and_its_settings_load_without_torch():
    code = "import sys, flashbev_det as fb; fb.experiment('demo'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert set(fb.__all__) <= set(dir(fb)) and all(getattr(fb, name).__name__ == name for name in fb.__all__)
    assert not hasattr(fb, "build_modle")
