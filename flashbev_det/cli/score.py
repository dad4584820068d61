"""`flashbev score` scores a submission file of detections or tracks."""

from pathlib import Path

from flashbev_det.cli import written
from flashbev_det.cli.program import run_verb
from flashbev_det.cli.score_kitti import is_kitti, kitti_outputs, score_kitti_files
from flashbev_det.cli.submissions import read_results, require_official_dataset
from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import replacing_together
from flashbev_det.data.tables.root import Index, open_data
from flashbev_det.data.tables.splits import Split, select_split
from flashbev_det.evaluation.detection import official
from flashbev_det.evaluation.detection.protocol import Protocol, iou_thresholds, protocol_for
from flashbev_det.evaluation.detection.report import build_report, format_report, write_report
from flashbev_det.evaluation.detection.scoring import score_detections
from flashbev_det.evaluation.submission import TRACKS
from flashbev_det.evaluation.tracking.protocol import departures, tracking_protocol
from flashbev_det.evaluation.tracking.report import (
    check_tracking,
    class_notes,
    format_tracking,
    require_tracking_devkit,
)
from flashbev_det.evaluation.tracking.scoring import Timeline, score_tracks
from flashbev_det.settings.verbs import Score
from flashbev_det.viz.curves import write_curves


def score_tracking(settings: Score, output_dir: Path) -> None:
    path, index = Path(settings.results), open_data(settings.data)
    split = select_split(index, settings.data.split)
    require(len(split.annotations), f"the split {split.name} has no annotations to score against")
    truth = split.ground_truth()
    protocol = tracking_protocol(split.classes, settings.scoring, truth)
    if settings.scoring.official:
        require_tracking_devkit(split.name, protocol)
        require_official_dataset(split)
    submission, notes = read_results(path, index, split, TRACKS)

    frames, instance = split.keyframes, split.annotations.instance
    timeline = Timeline(frames.scene, frames.timestamp, instance)
    scores = score_tracks(submission, truth, timeline, protocol)
    scores |= {"meta": submission.meta, "samples": len(submission.samples)}
    del submission  # The devkit needs the memory.
    if len(set(instance.tolist())) == len(instance):
        notes.append("No object is labelled in two samples, so these scores say nothing of identities.")
    notes = [*split.notes, *notes, *departures(protocol, split.classes), *class_notes(scores)]
    report = build_report(scores, split.name, split.synthetic, len(frames), notes)
    expected = written.score_files(settings.scoring)
    with replacing_together(output_dir, written.SCORE_TRACKING, expected) as folder:
        write_report(folder, report)
    print(format_tracking(report))
    if settings.scoring.official:
        print(check_tracking(report, path, split.root / split.version, split.name, output_dir))
    print(f"Outputs: {output_dir}")


def main(settings: Score, output_dir: Path) -> None:
    if settings.task == "tracking":
        return score_tracking(settings, output_dir)
    if settings.task == "kitti":
        return score_kitti_files(settings, output_dir)
    path, index = Path(settings.results), open_data(settings.data)
    split = labelled_split(index, settings.data.split)
    protocol = protocol_for(split.classes.names, settings.scoring)
    iou_thresholds(split.classes.names, settings.scoring, split.imported)  # A mistake must show at once.
    if settings.scoring.official:
        require_devkit_can_score(split, protocol)
    submission, notes = read_results(path, index, split)
    try:
        scores = score_detections(
            submission.boxes, split.ground_truth(), submission.samples, settings.scoring
        )
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    scores |= {"meta": submission.meta, "samples": len(submission.samples)}
    with replacing_together(output_dir, written.SCORE, written.score_files(settings.scoring)) as folder:
        if is_kitti(index):
            scores |= kitti_outputs(submission, index, split, folder)
            notes += scores.pop("notes", [])
        del submission  # The devkit needs the memory.
        notes = [*split.notes, *notes]
        report = build_report(scores, split.name, split.synthetic, len(split.keyframes), notes)
        write_report(folder, report)
        write_curves(folder, report)
    print(format_report(report))
    if settings.scoring.official:
        print(official.check_detection(report, path, split.root / split.version, split.name, output_dir))
    print(f"Outputs: {output_dir}")


def labelled_split(index: Index, choice: str | list[str] | None) -> Split:
    split = select_split(index, choice)
    require(len(split.annotations), f"the split {split.name} has no annotations to score against")
    return split


def require_devkit_can_score(split: Split, protocol: Protocol) -> None:
    official.require_devkit(split.name)
    official.require_official_classes(protocol)
    require_official_dataset(split)


if __name__ == "__main__":
    run_verb("score")
