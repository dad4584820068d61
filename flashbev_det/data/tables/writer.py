"""The importers and the generated world write nuScenes' tables and radar sweeps through this module.

A caller chooses each record's token and what it says. Only this module knows the fields of the format.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from flashbev_det.core.classes import ATTRIBUTES
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing, write_file, writing
from flashbev_det.core.geometry.boxes import Cuboids
from flashbev_det.core.geometry.frames import quaternions
from flashbev_det.core.geometry.radar import FIELDS
from flashbev_det.data.tables.origin import token

VERSION = "v1.0-trainval"  # The folder of tables.
VISIBILITY_LEVELS = (0, 40, 60, 80, 100)  # Percent: the bounds of the levels "1" to "4".
RADAR_POINT = np.dtype(
    list(zip(FIELDS, ["<f4"] * 3 + ["<i1", "<i2"] + ["<f4"] * 5 + ["<i1"] * 8, strict=True))
)

_TABLES = (
    *("attribute", "calibrated_sensor", "category", "ego_pose", "instance", "log", "map", "sample"),
    *("sample_annotation", "sample_data", "scene", "sensor", "visibility"),
)
_MAP_FILE = "maps/blank.png"
_UNFINISHED = ".unfinished-world-"

Record = dict[str, object]


def pose_fields(a_from_b: np.ndarray) -> Record:
    """Give the `translation` and the `rotation` of a rigid transform (4, 4)."""
    return {"translation": a_from_b[:3, 3].tolist(), "rotation": quaternions(a_from_b[:3, :3]).tolist()}


def box_fields(boxes: Cuboids) -> list[Record]:
    """Give each box's `translation`, `size` and `rotation`. The format lists the width before the length."""
    columns = boxes.centre.tolist(), boxes.size[:, [1, 0, 2]].tolist(), quaternions(boxes.axes).tolist()
    return [
        dict(zip(("translation", "size", "rotation"), row, strict=True)) for row in zip(*columns, strict=True)
    ]


class TableWriter:
    """A writer collects records, and then writes all 13 tables.

    Records name each other by their tokens. Each `add` method returns the token of its record, and adds
    nothing if the table has that token already. Times are in microseconds.

    Args:
        links_first: Whether `prev` and `next` stand before a record's other fields, or after them.
    """

    def __init__(self, *, links_first: bool = False) -> None:
        self.tables: dict[str, dict[str, Record]] = {name: {} for name in _TABLES}  # By name and token.
        self._links_first = links_first

    def add(self, table: str, own: str, /, **fields: object) -> str:
        self.tables[table].setdefault(own, {"token": own, **fields})
        return own

    def add_log(self, own: str, name: str, vehicle: str = "", date: str = "", location: str = "") -> str:
        return self.add("log", own, logfile=name, vehicle=vehicle, date_captured=date, location=location)

    def add_scene(self, own: str, name: str, log: str, samples: Sequence[str], description: str = "") -> str:
        """Add a scene, and link its `samples`."""
        self.link("sample", samples)
        span = _span(samples, "sample")
        return self.add("scene", own, name=name, description=description, log_token=log, **span)

    def add_sample(self, own: str, scene: str, time: int) -> str:
        return self._add_linkable("sample", own, timestamp=time, scene_token=scene)

    def add_ego_pose(self, own: str, time: int, global_from_ego: np.ndarray) -> str:
        return self.add("ego_pose", own, timestamp=time, **pose_fields(global_from_ego))

    def add_sensor(self, channel: str, modality: str) -> str:
        return self.add("sensor", token("sensor", channel), channel=channel, modality=modality)

    def add_calibration(self, own: str, channel: str, calibration: Mapping[str, object]) -> str:
        """Add a sensor's `calibration`, which has a pose's fields and any of a camera's."""
        fields = {"sensor_token": token("sensor", channel), "camera_intrinsic": [], **calibration}
        return self.add("calibrated_sensor", own, **fields)

    def add_sensor_file(
        self,
        own: str,
        file: str,
        *,
        sample: str,
        ego_pose: str,
        calibration: str,
        time: int,
        is_key_frame: bool,
        image_size: tuple[int, int] = (0, 0),
    ) -> str:
        """Add the record of a `file`, whose path starts at the dataset's root. Only an image has a size."""
        return self._add_linkable(
            "sample_data",
            own,
            sample_token=sample,
            ego_pose_token=ego_pose,
            calibrated_sensor_token=calibration,
            timestamp=time,
            fileformat=Path(file).suffix[1:].lower() if any(image_size) else "pcd",
            is_key_frame=is_key_frame,
            width=image_size[0],
            height=image_size[1],
            filename=file,
        )

    def add_annotation(
        self,
        own: str,
        box: Record,
        *,
        sample: str,
        instance: str,
        visibility: str,
        lidar_points: int,
        radar_points: int = 0,
        attribute: str = "",
        velocity: list[float] | None = None,
    ) -> str:
        """Add a `box` of `box_fields`. It and any `velocity` along x and y are in the global frame."""
        return self._add_linkable(
            "sample_annotation",
            own,
            sample_token=sample,
            instance_token=instance,
            visibility_token=visibility,
            attribute_tokens=[token("attribute", attribute)] if attribute else [],
            **box,
            num_lidar_pts=lidar_points,
            num_radar_pts=radar_points,
            **({"global_velocity": velocity} if velocity else {}),
        )

    def add_category(self, name: str) -> str:
        return self.add("category", token("category", name), name=name, description="")

    def add_instance(self, own: str, category: str, annotations: Sequence[str]) -> str:
        """Add an object of the category with that name. Its `annotations` are in the order of time."""
        span = _span(annotations, "annotation")
        return self.add("instance", own, category_token=self.add_category(category), **span)

    def link(self, table: str, tokens: Sequence[str]) -> None:
        """Chain these records in turn, by their `prev` and `next`."""
        for before, after in pairwise(tokens):
            self.tables[table][before]["next"] = after
            self.tables[table][after]["prev"] = before

    def include(self, other: "TableWriter") -> None:
        """Add the records of another writer, such as one that a worker process has filled."""
        for name, records in other.tables.items():
            self.tables[name].update(records)

    def write(self, root: Path, encode: Callable[[list[Record]], str | bytes] = msgspec.json.encode) -> None:
        """Write the tables into `root / VERSION`, and a blank map, without which the devkit opens none."""
        for attribute in filter(None, ATTRIBUTES):
            self.add("attribute", token("attribute", attribute), name=attribute, description="")
        for level, (low, high) in enumerate(pairwise(VISIBILITY_LEVELS), start=1):
            self.add(
                "visibility", str(level), level=f"v{low}-{high}", description=f"{low} to {high}% visible"
            )
        logs = list(self.tables["log"])
        self.add("map", token("map"), category="semantic_prior", filename=_MAP_FILE, log_tokens=logs)

        (root / _MAP_FILE).parent.mkdir(parents=True)
        with replacing(root / _MAP_FILE) as file:
            Image.new("L", (8, 8)).save(file)
        (root / VERSION).mkdir()
        for name, records in self.tables.items():
            write_file(root / VERSION / f"{name}.json", encode(list(records.values())))

    def _add_linkable(self, table: str, own: str, /, **fields: object) -> str:
        links = {"prev": "", "next": ""}
        return self.add(table, own, **(links | fields if self._links_first else fields | links))


