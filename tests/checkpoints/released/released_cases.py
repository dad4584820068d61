"""The stored checkpoints of earlier releases, and what is observed of each through the public interface.

The recording scripts ran these functions under those releases, and the tests run them under the present code.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import read_json, run_cli
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flashbev_det.data.tables.root import open_data
from flashbev_det.inference import Camera, Predictor
from flashbev_det.settings.data import SensorSource

FOLDER = Path(__file__).with_name("format_1")
FOLDER_2 = Path(__file__).with_name("format_2")
YARD = FOLDER_2 / "yard"  # An imported dataset.
OWN = [f"released_parts.{name}" for name in ("PatchEncoder", "PlainHead", "PlainDecoder")]
TRUST = f"trusted_targets=[{','.join(OWN)}]"
STEPS = 60

_SMALL = [
    "data.image_size=[32,96]",
    "model.channels=8",
    "model.encoder.backbone=test_resnet",
    "model.encoder.pretrained=false",
    "model.encoder.neck_channels=8",
    "model.decoder.widths=[16,16]",
    "model.decoder.blocks=1",
    "model.grid.x=[-30,34,32]",
    "model.grid.y=[-24,24,24]",
]
_CAMERA = ["experiment=demo", *_SMALL, "model.head.channels=4", "model.head.score_threshold=0.005"]
CASES = {
    "sum_sparse": [*_CAMERA, "model/view=sampling", "model.head.rows=200"],
    "stack_centerpoint": [*_CAMERA, "model/head=centerpoint", "data.classes=[car,[truck,pedestrian]]"],
    "attention_pyramid": [
        *_CAMERA,
        "model/view=cross_attention",
        "model.view.layers=1",
        "model.encoder.pyramid=true",
    ],
    "efficientnet": [*_CAMERA, "model.encoder.backbone=test_efficientnet_gn"],
    "own_parts": [
        *_CAMERA,
        "model/head=centerpoint",
        f"model.encoder._target_={OWN[0]}",
        f"model.head._target_={OWN[1]}",
    ],
    "own_decoder": [*_CAMERA, f"model.encoder._target_={OWN[0]}", f"model.decoder._target_={OWN[2]}"],
    "simplebev": ["experiment=simplebev", *_SMALL],
    "flashbev_paper": ["experiment=flashbev_paper", *_SMALL],
    "voxelnext": [
        "experiment=voxelnext",
        "data.sweeps=2",
        "model.backbone.widths=[4,8,8,8,8]",
        "model.backbone.blocks=1",
        "model.channels=8",
        "model.head.channels=8",
        "model.head.score_threshold=0.01",
        "model.grid.x=[-48,48,96]",
        "model.grid.y=[-32,32,64]",
        "model.grid.z=[-3,3,8]",
    ],
}
RESUMABLE = ("sum_sparse", "own_parts", "own_decoder", "simplebev", "voxelnext")

_LIDAR = [
    "model/lidar=voxelnext",
    "data.sweeps=2",
    "model.backbone.widths=[4,8,8,8,8]",
    "model.backbone.blocks=1",
    "model.voxels.grid.x=[-30,34,64]",
    "model.voxels.grid.y=[-24,24,48]",
    "model.voxels.grid.z=[-3,3,8]",
]
_RADAR = ["model/radar=cells", "data.radar_sweeps=2", "model.branches.radar.point_channels=8"]
CASES_2 = {
    "temporal": [
        *_CAMERA,
        "model/depth=bins",
        "model/time=aligned",
        "model/position=bearing",
        "model/attributes=learned",
        "model/velocity=map",
        "ema=0.9",
    ],
    "radar": [*_CAMERA, *_RADAR],
    "fusion": [*_CAMERA, *_LIDAR, *_RADAR],
    "resumed": [f"resume={FOLDER}/sum_sparse.ckpt"],
    "imported": [*_CAMERA, *_LIDAR, "data.sweeps=1"],  # It was trained on `YARD`.
}

# One batch is the whole training split, so a step does not depend on the order of the samples.
RUN = [
    "data.train_split=[scene-0001]",
    "data.batch_size=3",
    "data.num_workers=0",
    "data.augment=false",
    "data.balance=false",
    "optimizer.lr=0.01",
    "trainer.accelerator=cpu",
    "trainer.accumulate_grad_batches=1",
    "trainer.max_epochs=null",
]


def assert_holds(got, want, where="result"):
    """`got` has everything that `want` has. A later release may add keys."""
    if isinstance(want, dict):
        for key, value in want.items():
            assert key in got, f"{where} lacks {key}"
            assert_holds(got[key], value, f"{where}.{key}")
    elif isinstance(want, list):
        assert len(got) == len(want), where
        for index, value in enumerate(want):
            assert_holds(got[index], value, f"{where}[{index}]")
    else:
        assert got == (pytest.approx(want, abs=3e-4) if isinstance(want, float) else want), where


def stored(name):
    return (FOLDER_2 if name in CASES_2 else FOLDER) / f"{name}.ckpt"


def dataset_of(name, world):
    return YARD if name == "imported" else world


def evaluation(name, world):
    """The scores and keys of `metrics.json`, and the best boxes of the submission."""
    where = [f"data.root={dataset_of(name, world)}", "trainer.accelerator=cpu", "output_dir=eval"]
    run_cli("eval", f"checkpoint={stored(name)}", TRUST, *where)
    metrics, submission = read_json(Path("eval/metrics.json")), Path("eval/results_nusc.json")
    scores = ("mean_ap", "nd_score", "vehicle_iou", "vehicle_iou_all", "active_centres", "samples")
    found = {"keys": list(metrics), "scores": {key: metrics[key] for key in scores if key in metrics}}
    if submission.exists():
        content = read_json(submission)
        found["meta"], found["boxes"] = content["meta"], []
        for boxes in content["results"].values():
            box = max(boxes, key=lambda box: box["detection_score"])
            numbers = [*box["translation"], *box["size"], *box["velocity"], box["detection_score"]]
            found["boxes"].append([box["detection_name"], *numbers])
    return found


def prediction(name, world):
    """The result of `Predictor` for one made-up frame, and the files that `predict` writes."""
    predictor = Predictor(stored(name), device="cpu", trusted_targets=OWN)
    if name == "voxelnext":
        scan = min(world.glob("samples/LIDAR_TOP/*"))
        result, frame = predictor(points=np.fromfile(scan, np.float32).reshape(-1, 5)[:, :4]), {}
        frame["points"] = str(scan)
    else:
        image = (np.arange(9 * 16 * 3) * 7919 % 251).astype(np.uint8).reshape(9, 16, 3)
        Image.fromarray(image := image.repeat(8, 0).repeat(8, 1)).save("front.png")
        mount = {
            "intrinsic": [[100, 0, 64], [0, 100, 36], [0, 0, 1]],
            "translation": [1.7, 0.1, 1.5],
            "rotation": [0.5, -0.5, 0.5, -0.5],
        }
        result = predictor([Camera("front", image, **mount)])
        frame = {"cameras": [{"name": "front", "image": "front.png", **mount}]}
    Path("frame.json").write_text(json.dumps(frame))
    run_cli("predict", f"checkpoint={stored(name)}", TRUST, "frame=frame.json", "device=cpu", "output_dir=p")
    [entry] = read_json(Path("p/detections.json"))["frames"]
    return {
        "best_scores": [box.score for box in result.boxes[:5]],
        "vehicle": None if result.vehicle is None else result.vehicle[2::5, 1::5].flatten().tolist(),
        "ego_from_grid": result.ego_from_grid.flatten().tolist(),
        "files": sorted(file.name for file in Path("p").iterdir()),
        "entry": {key: value for key, value in entry.items() if key != "boxes"},
    }


def next_losses(name, world):
    """Each logged loss of three more steps. The later ones depend on the optimizer's stored state."""
    length = [f"trainer.max_steps={STEPS + 20}", "trainer.log_every_n_steps=1", "trainer.limit_val_batches=1"]
    run_cli(
        "train",
        f"resume={stored(name)}",
        TRUST,
        f"data.root={dataset_of(name, world)}",
        *length,
        "output_dir=run",
    )
    logs = EventAccumulator("run/tensorboard").Reload()
    tags = [tag for tag in logs.Tags()["scalars"] if tag.startswith("loss")]
    return {tag: [event.value for event in logs.Scalars(tag)[:3]] for tag in tags}


