"""Finds the files that a run would miss, or fail to decode."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from tqdm import tqdm

from flashbev_det.data.files import files_exist
from flashbev_det.data.images import open_image
from flashbev_det.data.root import Index
from flashbev_det.data.scans import read_scan
from flashbev_det.errors import UserError

SCANS, SWEEPS = "LiDAR", "LiDAR sweeps"


@dataclass
class Finding:
    """About one sensor in one scene."""

    sensor: str
    scene: str
    files: int
    missing: list[str]
    undecodable: list[str] = field(default_factory=list)  # Messages, each of which names its file.
    absent: bool = False  # Whether the scene has no file of this kind at all, as in a partial download.

    @property
    def stops_a_run(self) -> bool:
        return bool(self.undecodable or (self.missing and not self.absent))


def check_files(index: Index, scenes: list[str], workers: int) -> list[Finding]:
    """Decodes the keyframes' images and all scans of `scenes`. Nothing else is ever read."""
    entries = [entry for scene in scenes for entry in _files(index, scene)]
    exists = files_exist(index.root, np.concatenate([files for _, _, files, _ in entries]))
    findings, jobs, start = [], [], 0
    for sensor, scene, files, sizes in entries:
        there, start = exists[start : start + len(files)], start + len(files)
        missing = [file.decode() or "a record in sample_data.json" for file in files[~there]]
        findings.append(Finding(sensor, scene, len(files), missing))
        jobs.append(delayed(_decode)(index.root, files[there], None if sizes is None else sizes[there]))

    def kind(finding: Finding) -> tuple[str, str]:
        return finding.scene, finding.sensor if finding.sensor in (SCANS, SWEEPS) else "cameras"

    present = {kind(finding) for finding in findings if len(finding.missing) < finding.files}
    faults = Parallel(workers or -1, prefer="threads", return_as="generator")(jobs)
    for finding, messages in zip(findings, tqdm(faults, "Decoding", len(jobs), disable=None), strict=True):
        finding.undecodable, finding.absent = messages, kind(finding) not in present
    return findings


def _files(index: Index, scene: str) -> Iterator[tuple[str, str, np.ndarray, np.ndarray | None]]:
    """Each sensor, the scene, its files, and for images their sizes."""
    frames = index.keyframes[index.keyframes.scene == scene]
    for column, camera in enumerate(index.cameras):
        yield camera, scene, frames.image_file[:, column], frames.image_size[:, column]
    if len(index.scans):
        reached = frames.scan
        while len(earlier := np.setdiff1d(index.scans.previous[reached], reached)):
            reached = np.concatenate([reached, earlier])
        yield SCANS, scene, index.scans.file[frames.scan], None
        if len(reached) > len(frames):
            yield SWEEPS, scene, index.scans.file[np.sort(reached[len(frames) :])], None


def _decode(root: Path, files: np.ndarray, sizes: np.ndarray | None) -> list[str]:
    faults = []
    for number, file in enumerate(files):
        try:
            if sizes is None:
                read_scan(root / file.decode())
            else:
                with open_image(root / file.decode(), tuple(sizes[number].tolist())) as image:
                    image.draft("L", (1, 1))  # Still reads every byte.
                    image.load()
        except UserError as error:
            faults.append(str(error))
    return faults
