"""Imports of the checkpoints that the authors of SimpleBEV and VoxelNeXt released."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from flashbev_det.deploy.build import build_model
from flashbev_det.deploy.published import simplebev, voxelnext
from flashbev_det.deploy.published.source import Source
from flashbev_det.errors import require
from flashbev_det.models import Model

_IMPORTERS = {"simplebev": simplebev, "voxelnext": voxelnext}


def import_published(
    path: Path, name: str, settings_of: Callable[[str], dict[str, Any]]
) -> tuple[Model, str]:
    """The model in a file, and the experiment that it is of. `settings_of` gives an experiment's config."""
    require(name in _IMPORTERS, f"model must be {' or '.join(_IMPORTERS)}, not {name}")
    importer = _IMPORTERS[name]
    source = Source(path, name, importer.ENTRY)
    experiment = importer.experiment(source)
    model = build_model(settings_of(experiment)["model"], pretrained=False)
    weights = importer.translate(source, model)
    source.finish()
    model.load_state_dict(weights)
    return model, experiment
