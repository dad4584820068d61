"""Every key is described, has an effect, and is checked before torch is imported."""

import inspect
import re

import pytest
import yaml
from helpers import TINY_SIMPLEBEV, TINY_VOXELNEXT, read_json
from pytorch_lightning import Trainer

from flashbev_det.inference import Predictor, UserError
from flashbev_det.settings.schema import flatten, keys_of
from flashbev_det.settings.training import TrainerSettings
from flashbev_det.settings.verbs import VERBS

CHOICES = [
    "experiment=simplebev",
    "experiment=voxelnext",
    "experiment=simplebev_radar",
    "experiment=flashbev_fusion model/radar=cells",
    "experiment=flashbev_r50_temporal",
    "model/view=cross_attention",
    "model/head=centerpoint",
]


@pytest.mark.parametrize("command", [*VERBS, *(f"train {choice}" for choice in CHOICES)])
def test_help_describes_every_key(cli, capsys, command):
    cli(*command.split(), "--cfg", "job")
    keys = {name for name, _ in flatten(yaml.safe_load(capsys.readouterr().out))}
    keys |= {name for name, each in keys_of(VERBS[command.split()[0]][0]) if each.metadata["description"]}
    with pytest.raises(SystemExit):
        cli(*command.split(), "--help", "all")
    printed = capsys.readouterr().out
    described = dict(re.findall(r"^([\w.]+)=\S+  +(\S.{10,})$", printed, re.MULTILINE))
    assert keys - set(described) == set() and "An argument of" not in printed


