import runpy
from types import SimpleNamespace

import pytest
import torch
from helpers import read_json


@pytest.fixture(scope="session")
def recipe(shared):
    """The data folder's own functions for seeded weights, images and clouds."""
    return SimpleNamespace(**runpy.run_path(str(shared / "reference/weights.py")))


@pytest.fixture(scope="session")
def seeded(shared, recipe):
    """What the authors' code would save for a manifest."""

    def checkpoint(name):
        manifest = read_json(shared / f"reference/{name}_keys.json")
        case = read_json(shared / f"reference/{manifest['model']}.json")
        state = recipe.make_state_dict(manifest, case["seed"], case.get("overrides"))
        crc = case["weights_crc32"]
        assert recipe.checksum(state) == (crc[name.split("_")[1]] if isinstance(crc, dict) else crc)
        return {manifest["checkpoint_entry"]: {key: torch.from_numpy(value) for key, value in state.items()}}

    return checkpoint


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def host(request):
    return torch.device(request.param)
