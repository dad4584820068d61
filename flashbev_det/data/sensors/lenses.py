"""A camera's lens is read from its entry or record, in any of the spellings that calibration tools write."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields

from flashbev_det.core.errors import UserError, require
from flashbev_det.core.geometry.lens import FISHEYE_TERMS, PINHOLE_TERMS, Lens, PinholeView
from flashbev_det.data.sensors.plausibility import MAX_FIELD, numbers

VIEWS = "pinhole_views"

_MAX_VIEWS = 8
_COUNTS = (4, 5, 8, 12, 14)  # Of the coefficients of OpenCV's pinhole models.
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
    """Tell whether a key of a camera's entry says anything of its lens."""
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


def read_lens(entry: Mapping[str, object]) -> Lens | None:
    """Read the lens from all keys of a camera's entry or record. None is an ideal pinhole camera."""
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
    models: dict[str, str] = {}  # By key, the names of lens models.
    lists: dict[str, tuple[float, ...]] = {}  # By key, whole lists of coefficients.
    named: dict[str, float] = {}  # Single coefficients, by their terms.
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
    if fisheye:  # Some formats have five coefficients, whatever the model.
        fits = len(values) >= 4 and not any(values[4:])
        wanted = "a fisheye's 4 coefficients, k1 to k4"
    else:
        fits = len(values) in _COUNTS
        wanted = "4, 5, 8, 12 or 14 coefficients (k1, k2, p1, p2, k3, ...)"
    require(fits, f"the lens distortion ({key}) must have {wanted}, not {len(values)}")
    return Lens(values[:4] if fisheye else values, fisheye, views)


def lens_fields(lens: Lens | None) -> dict[str, object]:
    """Give the keys that put `lens` into a record of `calibrated_sensor.json`. `read_lens` gives it back."""
    if lens is None:
        return {}
    record: dict[str, object] = {
        "camera_distortion": list(lens.coefficients),
        "distortion_model": "fisheye" if lens.fisheye else "pinhole",
    }
    return record | ({VIEWS: list(map(asdict, lens.views))} if lens.views else {})


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _leaves(entry: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Flatten an entry, so that `distortion: {model: fisheye, k1: 0.1}` gives the key `distortion.k1`."""
    for key, value in entry.items():
        if isinstance(value, dict):
            shape = ("rows", "cols", "dt", "type_id")  # ROS and OpenCV write these beside a matrix's `data`.
            yield from ((f"{key}.{inner}", each) for inner, each in value.items() if inner not in shape)
        else:
            yield key, value


def _coefficients(key: str, value: object) -> tuple[float, ...]:
    """Read the numbers of a list, a row, a column or a line of text. A flag or a plain word has none."""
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
    """Put named coefficients into OpenCV's order. Those that are zero may be left out."""
    only_radial = set(named) <= set(FISHEYE_TERMS)
    require(only_radial or not fisheye, f"a fisheye has only k1 to k4, not {', '.join(named)}")
    require(
        has_model or not (only_radial and "k4" in named),
        "k1 to k4 may be of either lens model; add distortion_model, as pinhole or fisheye",
    )
    terms = FISHEYE_TERMS if fisheye else PINHOLE_TERMS
    count = next(count for count in _COUNTS if set(named) <= set(terms[:count]))
    return tuple(named.get(term, 0.0) for term in terms[:count])


def _views(entries: object) -> tuple[PinholeView, ...]:
    if entries in (None, "", "null", "~"):  # YAML's values come as text.
        return ()
    keys = {field.name for field in fields(PinholeView)}
    if not (
        isinstance(entries, list | tuple)
        and len(entries) <= _MAX_VIEWS
        and all(isinstance(entry, Mapping) and set(entry) <= keys for entry in entries)
    ):
        raise UserError(
            f"{VIEWS} must list up to {_MAX_VIEWS} views, each with any of yaw, pitch and field in degrees"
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
