"""Many scenes as one nuScenes root."""

import json
from functools import partial
from itertools import pairwise
from pathlib import Path

import cv2
from joblib import Parallel, delayed
from PIL import Image
from tqdm import tqdm

from flashbev_det.core.classes import ATTRIBUTES
from flashbev_det.core.files import replacing, write_file
from flashbev_det.data.synthetic.recording import VISIBILITY_LEVELS, Tables, record_scene, token
from flashbev_det.data.synthetic.scene import KINDS
from flashbev_det.data.tables.index import CAMERAS, LIDAR, RADARS
from flashbev_det.data.tables.labels import SPLITS
from flashbev_det.data.tables.writer import new_dataset
from flashbev_det.settings.verbs import Generate

VERSION = "v1.0-trainval"

_FOLDERS = ("samples", "sweeps", "maps", VERSION)  # The tables come last, since they make a folder a dataset.


def generate_world(root: Path, settings: Generate) -> None:
    """Writes into a hidden folder, and moves the world into `root` once it is whole."""
    with new_dataset(root, _FOLDERS) as unfinished:
        _write_world(unfinished, settings)


def _write_world(root: Path, settings: Generate) -> None:
    """Scenes take the official splits' names, so that any nuScenes tool finds its train and val."""
    radars = RADARS if settings.radar_sweeps else ()
    for folder, channels in (("samples", (LIDAR, *CAMERAS, *radars)), ("sweeps", (LIDAR, *radars))):
        for channel in channels:
            (root / folder / channel).mkdir(parents=True)

    names = SPLITS["train"][: settings.train_scenes] + SPLITS["val"][: settings.val_scenes]
    record = partial(
        record_scene,
        root=root,
        seed=settings.seed,
        frames=settings.frames,
        sweeps=settings.sweeps,
        image_width=settings.image_width,
        radar_sweeps=settings.radar_sweeps,
    )
    pool = Parallel(settings.workers or -1, return_as="generator", initializer=_on_one_thread)
    scenes = pool(delayed(record)(name) for name in names)
    tables: Tables = {}
    for scene in tqdm(scenes, "Generating", len(names), unit="scene", disable=None):
        for name, records in scene.items():
            tables.setdefault(name, []).extend(records)

    tables |= shared_tables(root, [log["token"] for log in tables["log"]])
    tables["sensor"] += [
        {"token": token("sensor", name), "channel": name, "modality": "radar"} for name in radars
    ]
    (root / VERSION).mkdir()
    for name, records in tables.items():
        write_file(root / VERSION / f"{name}.json", json.dumps(records))


def _on_one_thread() -> None:
    """joblib limits the threads of NumPy's libraries in its workers, but not OpenCV's."""
    cv2.setNumThreads(0)


def shared_tables(root: Path, logs: list[str]) -> Tables:
    """Those that belong to no scene. The devkit insists on a map for all `logs`: a blank one."""
    (root / "maps").mkdir()
    with replacing(root / "maps/blank.png") as file:
        Image.new("L", (8, 8)).save(file)

    def named(table: str, names: list[str]) -> list[dict[str, str]]:
        return [{"token": token(table, name), "name": name, "description": ""} for name in names if name]

    return {
        "map": [
            {
                "token": token("map"),
                "category": "semantic_prior",
                "filename": "maps/blank.png",
                "log_tokens": logs,
            }
        ],
        "attribute": named("attribute", list(ATTRIBUTES)),
        "category": named("category", [kind.category for kind in KINDS.values()]),
        "sensor": [
            {
                "token": token("sensor", name),
                "channel": name,
                "modality": "lidar" if name == LIDAR else "camera",
            }
            for name in (LIDAR, *CAMERAS)
        ],
        "visibility": [
            {"token": str(level), "level": f"v{low}-{high}", "description": f"{low} to {high}% visible"}
            for level, (low, high) in enumerate(pairwise(VISIBILITY_LEVELS), start=1)
        ],
    }
