"""`flashbev track` links the boxes of a submission file into tracks."""

from pathlib import Path

import numpy as np

from flashbev_det.cli import written
from flashbev_det.cli.program import run_verb
from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import replacing_together
from flashbev_det.data.tables.origin import MOTION
from flashbev_det.data.tables.root import open_data
from flashbev_det.data.tables.splits import select_split
from flashbev_det.evaluation.submission import BARE_DETECTIONS, read_split, submission_writer
from flashbev_det.evaluation.tracking.offline import tracked_scenes, tracking_notes
from flashbev_det.evaluation.tracking.refining import refined_scenes
from flashbev_det.settings.verbs import Track


def main(settings: Track, output_dir: Path) -> None:
    path = Path(settings.results)
    index = open_data(settings.data)
    split = select_split(index, settings.data.split)
    scenes = split.keyframes.scene
    require(
        split.has_motion or not (scenes[1:] == scenes[:-1]).any(),
        f"tracking must know how the sensors moved, so {index.root} needs {MOTION}",
    )
    detections, notes = read_split(path, index, split, BARE_DETECTIONS)
    layout = detections.meta, split.keyframes.token, split.classes
    boxes = tracks = 0
    with replacing_together(output_dir, written.TRACK) as folder:
        with submission_writer(folder / "results_tracking.json", *layout) as write:
            try:
                for scene in tracked_scenes(detections, split, settings.max_gap):
                    write(scene)
                    boxes += len(scene.boxes)
                    tracks += len(np.unique(np.asarray(scene.identities)))
            except UserError as error:
                raise UserError(f"{path}: {error}") from None
        if settings.refine:
            with submission_writer(folder / "results_refined.json", *layout) as write:
                for scene in refined_scenes(detections, split, settings.max_gap):
                    write(scene)

    notes += tracking_notes(detections, split, settings.max_gap, boxes)
    print(f"{split.name}, samples: {len(detections.tables)}, boxes: {boxes:,}, tracks: {tracks:,}")
    print("".join(f"Note: {note}\n" for note in notes) + f"Outputs: {output_dir}")


if __name__ == "__main__":
    run_verb("track")
