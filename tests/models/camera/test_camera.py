import pytest
import torch
from helpers import TINY, model_and_batch, to_device, train_config, with_boxes

from flashbev_det.models.camera.view import SamplingView
from flashbev_det.settings.ops import TENSORIZED, Ops
from flashbev_ops import BEVGrid


@pytest.mark.parametrize("experiment", ["flashbev_r50", "flashbev_r101", "flashbev_r50_temporal"])
def test_every_weight_of_a_recipe_learns(world, experiment):
    small = ["data.image_size=[32,64]", "model.grid.x=[-50,50,20]", "model.grid.y=[-50,50,24]"]
    model, batch = model_and_batch(world, f"experiment={experiment}", "model.encoder.pyramid=true", *small)
    # The first step opens the residual blocks, whose last norms start at zero. Then nothing may be cut off.
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for _ in range(2):
        optimizer.zero_grad()
        sum(model.losses(batch, Ops()).values()).backward()
        optimizer.step()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    assert [name for name, grad in gradients.items() if grad is None or not 0 < grad.norm() < torch.inf] == []


@pytest.mark.parametrize("samples", [1, 2])
def test_gradient_matches_a_finite_difference(world, samples):
    """PyTorch's own norm layers have been wrong here, for a channels-last batch of one."""
    model, batch = model_and_batch(world, *TINY, samples=range(samples))
    model.double()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)  # Opens the residual blocks, which start at zero.

    def output():
        bev = model.features(batch.frame, Ops())
        return bev.sin().mean() + model.tasks["masks"].head(bev).sin().mean()

    weight = next(model.parameters())
    direction = torch.randn_like(weight)
    slope = (torch.autograd.grad(output(), weight)[0] * direction).sum()
    with torch.no_grad():
        weight += 1e-10 * direction
        above = output()
        weight -= 2e-10 * direction
        torch.testing.assert_close(slope, (above - output()) / 2e-10, rtol=1e-3, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "variant",
    [
        "model.view.height=stack",
        "model.view.height=sum",
        "model.encoder.pyramid=true",
        "model/view=cross_attention",
    ],
)
def test_both_op_sets_give_the_same_losses_and_boxes(world, device, variant):
    model, batch = model_and_batch(
        world, *TINY, variant, "model.head.rows=30", "model.head.score_threshold=0"
    )
    model, batch = model.to(device), to_device(batch, device)
    for _ in range(30):  # Settles the norms' statistics; else all scores are nearly tied.
        losses = model.losses(batch, Ops())
    torch.testing.assert_close(losses, model.losses(batch, TENSORIZED), atol=1e-4, rtol=1e-4)
    with torch.inference_mode():
        fused, tensorized = (model.eval()(batch.frame, ops) for ops in (Ops(), TENSORIZED))
    assert (fused.detections.classes >= 0).sum() > 100
    assert fused.active.sum((1, 2)).tolist() == [30, 30]
    torch.testing.assert_close(fused, tensorized, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        *(pytest.param("cuda", d, marks=pytest.mark.gpu) for d in (torch.float16, torch.bfloat16)),
    ],
)
def test_mixed_precision_gives_float32_losses_and_boxes(world, device, dtype):
    model, batch = model_and_batch(world, *TINY)
    model, batch = model.to(device), to_device(batch, device)
    want = model.losses(batch, Ops())
    with torch.autocast(device, dtype):
        got = model.losses(batch, Ops())
        with torch.inference_mode():
            assert model.eval()(batch.frame, Ops()).detections.boxes.dtype == torch.float32
    torch.testing.assert_close(got, want, rtol=0.1, atol=0)


def test_a_batch_without_boxes_trains(world):
    model, batch = model_and_batch(world, *TINY)
    losses = model.losses(with_boxes(batch, 0), Ops())
    sum(losses.values()).backward()
    assert losses["box"] == 0
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_view_reads_a_map_at_the_image_pixel_that_a_voxel_projects_to():
    pixels = torch.stack(torch.meshgrid(torch.arange(64.0), torch.arange(32.0), indexing="xy"))
    levels = [torch.nn.functional.avg_pool2d(pixels, stride)[None, None] for stride in (8, 16)]
    image_from_grid = torch.tensor([[[[0, 0, 0, 41.0], [0, 0, 0, 27.0], [0, 0, 0, 2.0]]]])
    view = SamplingView(BEVGrid((0, 1, 1), (0, 1, 1), (0, 1, 1)), 2, "sum")
    assert view(levels, image_from_grid, (32, 64), Ops()).flatten().tolist() == pytest.approx([41, 27])


def test_the_ops_configs_switch_every_op():
    assert [Ops(**train_config(f"ops={name}")["ops"]) for name in ("fused", "tensorized")] == [
        Ops(),
        TENSORIZED,
    ]
