"""`flashbev show` draws a dataset's samples, as they are recorded or as a training run's model gets them."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from flashbev_det.cli import written
from flashbev_det.cli.program import run_verb
from flashbev_det.core.batch import Batch
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing_together
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.loader import seed_generators, training_dataset, training_epochs
from flashbev_det.data.tables.root import check_classes, open_data, with_defaults
from flashbev_det.data.tables.splits import select_split
from flashbev_det.data.tables.usable import check_lenses
from flashbev_det.parts.build import build_model
from flashbev_det.settings.data import SampleChoice
from flashbev_det.settings.verbs import Show, ShowTraining
from flashbev_det.viz.frame_writer import FrameWriter, chosen_samples, chosen_scenes
from flashbev_det.viz.frames import keeping_labels, training_scene
from flashbev_det.viz.recorded import sample_scene
from flashbev_det.viz.scene import Scene


def training_scenes(settings: ShowTraining) -> Iterator[Scene]:
    data = with_defaults(settings.data)
    index = open_data(data)
    check_classes(index)
    needs = keeping_labels(build_model(settings.model, data.classes, pretrained=False).needs())
    dataset = training_dataset(index, data, needs)
    chosen, epochs = _chosen(settings, dataset), training_epochs(dataset, settings.seed)

    def item(position: int) -> Batch:
        if not chosen:
            return epochs[position]
        seed_generators("sample", settings.seed, position)
        return dataset[chosen[position % len(chosen)]]

    count = settings.samples or len(chosen) or data.batch_size
    for position in tqdm(range(count), "Drawing", unit="sample", disable=None):
        yield training_scene(dataset, item(position))


def _chosen(settings: ShowTraining, dataset: FrameDataset) -> list[int]:
    """The positions in the training split of the sample or the scene that was asked for, if any."""
    split, data = dataset.split, settings.data
    for name, value, column in (("sample", data.sample, "token"), ("scene", data.scene, "scene")):
        if value is not None:
            rows = np.flatnonzero(getattr(split.keyframes, column) == value).tolist()
            require(rows, f"data.{name}: the training split {split.name} has no {name} {value}")
            return rows
    return []


log = logging.getLogger(__name__)


def main(settings: Show | ShowTraining, output_dir: Path) -> None:
    if isinstance(settings, ShowTraining):
        # It loads timm and Lightning.

        scenes = training_scenes(settings)
    else:
        scenes = _recorded_scenes(settings.data)
    with replacing_together(output_dir, written.SHOW, ["000.png"]) as folder:
        album = FrameWriter(folder, settings.video)
        for scene in scenes:
            album.add(scene)
        album.finish()
    print(f"Outputs: {output_dir}")


def _recorded_scenes(choice: SampleChoice) -> Iterator[Scene]:
    index = open_data(choice)
    check_classes(index)
    split = select_split(index, chosen_scenes(choice, index))
    samples = chosen_samples(choice, split)
    check_lenses(split, samples)
    for sample in tqdm(samples, "Drawing", unit="sample", disable=None):
        scene = sample_scene(split, sample, identities=choice.scene is not None)
        if len(scene.views) < len(split.cameras):
            log.warning(
                "%s: only %d of %d images are there.", scene.title, len(scene.views), len(split.cameras)
            )
        yield scene


if __name__ == "__main__":
    run_verb("show")
