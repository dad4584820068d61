"""The region in which a dataset's objects are labelled is read as stated, or inferred from the labels."""

from pathlib import Path

import msgspec
import numpy as np
from scipy.spatial import KDTree
from scipy.special import betainc

from flashbev_det.core.errors import UserError, blamed, require
from flashbev_det.core.files import read_json
from flashbev_det.core.geometry.boxes import WorldBoxes
from flashbev_det.core.geometry.frames import transform
from flashbev_det.core.geometry.lens import Lens, is_inside
from flashbev_det.core.geometry.region import Coverage, Region
from flashbev_det.data.sensors.plausibility import numbers
from flashbev_det.data.tables.index import Keyframes

LABELLED = "labelled.json"  # In the folder of tables.

_FORMS = "all, cameras, or {bearing: [from, to], range: metres} in degrees"
_VIEW_STEP = 0.05  # Degrees between the rays that find the edges of a view.
_CHANCE = 1e-4  # A region is cut down only if complete labels would look like this at most so often.
_CHANCE_IN_SECTOR = 0.05  # Once a region is certainly cut, too narrow a one only costs some background.
_SAME_OBJECT = 3.0  # Metres between two labels of successive samples.
_THIN = 0.2  # The share of the mean labels for each degree, under which a bearing counts as unlabelled.
_LEAST_GAP = 90  # Degrees. The vehicle's own lane or body leaves narrower gaps, though all is labelled.
_DRIVE = 10.0  # Metres by which labels are moved across the edge of a view.
_THINNED = 0.6  # The most labels just outside a view for each one just inside, if labels end with the view.
LEAST_IN_VIEW = 0.75  # The share of all labels.

_Row = tuple[float, float, float, float]


class Frustum(msgspec.Struct, forbid_unknown_fields=True):
    """A frustum is all that lies behind a rectangle of one sample's image, such as KITTI's DontCare."""

    sample: str
    image_from_ego: tuple[_Row, _Row, _Row]
    box: _Row  # Left, top, right and bottom, in pixels.


class _Stated(msgspec.Struct, forbid_unknown_fields=True):
    labelled: object  # As in a rig file. None leaves it to the labels to show.
    unlabelled: list[Frustum] = []


def parse_region(value: object) -> Region:
    """Read a value of `labelled:`. Either key of a sector may be absent, and its bearing may be `cameras`."""
    if value in ("all", "cameras"):
        return Region(cameras=value == "cameras")
    if not (isinstance(value, dict) and value and set(value) <= {"bearing", "range"}):
        raise UserError(f"labelled must be {_FORMS}, not {value}")
    distance = None
    if "range" in value:
        distance = float(numbers("the range of labelled", value["range"]))
        require(distance > 0, f"the range of labelled must be positive, not {distance:g}")
    if "bearing" not in value or value["bearing"] == "cameras":
        return Region(cameras="bearing" in value, range=distance)
    start, end = numbers("the bearing of labelled", value["bearing"], 2).tolist()
    require(
        start != end and max(abs(start), abs(end), abs(end - start)) <= 360,
        "the bearing of labelled must run anticlockwise between two different angles of one turn, "
        f"as in [-45, 45], not [{start:g}, {end:g}]",
    )
    return Region(bearing=(start, end) if (end - start) % 360 else None, range=distance)


def region_value(region: Region) -> object:
    """Give the value of `labelled:` that `parse_region` reads as this region."""
    if region.kind != "sector" and not region.range:
        return region.kind
    bearing = "cameras" if region.cameras else list(region.bearing or (-180, 180))
    return {"bearing": bearing} | ({"range": region.range} if region.range else {})


def labelled_json(region: Region | None, unlabelled: list[Frustum]) -> bytes:
    """Give the content of `LABELLED`."""
    return msgspec.json.encode(_Stated(region and region_value(region), unlabelled))


def read_labelled(
    tables: Path, frames: Keyframes, boxes: WorldBoxes, *, infer: bool
) -> tuple[Region, Coverage | None]:
    """Give a dataset's region, and its coverage of global points unless that is everywhere.

    If the dataset states no region, it is all, or with `infer` the one that its labels show.
    """
    region, unlabelled = stated_labelled(tables)
    with blamed(tables / LABELLED):
        region = region or (
            infer_region(frames, boxes) if infer or (tables / LABELLED).is_file() else Region()
        )
        is_everywhere = region == Region() and not unlabelled
        return region, None if is_everywhere else coverage_of(region, frames, unlabelled)


