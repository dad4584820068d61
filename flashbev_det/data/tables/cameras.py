"""The lenses in `calibrated_sensor.json` are read, and each calibration is checked against its images."""

import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import read_json
from flashbev_det.core.geometry.lens import view_count
from flashbev_det.data.sensors.lenses import VIEWS, read_lens
from flashbev_det.data.sensors.plausibility import check_camera
from flashbev_det.data.tables.index import lens_text
from flashbev_det.data.tables.schema import Calibration, Table


def read_lenses(
    calibrations: Table[Calibration],
    sizes: np.ndarray,
    mounts: np.ndarray,
    cameras: list[str],
    notes: list[str],
) -> tuple[np.ndarray, np.ndarray]:
    """Give `Keyframes.lens` and `Keyframes.lens_fault`, flat. All arrays have a row for each image.

    The images are in the order of their samples, and within a sample in that of `cameras`.
    """
    entries = {entry["token"]: entry for entry in read_json(calibrations.path, list[dict[str, object]])}
    keys = list(zip(calibrations.values("token"), *sizes.T.tolist(), strict=True))
    lenses = {}
    faults = {}
    doubts = {}
    view_counts: dict[str, int] = {}
    # A scene's images share a calibration and a size, so few rows are new.
    for key, row in {key: row for row, key in enumerate(keys)}.items():
        token, width, height = key
        camera = cameras[row % len(cameras)]
        intrinsic = calibrations.take(np.array([row])).numbers("camera_intrinsic", 3, 3)[0]
        try:
            require(width and height, "its images have no width or height in sample_data.json")
            lens = read_lens(entries[token])
            if doubt := check_camera(intrinsic, lens, mounts[row], (width, height)):
                doubts[camera] = doubt
            require(  # The samples of a batch must have equally many images.
                view_counts.setdefault(camera, view_count(lens)) == view_count(lens),
                f"all its records must list equally many {VIEWS}",
            )
            lenses[key] = lens_text(lens)
        except UserError as error:
            faults[key] = f"{error} (record {token} of {calibrations.path.name})".encode()
    notes += [f"Camera {name}: {doubt}" for name, doubt in doubts.items()]
    texts, reasons = [np.array([found.get(key, b"") for key in keys], bytes) for found in (lenses, faults)]
    return texts, reasons
