"""Many generated scenes are written as one dataset in nuScenes' format."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import cv2
import shapely
from joblib import Parallel, delayed
from tqdm import tqdm

from flashbev_det.data import occupancy
from flashbev_det.data.synthetic.recording import record_scene
from flashbev_det.data.synthetic.scene import KINDS
from flashbev_det.data.tables.expansion import write_maps
from flashbev_det.data.tables.index import CAMERAS, LIDAR, RADARS
from flashbev_det.data.tables.labels import SPLITS
from flashbev_det.data.tables.writer import VERSION, TableWriter, new_dataset
from flashbev_det.settings.verbs import Generate

_FOLDERS = ("samples", "sweeps", "maps", VERSION)  # The tables come last, since they make a folder a dataset.


def generate_world(root: Path, settings: Generate) -> None:
    """Write a world into a hidden folder, and move it into `root` once it is whole."""
    with new_dataset(root, [occupancy.FOLDER] * settings.occupancy + list(_FOLDERS)) as unfinished:
        _write_world(unfinished, settings)


def world_writer(radars: Sequence[str]) -> TableWriter:
    """Start a world's tables with the sensors and the categories that all its scenes share."""
    writer = TableWriter()
    for modality, channels in (("lidar", [LIDAR]), ("camera", CAMERAS), ("radar", radars)):
        for channel in channels:
            writer.add_sensor(channel, modality)
    for kind in KINDS.values():
        if kind.category:
            writer.add_category(kind.category)
    return writer


def _write_world(root: Path, settings: Generate) -> None:
    radars = RADARS if settings.radar_sweeps else ()
    for folder, channels in (("samples", (LIDAR, *CAMERAS, *radars)), ("sweeps", (LIDAR, *radars))):
        for channel in channels:
            (root / folder / channel).mkdir(parents=True)

    # Scenes take the official splits' names, so that any nuScenes tool finds its train and val.
    names = SPLITS["train"][: settings.train_scenes] + SPLITS["val"][: settings.val_scenes]
    pool = Parallel(settings.workers or -1, return_as="generator", initializer=_on_one_thread)
    scenes = pool(delayed(record_scene)(name, root, settings) for name in names)
    writer = world_writer(radars)
    maps: dict[str, dict[str, list[shapely.Geometry]]] = defaultdict(lambda: defaultdict(list))
    for scene, location, layers in tqdm(scenes, "Generating", len(names), unit="scene", disable=None):
        writer.include(scene)
        for layer, shapes in layers.items():
            maps[location][layer] += shapes
    writer.write(root, json.dumps)
    write_maps(root, maps)


def _on_one_thread() -> None:
    """Limit OpenCV's threads in a worker, as joblib does only for NumPy's libraries."""
    cv2.setNumThreads(0)
