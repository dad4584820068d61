"""Settings past a limit are refused by their key, before anything is built."""

import inspect
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import get_args

import pytest
import torch
from helpers import ROOT, TINY, train_config, train_settings
from hydra.utils import get_object

from flashbev_det.inference import Predictor, UserError
from flashbev_det.parts.build import TARGETS, build_model
from flashbev_det.settings.arguments import arguments_of
from flashbev_det.settings.limits import check_batch, check_limits
from flashbev_det.settings.model import PART_GROUPS, SHORT_PARTS, parts_of

LIDAR, ATTENTION = "experiment=voxelnext", "model/view=cross_attention"


def square(cells):
    return f"model.grid.x=[-50,50,{cells}] model.grid.y=[-50,50,{cells}]"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (square(4000), "model.grid has 4000 x 4000 x 6 cells, .* 5,000,000 in the plane"),
        (f"experiment=simplebev {square(4000)}", "model.grid has 4000 x 4000"),
        (f"{square(1000)} model.grid.z=[-5,5,100]", "model.grid has 1000 x 1000 x 100"),
        (f"{square(2000)} model/view=sampling_stack", "model.view has a map of 2000 x 2000 x 768 values"),
        (f"{LIDAR} {square(80000)}", "model.grid.x: .* from 1 to 16,384"),
        ("model.grid.z=[-5,5,100000]", "model.grid.z: .* from 1 to 1,024"),
        *[
            (f"model.grid.y={axis}", "model.grid.y: ")
            for axis in ("[0,1,nan]", "[0,1,2.5]", "[0,1e30,9]", "7")
        ],
        ("model.grid.y=[0,1e-9,9]", "model.grid.y has cells of under"),
        ("model.decoder.widths=[64,100000]", "each of model.decoder.widths must be"),
        ("model.decoder.widths=[]", "model.decoder.widths must list"),
        (f"model.decoder.widths=[{'8,' * 10}8]", "model.decoder.widths must list"),
        ("model.decoder.widths=[2048,2048] model.decoder.blocks=32", "model.decoder would have over"),
        (f"{LIDAR} model.channels=2048", "model.backbone would have over"),
        (f"{ATTENTION} model.channels=2048 model.view.layers=32", "model.view would have over"),
        ("model/view=sampling_stack model.channels=2048 model.grid.z=[0,1,20]", "model.view would have over"),
        (
            f"model.tasks.masks.classes=[{','.join(f'c{n}' for n in range(63))}]",
            "model.tasks.masks.classes may",
        ),
        ("model.decoder.blocks=33", "model.decoder.blocks must be a whole number from 0 to 32, not 33"),
        ("model.channels=100000", "model.channels must be a whole number from 1 to 2,048"),
    ],
)
def test_a_model_past_a_limit(overrides, message):
    with pytest.raises(UserError, match=f"^{message}"):
        train_settings(*overrides.split())


@pytest.mark.parametrize("choice", [LIDAR, ATTENTION, "model/head=centerpoint", "experiment=simplebev"])
def test_every_count_of_a_model_refuses_what_is_no_count(choice):
    model = train_config(choice)["model"]
    counts = [
        (path, node, name)
        for path, node in parts_of(model)
        for name, value in node.items()
        if type(value) is int
    ]
    assert len(counts) >= 3
    for path, node, name in counts:
        right = node[name]
        for node[name] in (-1, 2.5, float("nan"), float("inf"), 10**12, "many", True, [2]):
            with pytest.raises(UserError, match=f"^{re.escape(path)}.{name} must be a whole number"):
                check_limits(model)
        node[name] = right


@pytest.mark.parametrize(
    "overrides",
    [
        *[f"experiment={file.stem}" for file in sorted(ROOT.glob("configs/experiment/*.yaml"))],
        f"experiment=plain_r50 {square(2058)}",
        f"{LIDAR} {square(10800)} model.grid.z=[-5,3,400]",
        "model.channels=512 model.grid.z=[-5,5,64] model/view=sampling_stack model.head.rows=1000000",
    ],
)
def test_large_but_sound_settings_pass(overrides):
    settings = train_settings(*overrides.split())
    check_batch(settings.data.batch_size, settings.data.image_size)


