"""The verbs, keys, `_target_` names and Python names of release 0.1.0 keep working."""

import inspect
import json
import re

import pytest
import yaml
from helpers import read_json
from hydra.utils import get_object
from released_cases import FOLDER

INTERFACE = read_json(FOLDER / "interface.json")
REMOVED = ("BEVDecoder", "CameraDetector", "CameraSegmenter", "LidarDetector")  # As CHANGELOG.md says.


def composed(cli, capsys, *arguments):
    """The settings of a command line, as it prints them."""
    capsys.readouterr()
    cli(*arguments, "output_dir=out", "--cfg", "job", "--resolve")
    return yaml.safe_load(capsys.readouterr().out)


def in_steps(config):
    """The same settings, with the rate and the steps that a schedule in samples comes to on one GPU."""
    optimizer, trainer = config["optimizer"], config["trainer"]
    samples = config["data"]["batch_size"] * trainer["accumulate_grad_batches"]
    if optimizer["lr"] is None:
        optimizer["lr"] = optimizer["base_lr"] * (samples / optimizer["base_samples"]) ** 0.5
    if trainer["max_steps"] is None and trainer["max_samples"]:
        trainer["max_steps"] = trainer["max_samples"] / samples
    return config


def assert_has(config, values):
    for key, want in values.items():
        node = config
        for part in key.split("."):
            node = node[part]
        assert node == want or str(want).endswith(REMOVED), key


@pytest.mark.parametrize("verb", INTERFACE["verbs"])
def test_a_verb_keeps_its_defaults_and_takes_its_keys(cli, capsys, verb):
    defaults = INTERFACE["verbs"][verb]
    # The default experiment now makes better choices, and the released ones have their own name.
    assert_has(composed(cli, capsys, verb, *["experiment=plain_r50"] * (verb == "train")), defaults)
    typed = [key for key in defaults if not re.search(r"output_dir|\.\w+\.grid\.", key)]  # Not interpolated.
    given = [f"{key}={json.dumps(defaults[key])}" for key in typed]
    assert_has(composed(cli, capsys, verb, *given), defaults)


@pytest.mark.parametrize("choice", INTERFACE["choices"])
def test_a_config_file_keeps_its_values(cli, capsys, choice):
    upgrade = ["trainer.max_samples=1000000"] * (choice == "experiment=flashbev_r101")  # As in CHANGELOG.md.
    config = composed(cli, capsys, "train", *choice.split(), *upgrade)
    assert_has(in_steps(config), INTERFACE["choices"][choice])


@pytest.mark.parametrize("name", [name for name in INTERFACE["names"] if not name.endswith(REMOVED)])
def test_a_name_keeps_its_arguments(name):
    public, released = get_object(name), INTERFACE["names"][name]
    if not released:
        assert issubclass(public, Exception)
        return
    present = list(inspect.signature(public).parameters.values())
    assert [[each.name, each.kind.name] for each in present[: len(released)]] == released
    assert all(each.default is not each.empty for each in present[len(released) :])
