"""A `key=value` that a message recommends must work in every verb that can print that message."""

import ast
import re
import shutil
from collections import defaultdict

import numpy as np
import pytest
from helpers import ROOT, edit_table, read_json, writable_copy

from flashbev_det.inference import Predictor
from flashbev_det.settings.verbs import VERBS

STORED = "eval predict ablate export profile"
MODELS = "train eval predict ablate"  # These run a model on a dataset.
SENSORS = f"{MODELS} check show"

# The verbs that can print a module's advice, or its advice on one key. A verb's module needs no entry.
PRINTED_BY = {
    "checkpoints/files": f"train {STORED}",
    "cli/convert checkpoint": "eval",  # It prints whole commands of other verbs.
    "cli/convert": "train",
    "cli/generate": f"{SENSORS} score",
    "core/device trainer.accelerator": "train eval",
    "core/device": "predict ablate export profile bench",
    "data/building": "train",  # Its remedies are those of a new run.
    "data/dataset": "train",
    "data/epochs": "train",
    "data/importers/folder": "import",
    "data/importers/labelling": "import",
    "data/importers/rosbag/__init__": "train",
    "data/importers/rosbag/rig": "import",
    "data/importers/rosbag/scene": "import",
    "data/importers/splits": "import",
    "data/importers/summary data.scene": "show",
    "data/importers/summary labels": "import",
    "data/importers/summary source": "import",
    "data/importers/summary": "train",
    "data/importers/sustechpoints": "import",
    "data/loader": "train",
    "data/occupancy occupancy": "generate",
    "data/occupancy": "train eval ablate",
    "data/sensors/jpegs": "train",
    "data/sensors/lidar": f"{SENSORS} import",
    "data/tables/origin": "import",
    "data/tables/root": f"{SENSORS} score track",
    "data/tables/splits": f"{SENSORS} score track",
    "data/tables/usable data.cameras": SENSORS,
    "data/tables/usable": MODELS,
    "evaluation/detection/kitti_report": "score",
    "evaluation/detection/range_notes": "train eval ablate",
    "evaluation/submission": "score",  # It prints whole commands.
    "inference/export/aoti": "export",
    "inference/export/capacities": "export",
    "inference/export/examples": "export",
    "inference/prelabels": "predict",
    "inference/tuned/graphs": "eval predict profile",
    "models/camera/encoder": "train",
    "models/sparse/spconv": "train eval predict",
    "parts/branches/camera": "train",
    "parts/mirroring": "eval predict",
    "parts/tasks/occupancy": "train",
    "planning/rules": "train",
    "settings/data data.sample": "predict show",
    "settings/data data.scene": "predict show",
    "settings/data": "train",
    "settings/omissions": "train",
    "settings/verbs frame": "predict export",
    "settings/verbs frames": "score",
    "settings/verbs labels": "score",
    "settings/verbs task": "score",
    "settings/verbs source": "predict",
    "settings/verbs": "train",
    "training/build": "train",
    "training/callbacks": "train",
    "training/cluster": "train eval",
    "training/module": "train",
    "training/saving": "train",
    "viz/frame_writer": "predict show",
    "viz/video": "predict show",
    "viz/viewer": "predict show",
}
# These hold Hydra's overrides, tables' labels, descriptions, arguments in Python, or a file's header.
NO_MESSAGES = ["cli/bench", "cli/composing", "cli/experiment", "cli/help", "cli/main", "cli/program"]
NO_MESSAGES += ["cli/quoting", "cli/recipes", "settings/ops", "inference/predictor", "planning/recipe"]
NO_MESSAGES += ["core/errors"]  # test_memory.py tries its advice.

# These rule out other keys, so each is tried by itself.
EXCLUSIVE = ("data.sample=", "experiment=auto", "frame=", "resume=", "source=")
NEEDED = {
    "import": ["source=a"],
    "score": ["results=a"],
    "track": ["results=a"],
    "export": ["format=onnx"],
    "convert": ["source=a", "model=simplebev"],
}
EXAMPLES = {  # For advice that leaves the value to the user, or computes it. Any other is a path or a name.
    "data.cameras": "[CAM_BACK]",
    "data.classes": "[car]",
    "data.radar_span": "10",
    "data.scan_columns": "[x,y,z,intensity]",
    "data.scan_dtype": "float64",
    "device": "cpu",
    "experiment": "demo",
    "lidar_height": "1.8",
    "model.frame": "camera",
    "scoring.max_distance": "30",
    "tolerance": "0.1",
    "trainer.strategy": "auto",
    "trusted_targets": "[my.Head]",
}


def messages(source):
    """Every string of a module but its docstrings and its keys' descriptions."""
    nodes = list(ast.walk(ast.parse(source)))
    skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
    skipped |= {n.args[0] for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "key"}
    return [
        n.value
        for n in nodes
        if isinstance(n, ast.Constant) and isinstance(n.value, str) and n not in skipped
    ]


