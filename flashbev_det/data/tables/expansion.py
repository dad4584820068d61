"""nuScenes' map expansion has a vector map for each location, which is read and written here as shapes.

In a file, each layer's records name polygons or lines, and those name nodes in the global frame.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import shapely

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import read_json, write_file

FOLDER = "maps/expansion"  # In a dataset's root. It has a file `LOCATION.json` for the logs' locations.
CITIES = ("boston-seaport", "singapore-onenorth", "singapore-hollandvillage", "singapore-queenstown")
AREAS = (
    *("drivable_area", "road_segment", "road_block", "lane"),
    *("ped_crossing", "walkway", "stop_line", "carpark_area"),
)
LINES = ("road_divider", "lane_divider")

_VERSION = "1.3"
# The devkit reads these fields of a layer's records as it opens a map.
_FIELDS: dict[str, dict[str, object]] = {
    "lane": {"left_lane_divider_segments": [], "right_lane_divider_segments": []},
    "stop_line": {"stop_line_type": "YIELD", "ped_crossing_tokens": [], "traffic_light_tokens": []},
}

Layers = Mapping[str, Sequence[shapely.Geometry]]  # By layer, polygons or lines in the order of drawing.


class _Record(msgspec.Struct, gc=False):
    """A record of any table of a map has some of these fields."""

    token: str = ""
    x: float | None = None
    y: float | None = None
    node_tokens: list[str] = []
    exterior_node_tokens: list[str] = []
    holes: list["_Record"] = []
    polygon_tokens: list[str] = []
    polygon_token: str | None = None
    line_token: str | None = None


_File = msgspec.defstruct(
    "_File",
    [
        ("node", list[_Record]),
        *((name, list[_Record], []) for name in ("polygon", "line", *AREAS, *LINES)),
        ("version", str, "1.0"),
    ],
)


def read_map(path: Path) -> Layers:
    """Read a map's shapes. Like the devkit, skip a polygon that crosses itself, unless it is drivable."""
    try:
        tables = msgspec.structs.asdict(read_json(path, _File))
        require(
            tables["version"] >= _VERSION,
            f"{path} is of version {tables['version']}: download the map expansion {_VERSION}",
        )
        return _shapes(tables)
    except (msgspec.ValidationError, ValueError) as error:
        raise UserError(f"{path} is no map of nuScenes' map expansion: {error}") from None
    except KeyError as error:
        raise UserError(f"{path} names the token {error}, which none of its records has") from None


def _shapes(tables: dict[str, list[_Record]]) -> Layers:
    places = np.array([(node.x, node.y) for node in tables["node"]], float).reshape(-1, 2)
    if not np.isfinite(places).all():
        raise ValueError("a node's x or y is not a finite number")
    rows = {node.token: row for row, node in enumerate(tables["node"])}
    polygons = {each.token: each for each in tables["polygon"]}
    lines = {each.token: each.node_tokens for each in tables["line"]}

    def path(nodes: list[str]) -> np.ndarray:
        return places[[rows[node] for node in nodes]]

    def areas(layer: str) -> Iterator[shapely.Polygon]:
        for record in tables[layer]:
            for name in filter(None, (*record.polygon_tokens, record.polygon_token)):
                if len(outline := polygons[name].exterior_node_tokens) < 3:
                    continue
                holes = [path(hole.node_tokens) for hole in polygons[name].holes if hole.node_tokens[2:]]
                polygon = shapely.Polygon(path(outline), holes)
                if polygon.is_valid:
                    yield polygon
                elif layer == "drivable_area":
                    yield from parts_of(shapely.make_valid(polygon), dimensions=2)

    def strokes(layer: str) -> Iterator[shapely.LineString]:
        for record in tables[layer]:
            if record.line_token and len(nodes := lines[record.line_token]) > 1:
                yield shapely.LineString(path(nodes))

    return {layer: list(areas(layer) if layer in AREAS else strokes(layer)) for layer in (*AREAS, *LINES)}


def parts_of(shapes: shapely.Geometry | Sequence[shapely.Geometry], *, dimensions: int) -> list:
    """List the single lines, which have one dimension, or the single polygons that `shapes` are made of."""
    parts = shapely.get_parts(shapely.get_parts(shapes))
    return list(parts[(shapely.get_dimensions(parts) == dimensions) & ~shapely.is_empty(parts)])


def write_maps(root: Path, maps: Mapping[str, Layers]) -> None:
    """Give a dataset the maps of these locations."""
    for location, layers in maps.items():
        (root / FOLDER).mkdir(parents=True, exist_ok=True)
        write_file(root / FOLDER / f"{location}.json", _encoded(layers))


def _encoded(layers: Layers) -> bytes:
    """Give the file of a map, to the millimetre. The devkit opens it under any name of `CITIES`."""
    names = ("polygon", "line", *AREAS, *LINES, "traffic_light", "lane_connector")
    tables: dict[str, list[dict[str, object]]] = {name: [] for name in names}
    nodes: dict[tuple[float, ...], str] = {}

    def node_tokens(path: shapely.LineString) -> list[str]:
        places = shapely.get_coordinates(path).round(3).tolist()
        places = places[:-1] if isinstance(path, shapely.LinearRing) else places
        return [nodes.setdefault(tuple(place), f"node-{len(nodes)}") for place in places]

    def add(table: str, **fields: object) -> str:
        own = f"{table}-{len(tables[table])}"
        tables[table].append({"token": own, **fields})
        return own

    for layer, shapes in layers.items():
        for shape in shapes:
            if layer in LINES:
                add(layer, line_token=add("line", node_tokens=node_tokens(shape)))
                continue
            holes = [{"node_tokens": node_tokens(hole)} for hole in shape.interiors]
            polygon = add("polygon", exterior_node_tokens=node_tokens(shape.exterior), holes=holes)
            if layer == "drivable_area":
                add(layer, polygon_tokens=[polygon])
            else:
                add(layer, polygon_token=polygon, **_FIELDS.get(layer, {}))
    content = {
        "version": _VERSION,
        "canvas_edge": np.array([(0, 0), *nodes]).max(0).tolist(),
        "node": [{"token": own, "x": x, "y": y} for (x, y), own in nodes.items()],
        "arcline_path_3": {},
        "connectivity": {},
    }
    return msgspec.json.encode(content | tables)
