"""`flashbev score` scores a submission file of detections or tracks, or a folder of KITTI's results."""

from pathlib import Path

from flashbev_det.cli import written
from flashbev_det.cli.program import run_verb
from flashbev_det.core.errors import UserError
from flashbev_det.core.files import replacing_together
from flashbev_det.data.tables.root import open_data
from flashbev_det.evaluation.detection.kitti import format_kitti
from flashbev_det.evaluation.detection.kitti_files import read_frame_list
from flashbev_det.evaluation.detection.kitti_report import is_kitti, kitti_outputs, kitti_report
from flashbev_det.evaluation.detection.official import (
    check_detection,
    require_devkit_can_score,
    require_official_dataset,
)
from flashbev_det.evaluation.detection.protocol import iou_thresholds, protocol_for
from flashbev_det.evaluation.detection.report import SCORES, Report, build_report, format_report, write_report
from flashbev_det.evaluation.detection.scoring import score_detections
from flashbev_det.evaluation.submission import TRACKS, labelled_split, read_results
from flashbev_det.evaluation.tracking.protocol import tracking_protocol
from flashbev_det.evaluation.tracking.report import (
    check_tracking,
    format_tracking,
    require_tracking_devkit,
    tracking_report,
)
from flashbev_det.settings.verbs import Score
from flashbev_det.viz.curves import write_curves


def main(settings: Score, output_dir: Path) -> None:
    tasks = {"detection": _score_detections, "tracking": _score_tracks, "kitti": _score_kitti}
    tasks[settings.task](settings, output_dir)
    print(f"Outputs: {output_dir}")


def _score_detections(settings: Score, output_dir: Path) -> None:
    path = Path(settings.results)
    index = open_data(settings.data)
    split = labelled_split(index, settings.data.split)
    protocol = protocol_for(split.classes.names, settings.scoring)
    iou_thresholds(split.classes.names, settings.scoring, split.imported)  # A mistake must show at once.
    if settings.scoring.official:
        require_devkit_can_score(split, protocol)
    submission, notes = read_results(path, index, split)
    try:
        found = score_detections(submission.boxes, split.ground_truth(), submission.samples, settings.scoring)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    scores: Report = {**found, "meta": submission.meta, "samples": len(submission.samples)}
    with replacing_together(output_dir, written.SCORE, written.score_files(settings.scoring)) as folder:
        if is_kitti(index):
            scores |= kitti_outputs(submission, index, split, folder)
        del submission  # The devkit needs the memory.
        notes = [*split.notes, *notes, *scores.pop("notes", [])]
        report = build_report(scores, split.name, split.synthetic, len(split.keyframes), notes)
        write_report(folder, report)
        write_curves(folder, report)
    print(format_report(report))
    if settings.scoring.official:
        print(check_detection(report, path, split.root / split.version, split.name, output_dir))


def _score_tracks(settings: Score, output_dir: Path) -> None:
    path = Path(settings.results)
    index = open_data(settings.data)
    split = labelled_split(index, settings.data.split)
    protocol = tracking_protocol(split.classes, settings.scoring, split.ground_truth())
    if settings.scoring.official:
        require_tracking_devkit(split.name, protocol)
        require_official_dataset(split)
    report = tracking_report(*read_results(path, index, split, TRACKS), split, protocol)
    expected = written.score_files(settings.scoring)
    with replacing_together(output_dir, written.SCORE_TRACKING, expected) as folder:
        write_report(folder, report)
    print(format_tracking(report))
    if settings.scoring.official:
        print(check_tracking(report, path, split.root / split.version, split.name, output_dir))


def _score_kitti(settings: Score, output_dir: Path) -> None:
    frames = read_frame_list(Path(settings.frames)) if settings.frames else None
    report = kitti_report(Path(settings.results), Path(str(settings.labels)), frames)
    with replacing_together(output_dir, SCORES) as folder:
        write_report(folder, report)
    notes = [f"Note: {note}" for note in report["notes"]]
    print(f"Frames: {report['samples']}", format_kitti(report["kitti"]), *notes, sep="\n")


if __name__ == "__main__":
    run_verb("score")
