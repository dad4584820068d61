"""An imported dataset with a model, or a submission file, that was made for another one."""

from pathlib import Path

import pytest
from helpers import TINY, read_json

UNTRAINED = ["trainer.max_steps=0", "trainer.accelerator=cpu", "data.num_workers=0"]
CAMERA_RUN = [*TINY, *UNTRAINED, "model.tasks.masks=null", "model.head.score_threshold=0.001"]


def test_a_test_set_need_not_have_every_class(cli, imported, source):
    imported(source)
    cli("train", *CAMERA_RUN, "data.root=out", "output_dir=run")
    table = source / "boxes.csv"
    table.write_text(table.read_text("utf-8").replace("vélo cargo", "forklift"), "utf-8")
    imported(source, to="other")

    model = "checkpoint=run/checkpoints/last.ckpt", "data.root=other"
    cli("predict", *model, "pictures=false")
    cli("eval", *model, "output_dir=scores")
    results = "results=scores/results_nusc.json", "data.root=other", "data.classes=[forklift,vélo cargo]"
    cli("score", *results, "output_dir=again")
    for folder in ("scores", "again"):
        scores = read_json(Path(folder, "metrics.json"))
        assert scores["label_counts"] == {"forklift": 1, "vélo cargo": 0}
        assert "Classes without scored boxes count as AP 0, as in the devkit: vélo cargo." in scores["notes"]
    for verb in (["train", *CAMERA_RUN], ["show", *TINY], ["show"], ["check"]):
        with pytest.raises(SystemExit, match="vélo cargo is none of the dataset's categories"):
            cli(*verb, *results[1:])
