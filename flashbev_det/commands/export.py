"""`flashbev export`."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from flashbev_det.commands.rig import Rig, chosen_rig
from flashbev_det.deploy.device import allow_tf32
from flashbev_det.deploy.export import CALIBRATION, FILES, export_model, exported_ops, named_inputs
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Cameras, Frame, Motion, motion_between
from flashbev_det.geometry.frames import affine, quaternions, yaw_matrices
from flashbev_det.inference import Camera, Predictor
from flashbev_det.models.ops import describe_ops
from flashbev_det.outputs import replacing, write_file
from flashbev_det.settings.schema import Config
from flashbev_det.settings.verbs import Export
from flashbev_det.synthetic.scene import random_scene
from flashbev_det.synthetic.sensors import photograph, random_rig

_FRAMES = {  # The grid's frame is also that of the projections and of the boxes.
    "ego": "ego: x forward, y left, z up",
    "camera": "the first camera's, as x forward, y right, z down",
    "lidar": "the LiDAR's",
}


def main(settings: Export, output_dir: Path) -> None:
    device = "cpu" if settings.format == "onnx" else settings.device  # An ONNX file belongs to no device.
    options = {"trusted_targets": settings.trusted_targets, **vars(settings.model.head)}
    predictor = Predictor(settings.checkpoint, device=device, **options)
    model, path = predictor.model, output_dir / FILES[settings.format]
    require(model.sensors == ("cameras",), "only a camera model can be exported: points have no fixed number")
    allow_tf32(False)
    rig = chosen_rig(predictor, settings)
    example, second = [_inputs(predictor, settings, rig, seed) for seed in (0, 1)]
    print("Exporting, which takes a minute or more.", flush=True)
    with replacing(path) as partial:  # If either file fails, an earlier model keeps its own description.
        outputs, difference = export_model(model, settings.format, partial, example, second, bool(rig))
        description = _description(predictor, settings, example, outputs, rig) | {"check": asdict(difference)}
        write_file(path.with_suffix(".json"), json.dumps(description, indent=2))
    print(
        f"On a second input it differs from the eager model by at most {difference.largest:.1e}; "
        f"{difference.unmatched} of their {difference.boxes} boxes have no match.\nModel: {path}"
    )


def _description(
    predictor: Predictor, settings: Export, example: Frame, outputs: list[str], rig: Rig | None
) -> Config:
    model, data = predictor.model, predictor.settings
    preprocessing = {key: getattr(data, key) for key in ("pipeline", "image_size", "resize", "crop_top")}
    fixed = {"cameras": rig.names, CALIBRATION: rig.cameras.image_from_grid.tolist()} if rig else None
    return {
        "inputs": {
            name: {"shape": list(each.shape), "dtype": str(each.dtype).removeprefix("torch.")}
            for name, each in named_inputs(example, bool(rig)).items()
        },
        "rig": fixed,
        "outputs": outputs,
        "classes": predictor.classes.names,
        "grid": asdict(model.grid),
        "frame": _FRAMES[model.frame],
        "preprocessing": {key: value for key, value in preprocessing.items() if value is not None},
        "ops": describe_ops(exported_ops(settings.format, predictor.device), predictor.device),
    }


def _inputs(predictor: Predictor, settings: Export, rig: Rig | None, seed: int) -> Frame:
    """A batch of generated frames, each with its own scene and calibration.

    With a fixed rig all have its calibration, and the first has its images.
    """
    rng, frames, count = np.random.default_rng(seed), [], len(rig.names) if rig else settings.cameras
    for _ in range(settings.batch_size):
        scene, cameras = random_scene(0, rng), []
        sensors = [sensor for _ in range(0, count, 6) for sensor in random_rig(640, rng)[1:]]
        for sensor in sensors[:count]:
            pose = sensor.ego_from_sensor[:3, 3], quaternions(sensor.ego_from_sensor[:3, :3])
            cameras.append(Camera(sensor.channel, photograph(scene, sensor, 0)[0], sensor.intrinsics, *pose))
        prepared = predictor.prepare(cameras, None)[0].cameras
        assert prepared is not None
        frames.append(prepared[:2])
    if rig:
        frames = [rig.cameras[:2], *((images, rig.cameras.image_from_grid) for images, _ in frames[1:])]
    fields = [torch.stack(field).contiguous().to(predictor.device) for field in zip(*frames, strict=True)]
    frame = Frame(Cameras(*fields))
    return _with_a_past(predictor, frame, rng) if predictor.model.temporal else frame


@torch.no_grad()
def _with_a_past(predictor: Predictor, frame: Frame, rng: np.random.Generator) -> Frame:
    """As if the rig had seen the same images before, while it drove along a curve."""
    model, start = predictor.model, predictor.model.completed(frame)
    assert model.temporal and start.motion
    step = affine(yaw_matrices(rng.uniform(-0.2, 0.2)), np.array([rng.uniform(1, 4), 0, 0]))
    moved = motion_between(step, model.temporal.max_gap / 2)
    frame = frame._replace(motion=Motion(*map(torch.Tensor.copy_, start.motion, moved)))
    for _ in range(model.temporal.frames):
        frame = frame._replace(memory=model(frame, predictor.ops).memory)
    return frame
