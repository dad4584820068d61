"""`flashbev track`."""

from pathlib import Path

import numpy as np

from flashbev_det.cli import written
from flashbev_det.cli.program import run_verb
from flashbev_det.cli.submissions import read_results
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing_together
from flashbev_det.data.tables.root import open_data
from flashbev_det.data.tables.splits import select_split
from flashbev_det.evaluation.submission import BARE_DETECTIONS, Submission, write_submission
from flashbev_det.evaluation.tracking.protocol import tracked_names
from flashbev_det.evaluation.tracking.tracker import track_scenes
from flashbev_det.settings.verbs import Track


def main(settings: Track, output_dir: Path) -> None:
    path, index = Path(settings.results), open_data(settings.data)
    split = select_split(index, settings.data.split)
    frames, names = split.keyframes, split.classes.names
    detections, notes = read_results(path, index, split, BARE_DETECTIONS)

    boxes, is_tracked = detections.boxes, np.isin(names, tracked_names(split.classes))
    if left_out := [names[label] for label in np.unique(boxes.label) if not is_tracked[label]]:
        notes.append(f"Classes that the nuScenes tracking task lacks are left out: {', '.join(left_out)}.")
    rows = np.flatnonzero(is_tracked[boxes.label])
    boxes = boxes[rows[np.argsort(boxes.sample[rows], kind="stable")]]
    unturned = frames.token[boxes.sample[np.isnan(boxes.cuboids.axes[:, 0, 0])]]
    require(
        not len(unturned), f"{path}: a box of sample {' '.join(unturned[:1])} has a rotation of zero length"
    )

    boxes, identities = track_scenes(boxes, frames.scene, frames.timestamp, settings.max_gap)
    # nuScenes' scorers skip a box whose num_pts is 0, and the output has no num_pts.
    is_scored = (boxes.points != 0) | split.imported
    tracks = Submission(np.sort(detections.samples), boxes[is_scored], detections.meta, identities[is_scored])
    with replacing_together(output_dir, written.TRACK) as folder:
        write_submission(folder / "results_tracking.json", tracks, frames.token, split.classes)

    if len(tracks.samples) < len(frames):
        notes.append(f"Only {len(tracks.samples)} of the {len(frames)} samples of {split.name} are covered.")
    if not len(tracks.boxes):
        notes.append("There are no predicted boxes.")
    intervals = np.diff(frames.timestamp)[frames.scene[1:] == frames.scene[:-1]] / 1e6
    if not (intervals <= settings.max_gap).any():
        reason = f"are more than {settings.max_gap:g} s apart: raise max_gap"
        notes.append(
            f"No track can continue, since samples {reason if len(intervals) else 'share no scene'}."
        )
    count = len(np.unique(identities[is_scored]))
    print(f"{split.name}, samples: {len(tracks.samples)}, boxes: {len(tracks.boxes):,}, tracks: {count:,}")
    print("".join(f"Note: {note}\n" for note in notes) + f"Outputs: {output_dir}")


if __name__ == "__main__":
    run_verb("track")
