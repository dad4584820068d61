"""`flashbev predict` writes a checkpoint's boxes, masks, pictures and labels for the frames of one source."""

import io
import json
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
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing, replacing_together, scratch_folder, write_file
from flashbev_det.data.importers.formats import Request, format_of, read_recordings
from flashbev_det.inference import Predictor, Result
from flashbev_det.inference.frame_file import read_frame
from flashbev_det.inference.prelabels import LABEL_FORMATS, PreLabels
from flashbev_det.inference.sources import (
    PredictedFrames,
    predict_dataset,
    predict_folder,
    predict_frame_file,
)
from flashbev_det.settings.schema import Config
from flashbev_det.settings.verbs import Predict
from flashbev_det.viz.frame_writer import VIEWER_FILE, FrameWriter, frame_writer, require_viewer
from flashbev_det.viz.marks import write_picture


def main(settings: Predict, output_dir: Path) -> None:
    with scratch_folder(output_dir) as scratch:
        _predict(settings, output_dir, scratch)


@torch.no_grad()
def _predict(settings: Predict, output_dir: Path, scratch: Path) -> None:
    # A user's files are read before the slower model, so that a mistake in them shows at once.
    if settings.rerun:
        require_viewer()
    if settings.labels:
        LABEL_FORMATS[settings.labels].refuse_to_replace(output_dir)
    frame_file = read_frame(Path(settings.frame)) if settings.frame else None
    source = Path(settings.source or "").expanduser()
    request = Request(source, settings, scratch, labels=False)
    recordings = read_recordings(format_of(source), request) if settings.source else None
    allow_tf32(False)
    predictor = Predictor(
        settings.checkpoint,
        device=settings.device,
        ops=vars(settings.ops),
        tuned=settings.tuned,
        tta=settings.tta,
        trusted_targets=settings.trusted_targets,
        **vars(settings.model.head),
    )
    require(
        not settings.labels or predictor.model.box_head is not None,
        "labels= needs boxes, and this model gives none",
    )
    expected = ["detections.json", *["000.png"] * settings.pictures, *[VIEWER_FILE] * settings.rerun]
    with replacing_together(output_dir, written.PREDICT, expected) as folder:
        if frame_file:
            frames = predict_frame_file(predictor, settings.data, Path(str(settings.frame)).name, *frame_file)
        elif recordings:
            frames = predict_folder(predictor, settings.data, source, recordings, scratch)
        else:
            frames = predict_dataset(predictor, settings.data)

        labels = _prelabels(predictor, frames, settings)
        with frame_writer(folder, settings.video, frames.count, frames.rate, rerun=settings.rerun) as writer:
            entries = _entries(predictor, frames, settings, writer, labels)
            counts = (
                f"Frames: {frames.count}, boxes: {_write_detections(folder / 'detections.json', entries)}"
            )
        if labels:
            counts += f", labels: {labels.write(folder)}"
    print(f"{counts}\nOutputs: {output_dir}")


def _prelabels(predictor: Predictor, frames: PredictedFrames, settings: Predict) -> PreLabels | None:
    if not settings.labels or frames.split is None:
        return None
    form = LABEL_FORMATS[settings.labels]
    return PreLabels(form, frames.split, frames.samples, predictor.classes, settings.label_above)


def _entries(
    predictor: Predictor,
    frames: PredictedFrames,
    settings: Predict,
    writer: FrameWriter,
    labels: PreLabels | None,
) -> Iterator[Config]:
    """Yield each frame's entry in `detections.json`, once its other files are written."""
    threshold = None if predictor.model.box_head is None else settings.draw_above
    for number, each in enumerate(tqdm(frames.items, "Predicting", frames.count, unit="frame", disable=None)):
        entry: Config = {"name": each.name} | ({} if each.scene is None else {"scene": each.scene})
        entry |= _write_result(each.result, writer.folder, writer.stem(number))
        if settings.pictures:
            heat = predictor.heat_map(each.frame)
            entry["picture"] = writer.add(each.draw(each.result, heat, threshold))
        elif settings.rerun:
            writer.add_to_viewer(each.draw(each.result, None, threshold))
        if labels:
            labels.add(each.result.boxes)
        yield entry


def _write_detections(path: Path, entries: Iterable[Config]) -> int:
    """Write the entries as they come, so that memory stays bounded, and return the number of boxes."""
    boxes = 0
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write('{"frames": [\n')
        for number, entry in enumerate(entries):
            file.write(",\n" * bool(number) + json.dumps(entry, indent=1, ensure_ascii=False))
            boxes += len(entry["boxes"])
        file.write("\n]}\n")
    return boxes


def _write_result(result: Result, folder: Path, stem: str) -> Config:
    """Write the masks and any other outputs as files, and return the frame's entry in `detections.json`."""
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
