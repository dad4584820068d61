"""`flashbev score`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from flashbev_det.data.root import Index, open_data
from flashbev_det.data.splits import Split, select_split
from flashbev_det.errors import UserError, require
from flashbev_det.metrics import official
from flashbev_det.metrics.protocol import Protocol, protocol_for
from flashbev_det.metrics.report import build_report, format_report, write_report
from flashbev_det.metrics.scoring import score_detections
from flashbev_det.metrics.submission import Submission, read_submission
from flashbev_det.settings.verbs import Score
from flashbev_det.viz.curves import write_curves


def main(settings: Score, output_dir: Path) -> None:
    path, index = Path(settings.results), open_data(settings.data)
    split = labelled_split(index, settings.data.split)
    protocol = protocol_for(split.classes.names, settings.scoring)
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
    del submission  # The devkit needs the memory.
    report = build_report(scores, split.name, split.synthetic, len(split.keyframes), [*split.notes, *notes])
    write_report(output_dir, report)
    write_curves(output_dir, report)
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


def read_results(path: Path, index: Index, split: Split) -> tuple[Submission, list[str]]:
    """The part of a file that is about `split`, and notes. A file without samples covers all of them."""
    tokens = split.keyframes.token
    submission, others = read_submission(path, tokens, split.classes)
    require(len(submission.samples) or not others, f"{path} has no sample of {split.name}: check data.split")
    # Tables that are an excerpt, as v1.0-mini is, lack most samples of a file for the whole dataset.
    unknown = sorted(set(others) - set(index.keyframes.token.tolist()))
    require(
        not unknown or len(tokens) == len(submission.samples) <= len(unknown),
        f"{path} has sample tokens that {index.root / index.version} does not know ({len(unknown)}, such as "
        f"{' '.join(unknown[:1])}): remove them, or check data.root and data.version",
    )
    if not len(submission.samples):
        submission = replace(submission, samples=np.arange(len(tokens)))
    ignored = f"{len(others)} samples of the file are not in {split.name}, and are left out."
    return submission, [ignored] if others else []
