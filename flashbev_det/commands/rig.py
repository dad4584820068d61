"""The calibration that `flashbev export` fixes in a file, from a frame file or from a dataset's sample."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flashbev_det.commands.album import chosen_samples, chosen_scenes
from flashbev_det.commands.generated_frames import prepared_cameras
from flashbev_det.data.dataset import FrameDataset
from flashbev_det.data.module import build_dataset
from flashbev_det.data.root import open_stored
from flashbev_det.errors import require
from flashbev_det.geometry.batch import Cameras
from flashbev_det.geometry.lens import Lens, view_names
from flashbev_det.inference import Predictor
from flashbev_det.inference.frame_file import read_frame
from flashbev_det.settings.data import StoredSamples
from flashbev_det.settings.verbs import Export
from flashbev_ops.view.tensorized import project

log = logging.getLogger(__name__)

_NAMING_A_RIG = {"root", "version", "sample", "scene", "cameras"}
USUAL_CAMERAS = 6  # The default of the key `cameras`, which a fixed rig overrides.


@dataclass(frozen=True)
class Rig:
    source: str  # For messages.
    names: list[str]  # Of the images that the model gets.
    cameras: Cameras  # One preprocessed frame, without a batch axis.


def chosen_rig(predictor: Predictor, settings: Export) -> Rig | None:
    """The rig that `frame` or `data` names, or None if no calibration is to be fixed."""
    choice = settings.data.as_samples()
    is_named = settings.frame or set(choice.given()) & _NAMING_A_RIG
    if not (settings.fixed_rig and "cameras" in predictor.model.sensors and is_named):
        return None
    rig = _of_file(predictor, settings.frame) if settings.frame else _of_dataset(predictor, choice)
    require(
        settings.cameras in (USUAL_CAMERAS, len(rig.names)),
        f"cameras is {settings.cameras}, but {rig.source} has {len(rig.names)}: leave that key out",
    )
    height, width = rig.cameras.images.shape[-2:]
    _, _, seen = project(rig.cameras.image_from_grid, predictor.model.grid, height, width, margin=0.5)
    require(seen.any(), f"no camera of {rig.source} sees the model's grid: check the calibration")
    return rig


def chosen_dataset(predictor: Predictor, choice: StoredSamples, static: bool = False) -> FrameDataset:
    """The scene that `choice` names, or else all scenes. `static` sets `data.static_calibration`."""
    index, data = open_stored(choice, predictor.settings)
    scenes = chosen_scenes(choice, index) or np.unique(index.keyframes.scene).tolist()
    needs = predictor.model.needs().inputs_only().streamed()
    return build_dataset(index, replace(data, static_calibration=True) if static else data, needs, scenes)


def _of_file(predictor: Predictor, file: str) -> Rig:
    cameras, _ = read_frame(Path(file))
    require(cameras, f"{file} lists no cameras to fix: add them, or give fixed_rig=false")
    names = _names([each.name for each in cameras], [each.lens for each in cameras])
    return Rig(file, names, prepared_cameras(predictor, cameras))


def _of_dataset(predictor: Predictor, choice: StoredSamples) -> Rig:
    # A sample's own projections would include the vehicle's motion between its cameras' exposures.
    dataset = chosen_dataset(predictor, choice, static=True)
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
