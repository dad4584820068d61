"""A rig file, a frame file or a Python caller describes a camera's lens and mount, which are read and
checked here.
"""

import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import yaml

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.files import read_text
from flashbev_det.core.geometry.frames import affine, rotation_matrices
from flashbev_det.core.geometry.lens import FISHEYE_TERMS, PINHOLE_TERMS, Lens, PinholeView
from flashbev_det.data.sensors import plausibility as plausible
from flashbev_det.data.sensors.plausibility import MAX_FIELD, numbers

_MAX_BYTES = 2**18
_MAX_VALUES = 1_000_000
_MAPPING = yaml.SafeLoader.DEFAULT_MAPPING_TAG


class _TextLoader(yaml.SafeLoader):
    """Leaves every value as text, so that a camera may be called `no` or `01`."""

    yaml_implicit_resolvers: ClassVar = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # type: ignore[misc]

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node

    def compose_document(self) -> Any:
        """Refuse aliases of aliases, by which a few lines can stand for billions of values."""

        @cache
        def size(node: yaml.Node) -> int:
            if isinstance(node, yaml.MappingNode):
                return 1 + sum(size(key) + size(value) for key, value in node.value)
            return 1 + sum(map(size, node.value)) if isinstance(node, yaml.SequenceNode) else 1

        document = super().compose_document()
        require(size(document) <= _MAX_VALUES, f"its aliases stand for over {_MAX_VALUES:,} values")
        return document


# This is how coefficients look when they are pasted from a file that OpenCV wrote.
_TextLoader.add_constructor("tag:yaml.org,2002:opencv-matrix", _TextLoader.yaml_constructors[_MAPPING])


def parse_rig_file(path: Path, kind: str = "rig file") -> Any:
    """The content of an existing file, which is JSON if its name ends so. YAML's values all stay text."""
    require(path.stat().st_size <= _MAX_BYTES, f"{path} is over {_MAX_BYTES // 1024} KiB, so it is no {kind}")
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=_unique)
        return yaml.load(text, _TextLoader)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path}: it cannot be parsed: {error}") from error


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated key, as from a forgotten dash, would silently lose a camera."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        require(key not in mapping, f"the key {key} stands twice in one place")
        mapping[key] = value
    return mapping


VIEWS, _MAX_VIEWS = "pinhole_views", 8
_COUNTS = (4, 5, 8, 12, 14)
_DISTORTION_KEY = re.compile(r"(?i:distortion|dist_?coef)|^D$")
_MODEL_KEY = re.compile(r"(?i)(model|type|name)$")
# These keys name a lens model. The second kind may also name a product, or the kind of sensor.
_PROJECTION_KEY = re.compile(r"modeltype|(camera|lens)model(type|name)?|projection(model|type)?")
_KIND_KEY = re.compile(r"model(name)?|(camera|lens)?type|lens")
_FISHEYE_FLAG = re.compile(r"(is|use)?fisheye(model)?")  # OpenCV's own sample writes `fisheye_model: 1`.
_FOREIGN_KEY = re.compile(r"(?i)(^|\.)xi$|poly(?!gon)|^projection_parameters\.k")  # Other models' terms.
_NUMBER = re.compile(r"(?<![\w.])[+-]?(\d|\.\d|\.?nan\b|\.?inf\b)", re.IGNORECASE)

# Model names in lower case and without separators, as OpenCV, ROS, Kalibr and COLMAP have them.
_PINHOLE = re.compile(
    r"|none|null|(simple)?pinhole|perspective|rectilinear|(full)?opencv(pinhole)?|plumbbob"
    r"|rational(polynomial)?|rad(ial)?tan(gential)?|brown(conrady)?"
)
_FISHEYE = re.compile(r"(opencv)?fisheye|equi(distant)?|kannalabrandt4?|kb4")
_FLAGS = dict.fromkeys(("true", "yes", "1"), "fisheye") | dict.fromkeys(("false", "no", "0"), "pinhole")
_RADIAL = re.compile(r"(simple)?radial\d?")  # These are pinholes as long as their coefficients are zero.
_OTHER_PROJECTION = re.compile(
    r".*(fisheye|equi(distant|solid|rect)|kannala|omni|unified|spher|cylind|panoram|ftheta|ocam|scaramuzza"
    r"|catadioptric|stereographic|orthographic).*|mei|ds|e?ucm|fov"
)

# MATLAB keeps the coefficients in two lists.
_PARTS = {"radial": ("k1", "k2", "k3"), "tangential": ("p1", "p2")}


def is_lens_key(key: object, value: object) -> bool:
    name = str(key)
    return (
        bool(_DISTORTION_KEY.search(name))
        or name in (VIEWS, *PINHOLE_TERMS)
        or bool(_FISHEYE_FLAG.fullmatch(_plain(name)))
        or _names_a_model(name, value)
        or (name in ("d", "dist") and isinstance(value, list | dict))
    )


