import pytest
import torch
from helpers import TINY_SIMPLEBEV, model_and_batch, open_residual_blocks

from flashbev_det.settings.ops import Ops


def test_flips_are_undone_before_the_heads(world):
    """With an encoder and a decoder that commute with flips, flips change nothing."""
    steady = [f"data.augmentation.{key}" for key in ("image_zoom=0", "image_shift=0", "any_reference=false")]
    settings, samples = [*TINY_SIMPLEBEV, "model.view.height=sum", *steady], [*range(9), *range(9)]
    model, batch = model_and_batch(world, *settings, samples=samples, augment=True)
    _, still = model_and_batch(world, *settings, samples=samples)
    seen, mirrored, flipped = [], batch.frame.cameras.mirrored, batch.frame.flipped.tolist()

    def encode(images):
        seen.append(images)
        pooled = torch.nn.functional.avg_pool3d(images.float(), (1, 8, 8))
        return [pooled.repeat(1, 1, 3, 1, 1)[:, :, :8] / 255]

    model.branches["camera"].encoder.forward = encode
    model.stages["decoder"].forward = lambda bev: seen.append(bev) or bev
    torch.testing.assert_close(model.losses(batch, Ops()), model.losses(still, Ops()), atol=1e-3, rtol=0)
    images, bev, still_images, still_bev = seen
    assert 0 < mirrored.sum() < mirrored.numel() and len(set(map(tuple, flipped))) == 4
    assert torch.equal(images[mirrored], still_images[mirrored].flip(-1))
    for sample, flips in enumerate(flipped):
        axes = [axis for axis, flip in enumerate(flips, 1) if flip]
        torch.testing.assert_close(bev[sample], still_bev[sample].flip(axes), atol=1e-3, rtol=0)


@pytest.mark.parametrize("height", ["stack", "sum"])
def test_every_weight_that_is_not_frozen_learns(world, height):
    model, batch = model_and_batch(world, *TINY_SIMPLEBEV, f"model.view.height={height}", augment=True)
    open_residual_blocks(model)
    sum(model.losses(batch, Ops()).values()).backward()
    for name, weight in model.named_parameters():
        assert (
            weight.requires_grad == (weight.grad is not None and weight.grad.any()) != ("embedding" in name)
        )
