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
from flashbev_det.evaluation.submission import BARE_DETECTIONS, read_results, write_submission
from flashbev_det.evaluation.tracking.offline import track_submission
from flashbev_det.evaluation.tracking.refining import refine_submission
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
    detections, notes = read_results(path, index, split, BARE_DETECTIONS)
    try:
        tracks, more_notes = track_submission(detections, split, settings.max_gap)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    with replacing_together(output_dir, written.TRACK) as folder:
        write_submission(folder / "results_tracking.json", tracks, split.keyframes.token, split.classes)
        if settings.refine:
            refined = refine_submission(detections, split, settings.max_gap)
            write_submission(folder / "results_refined.json", refined, split.keyframes.token, split.classes)

    count = len(np.unique(np.asarray(tracks.identities)))
    print(f"{split.name}, samples: {len(tracks.samples)}, boxes: {len(tracks.boxes):,}, tracks: {count:,}")
    print("".join(f"Note: {note}\n" for note in [*notes, *more_notes]) + f"Outputs: {output_dir}")


if __name__ == "__main__":
    run_verb("track")
