"""Values that cannot be right are refused by the same rules in a dataset, a frame file and Python."""

from collections.abc import Callable, Sequence

import numpy as np

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.geometry.lens import Lens, is_inside, view_count

MAX_CAMERAS = 64  # This is the ops' limit. To import it from them would load torch.
MAX_FIELD = 170  # Degrees.

_SIDES = (16, 8192)  # Pixels.
_MAX_ASPECT = 10
_NARROW_FIELD = 3  # Degrees.
_USUAL_STRETCH = 1.2  # One focal length over the other.
_MAX_STRETCH = 4
_MAX_MOUNT = 100  # Metres from the ego frame's origin.
_USUAL_RANGE = (0.001, 200)  # Metres, of most of a scan's points.
_MAX_RANGE = 2000  # Metres, of nearly all of them.


class Implausible(UserError):
    """One row of an array breaks a rule. The caller knows which record or camera that row is."""

    def __init__(self, reason: str, row: int = 0) -> None:
        super().__init__(reason)
        self.row = row


def require_all(holds: np.ndarray, reason: Callable[[int], str]) -> None:
    """Refuse the first row for which `holds` is false, with the `reason` for that row."""
    if not holds.all():
        row = int(holds.argmin())
        raise Implausible(reason(row), row)


def numbers(key: str, values: object, *shape: int) -> np.ndarray:
    """Read the value of `key` as finite numbers of this `shape`. Text counts, as a rig file has no other."""

    def parse(value: object, shape: Sequence[int]) -> object:
        if not shape and not isinstance(value, bool):
            return float(value)  # type: ignore[arg-type]
        if not shape or isinstance(value, str | dict) or len(value) != shape[0]:  # type: ignore[arg-type]
            raise ValueError
        return [parse(each, shape[1:]) for each in value]  # type: ignore[attr-defined]

    try:
        parsed = np.array(parse(values, shape))
    except (TypeError, ValueError, OverflowError):
        parsed = np.array(np.nan)
    wanted = f"{' rows of '.join(map(str, shape))} finite numbers" if shape else "a finite number"
    require(np.isfinite(parsed).all(), f"{key} must be {wanted}")
    return parsed


def check_rotations(quaternions: np.ndarray) -> None:
    """Refuse quaternions (M, 4) whose length shows angles or a lost value. Rounding is allowed for."""
    length = np.linalg.norm(quaternions, axis=1)
    require_all(
        np.abs(length - 1) < 0.02,
        lambda row: f"rotation must be a unit quaternion (w, x, y, z), but its length is {length[row]:.3g}",
    )


def check_mounts(translations: np.ndarray) -> None:
    """Refuse sensors' positions (M, 3) that are too far from the ego frame's origin."""
    distance = np.linalg.norm(translations, axis=1)
    require_all(
        distance <= _MAX_MOUNT,
        lambda row: (
            f"translation must be in metres from the ego frame's origin, and within {_MAX_MOUNT} of it, "
            f"not {distance[row]:.0f} away"
        ),
    )


def check_count(cameras: int, kind: str = "cameras") -> None:
    require(1 <= cameras <= MAX_CAMERAS, f"there must be 1 to {MAX_CAMERAS} {kind}, not {cameras}")


def check_views(lenses: Sequence[Lens | None]) -> None:
    check_count(sum(map(view_count, lenses)), "cameras, counting each of their pinhole_views")


def check_size(size: tuple[int, int]) -> None:
    require(
        _SIDES[0] <= min(size) and max(size) <= min(_SIDES[1], _MAX_ASPECT * min(size)),
        f"the image is {size[0]} x {size[1]}; its sides must be from {_SIDES[0]} to {_SIDES[1]}, "
        f"and within {_MAX_ASPECT} times each other",
    )


def check_camera(
    intrinsic: np.ndarray, lens: Lens | None, ego_from_camera: np.ndarray, size: tuple[int, int]
) -> str | None:
    """Refuse a calibration that cannot belong to images of `size`, and return any lesser doubt."""
    check_size(size)
    _check_intrinsic(intrinsic, size)
    if lens:
        _check_lens(lens, intrinsic, size)
    return _camera_doubt(intrinsic, size, ego_from_camera)


