import pytest
import torch
from helpers import ALL_SENSORS, give_every_branch_a_say, model_and_batch, train_settings

from flashbev_det.checkpoints.files import write_weights
from flashbev_det.parts.build import build_model


@pytest.fixture(scope="session")
def fused(world, tmp_path_factory):
    """An untrained checkpoint of all three sensors, in which each has a say."""
    settings = train_settings(*ALL_SENSORS, f"data.root={world}", "model.head.score_threshold=0")
    torch.manual_seed(0)
    model, path = build_model(settings.model), tmp_path_factory.mktemp("fused") / "last.ckpt"
    give_every_branch_a_say(model, model_and_batch(world, *ALL_SENSORS)[1].frame)
    write_weights(path, model, settings.stored())
    return path
