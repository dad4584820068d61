"""A user's names and paths stay text, from the command line to every file."""

import csv
import json
from html.parser import HTMLParser
from pathlib import Path

import markdown
import pytest
import torch
import yaml
from helpers import edit_table, writable_copy
from hydra.core.override_parser.overrides_parser import OverridesParser
from lightning_fabric.strategies.launchers.subprocess_script import _hydra_subprocess_cmd

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.cli.bench.ablation import Ablation, write_ablation
from flashbev_det.cli.folders import Folders
from flashbev_det.cli.quoting import quote_arguments
from flashbev_det.core.errors import UserError
from flashbev_det.settings.schema import keys_of
from flashbev_det.settings.verbs import VERBS

NAMES = [
    "vélo",
    "前 カメラ",
    "car (old)",
    "José's",
    'a"b',
    "a=b;c#d",
    "cam[0]",
    "x{1}",
    r"a\b",
    "1.10",
    "true",
]
PATHS = [
    *NAMES[2:6],
    "1.10",
    "${b}",
    "${true}",
    "a${b:-c}",
    "a\\",
    r"a\\b",
    r"a\'b",
    "'a",
    "[a",
    "a,b",
    "'${é}\"",
    "\udce9",
]
ODD = "é ${b} \\ ' \" [a]"


@pytest.fixture
def given(cli, monkeypatch):
    """The settings and the folder of each job of a command, which does no work."""

    def run(verb, *arguments):
        jobs = []
        monkeypatch.setattr(f"flashbev_det.cli.{verb}.main", lambda *job: jobs.append(job))
        cli(verb, *arguments)
        return jobs

    return run


def test_names_in_lists(given):
    listed = f"[{','.join(NAMES)}]"
    lists = [f"data.{key}={listed}" for key in ("split", "train_split", "cameras")]
    masks = "model.tasks.masks.classes=[vehicle, vélo cargo ,7]"
    [(run, _)] = given("train", *lists, f"data.classes=[car,{listed}]", masks, "model.encoder.backbone=é 1")
    assert run.data.split == run.data.train_split == run.data.cameras == NAMES
    assert run.data.classes == ["car", NAMES] and run.model["encoder"]["backbone"] == "é 1"
    assert run.model["tasks"]["masks"]["classes"] == ["vehicle", "vélo cargo", "7"]


@pytest.mark.parametrize(
    ("written", "want"),
    [
        ("nuit d'été", "nuit d'été"),
        ("[é,'a, b',\"c]\"]", ["é", "a, b", "c]"]),
        (r"[a\,b,c\ d]", ["a,b", "c d"]),
        ("[${b},é${mine.a}]", ["${b}", "éà"]),
        ("${mine.b}", ["ü", "2"]),
        ("${.version}", "1.10"),
        ("str(12)", "12"),
        ("null", None),
    ],
)
def test_hydras_own_syntax_still_works_around_them(given, written, want):
    own = ["+mine={a:à, b:[ü,2]}"] if "mine" in written else []
    [(settings, _)] = given("show", "data.root=a", "data.version=1.10", *own, f"data.split={written}")
    assert settings.data.split == want


@pytest.mark.parametrize("path", PATHS, ids=ascii)
def test_a_path_is_itself(given, tmp_path, path):
    [(settings, folder)] = given("score", f"results={path}", f"++data.root={path}", f"output_dir={path}")
    assert settings.results == settings.data.root == path and folder == tmp_path / path


@pytest.mark.parametrize(
    ("written", "want"),
    [
        ("runs/${seed}", "runs/7"),
        ("'runs/${ seed }'", "runs/7"),
        ("é/${b}/${data.batch_size}/${data.image_size[0]}", "é/${b}/1/64"),
        ("${oc.env:NAME}/${oc.env:NO_SUCH_NAME,'a b'}/${hydra:job.config_name}", "${c}/a b/train"),
        ("${now:x}/${ops.${oc.env:OP}}", "x/fused"),
        (r"\${seed}", "${seed}"),
    ],
)
def test_interpolations_still_work(given, tmp_path, monkeypatch, written, want):
    monkeypatch.setenv("NAME", "${c}")
    monkeypatch.setenv("OP", "nms")
    [(run, folder)] = given(
        "train", "experiment=demo", "seed=7", f"output_dir={written}", f"data.root={written}"
    )
    assert folder == tmp_path / want and run.data.root == want


@pytest.mark.parametrize("verb", VERBS)
def test_every_key_that_is_declared_as_text_stays_text(verb):
    schema = VERBS[verb][0]
    keys = [name for name, each in keys_of(schema) if each.type in (str, str | None)]
    for text in ("1.10", "true", "é=1,[b"):
        quoted = quote_arguments([f"{key}={text}" for key in ("output_dir", *keys)], schema)
        assert {each.value() for each in OverridesParser.create().parse_overrides(quoted)} == {text}


def test_an_input_that_exists_is_never_resolved(given, tmp_path):
    for name in ("${seed}", r"\${b}", "a${"):
        (tmp_path / name).mkdir()
        assert given("train", "seed=7", f"data.root={name}")[0][0].data.root == name


def test_a_sweep_over_names(given, tmp_path):
    swept = ["data.scene=é,${b}", "data.classes=[car,vélo],[bus]", "data.root=choice(a,b)"]
    jobs = given("show", "-m", *swept, f"output_dir={ODD}")
    got = [(job.data.scene, job.data.classes, job.data.root) for job, _ in jobs]
    assert got == [(a, b, c) for a in ("é", "${b}") for b in (["car", "vélo"], ["bus"]) for c in "ab"]
    assert [folder for _, folder in jobs] == [tmp_path / ODD / str(number) for number in range(8)]


