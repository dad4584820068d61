"""`flashbev score task=tracking`."""

from pathlib import Path

from flashbev_det.commands import written
from flashbev_det.commands.submissions import read_results, require_official_dataset
from flashbev_det.data.root import open_data
from flashbev_det.data.splits import select_split
from flashbev_det.errors import require
from flashbev_det.metrics.entries import TRACKS
from flashbev_det.metrics.report import build_report, write_report
from flashbev_det.metrics.tracking import official
from flashbev_det.metrics.tracking.protocol import departures, tracking_protocol
from flashbev_det.metrics.tracking.report import class_notes, format_tracking
from flashbev_det.metrics.tracking.scoring import Timeline, score_tracks
from flashbev_det.outputs import replacing_together
from flashbev_det.settings.verbs import Score


def score_tracking(settings: Score, output_dir: Path) -> None:
    path, index = Path(settings.results), open_data(settings.data)
    split = select_split(index, settings.data.split)
    require(len(split.annotations), f"the split {split.name} has no annotations to score against")
    truth = split.ground_truth()
    protocol = tracking_protocol(split.classes, settings.scoring, truth)
    if settings.scoring.official:
        official.require_tracking_devkit(split.name, protocol)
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
        print(official.check_tracking(report, path, split.root / split.version, split.name, output_dir))
    print(f"Outputs: {output_dir}")
