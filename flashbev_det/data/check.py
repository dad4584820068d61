"""`flashbev check` finds the files that a run would miss, fail to decode, or refuse for their calibration."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from joblib import Parallel, delayed
from tqdm import tqdm

from flashbev_det.core.errors import UserError
from flashbev_det.data.sensors.image_files import open_image
from flashbev_det.data.sensors.lidar import read_scan
from flashbev_det.data.sensors.radar import read_sweep
from flashbev_det.data.tables.root import Index

# These stand in the place of a sensor's name.
SCANS = "LiDAR"
SWEEPS = "LiDAR sweeps"
RADAR_SWEEPS = "radar sweeps"


@dataclass
class FileFault:
    """This lists what is wrong with one sensor's files in one scene, which may be nothing."""

    sensor: str
    scene: str
    files: int
    missing: list[str]
    undecodable: list[str] = field(default_factory=list)  # Messages, each of which names its file.
    miscalibrated: list[str] = field(default_factory=list)  # Messages, each of which names its record.
    dropped: int = 0  # Samples in which the sensor recorded nothing, which a run does without.
    absent: bool = False  # Whether the scene has no file of this kind at all, as in a partial download.

    @property
    def stops_a_run(self) -> bool:
        return bool(self.undecodable or self.miscalibrated or (self.missing and not self.absent))


def check_files(index: Index, scenes: list[str], workers: int) -> list[FileFault]:
    """Decode the keyframes' images, and all scans and radar sweeps of `scenes`. No run reads more."""
    entries = [entry for scene in scenes for entry in _files(index, scene)]
    exists = index.files.exist(np.concatenate([files for _, files, _ in entries]))
    findings = []
    jobs = []
    start = 0
    radars = index.radars.channels.tolist()
    for finding, files, sizes in entries:
        there = exists[start : start + len(files)]
        start += len(files)
        finding.missing = [file.decode() for file in files[~there] if file]
        findings.append(finding)
        is_radar = finding.sensor in (*radars, RADAR_SWEEPS)
        jobs.append(delayed(_decode)(index, files[there], None if sizes is None else sizes[there], is_radar))

    def kind(finding: FileFault) -> tuple[str, str]:
        if finding.sensor in (SCANS, SWEEPS, RADAR_SWEEPS):
            return finding.scene, finding.sensor
        return finding.scene, "radars" if finding.sensor in radars else "cameras"

    present = {kind(finding) for finding in findings if len(finding.missing) < finding.files}
    faults = Parallel(workers or -1, prefer="threads", return_as="generator")(jobs)
    for finding, messages in zip(findings, tqdm(faults, "Decoding", len(jobs), disable=None), strict=True):
        finding.undecodable = messages
        finding.absent = kind(finding) not in present
    return findings


def lens_remarks(index: Index) -> list[str]:
    """Say how much of its field each camera with a lens keeps, by the first of its calibrations."""
    frames = index.keyframes
    remarks = []
    for column, camera in enumerate(index.cameras):
        row = int((frames.lens[:, column] != b"").argmax())
        if lens := frames.lenses(row)[column]:
            size = tuple(frames.image_size[row, column].tolist())
            seen, kept = lens.fields(frames.intrinsics[row, column], size)
            remarks.append(f"Camera {camera} sees {seen:.0f} degrees across; undistorted, {kept:.0f} remain.")
    return remarks


def _files(index: Index, scene: str) -> Iterator[tuple[FileFault, np.ndarray, np.ndarray | None]]:
    """Give for each sensor what the tables alone show, its files, and for images their sizes."""

    def finding(sensor: str, files: np.ndarray, faults: Iterable[bytes] = ()) -> FileFault:
        recorded = int((files != b"").sum())
        messages = sorted({fault.decode() for fault in faults if fault})
        is_spare = index.members and not recorded  # Another of the joined datasets has this sensor.
        dropped = 0 if is_spare else len(files) - recorded
        return FileFault(sensor, scene, recorded, [], miscalibrated=messages, dropped=dropped)

    frames = index.keyframes[index.keyframes.scene == scene]
    for column, camera in enumerate(index.cameras):
        files = frames.image_file[:, column]
        yield finding(camera, files, frames.lens_fault[:, column]), files, frames.image_size[:, column]
    if len(index.scans):
        partners = index.scans.partners[frames.scan].ravel()
        keyed = np.concatenate([frames.scan, partners[index.scans.file[partners] != b""]])
        files = index.scans.file[keyed]
        yield finding(SCANS, files), files, None
        if len(files := index.scans.file[_earlier(keyed, index.scans.previous)]):
            yield finding(SWEEPS, files), files, None

    sweeps = index.radars.sweeps
    latest = index.radars.history(frames.token, 1)[:, 0]
    for radar, files in zip(index.radars.channels.tolist(), sweeps.file[latest.T], strict=True):
        yield finding(radar, files), files, None
    if len(files := sweeps.file[_earlier(np.append(latest, -1), sweeps.previous)]):
        yield finding(RADAR_SWEEPS, files), files, None


def _earlier(rows: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """List the other rows that the chains of `previous` lead to from these, in their order."""
    reached = rows
    while len(more := np.setdiff1d(previous[reached], reached)):
        reached = np.concatenate([reached, more])
    return np.sort(reached[len(rows) :])


def _decode(index: Index, files: np.ndarray, sizes: np.ndarray | None, is_radar: bool) -> list[str]:
    faults = []
    for number, file in enumerate(files):
        try:
            if is_radar:
                read_sweep(index.root / file.decode())
            elif sizes is None:
                read_scan(index.root / file.decode(), index.scan_layout)
            else:
                with open_image(index.root / file.decode(), tuple(sizes[number].tolist())) as image:
                    image.draft("L", (1, 1))  # Still reads every byte.
                    image.load()
        except UserError as error:
            faults.append(str(error))
    return faults
