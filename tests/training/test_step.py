"""A captured step trains as an eager one does. On a CPU, a replay runs the captured call again."""

from contextlib import nullcontext
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    ALL_SENSORS,
    PILLARS,
    TINY,
    TINY_RADAR,
    TINY_SIMPLEBEV,
    TINY_VOXELNEXT,
    model_and_batch,
    open_residual_blocks,
    train_settings,
)
from interruptions import Counting, Noisy
from pytorch_lightning.callbacks import BackboneFinetuning, ModelCheckpoint, TQDMProgressBar
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.parts.build import build_model
from flashbev_det.parts.capacities import sparse_layers
from flashbev_det.settings.ops import TENSORIZED, Ops
from flashbev_det.training import step as steps
from flashbev_det.training.callbacks import TuneConvolutions
from flashbev_det.training.speed import Speed
from flashbev_det.training.step import Step, WeightedLosses, suits_graph

RECIPE = [*TINY, "model/time=recurrent", "model/depth=bins", "model/velocity=map", "model/objective=iou"]
RECIPE += ["model/attributes=learned", *ALL_SENSORS[-2:]]
FUSION = [*ALL_SENSORS, "+model.also_without=[lidar]"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def graph_device(request, monkeypatch):
    def rerun(call, warm_ups):
        outputs = call()
        [losses] = [
            each.cell_contents for each in call.__closure__ if type(each.cell_contents) is WeightedLosses
        ]
        capacities = {layer: layer.capacity for layer in sparse_layers(losses)}

        @torch.autocast("cpu", enabled=False, cache_enabled=False)  # As it was during the capture.
        @steps._holding(capacities)
        def replay():
            for static, new in zip(tree_leaves(outputs), tree_leaves(call()), strict=True):
                if static is not None:
                    static.copy_(new)

        return SimpleNamespace(replay=replay), outputs

    monkeypatch.setattr(steps, "_WATCHED", 2)
    if request.param == "cpu":
        monkeypatch.setattr(steps, "capture", rerun)
        monkeypatch.setattr(steps, "_refusing_to_wait", nullcontext)
    return torch.device(request.param)


def model_and_batches(world, device, *overrides):
    settings = train_settings(*overrides, "data.batch_size=2", "data.num_workers=0")
    model = build_model(settings.model, pretrained=False).to(device)
    data = NuScenesData(open_dataset(world, None), settings.data, model.needs(), seed=0)
    loader = data.train_dataloader()
    whole = [batch.to(device) for _ in range(2) for batch in loader if len(batch.samples) == 2]
    return model, whole[:6]


@pytest.mark.parametrize(
    "overrides",
    [RECIPE, PILLARS, TINY_VOXELNEXT, FUSION, [*ALL_SENSORS, "model/time=aligned"]],
    ids=["clips", "pillars", "voxels", "fusion", "voxels with a past"],
)
def test_a_graph_accumulates_the_gradients_of_eager_steps(world, graph_device, overrides):
    model, batches = model_and_batches(world, graph_device, *overrides)
    open_residual_blocks(model)
    eager = deepcopy(model)
    step = Step(WeightedLosses(model, Ops(), {"box": 3.0}), captures=True)
    for number, batch in enumerate(batches):
        total, terms, _ = step(batch)
        (total / 2).backward()
        # Padding reorders a kernel's sums. That can tip a ReLU, which moves so small a model's gradient.
        is_padded = step.graph is not None and graph_device.type == "cuda"
        capacities = zip(sparse_layers(eager.branches), step.capacities.values(), strict=True)
        with steps._holding(dict(capacities) if is_padded else {}):
            want = eager.losses(batch)
        want["box"] = 3 * want["box"]
        (sum(want.values()) / 2).backward()
        torch.testing.assert_close(terms, want, rtol=1e-4, atol=1e-4)
        assert (step.graph is not None) == (number >= 2 + bool(model.needs().clip))
        if number == 3:
            step.release()
    assert any(step.shapes.is_ragged)
    torch.testing.assert_close(dict(model.named_buffers()), dict(eager.named_buffers()), rtol=1e-4, atol=1e-4)
    got, want = (torch.cat([each.grad.flatten() for each in own.parameters()]) for own in (model, eager))
    assert (got - want).norm() < 1e-3 * want.norm()


def test_a_batch_with_too_many_voxels_is_run_again_and_loses_none(world, graph_device):
    model, [batch, *_] = model_and_batches(world, graph_device, *TINY_VOXELNEXT)
    eager = deepcopy(model)
    thin = batch._replace(frame=batch.frame._replace(lidar=batch.frame.lidar.clone()))
    thin.frame.lidar[:, 20:] = torch.nan
    step = Step(WeightedLosses(model, Ops(), {}), captures=True)
    replayed = []
    for each in (thin, thin, thin, batch, batch):
        torch.testing.assert_close(step(each).terms, eager.losses(each), rtol=1e-4, atol=1e-4)
        replayed.append(step.graph is not None)
    assert replayed == [False, False, True, False, True]
    torch.testing.assert_close(dict(model.named_buffers()), dict(eager.named_buffers()), rtol=1e-4, atol=1e-4)
    assert not any(layer.capacity for layer in sparse_layers(model))


def test_a_graph_follows_the_scale_of_a_loss(world, graph_device):
    model, [batch, *_] = model_and_batches(world, graph_device, *TINY)
    scaler = torch.amp.GradScaler(graph_device, init_scale=4.0)
    step = Step(WeightedLosses(model, Ops(), {}), True, scaler)
    norms = []
    for scale in (4.0, 4.0, 4.0, 64.0):
        scaler.scale(torch.ones((), device=graph_device))
        scaler.update(scale)
        model.zero_grad()
        scaler.scale(step(batch).total).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item() / scale)
    assert step.graph is not None and norms == pytest.approx([norms[0]] * 4, rel=1e-3)


