"""A user's mistake ends in a short message that names its cause."""

import subprocess
import sys

import pytest
import torch
from helpers import writable_copy

from flashbev_det.cli.main import VERBS


@pytest.mark.parametrize("verb", VERBS)
def test_help_shows_an_example(cli, verb, capsys):
    with pytest.raises(SystemExit) as stop:
        cli(verb, "--help")
    assert not stop.value.code and f"  flashbev {verb}" in capsys.readouterr().out


def test_exit_code_and_no_traceback(tmp_path):
    command = [sys.executable, "-m", "flashbev_det.cli.score", "results=x.json", "data.root=nowhere"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (1, "flashbev score: data.root: nowhere is not a folder\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "data.root= is needed"),
        (["eval"], "checkpoint= is needed"),
        (["score"], "results= is needed"),
        (["train", "experiment=best"], "Could not find 'experiment/best'"),
        (["train", "experiment=2024"], "Could not find 'experiment/2024'"),
        (["train", "model/head=1.5"], "Could not find 'model/head/1.5'"),
        (["train", "data=[1]"], "'data/1'"),
        (["train", "-m", "data=1,2"], "Could not find 'data/1'"),
        (["eval", "data=3"], "there is no key data;"),
        (["eval", "ops=true"], "Could not find 'ops/true'"),
        (["train", "data.augmentation=3"], r"data\.augmentation is a group"),
        (["train", "data.rot=x"], "there is no key data.rot; the nearest is data.root"),
        (["train", "data.root=."], "is not a nuScenes root"),
        (["eval", "checkpoint=none.ckpt"], "none.ckpt is not a file"),
        (["eval", "checkpoint=a", "trusted_targets=null"], "trusted_targets: "),
        (["score", "results=a", "data.root=.", "data.split=[]"], "data.split must name a split"),
        (["check", "data.cameras=CAM_BACK"], r"data.cameras must be a list, as in \[CAM_BACK\]"),
        (["check", "data.cameras={a:b}"], "data.cameras.a must be a list"),
        (["train", "early_stopping=true"], "early_stopping: Value 'True'"),
        (["generate", "frames=0"], "frames must be from 1 to 40"),
        (["generate", "frames=many"], "frames: Value 'many'"),
        (["generate", "output_dir=/dev/null/world"], "Not a directory"),
        (["bench", "experiments=[all]"], r"experiments must be paper, .* or \w+, not all"),
    ],
)
def test_wrong_command(cli, arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli(*arguments)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("ops.nms=fast", "ops.nms must be fused or tensorized"),
        ("data.version=v1.0-mini", "holds v1.0-trainval, but not v1.0-mini"),
        ("data.split=test", "has no scene of the split test"),
        ("data.split=validation", "there is no split called validation"),
        ("data.image_size=[100,100]", "data.image_size must be"),
        ("data.split=[scene-0001,vall]", "has no scene called vall, and no such split"),
        ("data.split=[val,test]", "has no scene of the split test"),
        ("data.classes=[car,lorry]", "lorry is none of the dataset's categories: .*vehicle.car"),
        ("data.classes=[car,[car]]", "data.classes must list 1 to 62 distinct names"),
        ("data.cameras=[CAM_TOP]", "data.cameras must be some of CAM_FRONT, "),
        ("data.bach_size=2", "there is no key data.bach_size; the nearest is data.batch_size"),
        ("data.batch_size=0", "data.batch_size must be"),
        ("optimizer.lr=-1", "optimizer.lr must be positive"),
        ("trainer.precision=8", "trainer: Precision"),
        ("trainer.precision=bf16-true", "trainer.precision must be one of 32-true, "),
        ("trainer.max_steps=-1", "the schedule needs"),
        ("trainer.max_steps=null", "the schedule needs"),
        ("trainer.val_check_interval=0", "trainer.val_check_interval must be positive"),
        ("trainer.accumulate_grad_batches=0", "trainer.accumulate_grad_batches must be positive"),
        ("trainer.limit_train_batches=0.01", "trainer: You requested to check 0.01"),
        ("tf32=perhaps", "tf32: Value 'perhaps'"),
        ("model.vehicle_weight=abc", "model.tasks.masks: weight must be a number"),
        ("model.grid.x=[0,4,4] model.grid.y=[0,8,8]", "model.grid needs more than 8 cells"),
        ("resume={checkpoint} init_from={checkpoint}", "not both"),
        ("model.grid.x=[1,0,5]", "grid axis x"),
        ("model.view.height=mean", "model.view: height must be sum or stack"),
        ("model.encoder.backbone=resnet5", "model.encoder: backbone 'resnet5' is not a timm model"),
        ("model.channels=0", "channels"),
        (
            "init_from={checkpoint} model.channels=4",
            r"do not fit the model: branches.camera.encoder.neck.2.weight is \(8, ",
        ),
        ("resume={checkpoint} model.channels=4", "resume= keeps the model settings"),
    ],
)
def test_wrong_setting(cli, tiny_run, checkpoint, override, message):
    with pytest.raises(SystemExit, match=message):
        cli("train", *tiny_run, *override.format(checkpoint=checkpoint).split())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tuned=true", "the tuned mode needs a CUDA GPU"),
        ("trainer.limit_val_batches=0", "leaves nothing to evaluate"),
        ("trainer.limit_val_batches=0.1", "trainer: You requested to check 0.1"),
        ("trainer.precision=16-true", "trainer.precision must be"),
    ],
)
def test_wrong_evaluation(cli, checkpoint, override, message):
    with pytest.raises(SystemExit, match=message):
        cli("eval", f"checkpoint={checkpoint}", override, "trainer.accelerator=cpu")