def collect_advice():
    """For each verb, the overrides that its messages recommend."""
    package, advice = ROOT / "flashbev_det", defaultdict(set)
    for file in package.rglob("*.py"):
        module = file.relative_to(package).with_suffix("").as_posix()
        texts = [] if module.startswith(tuple(NO_MESSAGES)) else messages(file.read_text("utf-8"))
        for key, value in re.findall(r"(?<![\w./-])([a-z][\w./]*)=((?:\d\.\d|[\w-])*)", " ".join(texts)):
            own = module.removeprefix("cli/")
            verbs = PRINTED_BY.get(f"{module} {key}") or PRINTED_BY.get(module, own)
            assert set(verbs.split()) <= set(VERBS), f"list the verbs that print {key}= of {module}"
            for verb in verbs.split():
                advice[verb].add(f"{key}={value or EXAMPLES.get(key, 'a')}")
    return advice


def test_each_verb_takes_the_keys_that_its_messages_recommend(cli, monkeypatch, world):
    advice, reached = collect_advice(), []
    assert {"data.sweeps=1", "ops.sparse_conv=fused"} <= advice["eval"] and "video=gif" in advice["show"]
    for verb, overrides in advice.items():
        monkeypatch.setattr(f"flashbev_det.cli.{verb}.main", lambda *given, **_: reached.append(given))
        needed = [*NEEDED.get(verb, []), *["checkpoint=a"] * (verb in STORED.split())]
        alone = {override for override in overrides if override.startswith(EXCLUSIVE)}
        kitti = {
            override
            for override in overrides
            if override.startswith(("labels=", "frames=", "task=kitti", "format=kitti"))
        }
        for group in (overrides - alone - kitti, kitti, *zip(alone)):
            reached.clear()
            cli(verb, *needed, *sorted(group), *[f"data.root={world}"] * ("experiment=auto" in group))
            assert reached


def follow_advice(cli, *arguments):
    """Runs a command that fails, and then the same with the override that its message recommends."""
    with pytest.raises(SystemExit) as stop:
        cli(*arguments)
    [advice] = re.findall(r"data\.\w+=(?:\[.*?\]|\w+)", str(stop.value))
    cli(*arguments, advice, "output_dir=out")
    return advice


@pytest.fixture
def root(world, tmp_path):
    return writable_copy(world, tmp_path / "root")


@pytest.mark.parametrize("verb", ["eval", "predict"])
def test_a_lidar_model_does_without_sweeps_as_advised(cli, checkpoints, root, verb):
    shutil.rmtree(root / "sweeps")
    own = {
        "eval": [f"checkpoint={checkpoints['lidar']}", "trainer.accelerator=cpu"],
        "predict": [f"checkpoint={checkpoints['lidar']}", "pictures=false"],
    }
    assert (
        follow_advice(cli, verb, *own[verb], f"data.root={root}", "data.split=[scene-0003]")
        == "data.sweeps=1"
    )


def test_cameras_are_left_out_as_advised(cli, checkpoint, root):
    tables = root / "v1.0-trainval"
    back = next(row["token"] for row in read_json(tables / "sensor.json") if row["channel"] == "CAM_BACK")
    edit_table(
        tables,
        "calibrated_sensor",
        lambda rows: [r.update(camera_distortion=[0.1]) for r in rows if r["sensor_token"] == back],
    )
    predict = ["predict", f"checkpoint={checkpoint}", "pictures=false"]
    for command in (predict, ["check"]):
        assert follow_advice(cli, *command, f"data.root={root}").count("CAM_") == 5
    for camera in ("CAM_BACK", "CAM_FRONT"):
        shutil.rmtree(root / "samples" / camera)
    assert follow_advice(cli, *predict, f"data.root={root}").count("CAM_") == 4


def test_scenes_are_listed_as_advised(cli, checkpoint, root):
    edit_table(root / "v1.0-trainval", "scene", lambda rows: [r.update(name=r["name"][1:]) for r in rows])
    for command in (["predict", f"checkpoint={checkpoint}", "pictures=false"], ["show", "data.cameras=[]"]):
        assert follow_advice(cli, *command, f"data.root={root}") == "data.split=[cene-0001]"


def test_a_missing_training_split_names_its_own_key(cli, tiny_run):
    train = [
        "train",
        *tiny_run,
        "trainer.max_steps=0",
        "trainer.limit_val_batches=0",
        "data.train_split=test",
    ]
    assert follow_advice(cli, *train) == "data.train_split=[scene-0001]"


def test_a_frame_files_scan_is_read_in_the_advised_layout(cli, checkpoints, world, tmp_path):
    points = np.fromfile(min(world.glob("samples/LIDAR_TOP/*")), np.float32).reshape(-1, 5)[:24_000, :4]
    points.astype(np.float64).tofile(tmp_path / "scan.bin")
    (tmp_path / "scan.yaml").write_text("points: scan.bin")
    predict = [
        "predict",
        f"checkpoint={checkpoints['lidar']}",
        "frame=scan.yaml",
        "pictures=false",
        "device=cpu",
    ]
    with pytest.raises(
        SystemExit, match=r"scan\.bin cannot hold .* data\.scan_columns= and data\.scan_dtype="
    ):
        cli(*predict)
    cli(*predict, "data.scan_columns=[x,y,z,intensity]", "data.scan_dtype=float64", "output_dir=out")
    got = read_json(tmp_path / "out/detections.json")["frames"][0]["boxes"]
    want = Predictor(checkpoints["lidar"], device="cpu")(points=points).boxes
    assert [box["score"] for box in got] == [box.score for box in want] != []
