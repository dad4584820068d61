"""`flashbev analyze` breaks down a submission file's errors, or compares two files."""

from pathlib import Path

import numpy as np

from flashbev_det.cli import written
from flashbev_det.cli.program import run_verb
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing_together, write_file
from flashbev_det.data.tables.root import open_data
from flashbev_det.evaluation.analysis.drawing import draw_sample
from flashbev_det.evaluation.analysis.figures import analyse_file, as_json
from flashbev_det.evaluation.analysis.page import comparison_findings, findings, render_page
from flashbev_det.evaluation.analysis.resampling import compare
from flashbev_det.evaluation.detection.protocol import protocol_for
from flashbev_det.evaluation.detection.report import format_report
from flashbev_det.evaluation.submission import labelled_split
from flashbev_det.settings.verbs import Analyze


def main(settings: Analyze, output_dir: Path) -> None:
    files = {"results": settings.results, "against": settings.against}
    paths = {key: Path(file) for key, file in files.items() if file is not None}
    for key, path in paths.items():  # The first may take a while to read.
        require(path.is_file(), f"{key}: {path} is not a file")
    index = open_data(settings.data)
    split = labelled_split(index, settings.data.split)
    protocol = protocol_for(split.classes.names, settings.scoring, split.ground_truth())

    # One file at a time, since each may take gigabytes.
    runs = [analyse_file(path, index, split, protocol, settings) for path in paths.values()]
    require(
        np.array_equal(runs[0].samples, runs[-1].samples),
        f"{settings.results} and {settings.against} do not cover the same samples of {split.name} "
        f"({len(runs[0].samples)} and {len(runs[-1].samples)}): give data.split scenes that both have whole",
    )
    comparison = compare(*[(run.report, run.resampled) for run in runs]) if runs[1:] else None
    found = [*(comparison_findings(comparison) if comparison else []), *findings(runs[0])]
    pictures = [draw_sample(split, worst, max(protocol.class_range.values())) for worst in runs[0].worst]
    page = render_page(runs, comparison, found, pictures)
    with replacing_together(output_dir, written.ANALYZE) as folder:
        write_file(folder / "analysis.json", as_json(runs, comparison, found))
        write_file(folder / "report.html", page)
    print(
        format_report(dict(runs[0].report)),
        "",
        *(f"- {each.claim} {each.detail}" for each in found),
        sep="\n",
    )
    print(f"Report: {output_dir / 'report.html'}")


if __name__ == "__main__":
    run_verb("analyze")
