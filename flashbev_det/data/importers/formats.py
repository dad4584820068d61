"""Each format that `import` takes has a reader here, and the keys that it heeds."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from flashbev_det.core.errors import require
from flashbev_det.data.importers.argoverse2 import find_logs, read_argoverse2
from flashbev_det.data.importers.folder import read_folder
from flashbev_det.data.importers.imported import read_imported
from flashbev_det.data.importers.kitti import read_kitti
from flashbev_det.data.importers.names import entry_of
from flashbev_det.data.importers.recordings import Recordings
from flashbev_det.data.importers.rosbag import read_rosbag
from flashbev_det.data.importers.rosbag.storage import find_bags
from flashbev_det.data.importers.sustechpoints import read_sustechpoints
from flashbev_det.data.importers.timing import tolerance_of
from flashbev_det.data.tables.origin import is_imported
from flashbev_det.settings.recordings import RecordingSource


@dataclass(frozen=True)
class Request:
    """A request is all that a reader may need."""

    source: Path
    keys: RecordingSource
    scratch: Path  # An empty folder, for the files that the source holds only in another form.
    labels: bool = True  # If this is false, the source's labels need not be read.


@dataclass(frozen=True)
class SourceFormat:
    read: Callable[[Request], Recordings]
    keys: tuple[str, ...] = ()  # Those of `RecordingSource` that have an effect.
    lists_labelled: bool = False  # Whether it gives only labelled frames, so that one without a box is empty.


FORMATS = {
    "folder": SourceFormat(
        lambda asked: read_folder(asked.source, tolerance_of(asked.keys), labels=asked.labels), ("tolerance",)
    ),
    "rosbag": SourceFormat(
        lambda asked: read_rosbag(asked.source, asked.keys, asked.scratch),
        ("rate", "tolerance", "lidar_height", "bag"),
    ),
    "dataset": SourceFormat(lambda asked: read_imported(asked.source)),
    "kitti": SourceFormat(
        lambda asked: read_kitti(asked.source, asked.keys.lidar_height),
        ("lidar_height",),
        lists_labelled=True,
    ),
    "argoverse2": SourceFormat(
        lambda asked: read_argoverse2(asked.source, asked.keys.rate, tolerance_of(asked.keys)),
        ("rate", "tolerance"),
    ),
    "sustechpoints": SourceFormat(lambda asked: read_sustechpoints(asked.source), lists_labelled=True),
}


def format_of(source: Path) -> str:
    """Tell bags, Argoverse 2 and an import from the folder format, whose folder may also keep its bags."""
    if is_imported(source):
        return "dataset"
    if any(entry_of(source, name) for name in ("rig.yaml", "rig.yml", "boxes.csv", "frames.csv")):
        return "folder"
    if find_bags(source):
        return "rosbag"
    return "argoverse2" if find_logs(source) else "folder"


def read_recordings(name: str, request: Request) -> Recordings:
    """Read a source of the format `name`, and refuse any key that would have no effect on it."""
    for key in request.keys.reading_keys():
        takers = [other for other, each in FORMATS.items() if key.partition(".")[0] in each.keys]
        require(name in takers, f"{key} is for the format {' or '.join(takers)}, and not for {name}")
    return FORMATS[name].read(request)