def _span(chain: Sequence[str], noun: str) -> Record:
    return {f"nbr_{noun}s": len(chain), f"first_{noun}_token": chain[0], f"last_{noun}_token": chain[-1]}


def radar_pcd(points: np.ndarray) -> bytes:
    """Encode a sweep's records of `RADAR_POINT` as nuScenes does.

    There, an empty sweep is one point of NaN, and the devkit needs a byte after the last point.
    """
    if not len(points):
        points = np.zeros(1, RADAR_POINT)
        points["x"] = points["y"] = np.nan
    types = [RADAR_POINT[name] for name in FIELDS]
    header = (
        "# .PCD v0.7 - Point Cloud Data file format",
        "VERSION 0.7",
        f"FIELDS {' '.join(FIELDS)}",
        f"SIZE {' '.join(str(each.itemsize) for each in types)}",
        f"TYPE {' '.join(each.kind.upper() for each in types)}",
        f"COUNT {' '.join('1' * len(FIELDS))}",
        f"WIDTH {len(points)}",
        "HEIGHT 1",
        "VIEWPOINT 0 0 0 1 0 0 0",
        f"POINTS {len(points)}",
        "DATA binary\n",
    )
    return "\n".join(header).encode() + points.tobytes() + b"\n"


@contextmanager
def new_dataset(root: Path, names: Sequence[str]) -> Iterator[Path]:
    """Give a hidden folder to write to, whose entries `names` then move into `root`, in that order.

    The folder of tables must be the last, since it makes `root` a dataset. Nothing is overwritten.
    """
    with writing(root):
        for killed in root.glob(f"{_UNFINISHED}*"):
            _discard(killed, names)
        require_unused(root, names)
        root.mkdir(parents=True, exist_ok=True)
        # A new name each time, because the workers of a killed run may still be writing.
        unfinished = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=root))
        try:
            yield unfinished
            for name in names:
                (unfinished / name).rename(root / name)
        finally:
            _discard(unfinished, names)


def require_unused(root: Path, names: Sequence[str]) -> None:
    for name in reversed(names):
        require(not (root / name).exists(), f"{root / name} exists already: choose another output_dir")


def _discard(unfinished: Path, names: Sequence[str]) -> None:
    """Remove an unfinished dataset. If its move into the root stopped halfway, what was moved goes too."""
    if (unfinished / names[-1]).exists():
        for name in names:
            if not (unfinished / name).exists():
                shutil.rmtree(unfinished.parent / name, ignore_errors=True)
        shutil.rmtree(unfinished / names[-1])
    shutil.rmtree(unfinished, ignore_errors=True)