def _names_a_model(key: str, value: object) -> bool:
    if not isinstance(value, str):
        return False
    name = _plain(value)
    is_known = _PINHOLE.fullmatch(name) or _FISHEYE.fullmatch(name) or _OTHER_PROJECTION.fullmatch(name)
    if _PROJECTION_KEY.fullmatch(_plain(key)):
        return bool(is_known) or not re.search(r"\d", name)  # A product's name, such as AR0231, has digits.
    return bool(is_known and _KIND_KEY.fullmatch(_plain(key)))


def read_lens(entry: Mapping[Any, Any]) -> Lens | None:
    """Takes all keys of a camera's entry or record. None is an ideal pinhole camera."""
    own = {str(key): value for key, value in entry.items() if is_lens_key(key, value)}
    views = _views(own.pop(VIEWS, None))
    for key in own:
        if _FISHEYE_FLAG.fullmatch(_plain(key)) and (flag := str(own[key]).lower()) in _FLAGS:
            own[key] = _FLAGS[flag]
    for key, value in _leaves({str(key): value for key, value in entry.items()}):
        require(
            not (_FOREIGN_KEY.search(key) and any(_coefficients(key, value))),
            f"{key} belongs to a lens model that is not supported; give OpenCV's pinhole or fisheye model",
        )
    models, lists, named = {}, {}, dict[str, float]()
    for key, value in _leaves(own):
        term = _plain(key.rpartition(".")[2])
        is_model = _MODEL_KEY.search(key) or _names_a_model(key, value)
        text = _plain(value) if isinstance(value, str) else ""
        if is_model or _FISHEYE.search(text) or _OTHER_PROJECTION.fullmatch(text):
            models[key] = str(value or "")
        elif not any(values := _coefficients(key, value)):
            continue
        elif terms := (term,) if term in PINHOLE_TERMS else _PARTS.get(term.removesuffix("distortion")):
            require(len(values) <= len(terms), f"{key} must hold only {', '.join(terms)}")
            named |= dict(zip(terms, values, strict=False))
        else:
            lists[key] = values

    fisheye = _is_fisheye(models, distorts=bool(lists or named))
    if named:
        lists[", ".join(named)] = _in_order(named, fisheye, has_model=any(models.values()))
    require(len(set(lists.values())) <= 1, f"{' and '.join(lists)} give different lens distortions; keep one")
    if not (lists or fisheye or views):  # A fisheye is no pinhole even if all its coefficients are zero.
        return None
    key, values = next(iter(lists.items()), ("", (0.0,) * 4))
    require(not re.search("(?i)inverse|undistort", key), f"{key} is not OpenCV's lens distortion; give that")
    if fisheye:  # Some formats have room for five coefficients, whatever the model.
        fits, wanted = len(values) >= 4 and not any(values[4:]), "a fisheye's 4 coefficients, k1 to k4"
    else:
        fits, wanted = len(values) in _COUNTS, "4, 5, 8, 12 or 14 coefficients (k1, k2, p1, p2, k3, ...)"
    require(fits, f"the lens distortion ({key}) must have {wanted}, not {len(values)}")
    return Lens(values[:4] if fisheye else values, fisheye, views)


