"""This package imports the checkpoints that the authors of SimpleBEV and VoxelNeXt released."""

from collections.abc import Callable
from pathlib import Path

from flashbev_det.checkpoints.published import simplebev, voxelnext
from flashbev_det.checkpoints.published.source import PublishedTensors
from flashbev_det.parts import BEVModel
from flashbev_det.parts.build import build_model
from flashbev_det.settings.training import RunSettings

_IMPORTERS = {"simplebev": simplebev, "voxelnext": voxelnext}


def import_published(
    path: Path, name: str, settings_of: Callable[[str], RunSettings]
) -> tuple[BEVModel, str]:
    """Return the model in a file, and its experiment. `settings_of` gives an experiment's settings."""
    importer = _IMPORTERS[name]
    source = PublishedTensors(path, name, importer.ENTRY)
    experiment = importer.experiment(source)
    model = build_model(settings_of(experiment).model, pretrained=False)
    weights = importer.translate(source, model)
    source.finish()
    model.load_state_dict(weights)
    return model, experiment
