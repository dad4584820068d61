"""nuScenes' test server takes a zipped submission file, and has rules on how it was made."""

import zipfile
from pathlib import Path

from flashbev_det.core.classes import NUSCENES
from flashbev_det.core.files import replacing
from flashbev_det.data.tables.labels import SPLITS
from flashbev_det.data.tables.splits import Split
from flashbev_det.settings.data import DataSettings

_MARK = b"Written by flashbev eval."
_WINDOW = 0.55  # The rule is about half a second of past data, with up to 10 past scans.
_KEYFRAME_RATE = 2
_LIDAR_RATE = 20
_RADAR_RATE = 13


def is_for_server(split: Split) -> bool:
    """Tell whether a split is of nuScenes' test scenes, with the classes that the server knows."""
    has_test_scenes = set(split.keyframes.scene.tolist()) <= set(SPLITS["test"])
    return has_test_scenes and not split.imported and set(split.classes.names) <= set(NUSCENES.names)


def write_zip(results: Path) -> None:
    """Zip a submission file, beside it."""
    with (
        replacing(results.with_suffix(".zip")) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.write(results, results.name)
        archive.comment = _MARK


def is_our_zip(file: Path) -> bool:
    """Tell a file that `write_zip` wrote from one that a user has zipped."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.comment == _MARK
    except zipfile.BadZipFile:
        return False


def broken_rules(split: Split, samples: int, data: DataSettings, past_frames: int) -> list[str]:
    """Say why the server would refuse a submission of `samples`, or why it would break the rules."""
    faults = []
    if samples < len(split.keyframes) or len(set(split.keyframes.scene)) < len(SPLITS["test"]):
        faults.append(f"The server needs every sample of the {len(SPLITS['test'])} test scenes.")
    sweeps = max(((data.sweeps or 1) - 1) / _LIDAR_RATE, ((data.radar_sweeps or 1) - 1) / _RADAR_RATE)
    if (seconds := past_frames / _KEYFRAME_RATE + sweeps) > _WINDOW:
        faults.append(f"This model looks {seconds:.2f} s back, and the server's rules allow about 0.5 s.")
    return faults
