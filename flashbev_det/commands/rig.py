"""The calibration that `flashbev export` fixes in a file, from a frame file or from a dataset's sample."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flashbev_det.commands.album import chosen_samples, chosen_scenes
from flashbev_det.data.module import build_dataset
from flashbev_det.data.root import open_data
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Cameras
from flashbev_det.geometry.lens import Lens, view_names
from flashbev_det.inference import Predictor
from flashbev_det.inference.frame_file import read_frame
from flashbev_det.settings.data import StoredSamples
from flashbev_det.settings.verbs import Export
from flashbev_ops.view.tensorized import project

log = logging.getLogger(__name__)

_USUAL_CAMERAS = 6  # The default of the key `cameras`, which a fixed rig overrides.


@dataclass(frozen=True)
class Rig:
    source: str  # For messages.
    names: list[str]  # Of the images that the model gets.
    cameras: Cameras  # One preprocessed frame, without a batch axis.


def chosen_rig(predictor: Predictor, settings: Export) -> Rig | None:
    """The rig that `frame` or `data` names, or None if the calibration is to stay an input."""
    choice = settings.data.as_samples()
    if not (settings.frame or choice.given()):
        return None
    rig = _of_file(predictor, settings.frame) if settings.frame else _of_dataset(predictor, choice)
    require(
        settings.cameras in (_USUAL_CAMERAS, len(rig.names)),
        f"cameras is {settings.cameras}, but {rig.source} has {len(rig.names)}: leave that key out",
    )
    height, width = rig.cameras.images.shape[-2:]
    _, _, seen = project(rig.cameras.image_from_grid, predictor.model.grid, height, width, margin=0.5)
    require(seen.any(), f"no camera of {rig.source} sees the model's grid: check the calibration")
    return rig


def _of_file(predictor: Predictor, file: str) -> Rig:
    cameras, _ = read_frame(Path(file))
    prepared = predictor.prepare(cameras, None)[0].cameras
    assert prepared is not None
    return Rig(file, _names([each.name for each in cameras], [each.lens for each in cameras]), prepared)


def _of_dataset(predictor: Predictor, choice: StoredSamples) -> Rig:
    # A sample's own projections would include the vehicle's motion between its cameras' exposures.
    data = replace(choice.over(predictor.settings), static_calibration=True)
    index = open_data(data, preferred=predictor.settings.version)
    scenes = chosen_scenes(choice, index) or np.unique(index.keyframes.scene).tolist()
    dataset = build_dataset(index, data, predictor.model.needs().inputs_only(), scenes)
    sample = chosen_samples(choice, dataset.split)[0]
    prepared = dataset[sample].frame.cameras
    names = _names(dataset.split.cameras, dataset.split.keyframes.lenses(sample))
    assert prepared is not None
    source = f"the sample {dataset.split.keyframes.token[sample]}"
    for name, projection in zip(names, prepared.image_from_grid, strict=True):
        require(projection.any(), f"{source} has no image of {name}: name another with data.sample=")
    return Rig(source, names, prepared)


def _names(cameras: Sequence[str], lenses: Sequence[Lens | None]) -> list[str]:
    if distorted := [name for name, lens in zip(cameras, lenses, strict=True) if lens]:
        log.warning(
            "The exported model does not undistort: give it the pinhole views of %s.", ", ".join(distorted)
        )
    return view_names(cameras, lenses)
