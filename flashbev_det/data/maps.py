"""A dataset's vector maps are indexed once, and become each sample's masks by the devkit's rules.

The devkit clips each shape to the grid, and draws it with OpenCV. A polygon's corners go to the nearest cell
corner, and a line's points to their cells. Published scores are measured against exactly these masks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import cv2
import numpy as np
import shapely

from flashbev_det.core.errors import require
from flashbev_det.core.geometry.frames import affine, headings, yaw_matrices
from flashbev_det.data.cache import cached_arrays
from flashbev_det.data.tables import schema
from flashbev_det.data.tables.expansion import AREAS, FOLDER, LINES, read_map
from flashbev_ops import BEVGrid

_LAYERS = (*AREAS, *LINES)
MASKS = {layer: (layer,) for layer in _LAYERS} | {"divider": LINES}  # The layers that each mask shows.

_LINE_WIDTH = 2  # As OpenCV takes it, in cells.
_DIGITS = 6  # Of a cell. Without them, float noise would decide the cell of a line's end on the grid's edge.


class _Scene(schema.Named):
    log_token: str


class _Log(schema.Record):
    location: str | None = None


@dataclass(frozen=True)
class _Paths:
    """These are the N paths of L maps. A path is a line, or a polygon's outline, which its holes follow."""

    first_path: np.ndarray  # (L + 1,)
    layer: np.ndarray  # (N,): a position in `_LAYERS`
    shape: np.ndarray  # (N,): a number that rises from shape to shape
    bounds: np.ndarray  # (4, N): the lowest x and y, and the highest
    first_point: np.ndarray  # (N + 1,)
    points: np.ndarray  # (P, 2), in the global frame


