"""flashbev-det trains and evaluates bird's-eye-view perception. `docs/python.md` shows the names below.

Each is imported when it is first used, so that the command line answers `--help` without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {
    "DetectionMetric": "evaluation.detection.metric",
    "Predictor": "inference.predictor",
    "UserError": "core.errors",
    "build_data": "training.build",
    "build_model": "training.build",
    "build_module": "training.build",
    "experiment": "cli.experiment",
    "load_model": "training.build",
}

__all__ = [
    "DetectionMetric",
    "Predictor",
    "UserError",
    "build_data",
    "build_model",
    "build_module",
    "experiment",
    "load_model",
]

if TYPE_CHECKING:
    from flashbev_det.cli.experiment import experiment
    from flashbev_det.core.errors import UserError
    from flashbev_det.evaluation.detection.metric import DetectionMetric
    from flashbev_det.inference.predictor import Predictor
    from flashbev_det.training.build import build_data, build_model, build_module, load_model
else:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}", name=name)
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
