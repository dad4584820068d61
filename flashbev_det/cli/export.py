"""`flashbev export`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from flashbev_det.cli.program import Config, required, run
from flashbev_det.cli.stored import checkpoint_path
from flashbev_det.data.synthetic.scene import random_scene
from flashbev_det.data.synthetic.sensors import photograph, random_rig
from flashbev_det.deploy.device import allow_tf32
from flashbev_det.deploy.export import FILES, INPUTS, export_model, exported_ops, output_names
from flashbev_det.errors import parse_fields, require
from flashbev_det.geometry.frames import quaternions
from flashbev_det.inference import Camera, Predictor
from flashbev_det.inference.camera import check_count

_FRAMES = {  # Of the grid, and so of `image_from_ego` and the boxes.
    "camera": "ego: x forward, y left, z up",
    "simplebev": "the first camera's, as x forward, y right, z down",
}


@dataclass
class _Options:
    format: str
    trusted_targets: list[str]
    device: str
    cameras: int
    batch_size: int

    def __post_init__(self) -> None:
        require(self.format in FILES, f"format must be {' or '.join(FILES)}, not {self.format}")
        require(1 <= self.batch_size <= 64, f"batch_size must be from 1 to 64, not {self.batch_size}")
        check_count(self.cameras)


def export(config: Config, output_dir: Path) -> None:
    required(config, "format", " or ".join(FILES))
    options = parse_fields(_Options, config, "")
    device = "cpu" if options.format == "onnx" else options.device  # An ONNX file belongs to no device.
    predictor = Predictor(checkpoint_path(config), device=device, trusted_targets=options.trusted_targets)
    require(
        predictor.settings.pipeline != "lidar",
        "only a camera model can be exported: a scan has no fixed size",
    )
    allow_tf32(False)
    example, second = [_inputs(predictor, options, seed) for seed in (0, 1)]
    path = output_dir / FILES[options.format]
    print("Exporting, which takes a minute or more.", flush=True)
    difference = export_model(predictor.model, options.format, path, example, second)

    stored = predictor.stored_data
    description = {
        "inputs": {
            name: {"shape": list(each.shape), "dtype": str(each.dtype).removeprefix("torch.")}
            for name, each in zip(INPUTS, example, strict=True)
        },
        "outputs": output_names(predictor.model),
        "classes": predictor.classes.names,
        "grid": asdict(predictor.model.grid),
        "frame": _FRAMES[predictor.settings.pipeline],
        "preprocessing": {
            "pipeline": predictor.settings.pipeline,
            **{key: stored[key] for key in ("image_size", "crop_top") if key in stored},
        },
        "ops": exported_ops(options.format, predictor.device).describe(predictor.device),
        "check": asdict(difference),
    }
    path.with_suffix(".json").write_text(json.dumps(description, indent=2))
    print(
        f"On a second input it differs from the eager model by at most {difference.largest:.1e}; "
        f"{difference.unmatched} of their {difference.boxes} boxes have no twin.\nModel: {path}"
    )


def _inputs(predictor: Predictor, options: _Options, seed: int) -> list[torch.Tensor]:
    """A batch of generated frames, each with its own scene and calibration."""
    rng, frames = np.random.default_rng(seed), []
    for _ in range(options.batch_size):
        scene, rig = (
            random_scene(0, rng),
            [c for _ in range(0, options.cameras, 6) for c in random_rig(640, rng)[1:]],
        )
        cameras = [
            Camera(
                c.channel,
                photograph(scene, c, 0)[0],
                c.intrinsics,
                c.ego_from_sensor[:3, 3],
                quaternions(c.ego_from_sensor[:3, :3]),
            )
            for c in rig[: options.cameras]
        ]
        frames.append(predictor.prepare(cameras, None)[0])
    return [torch.cat(field).contiguous().to(predictor.device) for field in zip(*frames, strict=True)]


if __name__ == "__main__":
    run("export", export)