class Maps:
    """These are the maps of one dataset. Their arrays are mapped from the cache, so workers share them."""

    def __init__(self, root: Path, version: str) -> None:
        self.folder = root / FOLDER
        require(
            self.folder.is_dir(),
            f"the model learns maps, but there is no {self.folder}: unpack nuScenes' map expansion into "
            f"{self.folder.parent}",
        )
        scenes = schema.read_table(root / version, "scene", _Scene)
        logs = schema.read_table(root / version, "log", _Log)
        locations = logs.take(scenes.rows_in(logs, "log_token")).values("location")
        self._location = dict(zip(scenes.values("name"), locations, strict=True))
        present = sorted({each for each in locations if (self.folder / f"{each}.json").is_file()})
        self._number = {location: number for number, location in enumerate(present)}
        self._paths = cached_arrays(self.folder, "maps", _Paths, partial(_index, locations=present), present)

    def number_of(self, scene: str) -> int:
        """Find the map of a scene, or say why it has none."""
        location = self._location[scene]
        require(location, f"the log of the scene {scene} has no location, so it has no map in {self.folder}")
        require(location in self._number, f"{self.folder / location}.json is missing: it is {scene}'s map")
        return self._number[location]

    def has(self, mask: str) -> bool:
        """Tell whether any of the maps has a shape of this mask."""
        return bool(np.isin(self._paths.layer, _numbers([mask])).any())

    def draw(
        self, scene: str, grid_from_global: np.ndarray, grid: BEVGrid, masks: Sequence[str]
    ) -> np.ndarray:
        """Draw the masks (K, X, Y) on a grid, whose pose (4, 4) may be mirrored and scaled."""
        size = grid.shape[:2]
        global_from_cell = _level(np.linalg.inv(grid_from_global)) @ affine(
            np.diag(grid.cell[:2]), grid.low[:2]
        )
        corners = global_from_cell[:2] @ [[0, size[0], 0, size[0]], [0, 0, size[1], size[1]], [1, 1, 1, 1]]
        rows = self._paths_near(self.number_of(scene), corners.min(1), corners.max(1), _numbers(masks))
        layers, shapes = self._shapes(rows, np.linalg.inv(global_from_cell))
        canvases = _drawn(layers, _clipped(shapes, size), size)
        return np.stack([canvases[_numbers([mask])].any(0).T for mask in masks])

    def _paths_near(self, number: int, low: np.ndarray, high: np.ndarray, layers: list[int]) -> np.ndarray:
        """Find a map's paths that may reach into a rectangle, which leaves out a polygon's far holes."""
        first, last = self._paths.first_path[number : number + 2]
        bounds = self._paths.bounds[:, first:last]
        rows = first + np.flatnonzero(((bounds[:2] <= high[:, None]) & (bounds[2:] >= low[:, None])).all(0))
        return rows[np.isin(self._paths.layer[rows], layers)]

    def _shapes(self, rows: np.ndarray, cell_from_global: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Put these paths together in the grid's cells, and give each shape's layer and the shapes."""
        paths = self._paths
        _, first, owner = np.unique(paths.shape[rows], return_index=True, return_inverse=True)
        shapes = np.empty(len(first), object)
        for is_area in (True, False):
            is_own = (paths.layer[rows] < len(AREAS)) == is_area
            if not is_own.any():
                continue
            own = [paths.points[slice(*paths.first_point[row : row + 2])] for row in rows[is_own]]
            points = np.concatenate(own) @ cell_from_global[:2, :2].T + cell_from_global[:2, 2]
            path = np.repeat(np.arange(len(own)), list(map(len, own)))
            if is_area:
                shapely.polygons(shapely.linearrings(points, indices=path), indices=owner[is_own], out=shapes)
            else:
                shapes[owner[is_own]] = shapely.linestrings(points, indices=path)
        return paths.layer[rows[first]], shapes


@lru_cache(maxsize=64)
def open_maps(root: Path, version: str) -> Maps:
    """Open a dataset's maps, once in each process."""
    return Maps(root, version)


def _index(folder: Path, locations: list[str]) -> _Paths:
    first_path = [0]
    layers: list[int] = []
    shapes: list[int] = []
    points = [np.empty((0, 2))]
    for location in locations:
        for layer, own in read_map(folder / f"{location}.json").items():
            for shape in own:
                paths = shapely.get_rings(shape) if layer in AREAS else [shape]
                shapes += [len(layers)] * len(paths)
                layers += [_LAYERS.index(layer)] * len(paths)
                points += map(shapely.get_coordinates, paths)
        first_path.append(len(layers))
    first_point = np.cumsum(list(map(len, points)))
    joined = np.concatenate(points)
    bounds = np.vstack([extreme.reduceat(joined, first_point[:-1]).T for extreme in (np.minimum, np.maximum)])
    return _Paths(
        np.array(first_path),
        np.array(layers, int),
        np.array(shapes, int),
        np.ascontiguousarray(bounds),
        first_point,
        joined,
    )


def _numbers(masks: Sequence[str]) -> list[int]:
    return [_LAYERS.index(layer) for mask in masks for layer in MASKS[mask]]


def _level(global_from_grid: np.ndarray) -> np.ndarray:
    """Give a pose's (3, 3) in the plane. As in BEVFusion, its x axis is the heading, and any tilt goes."""
    scale = np.linalg.norm(global_from_grid[:3, 0])
    handedness = np.sign(np.linalg.det(global_from_grid[:2, :2]))
    turn = yaw_matrices(headings(global_from_grid))[:2, :2]
    return affine(scale * turn * (1, handedness), global_from_grid[:2, 3])


def _clipped(shapes: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    bounds = shapely.bounds(shapes)
    crosses = ((bounds[:, :2] < 0) | (bounds[:, 2:] > size)).any(1)
    shapes[crosses] = shapely.intersection(shapes[crosses], shapely.box(0, 0, *size))
    return shapes


def _drawn(layers: np.ndarray, shapes: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Draw each shape on its layer's canvas (Y, X). OpenCV's result depends on which axis is the rows'."""
    canvases = np.zeros((len(_LAYERS), size[1], size[0]), np.uint8)
    parts, shape = shapely.get_parts(shapes, return_index=True)
    is_area = layers[shape] < len(AREAS)
    # A shape that only touches the grid leaves a line or a point, which is not drawn.
    is_drawn = (shapely.get_dimensions(parts) == 1 + is_area) & ~shapely.is_empty(parts)

    lines = is_drawn & ~is_area
    for layer, line in zip(layers[shape[lines]], _in_whole_cells(parts[lines], np.trunc), strict=True):
        cv2.polylines(canvases[layer], [line], False, (1,), _LINE_WIDTH)

    rings, part = shapely.get_rings(parts[is_drawn & is_area], return_index=True)
    is_outline = np.diff(part, prepend=-1) > 0
    paths: dict[int, tuple[list[np.ndarray], list[np.ndarray]]] = {}  # Each shape's holes and outlines.
    owners = shape[is_drawn & is_area][part].tolist()
    for owner, kind, ring in zip(owners, is_outline.tolist(), _in_whole_cells(rings, np.rint), strict=True):
        paths.setdefault(owner, ([], []))[kind].append(ring)
    for owner, (holes, outlines) in paths.items():
        cv2.fillPoly(canvases[layers[owner]], outlines, (1,))
        if holes:
            cv2.fillPoly(canvases[layers[owner]], holes, (0,))
    return canvases


def _in_whole_cells(paths: np.ndarray, rounding: np.ufunc) -> list[np.ndarray]:
    points = rounding(shapely.get_coordinates(paths).round(_DIGITS)).astype(np.int32)
    return np.split(points, np.cumsum(shapely.get_num_coordinates(paths)))[:-1]