def _check_intrinsic(intrinsic: np.ndarray, size: tuple[int, int]) -> None:
    (fx, skew, cx), (below, fy, cy), last = intrinsic
    require(
        fx > 10 * abs(skew) and fy > 0 and np.abs(np.subtract([below, *last], [0, 0, 0, 1])).max() <= 1e-5,
        "intrinsic must have the rows [fx, 0, cx], [0, fy, cy] and [0, 0, 1], with positive focal lengths",
    )
    cannot = f"the intrinsic cannot belong to an image of {size[0]} x {size[1]}"
    point = f"its principal point ({cx:g}, {cy:g})"
    across, down = cx / size[0], cy / size[1]
    other = f"suits one of about {2 * cx:.0f} x {2 * cy:.0f}"
    require(0 < across < 1 and 0 < down < 1, f"{cannot}: {point} is outside, and {other}")
    field = 2 * np.degrees(np.arctan(max(size[0] / fx, size[1] / fy) / 2))
    require(field < MAX_FIELD, f"{cannot}: it would see {field:.0f} degrees. It must be in pixels")
    require(
        max(fx / fy, fy / fx) <= _MAX_STRETCH,
        f"{cannot}: its focal lengths {fx:g} and {fy:g} must be about equal, and both in pixels",
    )

    # A crop may put the principal point anywhere. Resizing moves it along the diagonal, and turning swaps it.
    resized = min(abs(across - 0.5), abs(down - 0.5)) > 0.2 and 0.85 < across / down < 1 / 0.85
    turned = all(map(_is_central, (cx / size[1], cy / size[0]))) and not any(map(_is_central, (across, down)))
    require(not resized and not turned, f"{cannot}: {point} {other}")


def _camera_doubt(intrinsic: np.ndarray, size: tuple[int, int], ego_from_camera: np.ndarray) -> str | None:
    """Name what is possible of a camera, but is far more often a mistake."""
    if ego_from_camera[2, 2] > 0.9:
        return "it looks straight up. Is its rotation from a frame with x right, y down and z forward?"
    if ego_from_camera[2, 2] > -0.9 and ego_from_camera[2, 1] > -0.3:
        return "it lies on its side or stands on its head. Is its rotation w, x, y, z, from camera to ego?"
    if not _is_central(intrinsic[0, 2] / size[0]):
        return "its principal point is far off centre. Is the intrinsic for this image size?"
    fx, fy, _ = intrinsic.diagonal()
    if max(fx / fy, fy / fx) > _USUAL_STRETCH:
        return "its two focal lengths differ much. Were its images stretched?"
    if 2 * np.degrees(np.arctan(size[0] / fx / 2)) < _NARROW_FIELD:
        return f"it sees under {_NARROW_FIELD} degrees. Are its focal lengths in pixels?"
    return None


def _check_lens(lens: Lens, intrinsic: np.ndarray, size: tuple[int, int]) -> None:
    """Refuse a lens that turns back near the image's middle. A good fit may do so in the corners."""
    needed = np.arctan(min(size[0] / intrinsic[0, 0], size[1] / intrinsic[1, 1]) / 4)
    require(
        lens.max_angle >= needed,
        f"its lens distortion turns back {np.degrees(lens.max_angle):.0f} degrees from the axis, well within "
        "the image; the coefficients must be in OpenCV's order, and of the right distortion_model",
    )
    for number, (pinhole, camera_from_view) in enumerate(lens.pinholes(intrinsic, size), 1):
        spots = np.linspace(0, 1, 9)
        pixels = np.dstack([*np.meshgrid(spots * size[0], spots * size[1]), np.ones((9, 9))])
        seen = lens.project(pixels @ (camera_from_view @ np.linalg.inv(pinhole)).T, intrinsic)
        require(is_inside(seen, size).any(), f"its pinhole view {number} misses the image")


def check_ranges(points: np.ndarray) -> None:
    """Refuse points (P, 3+) in a sensor's frame that are not in metres. Most may be empty rays, near zero."""
    x, y, z = np.abs(points[:, :3].T, order="C")
    extent = np.maximum(np.maximum(x, y), z)
    extent = extent[extent > 0]
    low, high = _USUAL_RANGE
    near, far, beyond = map(np.count_nonzero, (extent < low, extent > high, extent > _MAX_RANGE))
    returns = len(extent) - near
    require(
        near <= 0.99 * len(extent) and far <= 0.5 * returns and beyond <= 0.01 * returns,
        f"{near + far} of the {len(extent)} points are under {low} or over {high} from the sensor, "
        "though they must be in metres",
    )


def check_intervals(microseconds: np.ndarray, between: str) -> None:
    """Refuse times between successive records that are in another unit, and so a thousand times off."""
    usual = np.median(microseconds) / 1e6 if len(microseconds) else 1
    require(
        0.002 < usual < 20,
        f"timestamps must be in microseconds, but then {between} are {usual:.3g} seconds apart",
    )


def _is_central(share: float) -> bool:
    return 0.4 < share < 0.6