def help_of(cli, capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        cli(*arguments)
    assert not stop.value.code
    return capsys.readouterr().out


@pytest.mark.parametrize("verb", VERBS)
def test_help_fits_a_screen_and_shows_each_key_that_is_needed(cli, capsys, verb):
    printed = help_of(cli, capsys, verb, "--help")
    assert len(printed.splitlines()) <= 50 and "_target_" not in printed
    needed = [
        name
        for name, each in keys_of(VERBS[verb][0])
        if "." not in name and name in ("checkpoint", "results", "source")
    ]
    assert all(f"\n{name}=" in printed for name in needed)


def test_help_lists_the_config_groups_and_a_topics_keys(cli, capsys):
    usual = help_of(cli, capsys, "train", "--help")
    assert all(each in usual for each in ("model/radar=cells|pillars", "model/time=aligned", "|voxelnext"))
    assert "bev_flip=" not in usual
    topic = help_of(cli, capsys, "train", "--help=data.augmentation", "experiment=demo")
    assert "\ndata.augmentation.image_flip=false " in topic and "optimizer.lr=" not in topic
    with pytest.raises(SystemExit, match="--help takes all, a key, or a group of keys such as data, model"):
        cli("train", "--help", "dta")


def test_the_trainers_keys_are_lightnings():
    own = set(dict(keys_of(TrainerSettings))) - set(inspect.signature(Trainer).parameters)
    assert own == {"max_samples"}  # Lightning counts only steps and epochs.


@pytest.mark.parametrize(
    ("command", "key", "nearest"),
    [
        ("train +emma=0.9", "emma", "ema"),
        ("analyze results=a +data.radars=[]", "data.radars", ""),
        ("train sed=1", "sed", "seed"),
        ("train lr=1", "lr", "optimizer.lr"),
        ("train experimnt=demo", "experimnt", "experiment"),
        ("train model/hed=centerpoint", "model/hed", "model/head"),
        ("train +batch_size=2", "batch_size", "data.batch_size"),
        ("train +data.augmentation.bev_flp=true", "data.augmentation.bev_flp", "data.augmentation.bev_flip"),
        ("train +trainer.max_stps=2", "trainer.max_stps", "trainer.max_steps"),
        ("train +trainer.own.x=2", "trainer.own", ""),
        ("train model.encoder.bakbone=x", "model.encoder.bakbone", "model.encoder.backbone"),
        ("train +model.head.treshold=0.2", "model.head.treshold", "model.head.nms_threshold"),
        ("train +model.chanels=8", "model.chanels", "model.channels"),
        ("train model.stages.join.wait=8", "model.stages.join.wait", ""),
        ("score results=a +max_distance=30", "max_distance", "scoring.max_distance"),
        ("score results=a +data.class=[a]", "data.class", "data.classes"),
        ("eval checkpoint=a +model.head.rows=9", "model.head.rows", ""),
        ("eval checkpoint=a +trainer.max_steps=9", "trainer.max_steps", ""),
        ("eval checkpoint=a +data.augment=true", "data.augment", ""),
        ("export checkpoint=a format=onnx +tuned=true", "tuned", ""),
        ("convert source=a model=voxelnext model.channels=8", "model.channels", ""),
        ("train scoring.metric=a", "scoring.metric", ""),
        ("train +trainer_max_steps=2", "trainer_max_steps", "trainer.max_steps"),
        ("train model/radr=cells", "model/radr", "model/radar"),
        ("generate +scenes=3", "scenes", "val_scenes"),
    ],
)
def test_a_key_without_effect_is_refused_with_any_real_one_that_is_near(cli, command, key, nearest):
    advice = f"the nearest is {nearest}" if nearest else "`flashbev [a-z]+ --help all` lists the keys"
    with pytest.raises(SystemExit, match=f"there is no key {key}; {advice}"):
        cli(*command.split())


@pytest.mark.parametrize(
    ("model", "override"),
    [
        (None, "data.sweeps=3"),
        (None, "data.augmentation.paste=2"),
        (None, "data.augmentation.any_reference=true"),
        (TINY_SIMPLEBEV, "data.crop_top=0.0"),
        (TINY_SIMPLEBEV, "data.augmentation.image_rotation=5"),
        (TINY_VOXELNEXT, "data.image_size=[32,32]"),
        (TINY_VOXELNEXT, "data.augmentation.image_flip=true"),
    ],
)
def test_a_data_key_that_the_model_would_ignore_is_refused(cli, tiny_run, world, model, override):
    with pytest.raises(SystemExit, match=f"{override.partition('=')[0]} has no effect without"):
        cli("train", *(model or tiny_run), f"data.root={world}", override)


def test_a_key_of_ones_own_may_feed_others(cli, tiny_run, tmp_path):
    cli("train", *tiny_run, "+steps=1", "+tag=a", "trainer.max_steps=${steps}", "output_dir=run_${tag}")
    assert yaml.safe_load((tmp_path / "run_a/config.yaml").read_text())["trainer"]["max_steps"] == 1


def test_thresholds_can_be_set_after_training(cli, checkpoint, checkpoints, tmp_path):
    def scores(*overrides):
        cli("eval", f"checkpoint={checkpoint}", *overrides, "output_dir=out")
        boxes = next(iter(read_json(tmp_path / "out/results_nusc.json")["results"].values()))
        return sorted(box["detection_score"] for box in boxes)

    stored = scores()
    cutoff = (stored[-20] + stored[-21]) / 2
    assert scores(f"+model.head.score_threshold={cutoff}") == stored[-20:]
    assert scores("model.head.nms_threshold=1") != stored
    cli("predict", f"checkpoint={checkpoint}", f"model.head.score_threshold={cutoff}", "output_dir=p")
    assert len(read_json(tmp_path / "p/detections.json")["frames"][0]["boxes"]) == 20
    assert Predictor(checkpoint, nms_threshold=0.5).model.box_head.nms_threshold == 0.5
    with pytest.raises(UserError, match="score_threshold must be from 0 to 1, not 30"):
        Predictor(checkpoint, score_threshold=30)
    with pytest.raises(UserError, match="has no head with a score_threshold"):
        Predictor(checkpoints["simplebev"], score_threshold=0.3)


def test_an_export_takes_the_thresholds(cli, checkpoint, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "flashbev_det.inference.export.exporter.package", lambda module, _, path: path.touch() or module
    )
    for folder, threshold in (("stored", "null"), ("high", 0.9)):
        settings = ["format=aoti", "device=cpu", "cameras=1", f"model.head.score_threshold={threshold}"]
        cli("export", f"checkpoint={checkpoint}", *settings, f"output_dir={folder}")
    stored, high = (
        read_json(tmp_path / name / "model.json")["check"]["boxes"] for name in ("stored", "high")
    )
    assert stored > 0 == high
