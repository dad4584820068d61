"""`flashbev score`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flashbev_det.cli.program import Config, required, run
from flashbev_det.data.splits import open_dataset, select_split
from flashbev_det.errors import parse_settings, require
from flashbev_det.metrics.report import build_report, format_report, write_report
from flashbev_det.metrics.scoring import score_detections
from flashbev_det.metrics.submission import read_submission


@dataclass
class _Data:
    root: str
    version: str | None
    split: str | None


def score(config: Config, output_dir: Path) -> None:
    path = Path(required(config, "results", "a submission file in the official format"))
    required(config, "data.root", "the nuScenes folder")
    data = parse_settings(_Data, config["data"], "data")
    split = select_split(open_dataset(data.root, data.version), data.split)
    require(len(split.annotations), f"the split {split.name} has no annotations to score against")
    tokens = split.keyframes.token
    submission, others = read_submission(path, tokens)
    require(len(submission.samples) or not others, f"{path} has no sample of {split.name}: check data.split")

    samples = submission.samples if len(submission.samples) else np.arange(len(tokens))
    scores = score_detections(submission.boxes, split.ground_truth(), samples)
    ignored = [f"{others} samples of the file are not in {split.name}, and are left out."] if others else []
    report = build_report(
        {**scores, "meta": submission.meta, "samples": len(samples)},
        split=split.name,
        synthetic=split.synthetic,
        split_samples=len(tokens),
        boxes=len(submission.boxes),
        notes=[*split.notes, *ignored],
    )
    write_report(output_dir, report)
    print(f"{format_report(report)}\nOutputs: {output_dir}")


if __name__ == "__main__":
    run("score", score)