def yard_contents():
    """The imported dataset's labels as they are read, and the scores of a submission that was made for it."""
    index = open_data(SensorSource(root=str(YARD)))
    run_cli("score", f"results={FOLDER_2}/yard_results.json", f"data.root={YARD}", "output_dir=score")
    metrics, boxes = read_json(Path("score/metrics.json")), index.annotations.boxes
    return {
        "classes": list(index.classes.names),
        "cameras": list(index.cameras),
        "samples": index.keyframes.token.tolist(),
        "labels": boxes.label.tolist(),
        "centres": boxes.cuboids.centre.tolist(),
        "scores": {key: metrics[key] for key in ("mean_ap", "nd_score", "tp_errors", "label_counts")},
    }


def exported(name):
    """The description of an ONNX export, and its outputs for one made-up frame."""
    import onnxruntime

    run_cli("export", f"checkpoint={stored(name)}", "format=onnx", "cameras=1", "output_dir=export")
    description = read_json(Path("export/model.json"))
    del description["check"]
    images = (np.arange(3 * 32 * 96) * 7919 % 251).astype(np.uint8).reshape(1, 1, 3, 32, 96)
    projection = np.array([[[[48, -61, 0, 3], [16, 0, -61, 90], [1, 0, 0, 0.1]]]], np.float32)
    session = onnxruntime.InferenceSession("export/model.onnx")
    values = session.run(None, {"images": images, "image_from_ego": projection})
    outputs = dict(zip([output.name for output in session.get_outputs()], values, strict=True))
    return {
        "description": description,
        "shapes": {key: list(value.shape) for key, value in outputs.items()},
        "vehicle_logits": outputs["vehicle_logits"][0, 2::5, 1::5].flatten().tolist(),
        "best_score": float(outputs["scores"].max()) if "scores" in outputs else None,
    }
