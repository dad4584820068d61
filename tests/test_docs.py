import re
import shutil

import pytest
from helpers import ROOT, blocks
from PIL import Image

from flashbev_det.inference.frame_file import read_frame


@pytest.mark.parametrize(
    "example", blocks("ops.md", "python"), ids=["view_transform", "cross_attention", "rotated_boxes"]
)
def test_the_ops_examples_run(example):
    exec(example, {})  # They assert their own results.


def test_the_selective_example_prints_the_plan_shown(capsys):
    [example], [plan] = blocks("selective.md", "python"), blocks("selective.md", "text")
    exec(example, {"__name__": "example"})
    assert capsys.readouterr().out == plan


def test_the_prediction_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/released/format_1/first.ckpt", "last.ckpt")
    exec(*blocks("deployment.md", "python"), {})
    assert len(capsys.readouterr().out.splitlines()) == 3
    Image.new("RGB", (1600, 900)).save("front.jpg")
    (tmp_path / "rig.yaml").write_text(*blocks("deployment.md", "yaml"))
    [camera], _ = read_frame(tmp_path / "rig.yaml")
    assert camera.ego_from_camera[:3, 2] == pytest.approx([1, 0, 0])  # It looks ahead.


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.is_file(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
