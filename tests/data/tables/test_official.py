"""What we hold of nuScenes' definitions is the devkit's, and the product runs without it."""

import subprocess
import sys

from helpers import ROOT
from nuscenes.eval.detection.utils import category_to_detection_name
from nuscenes.utils.color_map import get_colormap
from nuscenes.utils.splits import create_splits_scenes
from packaging.requirements import Requirement

from flashbev_det.data.tables.labels import DETECTION_CLASSES, SPLITS


def test_the_splits_are_the_devkits():
    assert {name: list(scenes) for name, scenes in SPLITS.items()} == create_splits_scenes()


def test_the_detection_classes_are_the_devkits():
    categories = {*get_colormap(), *DETECTION_CLASSES}  # It has a colour for every category of nuScenes.
    official = {name: category_to_detection_name(name) for name in categories}
    assert {name: label for name, label in official.items() if label} == DETECTION_CLASSES


def test_every_module_imports_without_the_devkit_and_what_only_it_brings():
    script = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["nuscenes", "cachetools", "pyquaternion", "sklearn"]))
import flashbev_det
for module in pkgutil.walk_packages(flashbev_det.__path__, "flashbev_det."):
    print(importlib.import_module(module.name).__name__)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert {"flashbev_det.cli.score", "flashbev_det.data.synthetic.scale"} <= set(result.stdout.split())


def test_the_devkit_is_required_only_where_it_can_be_installed():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    [devkit] = [Requirement(line.partition("#")[0]) for line in lines if line.startswith("nuscenes-devkit")]
    wanted = [devkit.marker.evaluate({"python_version": f"3.{minor}"}) for minor in range(10, 15)]
    assert wanted == [True, True, True, False, False]