def test_a_batch_past_a_limit():
    with pytest.raises(UserError, match=r"data\.batch_size must be a whole number from 1 to 1,024"):
        check_batch(1025, None)
    with pytest.raises(UserError, match=r"lower data\.batch_size or data\.image_size"):
        check_batch(8, [4096, 4096])


def test_the_refusal_needs_no_heavy_import(tmp_path):
    script = "import sys; sys.modules.update(torch=None, numpy=None)\n"
    script += "from flashbev_det.cli.main import main; main()"
    command = [sys.executable, "-c", script, "train", "data.root=.", *square(4000).split()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.stderr.startswith("flashbev train: model.grid has 4000") and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model["decoder"].update(blocks=10**9), "model.decoder.blocks must be"),
        (lambda model: model["view"]["grid"].update(x=[0, 99, 9000], y=[0, 99, 9000]), "has 9000 x 9000"),
        (
            lambda model: model.update(
                decoder={"_target_": "flashbev_det.parts.UNetDecoder", "_args_": [8, [10**6], 1]}
            ),
            "each of model.decoder.widths",
        ),
    ],
)
def test_a_checkpoint_past_a_limit(tmp_path, change, message):
    content = torch.load(ROOT / "tests/checkpoints/released/format_1/sum_sparse.ckpt", weights_only=True)
    change(content["flashbev"]["config"]["model"])
    torch.save(content, tmp_path / "large.ckpt")
    with pytest.raises(UserError, match=message):
        Predictor(tmp_path / "large.ckpt", device="cpu")


def test_a_model_without_blocks_is_built():
    model = build_model(train_config(*TINY, "model.decoder.blocks=0")["model"])
    assert len(model.stages["decoder"].down[0]) == 1


def test_attention_heads_too_wide_for_the_op():
    config = train_config(*TINY, ATTENTION, "model.channels=512", "model.view.heads=1")["model"]
    with pytest.raises(UserError, match=r"model\.view: a head has at most 256 channels"):
        build_model(config)


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("predict checkpoint=a draw_above=nan", "draw_above"),
        ("ablate checkpoint=a repeats=-1", "repeats"),
        ("ablate checkpoint=a samples=0", "samples"),
        ("train data.root=. data.batch_size=100000", "data.batch_size"),
        ("train data.root=. data.num_workers=100000", "data.num_workers"),
        ("bench repeats=1000000000", "repeats"),
        ("export checkpoint=a format=onnx batch_size=1.5", "batch_size"),
        ("check data.root=. workers=1000000", "workers"),
        ("train data.root=. checkpoint_every=-5", "checkpoint_every"),
        ("train data.root=. data.image_size=[[64],64]", "data.image_size"),
        ("eval checkpoint=a data.image_size=[64,16000]", "data.image_size"),
    ],
)
def test_a_verbs_own_numbers(cli, command, key):
    with pytest.raises(SystemExit, match=f"^flashbev \\w+: {key}"):
        cli(*command.split())


@pytest.mark.parametrize("target", TARGETS.values())
def test_a_constructor_is_annotated_with_what_the_command_line_knows_of_it(target):
    declared = arguments_of(target)
    for name, parameter in inspect.signature(get_object(target), eval_str=True).parameters.items():
        if name in declared and not target.endswith("BEVGrid"):
            kind, argument = get_args(parameter.annotation)
            assert argument is declared[name]
            assert (argument.limits is not None) == (kind in (int, Sequence[int])), name
        else:
            assert name in (
                *declared,
                *SHORT_PARTS,
                *PART_GROUPS,
                "grid",
                "objective",
                "classes",
                "args",
                "kwargs",
            )
