"""The arrays of several datasets are joined into those of one, though their rigs may differ.

A sample has as many cameras, LiDARs and radars as the largest rig. A smaller rig's spare places are filled
like those of a sensor that dropped a frame.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from flashbev_det.core.errors import require
from flashbev_det.core.geometry.region import Coverage
from flashbev_det.core.geometry.rows import Rows
from flashbev_det.data.tables.index import Annotations, Keyframes, RadarFiles, Radars, Scans


@dataclass(frozen=True)
class Member:
    """A member is one of the datasets. Their scenes, samples and files may have equal names."""

    name: str
    folder: Path  # From the common root.

    def named(self, names: np.ndarray | Sequence[str]) -> np.ndarray:
        """Give the joined names of its scenes or samples."""
        return np.char.add(f"{self.name}:", np.asarray(names, str))

    def files(self, files: np.ndarray) -> np.ndarray:
        """Give its files from the common root. A dropped one stays empty."""
        prefixed = np.char.add(f"{self.folder}/".encode(), files)
        return np.where((files == b"") | np.char.startswith(files, b"/"), files, prefixed)


def members_of(roots: Sequence[Path]) -> tuple[Path, list[Member]]:
    """Give the folder that holds all these datasets, and name each after its own."""
    folders = [root.resolve() for root in roots]
    require(len(set(folders)) == len(folders), "data.root lists a dataset twice")
    common = Path(os.path.commonpath(folders))
    names = [folder.name for folder in folders]
    names = [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names, 1)]
    return common, [
        Member(name, folder.relative_to(common)) for name, folder in zip(names, folders, strict=True)
    ]


def shared_places(rigs: Sequence[Sequence[str]]) -> tuple[list[str], list[np.ndarray]]:
    """Give the rigs' sensors of one kind as few places as the largest needs, and equal names the same one.

    Returns:
        The places' names, as in "front|bow", and for each rig its sensor at each place, or -1.
    """
    places: list[list[str]] = [[] for _ in range(max(map(len, rigs)))]
    columns = []
    for rig in rigs:
        known = [next((rig.index(name) for name in names if name in rig), -1) for names in places]
        known = [column if known.index(column) == place else -1 for place, column in enumerate(known)]
        others = (column for column in range(len(rig)) if column not in known)
        columns.append(np.array([next(others, -1) if column < 0 else column for column in known], int))
        for names, column in zip(places, columns[-1], strict=True):
            names += [rig[column]] if column >= 0 and rig[column] not in names else []
    return ["|".join(names) for names in places], columns


def join_samples(
    members: Sequence[Member],
    keyframes: Sequence[Keyframes],
    scans: Sequence[Scans],
    cameras: Sequence[np.ndarray],
) -> tuple[Keyframes, Scans]:
    """Join the keyframes and their scans. `cameras` are each member's columns from `shared_places`."""
    lidars = max(own.lidar_count if len(own) else 0 for own in scans)
    all_frames: list[Keyframes] = []
    all_scans: list[Scans] = []
    for member, frames, own, columns in zip(members, keyframes, scans, cameras, strict=True):
        if lidars and not len(own):  # A scan without a file still gives a cloud its frame and its time.
            own = own.with_blanks(frames.timestamp, frames.global_from_ego)
            frames = replace(frames, scan=np.arange(len(frames)))
        if lidars > own.lidar_count:
            partners = np.pad(own.partners, [(0, 1), (0, lidars - own.lidar_count)], constant_values=len(own))
            own = replace(own.with_blanks(np.zeros(1), np.eye(4)[None]), partners=partners)
        first_scan = sum(map(len, all_scans))
        all_scans.append(
            replace(
                own,
                file=member.files(own.file),
                previous=own.previous + first_scan,
                partners=own.partners + first_scan,
            )
        )
        all_frames.append(
            replace(
                _with_places(replace(frames, image_file=member.files(frames.image_file)), columns),
                token=member.named(frames.token),
                scene=member.named(frames.scene),
                previous=_shifted(frames.previous, sum(map(len, all_frames))),
                scan=frames.scan + first_scan,
            )
        )
    return Rows.joined(all_frames), Rows.joined(all_scans)


