import pytest
import torch
from helpers import TINY_SIMPLEBEV, data_settings, train_config

from flashbev_det.data.datasets import SimpleBEVDataset, collate
from flashbev_det.data.root import open_dataset
from flashbev_det.data.splits import select_split
from flashbev_det.deploy.build import build_model
from flashbev_det.models.ops import Ops


def model_and_batch(world, *overrides):
    model = build_model(train_config(*TINY_SIMPLEBEV, *overrides)["model"])
    split = select_split(open_dataset(world, None), "train", images=True)
    dataset = SimpleBEVDataset(split, data_settings(*TINY_SIMPLEBEV), model.grid, augment=True)
    return model, collate([dataset[sample] for sample in range(4)])


def test_flips_are_undone_before_the_heads(world):
    """With an encoder and a decoder that commute with flips, flips change nothing."""
    model, batch = model_and_batch(world, "model.view.height=sum")
    seen = []

    def encode(images):
        seen.append(images)
        return [
            torch.nn.functional.avg_pool3d(images.float(), (1, 8, 8)).repeat(1, 1, 3, 1, 1)[:, :, :8] / 255
        ]

    model.encoder.forward, model.decoder.features = encode, lambda bev: seen.append(bev) or bev
    batch = batch._replace(flipped=torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]).bool())
    still = batch._replace(mirrored=torch.zeros_like(batch.mirrored), flipped=torch.zeros_like(batch.flipped))
    torch.testing.assert_close(model.losses(batch, Ops()), model.losses(still, Ops()), atol=1e-3, rtol=0)
    images, bev, still_images, still_bev = seen
    assert 0 < batch.mirrored.sum() < 24
    assert torch.equal(images[batch.mirrored], still_images[batch.mirrored].flip(-1))
    for sample, axes in enumerate([(), (2,), (1,), (1, 2)]):
        torch.testing.assert_close(bev[sample], still_bev[sample].flip(axes), atol=1e-3, rtol=0)


@pytest.mark.parametrize("height", ["stack", "sum"])
def test_every_weight_that_is_not_frozen_learns(world, height):
    model, batch = model_and_batch(world, f"model.view.height={height}")
    sum(model.losses(batch, Ops())).backward()
    for name, weight in model.named_parameters():
        assert weight.requires_grad == (weight.grad is not None) != name.startswith("embedding")
