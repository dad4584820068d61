"""Checkpoints of format 2 and an imported dataset give what they gave when they were written, for good."""

import pytest
import released_cases
import torch
from helpers import read_json
from released_cases import CASES_2, FOLDER_2, YARD, assert_holds, stored

from flashbev_det.checkpoints.files import read_checkpoint

OUTPUTS = read_json(FOLDER_2 / "outputs.json")
# On an import, NDS now leaves out an error that the labels lack. Here that is the attribute, a tenth at 0.
for scores in (OUTPUTS["yard"]["scores"], OUTPUTS["imported"]["evaluation"]["scores"]):
    scores["nd_score"] *= 10 / 9
del OUTPUTS["yard"]["scores"]["tp_errors"]["attr_err"]

pytestmark = pytest.mark.usefixtures("cli")  # It gives each test a scratch folder to work in.


@pytest.mark.parametrize("name", CASES_2)
def test_the_model_has_each_stored_tensor_and_no_other(name, caplog):
    written = torch.load(stored(name), weights_only=True)
    assert written["flashbev"]["format"] == 2
    checkpoint = read_checkpoint(stored(name))
    got, want = checkpoint.model().state_dict(), written["state_dict"]
    assert contents(got) == contents(want)
    assert checkpoint.data.root == "/data/world"
    assert "plan" not in caplog.text


def contents(weights):
    """List the tensors without their names, which a later format may change."""
    return sorted(tensor.contiguous().numpy().tobytes() for tensor in weights.values())


@pytest.mark.parametrize("name", CASES_2)
def test_it_evaluates_to_the_same_values(name, world):
    got, want = released_cases.evaluation(name, world), dict(OUTPUTS[name]["evaluation"])
    assert set(got["keys"]) >= set(want.pop("keys"))
    assert_holds(got, want)


@pytest.mark.parametrize("name", CASES_2)
def test_it_predicts_the_same(name, world):
    assert_holds(released_cases.prediction(name, world), OUTPUTS[name]["prediction"])


@pytest.mark.parametrize("name", CASES_2)
def test_it_resumes_to_the_same_losses(name, world):
    got, want = released_cases.next_losses(name, world), OUTPUTS[name]["next_losses"]
    assert got == {tag: pytest.approx(values, rel=1e-3, abs=1e-5) for tag, values in want.items()}


def test_the_imported_dataset_reads_and_scores_the_same(cli):
    assert_holds(released_cases.yard_contents(), OUTPUTS["yard"])
    cli("check", f"data.root={YARD}")
