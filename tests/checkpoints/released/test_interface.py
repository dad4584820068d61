"""The verbs, keys, `_target_` names and Python names of release 0.1.0 keep working."""

import inspect
import json
import re

import pytest
import torch
import yaml
from helpers import read_json
from hydra.utils import get_object
from released_cases import CASES, FOLDER, RUN

from flashbev_det import models
from flashbev_det.models.ops import Ops
from flashbev_ops import BEVGrid

INTERFACE = read_json(FOLDER / "interface.json")
# A default class may change. The released classes can still be named, which the last test shows.
FREE = {"model._target_", "model.decoder._target_"}


def composed(cli, capsys, *arguments):
    """The settings of a command line, as it prints them."""
    capsys.readouterr()
    cli(*arguments, "output_dir=out", "--cfg", "job", "--resolve")
    return yaml.safe_load(capsys.readouterr().out)


def assert_has(config, values):
    for key, want in values.items():
        node = config
        for part in key.split("."):
            node = node[part]
        assert node == want or key in FREE, key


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
    assert_has(composed(cli, capsys, "train", *choice.split()), INTERFACE["choices"][choice])


@pytest.mark.parametrize("name", INTERFACE["names"])
def test_a_name_keeps_its_arguments(name):
    public, released = get_object(name), INTERFACE["names"][name]
    if not released:
        assert issubclass(public, Exception)
        return
    present = list(inspect.signature(public).parameters.values())
    assert [[each.name, each.kind.name] for each in present[: len(released)]] == released
    assert all(each.default is not each.empty for each in present[len(released) :])


@pytest.mark.parametrize(
    ("name", "model"),
    [("sum_sparse", "CameraDetector"), ("simplebev", "CameraSegmenter"), ("voxelnext", "LidarDetector")],
)
def test_a_released_class_can_be_named_and_takes_its_checkpoint(cli, world, tmp_path, name, model):
    targets = [f"model._target_=flashbev_det.models.{model}"]
    targets += [] if name == "voxelnext" else ["model.decoder._target_=flashbev_det.models.BEVDecoder"]
    start = [f"init_from={FOLDER / name}.ckpt", f"data.root={world}", "trainer.max_steps=0"]
    cli("train", *CASES[name], *RUN, *targets, *start, "output_dir=run")
    got, want = read_json(tmp_path / "run/metrics.json"), read_json(FOLDER / "outputs.json")[name]
    want = want["evaluation"]["scores"]
    assert {key: got[key] for key in want} == pytest.approx(want, abs=3e-4)


def test_a_model_can_be_put_together_in_python():
    grid = BEVGrid((-20, 20, 20), (-20, 20, 24), (-1, 2, 2))
    encoder, view = models.ImageEncoder("test_resnet", False, 8, 8), models.SamplingView(grid, 8, "sum")
    decoder, head = models.BEVDecoder(8, [16, 16], 1), models.DenseHead(grid, 8, 4, 0.0, 0.2)
    images, projections = torch.randint(256, (1, 2, 3, 32, 32)).byte(), torch.randn(1, 2, 3, 4)
    features, want = decoder.eval()(view(encoder.eval()(images), projections, (32, 32), Ops()))
    model = models.CameraDetector(encoder, view, decoder, head, 10.0, 0.25).eval()
    detections, logits, _ = model(images, projections, Ops())
    torch.testing.assert_close((logits, detections), (want, model.head(features, Ops())[0]))
    segmenter = models.CameraSegmenter(encoder, view, decoder).eval()
    torch.testing.assert_close(segmenter(images, projections, Ops()).vehicle_logits, want)