def test_weights_that_cannot_be_downloaded(cli, tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(SystemExit, match=r"test_resnet cannot be downloaded.*encoder\.pretrained=false"):
        cli("train", *tiny_run, "model.encoder.pretrained=true")


def test_a_damaged_image_is_named_from_inside_a_worker(cli, checkpoint, world, tmp_path):
    image = next(writable_copy(world, tmp_path / "root").glob("samples/CAM_BACK/scene-0003__*"))
    image.write_bytes(b"")
    with pytest.raises(SystemExit, match=f"^flashbev eval: the image .*{image.name} cannot be read"):
        cli("eval", f"checkpoint={checkpoint}", "data.root=root", "data.num_workers=1")


class _Touch:
    def __reduce__(self):
        return open, ("touched", "w")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.update(extra=_Touch()), "not a checkpoint of tensors and plain data"),
        (lambda content: content.pop("flashbev"), "is not a flashbev-det checkpoint"),
        (lambda content: content["flashbev"].update(format=4), "has checkpoint format 4"),
        (
            lambda content: content["state_dict"].pop("model.tasks.boxes.head.conv.weight"),
            "head.conv.weight is missing",
        ),
        (
            lambda content: content["state_dict"]["model.tasks.boxes.head.conv.weight"].fill_(torch.nan),
            "diverged: tasks.boxes.head.conv.weight is not finite",
        ),
        (
            lambda content: content["flashbev"]["config"]["model"].update(
                view={"_target_": "builtins.open", "_args_": ["touched", "w"]}
            ),
            "wants to run builtins.open",
        ),
        (
            lambda content: content["flashbev"]["config"]["data"].update(batch_size="${oc.env:HOME}"),
            "has an interpolation",
        ),
    ],
)
def test_a_foreign_checkpoint_is_refused_and_runs_nothing(cli, checkpoint, tmp_path, change, message):
    content = torch.load(checkpoint, weights_only=True)
    change(content)
    torch.save(content, tmp_path / "other.ckpt")
    with pytest.raises(SystemExit, match=message):
        cli("eval", "checkpoint=other.ckpt")
    assert not (tmp_path / "touched").exists()


def test_a_truncated_checkpoint_is_named(cli, checkpoint, tmp_path):
    (tmp_path / "cut.ckpt").write_bytes(checkpoint.read_bytes()[:100_000])
    with pytest.raises(SystemExit, match=r"cut\.ckpt is damaged"):
        cli("eval", "checkpoint=cut.ckpt")


def test_a_recipe_whose_aliases_stand_for_billions_of_values_is_refused(cli, tmp_path):
    levels = [f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 12)]
    (tmp_path / "recipe.yaml").write_text("\n".join(["a0: &a0 1", *levels]))
    with pytest.raises(SystemExit, match=r"experiment: recipe\.yaml: its aliases stand for over"):
        cli("train", "experiment=recipe.yaml")
