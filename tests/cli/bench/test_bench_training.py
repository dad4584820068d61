"""`flashbev bench experiments=[training]`."""

from dataclasses import replace
from pathlib import Path

import pytest
from helpers import read_json, train_settings

from flashbev_det.cli.bench import training
from flashbev_det.data.synthetic.world import generate_world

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


@pytest.mark.gpu
def test_it_trains_the_named_recipes_and_projects_their_hours(cli, tmp_path):
    generate_world(tmp_path / "world", replace(training._WORLD, train_scenes=1, frames=2, image_width=320))
    recipe = "demo data.num_workers=0 trainer.max_steps=3600"
    cli(
        "bench",
        "experiments=[training]",
        f"recipes=['{recipe}']",
        "root=world",
        "repeats=4",
        "output_dir=out",
    )
    [(name, run)] = read_json(tmp_path / "out/bench.json")["training"]["runs"].items()
    assert name == recipe
    assert run["hours"] == pytest.approx(1 / run["samples_per_second"])
    assert 0 <= run["data_wait"] <= 1
