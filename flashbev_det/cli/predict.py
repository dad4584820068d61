"""`flashbev predict`."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from flashbev_det.cli.album import Album, Choice
from flashbev_det.cli.program import Config, run
from flashbev_det.cli.stored import checkpoint_path, open_stored_data
from flashbev_det.data.datasets import DATASETS
from flashbev_det.data.module import build_dataset
from flashbev_det.deploy.device import allow_tf32
from flashbev_det.errors import parse_fields, require
from flashbev_det.inference import Predictor, Result
from flashbev_det.inference.frame_file import read_frame
from flashbev_det.inference.scenes import heat_map, predicted_scene, rig_scene, with_result
from flashbev_det.viz.scene import Scene

# A frame's name, the model's inputs, its grid's pose, and what makes a scene of its result and heat map.
_Frame = tuple[str, list[torch.Tensor], np.ndarray, Callable[[Result, torch.Tensor | None], Scene]]


@dataclass
class _Options:
    frame: str | None
    trusted_targets: list[str]
    device: str
    tuned: bool
    pictures: bool
    draw_above: float


def predict(config: Config, output_dir: Path) -> None:
    options, album = parse_fields(_Options, config, ""), Album(output_dir, config["video"])
    given = [key for key, value in config["data"].items() if value is not None]
    require(not (options.frame and given), "give frame= or data.*, not both")
    rig = read_frame(Path(options.frame)) if options.frame else None  # Before the slower model.
    allow_tf32(False)
    predictor = Predictor(
        checkpoint_path(config),
        device=options.device,
        ops=config["ops"],
        tuned=options.tuned,
        trusted_targets=options.trusted_targets,
    )
    if rig:
        name, has_boxes = Path(str(options.frame)).name, DATASETS[predictor.settings.pipeline].has_boxes
        draw = partial(
            with_result,
            rig_scene(name, *rig, predictor.classes),
            threshold=options.draw_above if has_boxes else None,
        )
        frames: Iterator[_Frame] = iter([(name, *predictor.prepare(*rig), draw)])
    else:
        frames = _dataset_frames(predictor, config["data"], options.draw_above)

    entries = []
    for number, (name, inputs, ego_from_grid, scene_of) in enumerate(frames):
        result = predictor.run(inputs, ego_from_grid)
        entry: Config = {"name": name, "boxes": [asdict(box) for box in result.boxes]}
        if result.vehicle is not None:
            mask = {
                "file": f"{number:03d}_vehicle.png",
                "grid": asdict(result.grid),
                "ego_from_grid": ego_from_grid.round(9).tolist(),
            }
            Image.fromarray((255 * result.vehicle).round().astype(np.uint8)).save(
                output_dir / str(mask["file"])
            )
            entry["vehicle"] = mask
        if options.pictures:
            entry["picture"] = album.add(scene_of(result, heat_map(predictor.model, inputs, predictor.ops)))
        entries.append(entry)
    (output_dir / "detections.json").write_text(
        json.dumps({"frames": entries}, indent=1, ensure_ascii=False), "utf-8"
    )
    album.finish()
    boxes = sum(len(entry["boxes"]) for entry in entries)
    print(f"Frames: {len(entries)}, boxes: {boxes}\nOutputs: {output_dir}")


def _dataset_frames(predictor: Predictor, data: Config, threshold: float) -> Iterator[_Frame]:
    """Through the dataset that `eval` uses, so that the boxes are the same."""
    choice = parse_fields(Choice, data, "data")
    settings, index = open_stored_data(
        predictor.stored_data, {key: data[key] for key in data if key not in vars(choice)}
    )
    dataset = build_dataset(index, settings, predictor.model.grid, choice.scenes(index, settings.split))
    for sample in tqdm(choice.samples(dataset.split), "Predicting", unit="sample", disable=None):
        inputs = [tensor[None] for tensor in dataset[sample].inputs]
        draw = partial(predicted_scene, dataset, sample, threshold=threshold)
        yield str(dataset.split.keyframes.token[sample]), inputs, dataset.ego_from_grid(sample), draw


if __name__ == "__main__":
    run("predict", predict)
