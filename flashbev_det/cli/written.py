"""Each verb lists the files that it writes into `output_dir`, and tells its earlier ones from a user's."""

import re
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from flashbev_det.core.files import Outputs
from flashbev_det.evaluation.detection.report import SCORES, scored_task
from flashbev_det.evaluation.server import is_our_zip
from flashbev_det.settings.scoring import Scoring
from flashbev_det.viz.marks import has_our_mark


def score_files(scoring: Scoring) -> list[str]:
    """Name the files that a scoring run is sure to write. The devkit's follows once ours are in place."""
    return ["metrics.json", *(["metrics_official.json"] if scoring.official else [])]


def _is_of_frames(file: Path) -> bool:
    """Pictures, videos and Rerun files carry our mark, and arrays lie beside their `detections.json`."""
    if file.suffix in (".json", ".npz"):
        return file.with_name("detections.json").exists()
    is_named = file.stem == "scene" or re.fullmatch(r"\d{3,}(_.+)?", file.stem)
    return bool(is_named) and has_our_mark(file)


def _is_of_show(file: Path) -> bool:
    """The pictures beside `detections.json` are those of `predict`."""
    return _is_of_frames(file) and not file.with_name("detections.json").exists()


def _is_of_detection(file: Path) -> bool:
    if file.suffix == ".zip":
        return is_our_zip(file)
    return file.name == "results_nusc.json" or SCORES.is_ours(file)


def _is_of_training(file: Path) -> bool:
    """A run's `config.yaml` is told by a key that it always has, and its `recipe.yaml` by its header."""
    config = (
        file.parents[1] if file.name.startswith(("events.", "hparams.")) else file.parent
    ) / "config.yaml"
    is_run = config.is_file() and b"\ncheckpoint_every: " in config.read_bytes()
    if is_run and file.name == "recipe.yaml":
        return b"# Planned by experiment=auto." in file.read_bytes()
    return is_run and (file.suffix == ".yaml" or SCORES.is_ours(file))


def _is_of_export(file: Path) -> bool:
    """An export's `model.json` names its file. Release 0.1's does not, and stands for either format."""
    description = file.with_name("model.json")
    text = description.read_bytes() if description.is_file() else b""
    if b'\n  "preprocessing": ' not in text:
        return False
    if file.suffix in (".py", ".npz"):  # Its digest is listed, so a script that a user has edited is spared.
        return sha256(file.read_bytes()).hexdigest().encode() in text
    return file == description or b'\n  "file": ' not in text or f'"{file.name}"'.encode() in text


def _is_of_analysis(file: Path) -> bool:
    """Other tools write a `report.html` or an `analysis.json` too."""
    with file.open("rb") as stream:
        start = stream.read(512)
    return b"<title>Detection report: " in start or start.startswith(b'{\n "findings": [')


HPARAMS = "tensorboard/hparams.yaml"  # Lightning writes it only if there is none.
_PICTURES = ("[0-9]*.png", "scene.gif", "scene.mp4", "scene.rrd")

PREDICT = Outputs((*_PICTURES, "[0-9]*_outputs.npz", "detections.json"), _is_of_frames)
SHOW = Outputs(_PICTURES, _is_of_show)
SCORE = replace(SCORES, subfolders=["results_kitti"])
SCORE_TRACKING = Outputs(SCORES.patterns, lambda file: scored_task(file.parent) == "tracking")
EVAL = Outputs(
    (*SCORES.patterns, "results_nusc.json", "results_nusc.zip"), _is_of_detection, ["plain", "results_kitti"]
)
TRAIN = Outputs(
    ("config.yaml", "recipe.yaml", *SCORES.patterns, "tensorboard/events.out.*", HPARAMS), _is_of_training
)
EXPORT = Outputs(("model.pt2", "model.onnx", "model.json", "run_model.py", "example.npz"), _is_of_export)
ANALYZE = Outputs(("analysis.json", "report.html"), _is_of_analysis)
ABLATE = Outputs(("ablation.md", "ablation.csv", "ablation.png"))
PROFILE = Outputs(
    ("profile.json",), lambda file: file.read_bytes().startswith(b'{\n  "total": {\n    "parameters"')
)
BENCH = Outputs(("bench.json", "bench.md", "bench.png"))
TRACK = Outputs(("results_tracking.json", "results_refined.json"))
CHECK = Outputs(("check.json",))
