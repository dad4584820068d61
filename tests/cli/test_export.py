import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from helpers import read_json

from flashbev_det.bench.cases import rig
from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.deploy import export
from flashbev_det.deploy.compare import compare
from flashbev_det.geometry.batch import Cameras, Detections, Frame, Prediction
from flashbev_det.models.ops import Ops

RUNTIMES = {
    "aoti": """
import torch
torch.backends.cudnn.allow_tf32 = False
run = torch._inductor.aoti_load_package("out/model.pt2")
outputs = [each.cpu() for each in run(*[torch.tensor(each, device=sys.argv[1]) for each in inputs.values()])]
""",
    "onnx": """
import onnxruntime
outputs = onnxruntime.InferenceSession("out/model.onnx").run(None, inputs)
""",
}


@pytest.mark.parametrize(
    ("kind", "pipeline", "device"),
    [
        ("onnx", "camera", "cpu"),
        ("aoti", "simplebev", "cpu"),
        pytest.param("aoti", "camera", "cuda", marks=pytest.mark.gpu),
    ],
)
@torch.no_grad()
def test_it_runs_without_this_project_on_another_calibration(
    cli, checkpoints, tmp_path, kind, pipeline, device
):
    cli(
        "export",
        f"checkpoint={checkpoints[pipeline]}",
        f"format={kind}",
        f"device={device}",
        "cameras=3",
        "output_dir=out",
    )
    inputs = {
        "images": torch.randint(256, (1, 3, 3, 32, 64)).byte(),
        "image_from_ego": torch.tensor(rig(6, 32, 64)[None, 3:]).float(),
    }
    np.savez("inputs.npz", **inputs)
    script = f"""
import sys, numpy
sys.modules["flashbev_det"] = sys.modules["flashbev_ops"] = None
inputs = dict(numpy.load("inputs.npz"))
{RUNTIMES[kind]}
numpy.savez("outputs.npz", *outputs)
"""
    subprocess.run([sys.executable, "-c", script, device], check=True)
    names = read_json(tmp_path / "out/model.json")["outputs"]
    got = dict(zip(names, map(torch.from_numpy, np.load("outputs.npz").values()), strict=True))
    logits = got.pop("vehicle_logits")
    want = read_checkpoint(checkpoints[pipeline]).model().eval()(Frame(Cameras(*inputs.values())), Ops())
    difference = compare(Prediction(Detections(**got) if got else None, {"vehicle": logits}), want)
    assert difference.largest < 5e-3 and difference.unmatched <= 0.02 * difference.boxes
    assert (difference.boxes > 100) == (pipeline == "camera")
    if kind == "onnx":
        model = onnx.load("out/model.onnx")
        assert {node.domain for node in model.graph.node} == {""} and not model.functions
        assert b"flashbev_det" not in (tmp_path / "out/model.onnx").read_bytes()


@pytest.mark.parametrize("output", [0, 3], ids=["boxes", "logits"])
def test_an_export_that_differs_fails_and_is_not_kept(cli, checkpoint, tmp_path, monkeypatch, output):
    def package(module, example, path):
        path.touch()
        return lambda *inputs: [each + 0.1 * (place == output) for place, each in enumerate(module(*inputs))]

    monkeypatch.setattr(export, "package", package)
    with pytest.raises(SystemExit, match=r"differs from the eager one .* so it is not written"):
        cli("export", f"checkpoint={checkpoint}", "format=aoti", "cameras=1", "output_dir=out")
    assert not list(tmp_path.glob("out/*"))


def test_a_lidar_model_is_refused(cli, checkpoints):
    with pytest.raises(SystemExit, match="only a camera model can be exported"):
        cli("export", f"checkpoint={checkpoints['lidar']}", "format=onnx")