@pytest.mark.parametrize(
    ("argument", "message"),
    [("données=1", "cannot read données=1: write key=value"), ("output_dir=a${", r"cannot read the \$\{ in")],
)
def test_what_hydra_cannot_take_is_named(cli, argument, message):
    with pytest.raises(SystemExit, match=message):
        cli("generate", argument)


def test_odd_names_survive_training_resuming_and_the_other_verbs(cli, tiny_run, world, tmp_path, monkeypatch):
    def rename(old, new, field="name"):
        return lambda records: [each.update({field: new}) for each in records if each[field] == old]

    root, split = writable_copy(world, tmp_path / ODD / "root"), "<b>*nuit* $x^$ ${b}"
    edit_table(root / "v1.0-trainval", "category", rename("vehicle.bicycle", "vélo"))
    edit_table(root / "v1.0-trainval", "sensor", rename("CAM_FRONT", "caméra ${b}", "channel"))
    (root / "v1.0-trainval/splits.json").write_text(json.dumps({split: ["scene-0003"]}))
    monkeypatch.chdir(root.parent)
    names = ["data.classes=[car,vélo]", "model.tasks.masks.classes=[vélo]", "data.cameras=[caméra ${b}]"]
    run = [*names, f"data.root={root}", f"data.split={split}", "trainer.max_steps=1", f"output_dir={ODD}"]
    cli("train", *tiny_run, *run)
    last = f"{ODD}/checkpoints/last.ckpt"
    cli("train", f"resume={last}", "trainer.max_steps=2", f"data.split={split}", f"output_dir={ODD}")
    assert read_checkpoint(last).data.root == str(root)
    for config in (read_checkpoint(last).config, yaml.safe_load(Path(ODD, "config.yaml").read_bytes())):
        got = [config["data"][key] for key in ("split", "cameras", "classes")]
        assert got == [split, ["caméra ${b}"], ["car", "vélo"]]
        assert config["trainer"]["max_steps"] == 2

    same = [f"checkpoint={last}", f"data.split={split}", f"output_dir={ODD}"]
    cli("predict", *same)
    cli("eval", *same)
    cli("ablate", *same, "samples=1", "repeats=2")
    assert Path(ODD, "000_vélo.png").exists()
    assert json.loads(Path(ODD, "metrics.json").read_bytes())["split"] == split
    assert f"Synthetic {split}: 1 of 3" in Shown(Path(ODD, "ablation.md")).text


def test_the_command_that_lightning_gives_a_second_process_means_the_same(cli, given, tmp_path, monkeypatch):
    (tmp_path / ODD).mkdir()
    monkeypatch.chdir(tmp_path / ODD)
    started = []
    monkeypatch.setattr("flashbev_det.cli.eval.main", lambda *_: started.extend(_hydra_subprocess_cmd(1)))
    cli("eval", f"checkpoint={ODD}", "data.classes=[vélo]", f"output_dir={ODD}")
    command, folder = started
    monkeypatch.setenv("LOCAL_RANK", "1")
    with Folders() as first:
        first.hold(ODD)
        [(settings, _)] = given("eval", *command[3:])
    assert (settings.checkpoint, settings.data.classes, folder) == (ODD, ["vélo"], str(tmp_path / ODD))


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("data", "cameras", "${oc.env:HOME}"),
        ("data", "classes", ["${oc.env:HOME}"]),
        ("model", "frame", "${oc.env:HOME}"),
        ("trainer", "accelerator", "${oc.env:HOME}"),
    ],
)
def test_a_checkpoint_is_refused_if_hydra_could_resolve_its_text(checkpoint, tmp_path, section, key, value):
    content = torch.load(checkpoint, weights_only=True)
    content["flashbev"]["config"][section][key] = value
    torch.save(content, tmp_path / "other.ckpt")
    with pytest.raises(UserError, match="has an interpolation"):
        read_checkpoint(tmp_path / "other.ckpt")


def test_a_checkpoints_path_never_reads_the_environment(cli, checkpoint):
    content = torch.load(checkpoint, weights_only=True)
    content["flashbev"]["config"]["data"]["root"] = "${oc.env:HOME}"
    torch.save(content, "other.ckpt")
    for command in ("eval checkpoint=other.ckpt", "train resume=other.ckpt data.batch_size=1"):
        with pytest.raises(SystemExit, match=r"data.root: \$\{oc.env:HOME\} is not a folder"):
            cli(*command.split())


class Shown(HTMLParser):
    """The tags and the text of a Markdown file, as Python-Markdown renders it."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markdown.markdown(path.read_text("utf-8"), extensions=["extra"]))

    def handle_starttag(self, tag, _):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_names_are_no_markup_in_an_ablation(tmp_path):
    def written(names):
        rows = [{"Ops": op, **dict.fromkeys(names, 0.5), "Latency ms": 1.0} for op in ("tensorized", "fused")]
        printed = write_ablation(tmp_path, Ablation("\n".join(names), rows), "system")
        assert all(name in printed for name in names)
        return Shown(tmp_path / "ablation.md")

    names = [r"$\frac$ é", "# a", "- a", "1. a", "=a|b", "_a_ **b** `c`", "![a](b) <i>&amp;", r"a\_b", "---"]
    plain, shown = written([f"name {number}" for number in range(len(names))]), written(names)
    assert shown.tags == plain.tags and all(shown.text.count(name) == 2 for name in names)
    with (tmp_path / "ablation.csv").open(encoding="utf-8", newline="") as file:
        assert next(csv.reader(file))[1:6] == [names[0], "# a", "'- a", "1. a", "'=a|b"]
