"""Partial loading, freezing, rates of parts, averaging, early stopping and loss weights."""

import logging

import pytest
import torch
from helpers import (
    TINY,
    TINY_SIMPLEBEV,
    TINY_VOXELNEXT,
    model_and_batch,
    open_residual_blocks,
    read_json,
    train_settings,
)
from interruptions import assert_same_ends, logged, train

from flashbev_det.checkpoints.files import load_plain, read_checkpoint, write_weights
from flashbev_det.core.errors import UserError
from flashbev_det.parts.build import build_model
from flashbev_det.settings.data import StoredData
from flashbev_det.settings.ops import Ops
from flashbev_det.training.build import starting_model
from flashbev_det.training.module import BEVModule
from flashbev_det.training.optimizer import freeze

QUIET = ["trainer.limit_val_batches=1", "trainer.log_every_n_steps=1", "trainer.enable_progress_bar=false"]


def stored_model(path, *overrides):
    """A model in which no two weights or statistics are alike."""
    settings = train_settings(*overrides)
    model = build_model(settings.model, settings.data.classes, pretrained=False).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.rand_like(tensor)
    write_weights(path, model, settings.stored())
    return model


def started_from(path, *overrides):
    return starting_model(train_settings(*overrides, f"init_from={path}", "init_partial=true"))


@pytest.mark.parametrize(
    ("model", "shape"),
    [(TINY, (2, 7, 8)), ([*TINY, "model/head=centerpoint"], (2, 8, 3, 4)), (TINY_VOXELNEXT, (2, 7, 16))],
    ids=["sparse", "dense", "lidar"],
)
def test_a_class_of_the_same_name_keeps_its_scores_and_boxes(tmp_path, caplog, model, shape):
    caplog.set_level(logging.INFO)
    old = stored_model(tmp_path / "old.ckpt", *model, "data.classes=[car,[truck,bus],[cone,person],dog]")
    new, _ = started_from(
        tmp_path / "old.ckpt", *model, "data.classes=[[person,pallet],crane,[car,bus,truck]]"
    )
    features = torch.randn(shape)
    (scores, boxes), (old_scores, old_boxes) = [
        (head.heat(features)[:, 0], head.box(features)) for head in (new.eval().box_head, old.box_head)
    ]
    torch.testing.assert_close(scores[..., [0, 4, 5]], old_scores[..., [4, 2, 1]])
    torch.testing.assert_close(boxes[:, [0, 2]], old_boxes[:, [2, 1]])
    # The car has joined another group, whose hidden layer its old weights do not fit.
    assert "kept person, bus, truck;" in caplog.text and "new pallet, crane, car." in caplog.text
    assert new.box_head.heat.bias[0, 1:4].unique().numel() == 1
    assert (new.box_head.box.running_var.view(3, -1)[1] == 1).all()


def test_equal_shapes_do_not_hand_a_class_the_weights_of_another(tmp_path):
    old = stored_model(tmp_path / "old.ckpt", *TINY, "data.classes=[car,truck]")
    new, _ = started_from(tmp_path / "old.ckpt", *TINY, "data.classes=[crane,car]")
    assert new.box_head.heat.bias[0, 1] == old.box_head.heat.bias[0, 0]
    assert new.box_head.heat.bias[0, 0].sigmoid().item() == pytest.approx(0.01)
    whole = [*TINY, "data.classes=[crane,car]", f"init_from={tmp_path}/old.ckpt"]
    assert torch.equal(starting_model(train_settings(*whole))[0].box_head.heat.bias, new.box_head.heat.bias)
    with pytest.raises(UserError, match="init_partial=true"):
        starting_model(train_settings(*whole, "model.encoder.neck_channels=4"))
    stored = read_checkpoint(tmp_path / "old.ckpt").data
    assert StoredData(classes=["Car", "lorry"]).over(stored).classes == ["Car", "lorry"]
    with pytest.raises(UserError, match="class_map"):
        StoredData(classes=["truck", "car"]).over(stored)


def test_a_name_in_capitals_is_the_same_name(tmp_path):
    old = stored_model(tmp_path / "old.ckpt", *TINY, "data.classes=[truck,car]")
    capitals = "data.classes=[Car,Truck]", "model.tasks.masks.classes=[Vehicle]"
    new, _ = started_from(tmp_path / "old.ckpt", *TINY, *capitals)
    assert torch.equal(new.box_head.heat.bias, old.box_head.heat.bias[:, [1, 0]])
    assert torch.equal(new.tasks["masks"].head[1].weight, old.tasks["masks"].head[1].weight)


