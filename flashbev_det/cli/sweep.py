"""A sweep's jobs are listed in one table, with their overrides, their scores, and a mean over the seeds."""

import csv
import io
import json
import math
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from flashbev_det.core.files import Outputs, replacing_together, write_file

_SEED = "seed"
_TABLES = Outputs(
    ("sweep.md", "sweep.csv"), lambda file: file.read_bytes().lstrip(b"| ").startswith((b"job,", b"job "))
)


@dataclass(frozen=True)
class Job:
    """A job of a sweep has finished with these scores."""

    name: str  # That of its folder.
    overrides: Mapping[str, str]
    scores: Mapping[str, float]  # All of them, by their paths in `metrics.json`.
    shown: Mapping[str, str]  # The main ones' names for people.
    notes: Sequence[str]


class SweepTables:
    """This rewrites a sweep's tables after each job, so that a failure loses no row."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.folder = Path()

    def add(self, folder: Path, subfolder: str, overrides: Sequence[str]) -> None:
        """Add the job that has just finished, unless it has no scores."""
        from flashbev_det.evaluation.detection.report import all_scores, main_scores  # It loads NumPy.

        file = folder / subfolder / "metrics.json"
        if not file.is_file():
            return
        report = json.loads(file.read_bytes())
        given = {key.lstrip("+"): value for key, _, value in (each.partition("=") for each in overrides)}
        self.jobs.append(Job(subfolder, given, all_scores(report), main_scores(report), report["notes"]))
        self.folder = folder
        with replacing_together(folder, _TABLES) as staged:
            write_file(staged / "sweep.md", f"{self.table()}\n")
            write_file(staged / "sweep.csv", self._sheet())

    def table(self) -> str:
        """Lay out the main scores in Markdown. The jobs that differ only in their seed stand together."""
        swept = self._swept()
        shown = {key: name for job in self.jobs for key, name in job.shown.items()}
        groups: dict[tuple[str, ...], list[int]] = {}
        for number in range(len(self.jobs)):
            groups.setdefault(tuple(swept[key][number] for key in swept if key != _SEED), []).append(number)

        rows = []
        for numbers in groups.values():
            jobs = [self.jobs[number] for number in numbers]
            for number, job in zip(numbers, jobs, strict=True):
                scores = [_mean([job], key) for key in shown]
                rows.append([job.name, *(values[number] for values in swept.values()), *scores])
            if _SEED in swept and len(jobs) > 1:
                shared = [f"{len(jobs)} seeds" if key == _SEED else swept[key][numbers[0]] for key in swept]
                rows.append(["mean", *shared, *(_mean(jobs, key) for key in shown)])
        lines = [tabulate(rows, ["job", *swept, *shown.values()], "github", disable_numparse=True)]
        if len(rows) > len(self.jobs):
            lines.append("A mean has the seeds' standard deviation beside it.")
        return "\n\n".join([*lines, "\n".join(self._notes())]).rstrip()

    def _sheet(self) -> str:
        """Write a row for each job, with all its scores."""
        swept = self._swept()
        keys = list({key: None for job in self.jobs for key in job.scores})
        writer = csv.writer(text := io.StringIO())
        writer.writerow(["job", *swept, *keys])
        for number, job in enumerate(self.jobs):
            overrides = [values[number] for values in swept.values()]
            writer.writerow([job.name, *overrides, *(job.scores.get(key) for key in keys)])
        return text.getvalue()

    def _swept(self) -> dict[str, list[str]]:
        """Give each job's value of the keys that differ between the jobs."""
        keys = {key: None for job in self.jobs for key in job.overrides}
        columns = {key: [job.overrides.get(key, "").strip("'\"") for job in self.jobs] for key in keys}
        return {key: _shortened(values) for key, values in columns.items() if len(set(values)) > 1}

    def _notes(self) -> list[str]:
        """Give the jobs' notes once each, and name the jobs of those that not all have."""
        having: dict[str, list[str]] = {}
        for job in self.jobs:
            for note in job.notes:
                having.setdefault(note, []).append(job.name)
        return [
            f"- {note}" if len(names) == len(self.jobs) else f"- Only job {', '.join(names)}: {note}"
            for note, names in having.items()
        ]


def _mean(jobs: Sequence[Job], key: str) -> str:
    """Write a score's mean and any standard deviation, or a dash if one of the jobs lacks it."""
    values = [job.scores.get(key, math.nan) for job in jobs]
    if not all(map(math.isfinite, values)):
        return "-"
    return f"{statistics.fmean(values):.4f}" + (f" ± {statistics.stdev(values):.4f}" if values[1:] else "")


def _shortened(values: list[str]) -> list[str]:
    """Cut absolute paths down to the part in which they differ, since people share these tables."""
    paths = [value for value in values if Path(value).is_absolute()]
    shared = os.path.commonpath([Path(path).parent for path in paths]) if paths else ""
    return [os.path.relpath(value, shared) if value in paths else value for value in values]
