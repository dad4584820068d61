import re
import shutil

import pytest
import torch
from helpers import ROOT, blocks, manual_camera
from PIL import Image

from flashbev_det.inference.frame_file import read_frame


@pytest.mark.parametrize(
    "example", blocks("ops.md", "python"), ids=["view_transform", "cross_attention", "rotated_boxes"]
)
def test_the_ops_examples_run(example):
    exec(example, {})  # They assert their own results.


def test_the_sparse_example_runs():
    exec(blocks("sparse.md", "python")[0], {})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_spconv_model_is_the_same_after_the_swap(device):
    spconv, example = pytest.importorskip("spconv.pytorch"), {}
    exec(blocks("sparse.md", "python")[1], example)
    model = spconv.SparseSequential(
        spconv.SubMConv3d(16, 16, 3, padding=1, indice_key="first"),
        torch.nn.ReLU(),
        spconv.SparseConv3d(16, 32, 3, stride=2, padding=(0, 1, 1), bias=False),
        spconv.SubMConv3d(32, 32, 1),
        spconv.SparseConv3d(32, 16, (3, 1, 1), stride=(2, 1, 1), bias=False),
    ).to(device)
    indices = (torch.rand(2, 11, 9, 8, device=device) < 0.2).nonzero().int().contiguous()
    features, stored = torch.randn(len(indices), 16, device=device), model.state_dict()

    def run():
        return model(spconv.SparseConvTensor(features, indices, [11, 9, 8], 2)).dense()

    want = run() if device == "cuda" else None  # spconv's own results on a CPU cannot be trusted.
    example["swap"](model).load_state_dict(stored)
    assert sum(isinstance(layer, example["Swapped"]) for layer in model.children()) == 3
    assert run().shape == (2, 16, 2, 5, 4) and run().any()
    if want is not None:
        torch.testing.assert_close(run(), want, atol=1e-5, rtol=1e-5)


def test_the_selective_example_prints_the_plan_shown(capsys):
    [example], [plan] = blocks("selective.md", "python"), blocks("selective.md", "text")
    exec(example, {"__name__": "example"})
    assert capsys.readouterr().out == plan


def test_the_prediction_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/checkpoints/released/format_1/first.ckpt", "last.ckpt")
    exec(blocks("deployment.md", "python")[0], {})
    assert len(capsys.readouterr().out.splitlines()) == 3
    Image.new("RGB", (1600, 900)).save("front.jpg")
    (tmp_path / "rig.yaml").write_text(manual_camera())
    [camera], _ = read_frame(tmp_path / "rig.yaml")
    assert camera.ego_from_camera[:3, 2] == pytest.approx([1, 0, 0])  # It looks ahead.


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    prose = re.sub("```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.is_file(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
