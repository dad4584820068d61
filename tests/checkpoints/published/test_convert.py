"""An import is strict, runs nothing from the file, and gives a checkpoint like any other."""

import numpy as np
import pytest
import torch
from helpers import assert_same_scores, devkit_scores, read_json

from flashbev_det.checkpoints.files import read_checkpoint

KERNEL = "backbone_3d.conv2.0.0.weight"


@pytest.fixture
def content(seeded):
    return seeded("voxelnext")


def convert(cli, content, model="voxelnext", **saving):
    torch.save(content, "model.pth", **saving)
    cli("convert", "source=model.pth", f"model={model}", "output_dir=out")


def test_every_fault_is_named_and_nothing_is_written(cli, content, tmp_path):
    state = content["model_state"]
    del state["dense_head.heads_list.3.vel.0.0.bias"]
    state["backbone_3d.conv7.weight"] = torch.ones(1)
    state[KERNEL] = state[KERNEL].permute(1, 2, 3, 4, 0)  # As spconv 1.x stores it.
    state["backbone_3d.conv_out.1.bias"][3] = torch.nan
    state["global_step"] = 3
    with pytest.raises(SystemExit) as stop:
        convert(cli, content)
    assert sorted(line.strip() for line in str(stop.value).splitlines()[1:]) == [
        f"{KERNEL} is (3, 3, 3, 16, 32), not (32, 3, 3, 3, 16)",
        "backbone_3d.conv7.weight is not in the model",
        "backbone_3d.conv_out.1.bias is not finite",
        "dense_head.heads_list.3.vel.0.0.bias is missing",
        "global_step is not a tensor",
    ]
    assert not list(tmp_path.rglob("*.ckpt"))


def test_an_unknown_variant_of_simplebev_is_refused(cli, seeded):
    content = seeded("simplebev_compress")
    content["model_state_dict"]["bev_compressor.0.weight"] = torch.zeros(128, 1160, 3, 3)
    with pytest.raises(SystemExit, match=r"bev_compressor.0.weight is \(128, 1160, 3, 3\), not \(128, 1024,"):
        convert(cli, content, "simplebev")


class _Touch:
    def __reduce__(self):
        return open, ("touched", "w")


@pytest.mark.parametrize(
    ("content", "model", "message"),
    [
        (
            {"model_state": {}},
            "simplebev",
            "of simplebev.*model_state_dict",
        ),
        ({"model_state": {}}, "voxelnext", "global_step is missing\n(.*\n){39}  and 502 more"),
        ([1], "voxelnext", "not a checkpoint of voxelnext"),
        ({}, "centerpoint", "model must be simplebev or voxelnext"),
        ({"model_state": _Touch()}, "voxelnext", "not a checkpoint of tensors and plain data"),
    ],
)
def test_another_file_is_refused(cli, content, model, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        convert(cli, content, model)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_checkpoint_with_numpy_numbers_opens(cli, content, zipped):
    optimizer = {"param_groups": [{"lr": np.float64(1e-8), "betas": (np.float64(0.95), 0.99)}]}
    convert(cli, content | {"optimizer_state": optimizer}, _use_new_zipfile_serialization=zipped)
    weights = read_checkpoint("out/checkpoints/last.ckpt").weights
    assert torch.equal(
        weights["branches.lidar.backbone.stages.1.entry.conv.weight"], content["model_state"][KERNEL]
    )


def test_an_import_evaluates_and_trains_on(cli, content, shared, tmp_path):
    convert(cli, content)
    with pytest.raises(SystemExit, match="exists: choose another output_dir"):
        convert(cli, content)
    checkpoint, root = "out/checkpoints/last.ckpt", shared / "nuscenes/keyframes"
    with pytest.raises(SystemExit, match=r"data\.root= is needed"):
        cli("eval", f"checkpoint={checkpoint}")
    with pytest.raises(SystemExit, match=r"no run.*init_from="):
        cli("train", f"resume={checkpoint}")

    data = [f"data.root={root}", "data.num_workers=0", "trainer.accelerator=cpu"]
    cli("eval", f"checkpoint={checkpoint}", *data, "output_dir=scores")
    results = tmp_path / "scores/results_nusc.json"
    assert [name for name, used in read_json(results)["meta"].items() if used] == ["use_lidar"]
    official = devkit_scores(root, "v1.0-mini", "mini_val", results, tmp_path)
    assert_same_scores(read_json(tmp_path / "scores/metrics.json"), official)

    near = [
        "model.grid.x=[-15,15,160]",
        "model.grid.y=[-15,15,160]",
        "data.batch_size=1",
        "data.balance=false",
    ]
    cli(
        "train",
        "experiment=voxelnext",
        f"init_from={checkpoint}",
        *data,
        *near,
        "trainer.max_steps=1",
        "output_dir=run",
    )
    before, after = (
        read_checkpoint(f"{name}/checkpoints/last.ckpt").weights["tasks.boxes.head.conv.weight"]
        for name in ("out", "run")
    )
    assert 0 < (after - before).abs().max() < 2e-4