def lens_fields(lens: Lens | None) -> dict[str, Any]:
    """The keys that put `lens` into a record of `calibrated_sensor.json`. `read_lens` gives it back."""
    if lens is None:
        return {}
    record: dict[str, Any] = {
        "camera_distortion": list(lens.coefficients),
        "distortion_model": "fisheye" if lens.fisheye else "pinhole",
    }
    return record | ({VIEWS: list(map(asdict, lens.views))} if lens.views else {})


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _leaves(entry: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """With the keys of a mapping such as `distortion: {model: fisheye, k1: 0.1}` as `distortion.k1`."""
    for key, value in entry.items():
        if isinstance(value, dict):
            shape = ("rows", "cols", "dt", "type_id")  # ROS and OpenCV write these beside a matrix's `data`.
            yield from ((f"{key}.{inner}", each) for inner, each in value.items() if inner not in shape)
        else:
            yield key, value


def _coefficients(key: str, value: Any) -> tuple[float, ...]:
    """Of a list, a row, a column or a line of text. A flag, or a text without any number, has none."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple | dict):
        value = re.findall(r"[^\s,;\[\]()]+", str(value)) if _NUMBER.search(str(value)) else []
    flat = [each for row in value for each in (row if isinstance(row, list | tuple) else [row])]
    return tuple(numbers(key, flat if not isinstance(value, dict) else value, len(flat)).tolist())


def _is_fisheye(models: dict[str, str], *, distorts: bool) -> bool:
    for key, model in models.items():
        known = _FISHEYE.fullmatch(_plain(model)) or _PINHOLE.fullmatch(_plain(model))
        require(
            known or (not distorts and _RADIAL.fullmatch(_plain(model))),
            f"{key} must be pinhole or fisheye, as in OpenCV, not {model}",
        )
    return any(_FISHEYE.fullmatch(_plain(model)) for model in models.values())


def _in_order(named: dict[str, float], fisheye: bool, *, has_model: bool) -> tuple[float, ...]:
    """Takes coefficients by name, of which those that are zero may be left out."""
    only_radial = set(named) <= set(FISHEYE_TERMS)
    require(only_radial or not fisheye, f"a fisheye has only k1 to k4, not {', '.join(named)}")
    require(
        has_model or not (only_radial and "k4" in named),
        "k1 to k4 may be of either lens model; add distortion_model, as pinhole or fisheye",
    )
    terms = FISHEYE_TERMS if fisheye else PINHOLE_TERMS
    count = next(count for count in _COUNTS if set(named) <= set(terms[:count]))
    return tuple(named.get(term, 0.0) for term in terms[:count])


def _views(entries: Any) -> tuple[PinholeView, ...]:
    if entries in (None, "", "null", "~"):  # YAML's values come as text.
        return ()
    keys = {field.name for field in fields(PinholeView)}
    require(
        isinstance(entries, list | tuple)
        and len(entries) <= _MAX_VIEWS
        and all(isinstance(entry, Mapping) and set(entry) <= keys for entry in entries),
        f"{VIEWS} must list up to {_MAX_VIEWS} views, each with any of yaw, pitch and field in degrees",
    )
    views = tuple(
        PinholeView(**{key: float(numbers(f"{key} in {VIEWS}", value)) for key, value in entry.items()})
        for entry in entries
    )
    require(
        all(10 <= view.field < MAX_FIELD for view in views),
        f"field in {VIEWS} must be from 10 to under {MAX_FIELD} degrees; a wider lens needs several views",
    )
    return views


log = logging.getLogger(__name__)

CAMERA_KEYS = ("intrinsic", "translation", "rotation")  # Those that an entry must have.


@dataclass(frozen=True)
class Mount:
    """A sensor's pose in the ego frame."""

    translation: np.ndarray  # (3,)
    rotation: np.ndarray  # (4,): w, x, y, z

    @property
    def ego_from_sensor(self) -> np.ndarray:
        return affine(rotation_matrices(self.rotation), self.translation)

    def record(self) -> dict[str, Any]:
        """Its fields in `calibrated_sensor.json`."""
        rotation = self.rotation / np.linalg.norm(self.rotation)
        return {"translation": self.translation.tolist(), "rotation": rotation.tolist()}


@dataclass(frozen=True)
class CameraCalibration:
    intrinsic: np.ndarray  # (3, 3)
    mount: Mount
    lens: Lens | None

    def check_for(self, size: tuple[int, int]) -> str | None:
        """Refuses an image size (width, height) that it cannot belong to, and returns any lesser doubt."""
        return plausible.check_camera(self.intrinsic, self.lens, self.mount.ego_from_sensor, size)

    def record(self) -> dict[str, Any]:
        """Its fields in `calibrated_sensor.json`, which are all but the two tokens."""
        return {**self.mount.record(), "camera_intrinsic": self.intrinsic.tolist(), **lens_fields(self.lens)}


def read_mount(entry: Mapping[Any, Any]) -> Mount:
    """From `translation` and `rotation`. Here and below, the caller adds the sensor's name to an error."""
    require_keys(entry, CAMERA_KEYS[1:])
    translation = plausible.numbers("translation", entry["translation"], 3)
    rotation = plausible.numbers("rotation", entry["rotation"], 4)
    plausible.check_rotations(rotation[None])
    plausible.check_mounts(translation[None])
    return Mount(translation, rotation)


def read_calibration(entry: Mapping[Any, Any]) -> CameraCalibration:
    """From `CAMERA_KEYS` and a lens's keys. Call `check_for` once the size of the images is known."""
    require_keys(entry, CAMERA_KEYS)
    intrinsic = plausible.numbers("intrinsic", entry["intrinsic"], 3, 3)
    return CameraCalibration(intrinsic, read_mount(entry), read_lens(entry))


def require_keys(entry: Mapping[Any, Any], keys: Collection[str]) -> None:
    missing = [key for key in keys if key not in entry]
    require(not missing, f"it has no {' and no '.join(missing)}")


def refuse_misspelt(keys: Iterable[object], known: Collection[str]) -> None:
    """Refuse a key that is nearly one of the `known` ones, whose absence would change the result."""
    for key in map(str, keys):
        meant = [] if key in known else get_close_matches(key.lower(), known, 1, 0.8)
        require(not meant, f"it has no key {key}; is that meant to be {''.join(meant)}?")


def warn_of_unused(name: str, entry: Mapping[Any, Any], used: Collection[str] = ("name",)) -> None:
    """Name the keys of a camera's entry that are neither of its calibration nor `used` by the caller."""
    known = (*CAMERA_KEYS, *used)
    others = [str(key) for key, value in entry.items() if key not in known and not is_lens_key(key, value)]
    refuse_misspelt(others, ("distortion", "distortion_coefficients", "distortion_model", VIEWS))
    if others:
        log.warning("Camera %s: %s is not used.", name, ", ".join(others))
