"""Checkpoints of formats 1 and 2, and an imported dataset, give what they gave when they were written.

These tests stay for good.
"""

import json
from pathlib import Path

import pytest
import released_cases
import torch
from helpers import read_json
from released_cases import (
    CASES,
    CASES_2,
    FOLDER,
    FOLDER_2,
    OWN,
    RESUMABLE,
    RUN,
    STEPS,
    TRUST,
    YARD,
    assert_holds,
    dataset_of,
    stored,
)

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.checkpoints.migrations import FORMAT
from flashbev_det.cli.bench.cases import rig
from flashbev_det.core.batch import Cameras, Frame
from flashbev_det.core.errors import UserError
from flashbev_det.parts import Ops
from flashbev_det.settings.model import differing_keys, parts_of

OUTPUTS = read_json(FOLDER / "outputs.json") | read_json(FOLDER_2 / "outputs.json")
# On an import, NDS now leaves out an error that the labels lack. Here that is the attribute, a tenth at 0.
for scores in (OUTPUTS["yard"]["scores"], OUTPUTS["imported"]["evaluation"]["scores"]):
    scores["nd_score"] *= 10 / 9
del OUTPUTS["yard"]["scores"]["tp_errors"]["attr_err"]
# As CHANGELOG.md says, `detections.json` now has the vehicle mask only among its `masks`.
for name in (*CASES, *CASES_2):
    entry = OUTPUTS[name]["prediction"]["entry"]
    if "vehicle" in entry:
        entry.setdefault("masks", {"vehicle": entry.pop("vehicle")})

EVERY = [*CASES, *CASES_2]
# Four steps of a tiny model, as format 1's first release wrote it. It lacks some later keys.
FIRST = FOLDER / "first.ckpt"

pytestmark = pytest.mark.usefixtures("cli")  # It gives each test a scratch folder to work in.


def contents(weights):
    """List the tensors without their names, which a later format may change."""
    return sorted(tensor.contiguous().numpy().tobytes() for tensor in weights.values())


@pytest.mark.parametrize("name", EVERY)
def test_the_model_has_each_stored_tensor_and_each_part_is_described_once(name, caplog):
    written = torch.load(stored(name), weights_only=True)
    assert written["flashbev"]["format"] == 1 + (name in CASES_2)
    checkpoint = read_checkpoint(stored(name))
    assert contents(checkpoint.model(OWN).state_dict()) == contents(written["state_dict"])
    assert checkpoint.data.root == "/data/world"
    assert "plan" not in caplog.text
    parts = [json.dumps(part) for _, part in parts_of(checkpoint.config["model"])]
    assert len(parts) == len(set(parts))


@pytest.mark.parametrize("name", EVERY)
def test_it_evaluates_to_the_same_values(name, world):
    got, want = released_cases.evaluation(name, world), dict(OUTPUTS[name]["evaluation"])
    assert set(got["keys"]) >= set(want.pop("keys"))
    assert_holds(got, want)


@pytest.mark.parametrize("name", EVERY)
def test_it_predicts_the_same(name, world):
    assert_holds(released_cases.prediction(name, world), OUTPUTS[name]["prediction"])


@pytest.mark.parametrize("name", [*RESUMABLE, *CASES_2])
def test_it_resumes_to_the_same_losses(name, world):
    got, want = released_cases.next_losses(name, world), OUTPUTS[name]["next_losses"]
    assert got == {tag: pytest.approx(values, rel=1e-3, abs=1e-5) for tag, values in want.items()}
    # What a released checkpoint's run goes on to write opens in its turn.
    assert torch.load("run/checkpoints/last.ckpt", weights_only=True)["flashbev"]["format"] == FORMAT
    read_checkpoint("run/checkpoints/last.ckpt").model(OWN)


@pytest.mark.parametrize("name", ["sum_sparse", "simplebev"])
def test_it_exports_the_same_tensors(name):
    assert_holds(released_cases.exported(name), OUTPUTS[name]["exported"])


@pytest.mark.parametrize("name", ["sum_sparse", "own_parts", "simplebev", "voxelnext", "temporal", "radar"])
def test_its_command_line_still_resumes_it_and_starts_from_it(cli, name, world):
    command = [*(CASES | CASES_2)[name], *RUN, TRUST, f"data.root={dataset_of(name, world)}"]
    further = [f"trainer.max_steps={STEPS + 1}", "trainer.limit_val_batches=0"]
    cli("train", *command, f"resume={stored(name)}", *further, "output_dir=resumed")
    assert torch.load("resumed/checkpoints/last.ckpt", weights_only=True)["global_step"] == STEPS + 1
    if read_checkpoint(stored(name)).config["model"].get("head", {}).get("equal_shares"):
        command.append("model.head.equal_shares=true")  # A new run's class groups would share their boxes.
    cli("train", *command, f"init_from={stored(name)}", "trainer.max_steps=0", "output_dir=started")
    assert_holds(read_json(Path("started/metrics.json")), OUTPUTS[name]["evaluation"]["scores"])


