"""One model learns boxes, a map and occupancy, and goes through the verbs."""

import shutil

import numpy as np
import onnxruntime
import pytest
from exporting import tensorrt_builds
from helpers import TINY, read_json, run_cli
from PIL import Image
from rerun.chunk import RrdReader

from flashbev_det.inference import Camera, Predictor

MASKS = ["drivable_area", "ped_crossing", "walkway", "stop_line", "carpark_area", "divider"]
BOTH = [*TINY, "model/map=layers", "model/occupancy=heights", "model.tasks.occupancy.hidden=8"]
BOTH += [
    "model.grid.x=[-40,40,40]",
    "model.grid.y=[-32,32,32]",
    "trainer.accelerator=cpu",
    "trainer.max_steps=2",
]


@pytest.fixture(scope="module")
def run(town, tmp_path_factory):
    folder = tmp_path_factory.mktemp("both")
    shutil.copytree(town / "gts", folder / "private")
    run_cli("train", *BOTH, f"data.root={town}", f"data.occupancy={folder}/private", f"output_dir={folder}")
    return folder


@pytest.fixture
def unlabelled(town, tmp_path):
    """The town without its maps and its occupancy."""
    (tmp_path / "bare").mkdir()
    for name in ("samples", "v1.0-trainval"):
        (tmp_path / "bare" / name).symlink_to(town / name)
    return tmp_path / "bare"


def entities(path):
    return {chunk.entity_path for chunk in RrdReader(path).stream()}


def test_eval_repeats_trainings_scores_and_the_checkpoint_has_no_path(cli, run, tmp_path, capsys):
    cli("eval", f"checkpoint={run}/checkpoints/last.ckpt", "trainer.accelerator=cpu", "output_dir=out")
    trained, scores = read_json(run / "metrics.json"), read_json(tmp_path / "out/metrics.json")
    for key in ("map_miou", "map_miou_50", "occupancy_miou", "nd_score"):
        assert scores[key] == pytest.approx(trained[key], abs=1e-3)
    assert list(scores["map_iou"]) == MASKS and len(scores["occupancy_iou"]) == 17
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("map mIoU", "occupancy mIoU", "stop_line", "vegetation"))
    assert b"/private" not in (run / "checkpoints/last.ckpt").read_bytes()


def test_predict_draws_both_with_labels_and_does_without(cli, run, unlabelled, tmp_path):
    kinds = {
        f"/world/ego/{name}/{kind}" for name in ("map", "occupancy") for kind in ("predicted", "labelled")
    }
    given = f"checkpoint={run}/checkpoints/last.ckpt", "rerun=true", "tta=true"
    cli("predict", *given, "output_dir=with")
    cli("predict", *given, f"data.root={unlabelled}", "data.occupancy=nowhere", "output_dir=without")
    assert kinds | {"/world/ego/masks/labelled/vehicle"} <= entities(tmp_path / "with/scene.rrd")
    assert kinds & entities(tmp_path / "without/scene.rrd") == {each for each in kinds if "predicted" in each}
    assert list(read_json(tmp_path / "with/detections.json")["frames"][0]["masks"]) == ["vehicle", *MASKS]
    picture = np.asarray(Image.open(tmp_path / "with/000.png"))
    assert (picture == (70, 170, 120)).all(-1).sum() > 1000  # The walkways.


def test_the_predictor_and_an_export_agree(cli, run, tmp_path, monkeypatch):
    monkeypatch.setattr("flashbev_det.models.heads.center.MAX_BOXES", 24)  # The exporter is then quicker.
    predictor = Predictor(run / "checkpoints/last.ckpt", device="cpu")
    image = np.random.default_rng(0).integers(256, size=(90, 160, 3), dtype=np.uint8)
    intrinsic = [[120, 0, 80], [0, 120, 45], [0, 0, 1]]
    cameras = [Camera("front", Image.fromarray(image), intrinsic, [1.7, 0, 1.5], [0.5, -0.5, 0.5, -0.5])]
    result = predictor(cameras)
    assert list(result.outputs) == ["occupancy"]
    assert (result.outputs["occupancy"].shape, result.outputs["occupancy"].dtype) == ((40, 32, 16), np.uint8)

    cli("export", f"checkpoint={run}/checkpoints/last.ckpt", "format=onnx", "cameras=1", "output_dir=out")
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    seen = predictor.batched(predictor.prepare(cameras, None)[0]).cameras
    inputs = {"images": seen.images.numpy(), "image_from_ego": seen.image_from_grid.numpy()}
    walkway, voxels = session.run(["walkway_logits", "occupancy_logits"], inputs)
    np.testing.assert_allclose(1 / (1 + np.exp(-walkway[0])), result.masks["walkway"], atol=1e-4)
    np.testing.assert_array_equal(voxels[0].argmax(1).transpose(1, 2, 0), result.outputs["occupancy"])
    described = read_json(tmp_path / "out/model.json")["output_details"]["occupancy_logits"]
    assert described["shape"][1:3] == [described["grid"]["z"][2], len(described["classes"])]
    assert tensorrt_builds((tmp_path / "out/model.onnx").read_bytes())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.tasks.occupancy=null", "unpack nuScenes' map expansion"),
        ("model.tasks.map=null", "labels.npz is missing"),
        ("model.tasks.map=null data.augmentation.mix=3", "set data.augmentation.mix=0"),
        ("model.tasks.map=null model.frame=lidar", "set model.frame=ego"),
    ],
)
def test_training_is_refused_before_it_starts(cli, unlabelled, override, message):
    with pytest.raises(SystemExit, match=message):
        cli("train", *BOTH, f"data.root={unlabelled}", *override.split(), "output_dir=out")
