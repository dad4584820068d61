"""`flashbev predict`."""

import io
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from flashbev_det.commands.album import Album, chosen_samples, chosen_scenes
from flashbev_det.data.module import build_dataset
from flashbev_det.data.root import open_data
from flashbev_det.data.scans import ScanLayout
from flashbev_det.deploy.device import allow_tf32
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Frame
from flashbev_det.inference import Predictor, Result
from flashbev_det.inference.frame_file import read_frame, read_points
from flashbev_det.inference.scenes import predicted_scene, rig_scene, with_result
from flashbev_det.outputs import replacing, write_file
from flashbev_det.settings.data import StoredSamples
from flashbev_det.settings.schema import Config
from flashbev_det.settings.verbs import Predict
from flashbev_det.viz.scene import Scene

# A frame's name, the model's input, the pose of its grid, and the function that makes a scene of its result.
_Job = tuple[str, Frame, np.ndarray, Callable[..., Scene]]


@torch.no_grad()
def main(settings: Predict, output_dir: Path) -> None:
    rig = read_frame(Path(settings.frame)) if settings.frame else None  # Before the slower model.
    allow_tf32(False)
    predictor = Predictor(
        settings.checkpoint,
        device=settings.device,
        ops=vars(settings.ops),
        tuned=settings.tuned,
        trusted_targets=settings.trusted_targets,
        **vars(settings.model.head),
    )
    if rig:
        name, (cameras, scan) = Path(str(settings.frame)).name, rig
        require(scan or not settings.data.given(), f"{name} names no scan, so a scan's layout has no effect")
        points = read_points(scan, ScanLayout.of(settings.data.over(predictor.settings))) if scan else None
        draw = partial(with_result, rig_scene(name, cameras, points, predictor.classes))
        jobs: Iterator[_Job] = iter([(name, *predictor.prepare(cameras, points), draw)])
    else:
        jobs = _dataset_jobs(predictor, settings.data)

    entries, album = [], Album(output_dir, settings.video)
    threshold = None if predictor.model.box_head is None else settings.draw_above
    for number, (name, frame, ego_from_grid, scene_of) in enumerate(jobs):
        result = predictor.run(frame, ego_from_grid)
        entries.append({"name": name, **_write_result(result, output_dir, f"{number:03d}")})
        if settings.pictures:
            heat = predictor.model.heat_map(predictor.batched(frame), predictor.ops)
            entries[-1]["picture"] = album.add(scene_of(result, heat, threshold))
    write_file(output_dir / "detections.json", json.dumps({"frames": entries}, indent=1, ensure_ascii=False))
    album.finish()
    print(f"Frames: {len(entries)}, boxes: {sum(len(e['boxes']) for e in entries)}\nOutputs: {output_dir}")


def _write_result(result: Result, folder: Path, stem: str) -> Config:
    """Writes the masks and any other outputs as files, and returns the frame's entry in `detections.json`."""
    entry: Config = {"boxes": [asdict(box) for box in result.boxes], "masks": {}}
    pose = {"grid": asdict(result.grid), "ego_from_grid": result.ego_from_grid.round(9).tolist()}
    for name, mask in result.masks.items():
        entry["masks"][name] = {"file": f"{stem}_{name}.png", **pose}
        with replacing(folder / f"{stem}_{name}.png") as file:
            Image.fromarray((255 * mask).round().astype(np.uint8)).save(file)
    if result.vehicle is not None:  # This is where release 0.1 put it.
        entry["vehicle"] = entry["masks"]["vehicle"]
    if result.outputs:
        entry["outputs"] = f"{stem}_outputs.npz"
        np.savez(content := io.BytesIO(), **result.outputs)
        write_file(folder / entry["outputs"], content.getvalue())
    return entry


def _dataset_jobs(predictor: Predictor, given: StoredSamples) -> Iterator[_Job]:
    """These go through the dataset that `eval` uses, so that the boxes are the same."""
    data = given.over(predictor.settings)
    index = open_data(data, preferred=predictor.settings.version)
    dataset = build_dataset(index, data, predictor.model.needs(), chosen_scenes(given, index))
    for sample in tqdm(chosen_samples(given, dataset.split), "Predicting", unit="sample", disable=None):
        token, draw = str(dataset.split.keyframes.token[sample]), partial(predicted_scene, dataset, sample)
        yield token, dataset[sample].frame, dataset.ego_from_grid(sample), draw
