"""Parts of a model that the settings choose by name, to freeze them or to give them their own rate."""

import logging
from collections.abc import Sequence

from torch import nn

from flashbev_det.errors import require

log = logging.getLogger(__name__)


def parts_called(model: nn.Module, name: str, key: str) -> list[str]:
    """The paths that end in `name`, as "branches.camera.encoder" does in "encoder". It may begin "model."."""
    paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    found = [path for path in paths if f".{path}".endswith(f".{name.removeprefix('model.')}")]
    listed = [path for path in paths if path.count(".") == 1 + path.startswith("branches")]
    require(
        found, f"{key}: the model has no part called {name}; it has {', '.join(listed)}, and their layers"
    )
    return found


def freeze(model: nn.Module, names: Sequence[str], new: Sequence[str] = ()) -> None:
    """`new` lists the tensors that were not loaded. Lightning keeps each module's mode through a run."""
    paths = [path for name in names for path in parts_called(model, name, "freeze")]
    for path in paths:
        model.get_submodule(path).requires_grad_(False).eval()
        if any(name.startswith(f"{path}.") for name in new):
            log.warning("%s is frozen, though not all its weights were loaded.", path)
    if paths:
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        require(trained, "freeze leaves no weight to train")
        total = sum(weight.numel() for weight in model.parameters())
        log.info("Frozen: %s. %s of %s weights are trained.", ", ".join(paths), f"{trained:,}", f"{total:,}")
