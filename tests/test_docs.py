import re
from pathlib import Path

import pytest


def blocks(page, language):
    text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    "example", blocks("ops.md", "python"), ids=["view_transform", "cross_attention", "rotated_boxes"]
)
def test_the_ops_examples_run(example):
    exec(example, {})  # They assert their own results.


def test_the_selective_example_prints_the_plan_shown(capsys):
    [example], [plan] = blocks("selective.md", "python"), blocks("selective.md", "text")
    exec(example, {"__name__": "example"})
    assert capsys.readouterr().out == plan