def test_a_longer_batch_is_captured_again(world, graph_device):
    model, batches = model_and_batches(world, graph_device, *RECIPE)
    step = Step(WeightedLosses(model, Ops(), {}), captures=True)
    for batch in batches[:4]:
        step(batch)
    first = step.graph
    longer = {name: values.repeat(1, 3, 1) for name, values in batches[4].targets["velocity"].items()}
    batch = batches[4]._replace(targets=batches[4].targets | {"velocity": longer})
    want = model.step(batch, model.carried, Ops())[0]
    torch.testing.assert_close(step(batch).terms, want, rtol=1e-3, atol=1e-3)
    assert first is not None and step.graph not in (None, first)


@pytest.mark.gpu
def test_a_model_that_waits_for_its_counts_stays_eager(world, caplog):
    caplog.set_level("INFO")
    model, batches = model_and_batches(world, "cuda", *ALL_SENSORS)
    step = Step(WeightedLosses(model, TENSORIZED, {}), captures=True)
    for batch in 2 * batches:
        step(batch).total.backward()
    assert step.graph is None and caplog.text.count("runs eagerly") == 1
    assert model.branches.camera.encoder.backbone.bn1.num_batches_tracked == 12


class OnlyOnTheDevice(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        assert all(each.is_meta or not each.ndim for each in tensors), f"{op} takes a tensor of the host"
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "overrides",
    [RECIPE, PILLARS, TINY_SIMPLEBEV, [*TINY_RADAR, "model/time=aligned", "+model.also_without=[radar]"]],
    ids=["clips", "pillars", "simplebev", "radar"],
)
def test_a_dense_models_step_needs_nothing_of_the_host(world, overrides):
    """A tensor on the device "meta" has no values, so reading any raises."""
    model, batch = model_and_batch(world, *overrides, augment=True)
    model, batch = model.to("meta"), batch.to("meta")
    with OnlyOnTheDevice():
        sum(model.losses(batch, TENSORIZED).values()).backward()
    assert not [
        name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None
    ]


def test_code_that_a_replay_would_skip_rules_a_graph_out():
    def suits(*parts, callbacks=()):
        own = [Speed(), TQDMProgressBar(), ModelCheckpoint(), *callbacks]
        return suits_graph(SimpleNamespace(lightning_module=torch.nn.Sequential(*parts), callbacks=own))

    watched = torch.nn.ReLU()
    watched.register_forward_hook(print)
    assert suits(build_model(train_settings(*RECIPE).model, pretrained=False))
    assert not (suits(Noisy()) or suits(watched))
    assert not (suits(callbacks=[Counting()]) or suits(callbacks=[BackboneFinetuning()]))


def test_only_a_long_run_lets_cudnn_tune(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    for length, tunes in ((312_500, True), (2_000, False)):
        TuneConvolutions().on_train_start(SimpleNamespace(max_steps=length), None)
        assert torch.backends.cudnn.benchmark == tunes
