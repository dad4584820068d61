import json

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from exporting import assert_as_eager, run_script, tensorrt_builds
from helpers import edit_table, read_json, writable_copy
from nuscenes import NuScenes
from PIL import Image
from torch._inductor import config as inductor

from flashbev_det.core.batch import Cameras, Frame
from flashbev_det.inference import Camera, Predictor
from flashbev_det.inference.export import exporter as export
from flashbev_det.inference.export.examples import generated_cameras
from flashbev_det.inference.export.run_model import Model
from flashbev_det.inference.export.tensorrt import beyond_limits
from flashbev_det.inference.frame_file import read_frame
from flashbev_det.settings.ops import Ops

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
    stored = checkpoints[pipeline]
    cli("export", f"checkpoint={stored}", f"format={kind}", f"device={device}", "cameras=3", "output_dir=out")
    alone = run_script("out")
    assert alone.returncode == 0 and "All outputs are as expected" in alone.stdout, alone.stderr

    # The script prepares another rig's images of another size as a predictor does.
    cameras = generated_cameras(3, np.random.default_rng(5))
    for camera, size in zip(cameras, [(640, 360), (301, 360), (640, 111)], strict=True):
        camera.image = camera.image.crop((0, 0, *size))
    model, predictor = Model("out"), Predictor(stored, device="cpu")
    inputs = model.cameras(
        *zip(*[(np.asarray(c.image), c.intrinsic, c.ego_from_camera) for c in cameras], strict=True)
    )
    images, projections, *_ = predictor.prepare(cameras, None)[0].cameras
    np.testing.assert_allclose(inputs["images"], images.numpy().astype(int), atol=1)
    np.testing.assert_allclose(inputs["image_from_ego"], projections, atol=1e-4)

    outputs = model(images=images, image_from_ego=projections)
    want = predictor.model(Frame(Cameras(images[None], projections[None])), Ops())
    boxes = assert_as_eager(map_arrays(outputs), want)
    assert (boxes > 100) == (pipeline == "camera") and abs(2 * len(model.boxes(outputs)) - boxes) <= 2
    if kind == "onnx":
        graph = onnx.load("out/model.onnx")
        assert {node.domain for node in graph.graph.node} == {""} and not graph.functions
        assert beyond_limits(onnx_ir.from_proto(graph)) == []
        assert not any(b"flashbev_det" in file.read_bytes() for file in tmp_path.glob("out/*"))
        assert tensorrt_builds(graph.SerializeToString())


def map_arrays(outputs):
    return {name: torch.from_numpy(values) for name, values in outputs.items()}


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
    """One camera that looks ahead, and one of another size and with a lens that looks back."""
    rng = np.random.default_rng(0)
    front = {
        "name": "front",
        "rotation": [0.5, -0.5, 0.5, -0.5],
        "intrinsic": [[90, 0, 80], [0, 90, 45], [0, 0, 1]],
    }
    back = {
        "name": "back",
        "rotation": [0.5, -0.5, -0.5, 0.5],
        "intrinsic": [[70, 0, 50], [0, 70, 60], [0, 0, 1]],
    }
    cameras = [front, back | {"distortion": [-0.2, 0.03, 0, 0]}]
    for camera, size in zip(cameras, [(160, 90), (100, 120)], strict=True):
        camera |= {"image": f"{camera['name']}.png", "translation": [1, 0, 1.5]}
        blotches = Image.fromarray(rng.integers(256, size=(9, 12, 3), dtype=np.uint8))
        blotches.resize(size, Image.Resampling.BICUBIC).save(tmp_path / camera["image"])
    (tmp_path / "rig.json").write_text(json.dumps({"cameras": cameras}))
    return tmp_path / "rig.json"


@pytest.fixture
def uncompiled(monkeypatch):
    """Makes format=aoti run its module as it is, which spares the compiler."""
    monkeypatch.setattr(export, "package", lambda module, _, path: path.touch() or module)


def test_a_file_for_a_fixed_rig_takes_raw_images_and_finds_the_predictors_boxes(
    cli, checkpoint, rig_file, tmp_path, monkeypatch
):
    monkeypatch.setattr("flashbev_det.models.heads.center.MAX_BOXES", 24)  # The exporter is then quicker.
    cli("export", f"checkpoint={checkpoint}", "format=onnx", f"frame={rig_file}", "output_dir=out")
    model = Model("out")
    shapes = {name: entry["shape"] for name, entry in model.description["inputs"].items()}
    assert shapes == {"image_front": [1, 90, 160, 3], "image_back": [1, 120, 100, 3]}
    assert beyond_limits(onnx_ir.load("out/model.onnx")) == []

    for name in ("front.png", "back.png"):  # The export has not seen these.
        Image.open(name).transpose(Image.Transpose.ROTATE_180).save(name)
    found = json.loads(run_script("out", "image_back=back.png", "image_front=front.png").stdout)
    want = Predictor(checkpoint, device="cpu")(read_frame(rig_file)[0]).boxes
    assert len(found) == len(want) > 20 and found == sorted(found, key=lambda box: -box["score"])
    columns = "score", "x", "y", "z", "length", "width", "height", "yaw", "vx", "vy"
    rows = np.array([[box[column] for column in columns] for box in found])
    gaps = [np.abs(rows - [box.score, *box.centre, *box.size, box.yaw, *box.velocity]).max(1) for box in want]
    assert sum(
        gap.min() < 0.05 and found[gap.argmin()]["class"] == box.name
        for gap, box in zip(gaps, want, strict=True)
    ) >= 0.8 * len(want)

    example = dict(np.load("out/example.npz"))
    with pytest.raises(ValueError, match=r"image_front must be uint8 \(1, 90, 160, 3\), not float64"):
        model(image_front=example["image_front"] / 255, image_back=example["image_back"])
    with pytest.raises(ValueError, match=r"the inputs are \['image_front', 'image_back'\]"):
        model(images=example["image_front"])
    np.savez("out/example.npz", **example | {"image_front": example["image_front"][..., ::-1]})
    assert "not as expected: boxes, vehicle_logits" in run_script("out").stderr
    assert tensorrt_builds((tmp_path / "out/model.onnx").read_bytes())


def test_a_file_for_a_fixed_rig_may_take_prepared_images(cli, checkpoints, rig_file, tmp_path):
    stored = checkpoints["simplebev"]
    keys = f"frame={rig_file}", "raw_images=false", "batch_size=2"
    cli("export", f"checkpoint={stored}", "format=onnx", *keys, "output_dir=out")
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
        ("frame=twins.json", "twins.json must give each camera a name of its own"),
        ("frame=missing.yaml", "missing.yaml is not a file"),
        ("data.sample=a data.scene=a", "not both"),
        ("data.scene=a", "has no scene a"),
    ],
)
def test_a_rig_that_cannot_be_fixed_is_refused(cli, checkpoint, rig_file, overrides, message):
    rig_file.with_name("twins.json").write_text(rig_file.read_text().replace('"back"', '"front"'))
    with pytest.raises(SystemExit, match=message):
        cli("export", f"checkpoint={checkpoint}", "format=onnx", *overrides.split())