def stated_labelled(tables: Path) -> tuple[Region | None, list[Frustum]]:
    """Read the region that a dataset states, if it does, and the frusta that are cut out of it."""
    path = tables / LABELLED
    try:
        stated = read_json(path, _Stated) if path.is_file() else _Stated(None)
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is malformed: {error}".replace("`", "'")) from error
    with blamed(path):
        return None if stated.labelled is None else parse_region(stated.labelled), stated.unlabelled


def coverage_of(region: Region, frames: Keyframes, unlabelled: list[Frustum]) -> Coverage:
    """Lay a region out for each sample, for points in the global frame. `frames` has all the cameras."""
    if region.cameras:
        require(frames.image_file.shape[1], "labelled is the cameras' view, but there are no cameras")
        apex = frames.ego_from_camera[..., :2, 3]
        bearing = _views(frames)
    else:
        start, end = region.bearing or (-180, 180)
        apex = np.zeros((len(frames), 1, 2))
        bearing = np.tile([start, end if end > start else end + 360], (len(frames), 1, 1))
    distance = np.full(len(frames), region.range or np.inf)
    ego_from_global = np.linalg.inv(frames.global_from_ego)
    return Coverage(ego_from_global, apex, bearing, distance, _frusta(frames, unlabelled))


def _frusta(frames: Keyframes, unlabelled: list[Frustum]) -> np.ndarray:
    by_sample: dict[str, list[np.ndarray]] = {token: [] for token in frames.token.tolist()}
    for each in unlabelled:
        left, top, right, bottom = each.box
        if each.sample in by_sample and left < right and top < bottom:
            image_from_square = np.array([[right - left, 0, left], [0, bottom - top, top], [0, 0, 1]])
            by_sample[each.sample].append(np.linalg.solve(image_from_square, each.image_from_ego))
    frusta = np.zeros((len(frames), max(map(len, by_sample.values())), 3, 4))
    for sample, own in enumerate(by_sample.values()):
        frusta[sample, : len(own)] = np.reshape(own, (-1, 3, 4))
    return frusta


def _views(frames: Keyframes) -> np.ndarray:
    """Find the bearings (S, N, 2) between which each camera sees. Few calibrations are distinct."""
    views = np.zeros(frames.image_size.shape)
    known: dict[bytes, tuple[float, float]] = {}
    for at in np.ndindex(frames.lens.shape):
        calibration = frames.intrinsics[at], frames.ego_from_camera[at][:3, :3], frames.image_size[at]
        key = b"".join(each.tobytes() for each in calibration) + frames.lens[at]
        if key not in known:
            known[key] = view_bearings(*calibration, frames.lenses(at[0])[at[1]])
        views[at] = known[key]
    return views


def view_bearings(
    intrinsic: np.ndarray, ego_from_camera: np.ndarray, size: np.ndarray, lens: Lens | None = None
) -> tuple[float, float]:
    """Find the bearings between which a camera sees, at the elevation of its axis. Its rotation is (3, 3)."""
    x, y, z = ego_from_camera[:, 2]
    bearings = np.degrees(np.arctan2(y, x)) + np.arange(-180, 180 + _VIEW_STEP, _VIEW_STEP)
    level = np.hypot(x, y) * np.exp(1j * np.radians(bearings))
    rays = np.column_stack([level.real, level.imag, np.full(len(level), z)]) @ ego_from_camera
    pixels = (lens or Lens(())).project(rays, intrinsic)
    seen = bearings[is_inside(pixels, tuple(size))]
    return (float(seen[0]), float(seen[-1])) if len(seen) else (0.0, 0.0)


def infer_region(frames: Keyframes, boxes: WorldBoxes) -> Region:
    """Find where labels stop more abruptly than objects would. With too few of them to tell, it is all."""
    if not len(boxes):
        return Region()
    centres = transform(np.linalg.inv(frames.global_from_ego)[boxes.sample], boxes.cuboids.centre)
    weight = _independent_share(boxes)
    distance = _range(np.hypot(centres[:, 0], centres[:, 1]), weight)
    sector = _sector(np.degrees(np.arctan2(centres[:, 1], centres[:, 0])), weight)
    if frames.image_file.shape[1]:
        views = coverage_of(Region(cameras=True), frames, []).moved(np.linalg.inv(frames.global_from_ego))
        chance = _CHANCE_IN_SECTOR if sector else _CHANCE
        if _ends_with_views(views, boxes.sample, centres, weight, chance) and not _is_narrower(sector, views):
            return Region(cameras=True, range=distance)
    return Region(bearing=sector, range=distance)


def _independent_share(boxes: WorldBoxes) -> float:
    """Estimate the share of labels that are new evidence, and not an object of the sample before."""
    places = np.column_stack([boxes.cuboids.centre[:, :2], 2 * _SAME_OBJECT * boxes.sample])
    before = places - (0, 0, 2 * _SAME_OBJECT)
    return float(np.isinf(KDTree(places).query(before, distance_upper_bound=_SAME_OBJECT)[0]).mean())


def _is_too_few(some: float, others: float, share: float, weight: float, chance: float = _CHANCE) -> bool:
    """Test whether `some` labels beside `others` are fewer than chance explains, if `share` should be."""
    return bool(others and betainc(weight * others, weight * some + 1, 1 - share) < chance)


def _sector(bearings: np.ndarray, weight: float) -> tuple[float, float] | None:
    """Find the arc of whole degrees with the most labels in excess of a thin spread. Strays add too few."""
    counts = np.bincount(np.floor(bearings).astype(int) % 360, minlength=360)
    sums = np.cumsum([0, *counts, *counts])
    starts, widths = np.ogrid[:360, :361]
    inside = sums[starts + widths] - sums[starts]
    start, width = divmod(int((inside - _THIN * counts.mean() * widths).argmax()), 361)
    kept = inside[start, width]
    gap = 360 - width
    if gap < _LEAST_GAP or not _is_too_few(len(bearings) - kept, kept, _THIN * gap / 360, weight):
        return None
    if all(0 < (axis - start) % 360 < width for axis in (0, 180)):
        return None  # With labels both ahead and behind, the gap is only an empty side of the road.
    first = (start + 180) % 360 - 180
    return float(first), float(180 - (180 - first - width) % 360)


def _ends_with_views(
    views: Coverage, samples: np.ndarray, centres: np.ndarray, weight: float, chance: float
) -> bool:
    """Test whether labels thin out at the edges of the cameras' views.

    Objects crowd along the road, so a thinner bearing says little. But a vehicle drives past them, so as
    many must have just left a view as are about to leave it.
    """
    in_view = views.contains(samples, centres)
    shifts = np.array([[_DRIVE, 0, 0], [-_DRIVE, 0, 0]])
    crossings = sum(views.contains(samples, centres + shift) != in_view for shift in shifts)
    outer = np.sum(crossings * ~in_view)
    inner = np.sum(crossings * in_view)
    is_thinner = outer < _THINNED * inner and _is_too_few(outer, inner, 0.5, weight, chance)
    return bool(is_thinner and in_view.mean() >= LEAST_IN_VIEW)


def _is_narrower(sector: tuple[float, float] | None, views: Coverage) -> bool:
    """Test whether a sector leaves out over a fifth of the bearings that the cameras see."""
    if sector is None:
        return False
    bearings = np.arange(360)[:, None] + 0.5
    starts, ends = views.bearing[0].T
    seen = bearings[((bearings - starts) % 360 <= ends - starts).any(1)]
    return bool(np.sum((seen - sector[0]) % 360 > (sector[1] - sector[0]) % 360) > 0.2 * len(seen))


def _range(distances: np.ndarray, weight: float) -> float | None:
    """Find a whole number of metres just inside which labels are many, while beyond it there are hardly any.

    Objects that only get harder to see thin out slowly, and give no range.
    """
    distances = np.sort(distances)
    limits = np.arange(1, np.ceil(distances[-1]) + 1)
    within = np.searchsorted(distances, limits, side="right")
    beyond = len(distances) - within
    rim = within - np.searchsorted(distances, 0.9 * limits, side="right")
    best = int((rim - 10 * beyond).argmax())
    is_abrupt = rim[best] > 10 * beyond[best] and _is_too_few(beyond[best], rim[best], 0.25, weight)
    return float(limits[best]) if is_abrupt else None
