"""Each kind of model trains and then validates from the command line."""

import pytest
import torch
from helpers import TINY, TINY_SIMPLEBEV, TINY_VOXELNEXT, read_json
from torch._dynamo.utils import counters

from flashbev_det.checkpoints.files import read_checkpoint

MODELS = {
    "camera": ([*TINY, "data.balance=true"], {"mean_ap", "vehicle_iou"}),
    "cross_attention": (
        [*TINY, "model/view=cross_attention", "model.encoder.pyramid=true"],
        {"mean_ap", "vehicle_iou"},
    ),
    "simplebev": (TINY_SIMPLEBEV, {"vehicle_iou"}),
    "voxelnext": (TINY_VOXELNEXT, {"mean_ap"}),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "32-true"),
        *(
            pytest.param("cuda", each, marks=pytest.mark.gpu)
            for each in ("32-true", "16-mixed", "bf16-mixed")
        ),
    ],
)
def test_trains_and_then_validates(cli, world, tmp_path, capsys, name, device, precision):
    settings, scores = MODELS[name]
    where = [f"trainer.accelerator={device}", f"trainer.precision={precision}", "data.num_workers=0"]
    short = ["trainer.accumulate_grad_batches=1", "data.batch_size=2", f"data.root={world}"]
    for steps in (0, 12 if precision == "16-mixed" else 3):  # Float16's first steps only find the loss scale.
        cli("train", *settings, *where, *short, f"trainer.max_steps={steps}", f"output_dir={min(steps, 1)}")
    if device == "cuda":
        assert "sparse_conv: Triton" in capsys.readouterr().out
    before, after = (read_checkpoint(f"{run}/checkpoints/last.ckpt").weights for run in "01")
    first = next(key for key in before if key.endswith("weight"))
    assert not torch.equal(before[first], after[first])

    cli("eval", "checkpoint=1/checkpoints/last.ckpt", *where, "tf32=true", "output_dir=out")  # As in train.
    got, want = (read_json(tmp_path / folder / "metrics.json") for folder in ("out", "1"))
    assert {"mean_ap", "vehicle_iou"} & set(got) == scores and got["samples"] == 6
    assert [got[key] for key in scores] == pytest.approx([want[key] for key in scores], abs=1e-3)


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext"])
def test_any_backbone_learns_and_predicts_at_another_image_size(cli, tiny_run, tmp_path, backbone):
    for steps in (0, 2):
        chosen = [f"model.encoder.backbone={backbone}", "optimizer.weight_decay=0"]
        cli("train", *tiny_run, *chosen, f"trainer.max_steps={steps}", f"output_dir={steps}")
    before, after = (read_checkpoint(f"{run}/checkpoints/last.ckpt").weights for run in "02")
    first = next(key for key in before if ".backbone." in key and key.endswith("weight"))
    assert after[first].isfinite().all() and not torch.equal(before[first], after[first])

    found = []
    for folder, size in (("same", "[32,64]"), ("larger", "[48,96]")):
        given = ["pictures=false", f"data.image_size={size}", f"output_dir={folder}"]
        cli("predict", "checkpoint=2/checkpoints/last.ckpt", *given)
        found.append(read_json(tmp_path / folder / "detections.json")["frames"][0]["boxes"])
    assert all(found) and found[0] != found[1]


def test_a_model_needs_its_own_pipeline(cli, world):
    with pytest.raises(SystemExit, match=r"the model reads cameras, so it needs data\.image_size"):
        cli(
            "train",
            "data=lidar",
            "data.image_size=null",
            "model.encoder.pretrained=false",
            f"data.root={world}",
        )


def gradient(run):
    """Adam's first average, up to a factor. Its step would blow up the rounding of gradients near 0."""
    [optimizer] = torch.load(f"{run}/checkpoints/last.ckpt", weights_only=True)["optimizer_states"]
    return torch.cat([state["exp_avg"].flatten() for state in optimizer["state"].values()])


@pytest.mark.gpu
def test_compiling_keeps_the_gradient(cli, world):
    torch.compiler.reset()
    run = [*TINY, f"data.root={world}", "trainer.precision=32-true", "tf32=false", "trainer.max_steps=1"]
    cli("train", *run, "output_dir=eager")
    graphs = counters["stats"]["unique_graphs"]
    cli("train", *run, "compile=true", "output_dir=compiled")
    assert counters["stats"]["unique_graphs"] >= graphs + 3  # A block, the neck and the decoder at least.
    want, got = map(gradient, ("eager", "compiled"))
    assert (got - want).norm() < 0.01 * want.norm()
