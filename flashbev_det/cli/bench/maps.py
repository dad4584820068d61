"""A sample's map masks are timed beside the devkit's, on a generated city of a real map's size."""

import json
import os
import re
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import shapely

from flashbev_det.cli.bench.tables import table
from flashbev_det.core.errors import require
from flashbev_det.core.geometry.frames import affine, yaw_matrices
from flashbev_det.data.maps import Maps
from flashbev_det.data.tables.expansion import CITIES, FOLDER, LINES, Layers, write_maps
from flashbev_ops import BEVGrid

BLOCKS = 20  # Along each side of the city, whose file then has 15 MB.

_PITCH = 80  # Metres from one street to the next.
_GRID = BEVGrid((-50, 50, 200), (-50, 50, 200), (0, 1, 1))
_LAYERS = ["drivable_area", "ped_crossing", "walkway", "stop_line", "carpark_area", *LINES]


@dataclass(frozen=True)
class MapsResult:
    megabytes: float
    samples: int
    index_seconds: float
    milliseconds: dict[str, float]  # Of the CPU: the median for a sample.
    differing: float  # The share of the devkit's marked cells that differ.


def run_maps(samples: int) -> MapsResult:
    require(find_spec("nuscenes"), "maps needs the nuScenes devkit: pip install nuscenes-devkit")
    from nuscenes.map_expansion.map_api import NuScenesMap, NuScenesMapExplorer

    def draw_lines(lines: shapely.Geometry, mask: np.ndarray) -> np.ndarray:
        for line in shapely.get_parts(lines):  # The devkit iterates over them, which shapely 2 refuses.
            draw_line(line, mask)
        return mask

    draw_line = NuScenesMapExplorer.mask_for_lines
    rng = np.random.default_rng(0)
    seconds = []
    differing = marked = 0
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.dict(os.environ, FLASHBEV_CACHE=f"{scratch}/cache"),
        patch.object(NuScenesMapExplorer, "mask_for_lines", staticmethod(draw_lines)),
    ):
        size = _write_city(Path(scratch))
        start = time.process_time()
        maps = Maps(Path(scratch), "tables")
        index_seconds = time.process_time() - start
        devkit = NuScenesMap(scratch, CITIES[0])
        for x, y, yaw in rng.uniform(0, (BLOCKS * _PITCH, BLOCKS * _PITCH, 2 * np.pi), (samples, 3)):
            marks = [time.process_time()]
            ours = maps.draw("scene", np.linalg.inv(affine(yaw_matrices(yaw), (x, y, 0))), _GRID, _LAYERS)
            marks.append(time.process_time())
            theirs = devkit.get_map_mask((x, y, 100, 100), np.degrees(yaw), _LAYERS, _GRID.shape[:2])
            seconds.append(np.diff([*marks, time.process_time()]))
            differing += int((ours != theirs.transpose(0, 2, 1)).sum())
            marked += int(theirs.sum())
    if differing > 0.01 * marked:
        raise RuntimeError("our masks are not the devkit's, so their times are not reported")
    medians = dict(zip(("ours", "devkit"), (1e3 * np.median(seconds, 0)).tolist(), strict=True))
    return MapsResult(size / 1e6, samples, index_seconds, medians, differing / marked)


def _write_city(root: Path) -> int:
    """Write a scene with a map, whose tokens are as long as real ones, and return the map's bytes."""
    (root / "tables").mkdir()
    (root / "tables/scene.json").write_text(json.dumps([{"token": "s", "name": "scene", "log_token": "l"}]))
    (root / "tables/log.json").write_text(json.dumps([{"token": "l", "location": CITIES[0]}]))
    write_maps(root, {CITIES[0]: _city()})
    file = root / FOLDER / f"{CITIES[0]}.json"
    return file.write_text(re.sub(r"\w+-\d+", lambda token: token[0].ljust(36, "-"), file.read_text()))


def _city() -> Layers:
    """Lay out blocks as the holes of one drivable polygon, with lanes, which no mask here shows."""
    layers: dict[str, list[shapely.Geometry]] = defaultdict(list)
    holes = []
    for corner in _PITCH * np.array(list(product(range(BLOCKS), repeat=2))):
        block = shapely.box(*corner + 12, *corner + _PITCH - 12).buffer(4, 6).segmentize(10)
        holes.append(block.exterior)
        layers["walkway"].append(block - block.buffer(-3, 6))
        layers["carpark_area"].append(shapely.box(*corner + 20, *corner + 40))
        for axes in ([0, 1], [1, 0]):
            box = partial(_box, corner, axes)
            layers["ped_crossing"] += [box(start, -8, start + 4, 8) for start in (10, _PITCH - 14)]
            layers["stop_line"] += [box(15, 0, 17, 8), box(_PITCH - 17, -8, _PITCH - 15, 0)]
            layers["lane"] += [box(17, left, _PITCH - 17, left + 4).segmentize(5) for left in range(-8, 8, 4)]
            for left in (-4, 0, 4):
                line = shapely.LineString(corner + np.array([(17, left), (_PITCH - 17, left)])[:, axes])
                layers["lane_divider" if left else "road_divider"].append(line.segmentize(5))
    outline = shapely.box(-8, -8, BLOCKS * _PITCH + 8, BLOCKS * _PITCH + 8).segmentize(1)
    return {"drivable_area": [shapely.Polygon(outline.exterior, holes)], **layers}


def _box(corner: np.ndarray, axes: list[int], *low_and_high: float) -> shapely.Polygon:
    """Place a rectangle that is given along and across the street of these `axes`."""
    return shapely.box(*(corner + np.reshape(low_and_high, (2, 2))[:, axes]).ravel())


def format_maps(result: MapsResult) -> list[str]:
    rows = [[name, f"{milliseconds:.1f}"] for name, milliseconds in result.milliseconds.items()]
    return [
        f"Masks of {result.samples} samples on a generated map of {result.megabytes:.1f} MB, indexed "
        f"once in {result.index_seconds:.1f} s. {100 * result.differing:.2f}% of the marked cells differ.",
        table(rows, ("Masks", "CPU ms")),
    ]
