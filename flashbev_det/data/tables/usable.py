"""These checks find, before a model's first step, which of a split's samples it can use."""

import logging
from contextlib import suppress

import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.data.sensors.image_files import open_image
from flashbev_det.data.sensors.plausibility import check_count, check_intervals, check_views
from flashbev_det.data.sensors.radar import MAX_AGE, read_sweep
from flashbev_det.data.sensors.radar_sweeps import Sweep
from flashbev_det.data.tables.root import Index

log = logging.getLogger(__name__)

_FRAMES_TRIED = 8


def spread(samples: np.ndarray, most: int = _FRAMES_TRIED) -> np.ndarray:
    """Pick a few of the `samples`, evenly spaced, to judge them all by."""
    return samples[:: max(-(-len(samples) // most), 1)]


def dataset_intensities(index: Index) -> np.ndarray:
    """Read the intensities of a few scans from all over a dataset, so that its splits get one scale."""
    found = [np.empty(0, np.float32)]
    for sample in spread(np.flatnonzero(index.has_scan)):
        with suppress(UserError):  # A damaged scan is named by the run that needs it.
            found.append(index.read_scan(sample)[:, 3])
    return np.concatenate(found)


def posed_sweeps(index: Index, most: int) -> list[tuple[Sweep, np.ndarray]]:
    """Read the radars' newest sweeps of up to `most` frames, each with its frame's pose."""
    frames = index.keyframes
    return [
        (sweep, frames.global_from_ego[sample])
        for sample in spread(np.flatnonzero(index.radars.find(frames.token) >= 0), most).tolist()
        for sweep in index.read_sweeps(sample, 1, frames.timestamp[sample], np.eye(4))
    ]


def with_images(index: Index, rows: np.ndarray, split: str, notes: list[str], alone: bool) -> np.ndarray:
    """Keep the keyframes of `rows` that have an image, after a look at their calibration and first files.

    Here and below, a sample in which the sensor recorded nothing stays, unless a model reads that `alone`.
    """
    require(
        index.cameras,
        f"the model needs cameras, but {index.root / index.version} has none, or data.cameras is empty",
    )
    check_count(len(index.cameras))
    frames = index.keyframes
    rows = _with_files(index, rows, frames.image_file[rows], "image", notes, alone)
    has_images = (frames.image_file[rows] != b"").any()
    require(has_images, f"{index.root / 'samples'} has no camera images of the split {split}")
    check_lenses(index, rows)
    check_views(frames.lenses(rows[0]))
    for file, size in zip(frames.image_file[rows[0]], frames.image_size[rows[0]].tolist(), strict=True):
        if file:
            with open_image(index.root / file.decode(), tuple(size)):
                pass
    if len(dropped := np.argwhere((frames.image_file[rows] == b"") & frames.image_size[rows].any(-1))):
        row, camera = dropped[0]
        notes.append(
            f"{len(dropped)} camera frames of {split} were dropped, the first by {index.cameras[camera]} in "
            f"sample {frames.token[rows[row]]}. Their samples are seen by the other cameras only."
        )
    return rows


def with_scans(
    index: Index, rows: np.ndarray, sweeps: int, split: str, notes: list[str], alone: bool
) -> np.ndarray:
    """Keep the keyframes of `rows` that have a scan, after a look at their times and at the first file."""
    require(len(index.scans), f"{index.root / index.version} has no LiDAR, which this model needs")
    frames = index.keyframes
    scans = index.scans
    files = scans.file[scans.history(frames.scan[rows], sweeps)]
    newest = scans.lidar_count, "data.sweeps=1"
    rows = _with_files(index, rows, files, "scan", notes, alone, newest)
    recorded = rows[scans.is_recorded(frames.scan[rows])]
    require(len(recorded), f"{index.root / 'samples'} has no LiDAR scans of the split {split}")
    if sweeps > 1:
        check_sweep_times(index, frames.scan[rows], "; data.sweeps=1 does without sweeps")
    index.read_scan(recorded[0])
    if fault := _lens_fault(index, rows):
        log.warning("Pictures leave out %s", fault)
    return rows


def with_radar(
    index: Index, rows: np.ndarray, sweeps: int, split: str, notes: list[str], alone: bool
) -> np.ndarray:
    """Keep the keyframes of `rows` that have a radar sweep, after a look at the times and the first file."""
    radars = index.radars
    frames = index.keyframes
    require(len(radars.channels), f"{index.root / index.version} has no radar, which this model needs")
    files = radars.sweeps.file[radars.history(frames.token[rows], sweeps)].reshape(len(rows), -1)
    newest = len(radars.channels), "data.radar_sweeps=1"
    rows = _with_files(index, rows, files, "radar sweep", notes, alone, newest)
    latest = radars.history(frames.token[rows], 1)[:, 0]
    require((latest >= 0).any(), f"{index.root / 'samples'} has no radar sweeps of the split {split}")
    check_radar_times(index, rows)
    read_sweep(index.root / radars.sweeps.file[latest[latest >= 0][0]].decode())
    if len(
        dropped := np.argwhere((latest < 0) & (latest >= 0).any(1, keepdims=True) & _has_radars(index, rows))
    ):
        row, radar = dropped[0]
        notes.append(
            f"{len(dropped)} radar sweeps of {split} were dropped, the first by {radars.channels[radar]} in "
            f"sample {frames.token[rows[row]]}. Their samples have the other radars' only."
        )
    notes += radars.remarks.tolist()
    return rows


def _has_radars(index: Index, rows: np.ndarray) -> np.ndarray | bool:
    """Tell which of the radars (S, R) each sample's rig has. Those of joined datasets may lack some."""
    if not index.members:
        return True
    is_recorded = index.radars.history(index.keyframes.token, 1)[:, 0] >= 0
    counts = [len(own.keyframes) for _, own in index.members]
    return np.repeat([own.any(0) for own in np.split(is_recorded, np.cumsum(counts)[:-1])], counts, axis=0)[
        rows
    ]


def with_any_sensor(
    index: Index, rows: np.ndarray, images: bool, lidar: bool, radar: bool, notes: list[str]
) -> np.ndarray:
    """Keep those keyframes of `rows` in which any of a model's several sensors recorded something."""
    frames = index.keyframes
    recorded = images & (frames.image_file[rows] != b"").any(1)
    if lidar:
        recorded |= index.scans.is_recorded(frames.scan[rows])
    if radar:
        recorded |= (index.radars.history(frames.token[rows], 1)[:, 0] >= 0).any(1)
    if not recorded.all():
        notes.append(f"{np.sum(~recorded)} samples have none of the model's sensors, and are left out.")
    return rows[recorded]


def check_radar_times(index: Index, rows: np.ndarray) -> None:
    """Refuse a radar sweep that is far from its sample's time, since a point's age is a model's input."""
    frames = index.keyframes
    radars = index.radars
    latest = radars.history(frames.token[rows], 1)[:, 0]
    ages = np.abs(frames.timestamp[rows, None] - radars.sweeps.timestamp[latest]) / 1e6 * (latest >= 0)
    if len(late := np.argwhere(ages > MAX_AGE)):
        row, radar = late[0]
        raise UserError(
            f"{index.root / index.version / 'sample_data.json'}: the sweep of {radars.channels[radar]} is "
            f"{ages[row, radar]:.3g} seconds from its sample {frames.token[rows[row]]}; "
            "timestamps must be in microseconds, on one clock"
        )


def check_lenses(index: Index, rows: np.ndarray | list[int] | slice) -> None:
    """Refuse a faulty lens. The index only records it, since LiDAR models and the scorer need no camera."""
    if fault := _lens_fault(index, rows):
        raise UserError(fault + _without(index, (index.keyframes.lens_fault[rows] != b"").any(0)))


def check_sweep_times(index: Index, scans: np.ndarray, remedy: str = "") -> None:
    """Refuse implausible times between scans, since a point's age is a model's input."""
    times = index.scans.timestamp
    previous = index.scans.previous[scans]
    try:
        check_intervals((times[scans] - times[previous])[previous != scans], "successive scans")
    except UserError as error:
        raise UserError(f"{index.root / index.version / 'sample_data.json'}: {error}{remedy}") from None


def _lens_fault(index: Index, rows: np.ndarray | list[int] | slice) -> str | None:
    faults = index.keyframes.lens_fault[rows]
    if not len(found := np.argwhere(faults != b"")):
        return None
    row, camera = found[0]
    return f"camera {index.cameras[camera]} of {index.root / index.version}: {faults[row, camera].decode()}"


def _without(index: Index, unusable: np.ndarray) -> str:
    """Give the advice to leave out some cameras, if any others remain."""
    others = [name for name, bad in zip(index.cameras, unusable, strict=True) if not bad]
    return f"; data.cameras=[{','.join(others)}] does without it" if others else ""


def _with_files(
    index: Index,
    rows: np.ndarray,
    files: np.ndarray,
    kind: str,
    notes: list[str],
    alone: bool,
    newest: tuple[int, str] | None = None,
) -> np.ndarray:
    """Keep the `rows` that recorded any of their `files` (S, K). A scene must have all of those, or none.

    If later columns are earlier sweeps, `newest` says how many are not, and what setting needs only those.
    """
    scene = index.keyframes.scene[rows]
    exists = index.files.exist(files)
    recorded = files != b""
    present = np.isin(scene, np.unique(scene[exists.any(1)]))
    missing = present[:, None] & recorded & ~exists
    if missing.any():
        row, column = np.argwhere(missing)[0]
        remedy = "; flashbev check lists them"
        if newest and not missing[:, : newest[0]].any():
            remedy = f"; {newest[1]} does without sweeps"
        elif kind == "image" and not exists[:, column].any():
            remedy = _without(index, missing.any(0)) or remedy
        raise UserError(
            f"the {kind} {index.root / files[row, column].decode()} of sample "
            f"{index.keyframes.token[rows[row]]} is missing, though {scene[row]} has other "
            f"{kind}s ({missing.sum()} missing in all){remedy}"
        )
    if len(empty := rows[~recorded.any(1)]):
        first = index.keyframes.token[empty[0]]
        fate = "are left out" if alone else "have the other sensors only"
        notes.append(f"{len(empty)} samples recorded no {kind}, and {fate}. The first is {first}.")
    if alone:
        return rows[present & recorded.any(1)]
    return rows[present | ~np.isin(scene, scene[recorded.any(1)])]
