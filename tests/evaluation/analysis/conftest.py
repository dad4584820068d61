from dataclasses import replace

import numpy as np
import pytest

from flashbev_det.core.classes import parse_classes
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.data.tables.splits import select_split
from flashbev_det.evaluation.detection.matching import scored
from flashbev_det.evaluation.detection.protocol import ego_distances


@pytest.fixture(scope="session")
def split(shared):
    """mini_val with four classes, and only their scored labels under 35 m, so that a box can move freely."""
    classes = parse_classes(["car", "truck", "pedestrian", "motorcycle"])
    whole = select_split(open_dataset(shared / "nuscenes/mini_val_tables", None, classes=classes), None)
    truth = whole.ground_truth()
    used = scored(truth.boxes, truth, np.arange(len(truth.tokens)), np.full(4, 50))
    return replace(whole, annotations=whole.annotations[used & (ego_distances(truth.boxes, truth) < 35)])


@pytest.fixture
def perfect(split):
    """A box on each label, with scores from 0.5 to 0.9."""
    labels = split.annotations.boxes
    return replace(labels, score=np.random.default_rng(0).uniform(0.5, 0.9, len(labels)))
