"""`flashbev show experiment=...`: the samples of a training run, as its model gets them."""

from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from flashbev_det.building import build_model
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.module import training_dataset, training_epochs
from flashbev_det.data.order import seed_generators
from flashbev_det.data.root import check_classes, open_data, with_defaults
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Batch
from flashbev_det.inference.training_scenes import keeping_labels, training_scene
from flashbev_det.settings.show import ShowTraining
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
