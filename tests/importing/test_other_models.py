"""An imported dataset with a model, or a submission file, that was made for another one."""

from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, TINY_VOXELNEXT, read_json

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


def test_a_datasets_scan_layout_comes_before_the_checkpoints(cli, imported, source):
    imported(source, "data.scan_columns=[x,y,z,intensity]")
    cli("train", *TINY_VOXELNEXT, *UNTRAINED, "data.root=out", "output_dir=run")
    model = "checkpoint=run/checkpoints/last.ckpt", "model.head.score_threshold=0.001"
    cli("eval", *model, "output_dir=want")
    for scan in source.glob("roof/*"):
        np.save(scan, np.load(scan)[:, [1, 0, 2, 3]])
    imported(source, "data.scan_columns=[y,x,z,intensity]", to="other")
    cli("eval", *model, "data.root=other", "output_dir=got")
    got, want = (read_json(Path(folder, "results_nusc.json"))["results"] for folder in ("got", "want"))
    assert got == want and want["0010"]
