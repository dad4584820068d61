"""`flashbev bench experiments=[training]`."""

import re
from pathlib import Path

import pytest
import torch
from helpers import read_json, train_settings

from flashbev_det.cli.bench import training

EXPERIMENTS = Path(__file__).parents[3] / "configs/experiment"


def test_every_nuscenes_recipe_is_timed():
    names = {file.stem for file in EXPERIMENTS.glob("*.yaml")}
    recipes = {name for name in names if not name.startswith(("auto", "demo", "synthetic"))}
    assert {recipe.split()[0] for recipe in training.RECIPES} == recipes


@pytest.mark.parametrize(
    ("recipe", "samples"),
    [
        ("flashbev_r101", 2_500_000),
        ("plain_r101", 25_000 * 5 * 8),
        ("voxelnext", 20 * 123_580),
        ("plain_r50 trainer.max_epochs=2", 2 * 28_130),
        ("flashbev_r50 trainer.max_steps=-1", 2_500_000),
    ],
)
def test_the_hours_are_for_the_whole_schedule(recipe, samples):
    assert training.samples_on_nuscenes(train_settings(*f"experiment={recipe}".split())) == samples


def test_recipes_are_refused_without_their_experiment(cli):
    with pytest.raises(SystemExit, match=r"recipes needs experiments=\[training\]"):
        cli("bench", "device=cpu", "recipes=[voxelnext]", "output_dir=out")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def bench(request, cli, monkeypatch):
    """Times the given recipes. On a CPU, the GPU's memory counts as none."""
    if request.param == "cpu":
        monkeypatch.setattr("flashbev_det.cli.bench._GPU_ONLY", ())
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
        monkeypatch.setattr(training, "_WARM_UP", 2)

    def run(root, *recipes):
        keys = f"device={request.param}", f"root={root}", "repeats=2", "output_dir=out"
        cli("bench", "experiments=[training]", f"recipes={list(recipes)}", *keys)

    return run


@pytest.mark.parametrize("workers", [0, 1])
def test_a_recipe_that_the_data_does_not_suit_spoils_no_other(bench, world, tmp_path, workers):
    timed = "demo data.num_workers=0 trainer.max_steps=3600 model/depth=null"
    unsuited = f"demo model/occupancy=heights data.num_workers={workers}"
    bench(world, unsuited, timed)
    result = read_json(tmp_path / "out/bench.json")["training"]
    assert list(result["runs"]) == [timed] and list(result["failures"]) == [unsuited]
    run = result["runs"][timed]
    assert run["hours"] == pytest.approx(1 / run["samples_per_second"]) and 0 <= run["data_wait"] <= 1
    report = (tmp_path / "out/bench.md").read_text("utf-8")
    assert re.search(f"{unsuited} was not timed: .*occupancy", report) and "Traceback" not in report


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("", "must name an experiment"),
        ("demo data.root=other", "and no dataset"),
        ("auto", "data.root"),
        ("demo data.batchsize=2", "data.batch_size"),
        ("demo", "no recipe could be timed"),
    ],
)
def test_a_mistake_is_named(bench, tmp_path, recipe, message):
    with pytest.raises(SystemExit, match=message):
        bench(tmp_path, recipe)
