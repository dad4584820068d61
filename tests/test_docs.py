import re
from pathlib import Path

import pytest

EXAMPLES = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/ops.md").read_text("utf-8"), re.DOTALL
)


@pytest.mark.parametrize("example", EXAMPLES, ids=["view_transform", "rotated_boxes"])
def test_the_ops_examples_run(example):
    exec(example, {})  # They assert their own results.
