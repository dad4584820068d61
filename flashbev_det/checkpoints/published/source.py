"""An import must take every tensor of a published checkpoint, and this module keeps count."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from flashbev_det.checkpoints.files import load_plain
from flashbev_det.core.errors import require

_MOST_NAMED = 40


class _Ignored:
    """This stands in for a NumPy number, such as an optimizer's learning rate. Nothing is run."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


_NUMPY_NUMBERS = ("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")


class PublishedTensors:
    """This collects every fault before it stops, since one skipped tensor can cost most of the accuracy."""

    def __init__(self, path: Path, model: str, entry: str) -> None:
        with torch.serialization.safe_globals([(_Ignored, name) for name in _NUMPY_NUMBERS]):
            content = load_plain(path)
        require(
            isinstance(content, Mapping) and isinstance(content.get(entry), Mapping),
            f"{path} is not a checkpoint of {model}, which has its weights under {entry}",
        )
        self.path = path
        self.model = model
        self.left = dict(content[entry])
        self.faults: list[str] = []

    def take(self, name: str, shape: Sequence[int]) -> Tensor:
        """Take a tensor out. A faulty one comes as zeros, and `finish` then stops."""
        if name not in self.left:
            fault = "is missing"
        elif not isinstance(value := self.left.pop(name), Tensor):
            fault = "is not a tensor"
        elif value.shape != tuple(shape):
            fault = f"is {tuple(value.shape)}, not {tuple(shape)}"
        elif not value.isfinite().all():
            fault = "is not finite"
        else:
            return value.detach().float() if value.is_floating_point() else value
        self.faults.append(f"{name} {fault}")
        return torch.zeros(tuple(shape))

    def finish(self) -> None:
        faults = self.faults + [f"{name} is not in the model" for name in self.left]
        more = [f"and {len(faults) - _MOST_NAMED} more"] if len(faults) > _MOST_NAMED else []
        heading = f"{self.path} is not the published {self.model} model, so nothing is written:"
        require(not faults, "\n  ".join([heading, *faults[:_MOST_NAMED], *more]))
