import json
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from helpers import edit_table, read_json, writable_copy
from nuscenes import NuScenes
from PIL import Image
from torch._inductor import config as inductor

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.cli.bench.cases import rig
from flashbev_det.core.batch import Cameras, Detections, Frame, Prediction
from flashbev_det.inference import Camera, Predictor
from flashbev_det.inference.comparison import compare
from flashbev_det.inference.export import exporter as export
from flashbev_det.inference.export.tensorrt import beyond_limits
from flashbev_det.inference.frame_file import read_frame
from flashbev_det.settings.ops import Ops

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

# For one small package, probing the CPU's vector units and optimising the C++ take longer than all the rest.
QUICK_BUILD = {
    "cpp.vec_isa_ok": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.precompile_headers": False,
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
@inductor.patch(QUICK_BUILD)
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
        assert beyond_limits(onnx_ir.from_proto(model)) == []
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


@pytest.fixture
def rig_file(tmp_path):
    """One camera that looks ahead and one that looks back."""
    lens = {"intrinsic": [[90, 0, 80], [0, 90, 45], [0, 0, 1]], "translation": [1, 0, 1.5]}
    turns = {"front": [0.5, -0.5, 0.5, -0.5], "back": [0.5, -0.5, -0.5, 0.5]}
    for name in turns:
        Image.fromarray(torch.randint(256, (90, 160, 3)).byte().numpy()).save(tmp_path / f"{name}.png")
    cameras = [
        {"name": name, "image": f"{name}.png", "rotation": turn, **lens} for name, turn in turns.items()
    ]
    (tmp_path / "rig.json").write_text(json.dumps({"cameras": cameras}))
    return tmp_path / "rig.json"


@pytest.fixture
def uncompiled(monkeypatch):
    """Makes format=aoti run its module as it is, which spares the compiler."""
    monkeypatch.setattr(export, "package", lambda module, _, path: path.touch() or module)


def test_a_file_for_a_fixed_rig_takes_only_images_and_predicts_the_same(cli, checkpoints, rig_file, tmp_path):
    stored = checkpoints["simplebev"]
    cli(
        "export", f"checkpoint={stored}", "format=onnx", f"frame={rig_file}", "batch_size=2", "output_dir=out"
    )
    description, graph = read_json(tmp_path / "out/model.json"), onnx_ir.load("out/model.onnx")
    assert list(description["inputs"]) == ["images"] and description["rig"]["cameras"] == ["front", "back"]
    assert beyond_limits(graph) == [] and "GridSample" not in {node.op_type for node in graph.graph}

    predictor, (cameras, _) = Predictor(stored, device="cpu"), read_frame(rig_file)
    frames, want = [], []
    for _ in range(2):  # Neither frame is the one that the export saw.
        for camera in cameras:
            camera.image = camera.image.transpose(Image.Transpose.ROTATE_180).point(lambda value: value // 2)
        frames.append(predictor.prepare(cameras, None)[0].cameras.images.numpy())
        want.append(predictor(cameras).vehicle)
    [logits] = onnxruntime.InferenceSession("out/model.onnx").run(None, {"images": np.stack(frames)})
    assert np.abs(want[0] - want[1]).max() > 0.01
    np.testing.assert_allclose(torch.tensor(logits).sigmoid(), want, atol=1e-4)


def test_a_rig_from_a_dataset_is_its_static_calibration(cli, checkpoint, world, uncompiled, tmp_path):
    """The vehicle moves between a sample's exposures, but that is no part of the rig."""
    dataset, names = NuScenes("v1.0-trainval", str(world), verbose=False), ["CAM_BACK", "CAM_FRONT"]
    sample, cameras = dataset.sample[4], []
    for name in names:
        record = dataset.get("sample_data", sample["data"][name])
        mount = dataset.get("calibrated_sensor", record["calibrated_sensor_token"])
        calibration = [mount[key] for key in ("camera_intrinsic", "translation", "rotation")]
        cameras.append(Camera(name, Image.open(world / record["filename"]), *calibration))
    choice = [f"data.sample='{sample['token']}'", f"data.cameras=[{','.join(names)}]"]
    cli("export", f"checkpoint={checkpoint}", "format=aoti", "device=cpu", *choice, "output_dir=out")
    description = read_json(tmp_path / "out/model.json")
    want = Predictor(checkpoint).prepare(cameras, None)[0].cameras.image_from_grid
    assert description["rig"]["cameras"] == names and description["check"]["boxes"] > 100
    np.testing.assert_allclose(description["rig"]["image_from_ego"], want, atol=1e-4)


def test_a_sample_that_lacks_a_camera_is_no_rig(cli, checkpoint, world, tmp_path):
    root = writable_copy(world, tmp_path / "world")
    records = read_json(root / "v1.0-trainval/sample_data.json")
    dropped = next(record for record in records if "CAM_BACK/" in record["filename"])
    edit_table(root / "v1.0-trainval", "sample_data", lambda records: records.remove(dropped))
    with pytest.raises(SystemExit, match="has no image of CAM_BACK: name another"):
        cli("export", f"checkpoint={checkpoint}", "format=onnx", f"data.root={root}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("frame=rig.json cameras=4", "cameras is 4, but rig.json has 2"),
        ("frame=rig.json data.scene=a", r"give frame= or data.\*, not both"),
        ("frame=missing.yaml", "missing.yaml is not a file"),
        ("data.sample=a data.scene=a", "not both"),
        ("data.scene=a", "has no scene a"),
    ],
)
def test_a_rig_that_cannot_be_fixed_is_refused(cli, checkpoint, rig_file, overrides, message):
    with pytest.raises(SystemExit, match=message):
        cli("export", f"checkpoint={checkpoint}", "format=onnx", *overrides.split())
