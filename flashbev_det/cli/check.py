"""`flashbev check` lists a dataset's missing and undecodable files, and fails if one would stop a run."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
from tabulate import tabulate

from flashbev_det.cli import written
from flashbev_det.cli.program import run_verb
from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import replacing_together, write_file
from flashbev_det.data.check import FileFault, check_files, lens_remarks
from flashbev_det.data.tables.root import check_classes, open_data
from flashbev_det.data.tables.splits import select_split, split_remarks
from flashbev_det.data.tables.usable import check_lenses, check_radar_times, check_sweep_times
from flashbev_det.settings.verbs import Check

_MOST_PRINTED = 30


def main(settings: Check, output_dir: Path) -> None:
    data = settings.data
    index = open_data(data)
    check_classes(index)
    chosen = index if data.split is None else select_split(index, data.split)
    frames = chosen.keyframes
    notes = split_remarks(index) if data.split is None else []
    require(
        index.cameras or len(index.scans) or len(index.radars.channels),
        "data.cameras is empty, and there is no LiDAR or radar to check",
    )
    findings = check_files(index, sorted(set(frames.scene.tolist())), settings.workers)
    faulty = [finding for finding in findings if _lines(finding)]
    report = _write_report(faulty, index.root, output_dir)

    print(f"{index.root / index.version}: {len(frames)} samples\n{_summary(findings)}")
    lines = [
        line for finding in sorted(faulty, key=lambda each: not each.stops_a_run) for line in _lines(finding)
    ]
    more = [f"and {len(lines) - _MOST_PRINTED} more"] if len(lines) > _MOST_PRINTED else []
    print(*lines[:_MOST_PRINTED], *more, *notes, *lens_remarks(chosen), f"Report: {report}", sep="\n")
    check_lenses(chosen, slice(None))
    if any(finding.stops_a_run for finding in faulty):
        raise UserError(
            "files are missing or undecodable: fetch them again, or leave their scenes out. "
            f"The first is of {lines[0]}"
        )
    require(any(not finding.absent for finding in findings), f"{index.root} has none of the sensor files")
    if len(index.scans):
        check_sweep_times(index, frames.scan)
    check_radar_times(chosen, np.arange(len(frames)))


def _write_report(faults: list[FileFault], root: Path, output_dir: Path) -> Path:
    """Write `check.json`. It names files from the dataset's root, where the readers give whole paths."""
    listed = json.dumps([asdict(fault) for fault in faults], indent=2)
    if root.is_absolute():
        listed = listed.replace(json.dumps(f"{root}/")[1:-1], "")
    with replacing_together(output_dir, written.CHECK) as folder:
        write_file(folder / "check.json", listed)
    return output_dir / "check.json"


def _summary(findings: list[FileFault]) -> str:
    """Count each sensor's files in a table."""
    rows = []
    for sensor in dict.fromkeys(finding.sensor for finding in findings):
        own = [
            (f.files, len(f.missing), len(f.undecodable), f.absent) for f in findings if f.sensor == sensor
        ]
        rows.append([sensor, *map(sum, zip(*own, strict=True))])
    return tabulate(rows, ["sensor", "files", "missing", "undecodable", "scenes not downloaded"])


def _lines(finding: FileFault) -> list[str]:
    """Describe each fault of one sensor in one scene."""
    faults = [*finding.miscalibrated, *finding.undecodable]
    if finding.absent and finding.missing:
        faults.append(f"all {finding.files} files are missing")
    else:
        faults += [f"{file} is missing" for file in finding.missing]
    if finding.dropped:
        faults.append(f"{finding.dropped} of its frames were dropped, which stops no run")
    return [f"{finding.scene}, {finding.sensor}: {fault}" for fault in faults]


if __name__ == "__main__":
    run_verb("check")
