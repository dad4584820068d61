"""The lenses in `calibrated_sensor.json`, and whether each calibration fits its images."""

from typing import Any

import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import read_json
from flashbev_det.core.geometry.lens import view_count
from flashbev_det.data.sensors import plausibility as plausible
from flashbev_det.data.sensors.calibration import VIEWS, read_lens
from flashbev_det.data.tables.index import lens_text
from flashbev_det.data.tables.schema import Calibration, Table


def read_lenses(
    rigs: Table[Calibration], sizes: np.ndarray, mounts: np.ndarray, cameras: list[str], notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """`Keyframes.lens` and `Keyframes.lens_fault`, flat. The arrays have a row for each sample and camera."""
    entries = {entry["token"]: entry for entry in read_json(rigs.path, list[dict[str, Any]])}
    keys = list(zip(rigs.values("token"), *sizes.T.tolist(), strict=True))
    lenses, faults, doubts, counts = {}, {}, {}, dict[str, int]()
    # A scene's images share a calibration, so few rows are new.
    for key, row in {key: row for row, key in enumerate(keys)}.items():
        token, size, camera = key[0], key[1:], cameras[row % len(cameras)]
        intrinsic = rigs.take(np.array([row])).numbers("camera_intrinsic", 3, 3)[0]
        try:
            require(all(size), "its images have no width or height in sample_data.json")
            lens = read_lens(entries[token])
            if doubt := plausible.check_camera(intrinsic, lens, mounts[row], size):
                doubts[camera] = doubt
            require(  # The samples of a batch must have equally many images.
                counts.setdefault(camera, view_count(lens)) == view_count(lens),
                f"all its records must list equally many {VIEWS}",
            )
            lenses[key] = lens_text(lens)
        except UserError as error:
            faults[key] = f"{error} (record {token} of {rigs.path.name})".encode()
    notes += [f"Camera {name}: {doubt}" for name, doubt in doubts.items()]
    texts, reasons = [np.array([found.get(key, b"") for key in keys], bytes) for found in (lenses, faults)]
    return texts, reasons