@pytest.mark.parametrize("key", ["model.channels=4", "model.vehicle_weight=1", "model/time=aligned"])
def test_a_converted_model_cannot_change_as_it_resumes(cli, key):
    with pytest.raises(SystemExit, match="resume= keeps the model settings"):
        cli("train", f"resume={stored('sum_sparse')}", key)


@torch.no_grad()
def test_the_first_checkpoint_gives_the_same_results():
    images = (torch.arange(6 * 3 * 32 * 64) * 7919 % 251).byte().view(1, 6, 3, 32, 64)
    frame = Frame(Cameras(images, torch.tensor(rig(6, 32, 64)).float()[None]))
    found = read_checkpoint(FIRST).model().eval()(frame, Ops())
    logits, boxes = found.masks["vehicle"][0], found.detections.boxes[0]
    assert logits[::40, 20].tolist() == pytest.approx([-3.23394, -3.37634, -3.23189], abs=1e-4)
    assert found.detections.scores.max().item() == pytest.approx(0.0430707, abs=1e-5)
    assert boxes[0, :4].tolist() == pytest.approx([-9.13174, 30.10193, 0.26589, 1.00651], abs=1e-4)


def test_the_first_checkpoint_evaluates_and_resumes(cli, world):
    cli("eval", f"checkpoint={FIRST}", f"data.root={world}", "output_dir=out")
    assert read_json(Path("out/metrics.json"))["samples"] == 6
    newer = ["data.balance=true", "trainer.sync_batchnorm=true"]
    cli("train", f"resume={FIRST}", f"data.root={world}", "trainer.max_steps=6", *newer, "output_dir=run")
    resumed = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert resumed["optimizer_states"][0]["state"][0]["step"] == 6
    assert resumed["lr_schedulers"][0]["last_epoch"] == 6


def edited(name, change):
    """Read a stored checkpoint after `change` has edited its model's settings."""
    content = torch.load(stored(name), weights_only=True)
    change(content["flashbev"]["config"]["model"])
    torch.save(content, "edited.ckpt")
    return read_checkpoint("edited.ckpt")


@pytest.mark.parametrize("name", ["voxelnext", "resumed", "temporal"])
def test_our_classes_may_be_named_by_former_modules_and_take_arguments_by_position(name):
    def respell(model):
        for _, part in list(parts_of(model)):
            kind = part["_target_"].rpartition(".")[2]
            part["_target_"] = f"flashbev_det.gone.{kind.replace('UNetDecoder', 'BEVDecoder')}"
            if kind == "BEVGrid":
                part["_args_"] = [part.pop(axis) for axis in "xyz"]

    assert edited(name, respell).config["model"] == read_checkpoint(stored(name)).config["model"]


def test_a_former_model_class_ignored_the_parts_of_its_experiment():
    parts = torch.load(stored("temporal"), weights_only=True)["flashbev"]["config"]["model"]
    unused = {name: parts[name] for name in ("time", "depth", "branches", "stages", "tasks")}
    got = edited("resumed", lambda model: model.update(unused)).config["model"]
    assert differing_keys(got, read_checkpoint(stored("resumed")).config["model"]) == []


def test_an_own_decoder_with_its_head_inside_opens_from_format_2():
    """Format 2 could train one under `BEVModel`'s name. Only the missing mask head tells."""
    checkpoint = read_checkpoint(stored("own_decoder"))
    content = torch.load(stored("radar"), weights_only=True)
    content["state_dict"] = {f"model.{name}": value for name, value in checkpoint.weights.items()}
    own = torch.load(stored("own_decoder"), weights_only=True)["flashbev"]["config"]["model"]
    content["flashbev"]["config"]["model"] |= {name: own[name] for name in ("encoder", "decoder")}
    torch.save(content, "edited.ckpt")
    assert contents(read_checkpoint("edited.ckpt").model(OWN).state_dict()) == contents(checkpoint.weights)


def test_a_segmenter_with_an_own_decoder_keeps_that_ones_head():
    target = "released_parts.SplitDecoder"
    model = edited("simplebev", lambda model: model["decoder"].update(_target_=target)).model([target])
    want = read_checkpoint(stored("simplebev")).model()
    images = (torch.arange(3 * 32 * 96) * 7919 % 251).byte().view(1, 1, 3, 32, 96)
    frame = Frame(Cameras(images, torch.tensor(rig(1, 32, 96)).float()[None]))
    torch.testing.assert_close(model.eval()(frame, Ops()).masks, want.eval()(frame, Ops()).masks)


def test_converting_imports_no_class_that_is_not_trusted():
    checkpoint = edited("simplebev", lambda model: model["decoder"].update(_target_="no_such_module.Decoder"))
    with pytest.raises(UserError, match=r"trusted_targets=\[no_such_module.Decoder\]"):
        checkpoint.model()


def test_the_imported_dataset_reads_and_scores_the_same(cli):
    assert_holds(released_cases.yard_contents(), OUTPUTS["yard"])
    cli("check", f"data.root={YARD}")
