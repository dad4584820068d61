"""`flashbev check`."""

import json
from dataclasses import asdict
from pathlib import Path

from tabulate import tabulate

from flashbev_det.data.check import Finding, check_files
from flashbev_det.data.root import open_data
from flashbev_det.data.splits import select_split
from flashbev_det.errors import require
from flashbev_det.settings.verbs import Check

_MOST_PRINTED = 30


def main(settings: Check, output_dir: Path) -> None:
    data, index = settings.data, open_data(settings.data)
    frames = index.keyframes if data.split is None else select_split(index, data.split).keyframes
    require(len(frames), f"{index.root / index.version} has no samples")
    findings = check_files(index, sorted(set(frames.scene.tolist())), settings.workers)
    report = output_dir / "check.json"
    faulty = [finding for finding in findings if finding.missing or finding.undecodable]
    report.write_text(json.dumps([asdict(finding) for finding in faulty], indent=2))

    print(f"{index.root / index.version}: {len(frames)} samples\n{_summary(findings)}")
    lines = [
        line for finding in sorted(faulty, key=lambda each: not each.stops_a_run) for line in _lines(finding)
    ]
    more = [f"and {len(lines) - _MOST_PRINTED} more"] if len(lines) > _MOST_PRINTED else []
    print(*lines[:_MOST_PRINTED], *more, f"Report: {report}", sep="\n")
    require(
        not any(finding.stops_a_run for finding in faulty),
        "these files are missing or undecodable: fetch them again, or leave their scenes out",
    )
    require(any(not finding.absent for finding in findings), f"{index.root} has none of the sensor files")


def _summary(findings: list[Finding]) -> str:
    rows = []
    for sensor in dict.fromkeys(finding.sensor for finding in findings):
        own = [
            (f.files, len(f.missing), len(f.undecodable), f.absent) for f in findings if f.sensor == sensor
        ]
        rows.append([sensor, *map(sum, zip(*own, strict=True))])
    return tabulate(rows, ["sensor", "files", "missing", "undecodable", "scenes not downloaded"])


def _lines(finding: Finding) -> list[str]:
    faults = (
        [f"all {finding.files} files are missing"]
        if finding.absent
        else [f"{file} is missing" for file in finding.missing]
    )
    return [f"{finding.scene}, {finding.sensor}: {fault}" for fault in [*faults, *finding.undecodable]]
