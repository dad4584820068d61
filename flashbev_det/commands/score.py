"""`flashbev score`."""

from pathlib import Path

from flashbev_det.commands import written
from flashbev_det.commands.score_kitti import is_kitti, kitti_outputs, score_kitti_files
from flashbev_det.commands.score_tracking import score_tracking
from flashbev_det.commands.submissions import read_results, require_official_dataset
from flashbev_det.data.root import Index, open_data
from flashbev_det.data.splits import Split, select_split
from flashbev_det.errors import UserError, require
from flashbev_det.metrics import official
from flashbev_det.metrics.protocol import Protocol, iou_thresholds, protocol_for
from flashbev_det.metrics.report import build_report, format_report, write_report
from flashbev_det.metrics.scoring import score_detections
from flashbev_det.outputs import replacing_together
from flashbev_det.settings.verbs import Score
from flashbev_det.viz.curves import write_curves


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
