"""`flashbev predict`."""

import io
import json
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from flashbev_det.cli import written
from flashbev_det.cli.program import run_verb
from flashbev_det.core.device import allow_tf32
from flashbev_det.core.files import replacing, replacing_together, write_file
from flashbev_det.data.importers.folder import read_folder
from flashbev_det.inference import Predictor, Result
from flashbev_det.inference.frame_file import read_frame
from flashbev_det.inference.sources import Jobs, dataset_jobs, frame_jobs, source_jobs
from flashbev_det.settings.schema import Config
from flashbev_det.settings.verbs import Predict
from flashbev_det.viz.frame_writer import FrameWriter
from flashbev_det.viz.png import write_picture


@torch.no_grad()
def main(settings: Predict, output_dir: Path) -> None:
    # A user's files are read before the slower model, so that a mistake in them shows at once.
    rig = read_frame(Path(settings.frame)) if settings.frame else None
    source = Path(settings.source or "").expanduser()
    recordings = read_folder(source, labels=False) if settings.source else None
    allow_tf32(False)
    predictor = Predictor(
        settings.checkpoint,
        device=settings.device,
        ops=vars(settings.ops),
        tuned=settings.tuned,
        trusted_targets=settings.trusted_targets,
        **vars(settings.model.head),
    )
    expected = ["detections.json", *(["000.png"] if settings.pictures else [])]
    with (
        replacing_together(output_dir, written.PREDICT, expected) as folder,
        tempfile.TemporaryDirectory() as scratch,
    ):
        if rig:
            jobs = frame_jobs(predictor, settings.data, Path(str(settings.frame)).name, *rig)
        elif recordings:
            jobs = source_jobs(predictor, settings.data, source, recordings, Path(scratch))
        else:
            jobs = dataset_jobs(predictor, settings.data)

        album = FrameWriter(folder, settings.video, digits=max(3, len(str(jobs.count - 1))), rate=jobs.rate)
        boxes = _write_detections(folder / "detections.json", _entries(predictor, jobs, settings, album))
        album.finish()
    print(f"Frames: {jobs.count}, boxes: {boxes}\nOutputs: {output_dir}")


def _entries(predictor: Predictor, jobs: Jobs, settings: Predict, album: FrameWriter) -> Iterator[Config]:
    """Each frame's entry in `detections.json`, once its other files are written."""
    threshold = None if predictor.model.box_head is None else settings.draw_above
    for number, job in enumerate(tqdm(jobs.items, "Predicting", jobs.count, unit="frame", disable=None)):
        entry = job.entry | _write_result(job.result, album.folder, album.stem(number))
        if settings.pictures:
            heat = predictor.model.heat_map(predictor.batched(job.frame), predictor.ops)
            entry["picture"] = album.add(job.draw(job.result, heat, threshold))
        yield entry


def _write_detections(path: Path, entries: Iterable[Config]) -> int:
    """Returns the number of boxes. Entries are written as they come, so that memory stays bounded."""
    boxes = 0
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write('{"frames": [\n')
        for number, entry in enumerate(entries):
            file.write(",\n" * bool(number) + json.dumps(entry, indent=1, ensure_ascii=False))
            boxes += len(entry["boxes"])
        file.write("\n]}\n")
    return boxes


def _write_result(result: Result, folder: Path, stem: str) -> Config:
    """Writes the masks and any other outputs as files, and returns the frame's entry in `detections.json`."""
    entry: Config = {"boxes": [asdict(box) for box in result.boxes], "masks": {}}
    pose = {"grid": asdict(result.grid), "ego_from_grid": result.ego_from_grid.round(9).tolist()}
    for name, mask in result.masks.items():
        entry["masks"][name] = {"file": f"{stem}_{name}.png", **pose}
        picture = Image.fromarray((255 * mask).round().astype(np.uint8))
        write_picture(folder / f"{stem}_{name}.png", picture)
    if result.outputs:
        entry["outputs"] = f"{stem}_outputs.npz"
        arrays: Config = result.outputs
        np.savez(content := io.BytesIO(), **arrays)
        write_file(folder / entry["outputs"], content.getvalue())
    return entry


if __name__ == "__main__":
    run_verb("predict")
