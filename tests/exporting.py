"""What the tests of exported models share."""

import getpass
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import give_every_branch_a_say, model_and_batch, train_settings

from flashbev_det.checkpoints.files import write_weights
from flashbev_det.core.batch import Detections, Memory, Prediction
from flashbev_det.inference.comparison import compare
from flashbev_det.inference.export.capacities import padded
from flashbev_det.inference.export.exporter import named_inputs


def run_script(folder, *arguments):
    """Runs an export's script in a process that cannot import this project, nor torch for an ONNX file."""
    absent = ["flashbev_det", "flashbev_ops", *["torch"] * Path(folder, "model.onnx").exists()]
    start = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({absent}))
runpy.run_path({f"{folder}/run_model.py"!r}, run_name="__main__")
"""
    return subprocess.run([sys.executable, "-c", start, *arguments], capture_output=True, text=True)


def tensorrt_builds(onnx_file):
    """Whether TensorRT for RTX parses a file's bytes and builds an engine for SM89, which needs no GPU."""
    trt = pytest.importorskip("tensorrt_rtx")
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    parser = trt.OnnxParser(network, logger)
    return parser.parse(onnx_file) and builder.build_serialized_network(network, config) is not None


def untrained(world, path, *overrides):
    """Writes a checkpoint in which every part has a say. Returns its model, and a batch of two frames."""
    model, batch = model_and_batch(world, *overrides, samples=(1, 5))
    frame = batch.frame._replace(past=())
    give_every_branch_a_say(model, frame)
    write_weights(path, model, train_settings(*overrides, f"data.root={world}").stored())
    return model.eval(), frame


def inputs_for(description, frame):
    """The tensors of `frame` as `model.json` asks for them."""
    given = named_inputs(frame, fixed_rig=description["rig"] is not None)
    for sensor, rows in description["room"]["points"].items():
        given[sensor] = padded(list(given[sensor]), rows)
    assert {name: list(each.shape) for name, each in given.items()} == {
        name: entry["shape"] for name, entry in description["inputs"].items()
    }
    return [given[name].contiguous() for name in description["inputs"]]


def scattered(lidar):
    """As many points as `lidar` (B, P, 5), but all over the grid, so that they open far more voxels."""
    reach = torch.tensor([47, 31, 2.9, 1, 0])
    return (2 * torch.rand(lidar.shape) - 1) * reach + torch.tensor([0, 0, 0, 1, 0])


def assert_as_eager(outputs, want):
    """`outputs` are a package's, by name. The bounds are those of the camera models' test."""
    got = Prediction(
        Detections(*[outputs[name] for name in Detections._fields]) if want.detections else None,
        {name: outputs[f"{name}_logits"] for name in want.masks},
        outputs={name: outputs[name] for name in want.outputs},
        memory=Memory(*[outputs[f"next_memory_{name}"] for name in Memory._fields]) if want.memory else None,
    )
    difference = compare(got, want)
    assert difference.largest < 5e-3 and difference.unmatched <= 0.02 * difference.boxes, difference
    return difference.boxes


def local_folders_in(package):
    """The folders of this computer that any file in a package names."""
    with zipfile.ZipFile(package) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    folders = [Path.home(), Path.cwd(), Path(torch.__file__).parent, Path(sys.prefix, "lib")]
    local = [*(f"{folder}/" for folder in folders), f"torchinductor_{getpass.getuser()}"]
    return [text for text in local if text.encode() in content]
