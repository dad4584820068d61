"""`flashbev score`."""

from pathlib import Path

import numpy as np

from flashbev_det.data.root import open_data
from flashbev_det.data.splits import select_split
from flashbev_det.errors import UserError, require
from flashbev_det.metrics.report import build_report, format_report, write_report
from flashbev_det.metrics.scoring import score_detections
from flashbev_det.metrics.submission import read_submission
from flashbev_det.settings.verbs import Score
from flashbev_det.viz.curves import write_curves


def main(settings: Score, output_dir: Path) -> None:
    path, index = Path(settings.results), open_data(settings.data)
    split = select_split(index, settings.data.split)
    require(len(split.annotations), f"the split {split.name} has no annotations to score against")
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

    samples = submission.samples if len(submission.samples) else np.arange(len(tokens))
    try:
        scores = score_detections(submission.boxes, split.ground_truth(), samples)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    ignored = (
        [f"{len(others)} samples of the file are not in {split.name}, and are left out."] if others else []
    )
    scores |= {"meta": submission.meta, "samples": len(samples)}
    report = build_report(scores, split.name, split.synthetic, len(tokens), [*split.notes, *ignored])
    write_report(output_dir, report)
    write_curves(output_dir, report)
    print(f"{format_report(report)}\nOutputs: {output_dir}")