def test_masks_go_by_name_and_the_rest_is_listed(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    masks = "model.tasks.masks.classes"
    old = stored_model(tmp_path / "old.ckpt", *TINY, f"{masks}=[vehicle,cone]", "model.encoder.pyramid=true")
    changes = [f"{masks}=[pallet,vehicle]", "model.grid.z=[-1,2,3]", "model.decoder.blocks=2"]
    new, left = started_from(tmp_path / "old.ckpt", *TINY, *changes)
    bev = torch.randn(1, 8, 4, 4)
    got, want = [model.tasks["masks"](bev, Ops()).masks for model in (new.eval(), old)]
    torch.testing.assert_close(got["vehicle"], want["vehicle"])

    theirs, own = old.state_dict(), new.state_dict()
    assert left == [name for name in own if name not in theirs or own[name].shape != theirs[name].shape]
    for name in own.keys() - {*left, "tasks.masks.head.1.weight", "tasks.masks.head.1.bias"}:
        assert torch.equal(own[name], theirs[name]), name
    lists = dict(message.split(": ") for message in caplog.messages if ": " in message)
    assert lists["Classes of the masks"] == "kept vehicle; new pallet."
    assert lists["Not in the model, so unused"] == "branches.camera.encoder.coarse"
    assert lists["Of another shape, so new"].startswith("branches.camera.view")
    assert lists["Not in the checkpoint, so new"].startswith("stages.decoder.")
    freeze(new, ["encoder", "view"], left)
    [warning] = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert warning.startswith("branches.camera.view is frozen")


def test_a_released_checkpoint_starts_a_model_with_new_classes(request, caplog):
    caplog.set_level(logging.INFO)
    path = request.config.rootpath / "tests/checkpoints/released/format_1/first.ckpt"
    stored = read_checkpoint(path)
    settings = train_settings("data.classes=[forklift,car]", f"init_from={path}", "init_partial=true")
    settings.model = stored.config["model"]
    model, left = starting_model(settings)
    assert not left and "Classes of the masks: kept vehicle; new none." in caplog.messages
    assert model.box_head.heat.bias[0, 1] == stored.weights["tasks.boxes.head.heat.bias"][0, 0]


@pytest.mark.parametrize(
    ("model", "parts"),
    [
        (TINY, ["encoder", "model.decoder", "boxes.head"]),
        ([*TINY, "model/head=centerpoint"], ["backbone.layer2", "tasks.boxes"]),
        (TINY_SIMPLEBEV, ["decoder"]),
        (TINY_VOXELNEXT, ["head"]),
        (TINY_VOXELNEXT, ["backbone"]),
    ],
)
def test_gradients_pass_through_frozen_parts_to_all_others(world, model, parts):
    model, batch = model_and_batch(world, *model)
    open_residual_blocks(model)
    freeze(model, parts)
    sum(model.losses(batch, Ops()).values()).backward()
    assert all((each.grad is not None) == each.requires_grad for each in model.parameters())
    assert all(each.grad.isfinite().all() for each in model.parameters() if each.requires_grad)


def test_frozen_parts_keep_their_weights_and_statistics_through_validations(tiny_run, checkpoint, tmp_path):
    start = [f"init_from={checkpoint}", "freeze=[encoder,heat]", "ema=0.9", "trainer.val_check_interval=1"]
    train(tmp_path, [*tiny_run, *QUIET, *start, "trainer.max_steps=3"], [("term", "train", 2)])
    before, after = [
        read_checkpoint(each).weights for each in (checkpoint, tmp_path / "checkpoints/last.ckpt")
    ]
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {name for name in before if ".encoder." in name or ".heat." in name}


def test_rates_and_losses_take_their_factors(tiny_run, checkpoint, tmp_path):
    step = [*tiny_run, *QUIET, f"init_from={checkpoint}", "trainer.max_steps=1", "optimizer.start=1"]
    train(tmp_path / "plain", step)
    train(tmp_path / "rates", [*step, "optimizer.lr_factors={encoder.neck:2,encoder:0.25,masks:0}"])
    train(tmp_path / "losses", [*step, "+loss_weights.heat=3", "+loss_weights.box=0"])

    start = dict(read_checkpoint(checkpoint).model().named_parameters())
    plain, rates = [read_checkpoint(tmp_path / f"{run}/checkpoints/last.ckpt") for run in ("plain", "rates")]
    for name, weight in start.items():
        factor = 2 if ".neck." in name else 0.25 if ".encoder." in name else float(".masks." not in name)
        change = factor * (plain.weights[name] - weight)
        torch.testing.assert_close(rates.weights[name] - weight, change, atol=1e-6, rtol=0)
    factors = {"vehicle": 1, "foreground": 1, "heat": 3, "box": 0}
    terms = {name: each * logged(tmp_path / "plain", f"loss/{name}")[0] for name, each in factors.items()}
    assert logged(tmp_path / "losses", "loss/heat")[0] == pytest.approx(terms["heat"])
    assert logged(tmp_path / "losses", "loss")[0] == pytest.approx(sum(terms.values()))


def test_the_average_is_stored_and_scored_and_does_not_disturb_training(cli, tiny_run, tmp_path, monkeypatch):
    steps = ["trainer.max_steps=4", "trainer.accumulate_grad_batches=2", "trainer.val_check_interval=3"]
    settings, states = [*tiny_run, *QUIET, *steps, "optimizer.lr_factors={view:2}"], {}

    def remember(module, *_):
        states.setdefault(module.global_step, {n: each.clone() for n, each in module.state_dict().items()})

    with monkeypatch.context() as patch:
        patch.setattr(BEVModule, "on_fit_start", remember)
        patch.setattr(BEVModule, "on_train_batch_end", remember)
        train(tmp_path / "plain", settings)
    train(tmp_path / "whole", [*settings, "ema=0.3"])
    stored = load_plain(tmp_path / "whole/checkpoints/last.ckpt")
    for name, weight in stored["trained_weights"].items():
        average = states[0][name]
        for step, decay in enumerate([2 / 11, 3 / 12, 0.3, 0.3], 1):
            average = decay * average + (1 - decay) * states[step][name]
        torch.testing.assert_close(stored["state_dict"][name], average)
        assert torch.equal(weight, states[4][name])

    last = f"checkpoint={tmp_path}/whole/checkpoints/last.ckpt"
    cli("eval", last, "trainer.accelerator=cpu", "trainer.limit_val_batches=1", "output_dir=eval")
    evaluated, whole, plain = [
        read_json(tmp_path / f"{run}/metrics.json") for run in ("eval", "whole", "plain")
    ]
    scores = ("boxes", "active_centres", "vehicle_iou", "nd_score")
    assert (
        [evaluated[key] for key in scores] == [whole[key] for key in scores] != [plain[key] for key in scores]
    )

    stops = [("term", "validation", 3), ("term", "train", 5), ("term", "validation", 6)]
    train(tmp_path / "stopped", [*settings, "ema=0.3"], stops)
    assert_same_ends(tmp_path / "stopped", tmp_path / "whole")
    train(tmp_path / "dropped", [*settings, "ema=0.3"], stops[:1], ["ema=null"])
    dropped = load_plain(tmp_path / "dropped/checkpoints/last.ckpt")
    torch.testing.assert_close(dropped["state_dict"], states[4], rtol=0, atol=0)


@pytest.mark.parametrize(
    "stops", [[], [("term", "validation", 2), ("term", "train", 5), ("kill", "train", 6)]]
)
def test_a_run_stops_early_and_keeps_its_best(tiny_run, tmp_path, monkeypatch, stops):
    scores, report = [0.2, 0.1, 0.3, 0.3, 0.1, 0.2, 0.9, 0.9], BEVModule._report
    monkeypatch.setattr(
        BEVModule,
        "_report",
        lambda own, found: report(own, found | {"nd_score": scores[own.global_step - 1]}),
    )
    steps = ["trainer.max_steps=8", "trainer.val_check_interval=1", "checkpoint_every=1"]
    train(tmp_path, [*tiny_run, *QUIET, *steps, "early_stopping=3"], stops)
    assert [read_checkpoint(tmp_path / f"checkpoints/{name}.ckpt").step for name in ("best", "last")] == [
        3,
        6,
    ]


def test_a_run_that_stopped_early_says_how_to_go_on(cli, tiny_run, monkeypatch, capsys):
    report = BEVModule._report
    monkeypatch.setattr(BEVModule, "_report", lambda own, found: report(own, found | {"nd_score": 0.5}))
    steps = ["trainer.max_steps=3", "trainer.val_check_interval=1", "early_stopping=1"]
    cli("train", *tiny_run, *QUIET, *steps, "output_dir=run")
    resume = "train", "resume=run/checkpoints/last.ckpt", "output_dir=run"
    cli(*resume, "trainer.max_steps=9")
    assert "after 2: raise early_stopping" in capsys.readouterr().out
    cli(*resume, "early_stopping=2")
    assert read_checkpoint("run/checkpoints/last.ckpt").step == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["init_partial=true"], "init_partial has no effect without init_from="),
        (["init_from={start}", "model.head.channels=4"], "do not fit the model.*add init_partial=true"),
        (["freeze=[encodr]"], "freeze: .* no part called encodr; it has branches.camera.encoder, "),
        (["freeze=[branches,stages,tasks]"], "freeze leaves no weight to train"),
        (["+optimizer.lr_factors.nek=2"], "optimizer.lr_factors: the model has no part called nek"),
        (["optimizer.lr_factors=0.1"], "optimizer.lr_factors must give names a number"),
        (["+loss_weights.heat=-1"], "loss_weights must give names a number of at least 0"),
        (["+loss_weights.heatmap=2"], "the terms are vehicle, foreground, heat, box, and not heatmap"),
        (["ema=1"], "ema must be between 0 and 1"),
        (["early_stopping=0"], "early_stopping must be at least 1"),
    ],
)
def test_mistakes_are_named(cli, tiny_run, checkpoint, overrides, message):
    with pytest.raises(SystemExit, match=message):
        cli("train", *tiny_run, *[each.format(start=checkpoint) for each in overrides])