def _with_places(frames: Keyframes, columns: np.ndarray) -> Keyframes:
    """Put the cameras at their places. A spare one has no file and no size, and sees nothing."""
    spare: dict[str, ArrayLike] = {
        "image_file": b"",
        "image_size": 0,
        "intrinsics": 0,
        "lens": b"",
        "lens_fault": b"",
        "global_from_camera": frames.global_from_ego[:, None],
        "ego_from_camera": np.eye(4),
    }
    padded = {}
    for name, value in spare.items():
        values = getattr(frames, name)
        padded[name] = np.concatenate(
            [values, np.broadcast_to(value, (len(frames), 1, *values.shape[2:]))], 1
        )
    return replace(frames, **padded).with_cameras(columns.tolist())


def _shifted(rows: np.ndarray, first: int) -> np.ndarray:
    return np.where(rows < 0, -1, rows + first)


def join_annotations(
    annotations: Sequence[Annotations], categories: Sequence[np.ndarray], samples: Sequence[int]
) -> tuple[np.ndarray, Annotations]:
    """Join the categories, and the annotations of members that have so many `samples`."""
    names = np.unique(np.concatenate(categories))
    parts = []
    first_instance = 0
    for own, own_names, first in zip(annotations, categories, np.cumsum([0, *samples[:-1]]), strict=True):
        boxes = replace(own.boxes, sample=own.boxes.sample + first)
        category = np.searchsorted(names, own_names)[own.category]
        parts.append(replace(own, boxes=boxes, category=category, instance=own.instance + first_instance))
        first_instance += own.instance.max(initial=-1) + 1
    return names, Rows.joined(parts)


def join_coverages(coverages: Sequence[Coverage]) -> Coverage:
    """Join labelled regions. A repeated wedge and a frustum of zeros change none."""
    wedges = max(each.apex.shape[1] for each in coverages)
    frusta = max(each.frusta.shape[1] for each in coverages)
    parts = []
    for each in coverages:
        more = [(0, 0), (0, wedges - each.apex.shape[1]), (0, 0)]
        padded = np.pad(each.frusta, [(0, 0), (0, frusta - each.frusta.shape[1]), (0, 0), (0, 0)])
        parts.append(
            replace(
                each,
                apex=np.pad(each.apex, more, "edge"),
                bearing=np.pad(each.bearing, more, "edge"),
                frusta=padded,
            )
        )
    return Rows.joined(parts)


def join_radars(members: Sequence[Member], radars: Sequence[Radars]) -> Radars:
    """Join the radars. The last row of their arrays still stands for what was not recorded."""
    channels, columns = shared_places([each.channels.tolist() for each in radars])
    sweeps: list[RadarFiles] = []
    latest = []
    for member, own, places in zip(members, radars, columns, strict=True):
        first = sum(map(len, sweeps))
        latest.append(
            _shifted(np.pad(own.latest[:-1], [(0, 0), (0, 1)], constant_values=-1)[:, places], first)
        )
        sweeps.append(
            replace(
                own.sweeps, file=member.files(own.sweeps.file), previous=_shifted(own.sweeps.previous, first)
            )
        )
    token = np.concatenate([member.named(own.token) for member, own in zip(members, radars, strict=True)])
    order = np.append(token.argsort(), len(token))
    return Radars(
        channels=np.array(channels, str),
        remarks=np.concatenate([own.remarks for own in radars]),
        token=token[order[:-1]],
        latest=np.concatenate([*latest, np.full((1, len(channels)), -1)])[order],
        global_from_ego=np.concatenate([*(own.global_from_ego[:-1] for own in radars), [np.eye(4)]])[order],
        timestamp=np.concatenate([*(own.timestamp[:-1] for own in radars), [0]])[order],
        sweeps=Rows.joined(sweeps),
    )
