"""The auxiliary map of velocities."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from helpers import TINY, model_and_batch, train_settings

from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import collate
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.parts import VelocityTask
from flashbev_det.parts.build import build_model
from flashbev_det.settings.ops import Ops
from flashbev_ops import BEVGrid

WITH_MAP = [*TINY, "model/time=aligned", "model/velocity=map"]
GRID = BEVGrid((-30, 20, 100), (-12, 24, 48), (0, 1, 1))


@pytest.fixture(scope="module")
def labels(world):
    """Those of two samples, in the ego frame. Every third velocity is unknown."""
    settings = train_settings(*TINY)
    dataset = build_dataset(
        open_dataset(world, None), settings.data, build_model(settings.model).needs(), "train"
    )
    found = []
    for sample in (1, 4):
        own = dataset.split.labels(sample).moved(dataset.grid_from_global[sample])
        velocity = own.cuboids.velocity.copy()
        velocity[::3] = np.nan
        found.append(replace(own, cuboids=replace(own.cuboids, velocity=velocity)))
    return found


def batched_targets(task, labels):
    arrays = map(task.targets, labels)
    return collate([{name: torch.tensor(each).float() for name, each in own.items()} for own in arrays])


def test_the_loss_is_the_mean_smooth_error_around_the_objects_of_known_velocity(labels):
    task, bev = VelocityTask(GRID, 8, weight=3), torch.randn(2, 8, 100, 48, generator=torch.manual_seed(0))
    terms = []
    for predicted, own in zip(4 * task.head(bev).detach().numpy(), labels, strict=True):
        for (x, y, _, length, *_, vx, vy), points in zip(own.cuboids.flat(), own.points, strict=True):
            for dx, dy in product(range(-2, 3), repeat=2):
                row, column = math.floor((x + dx + 30) / 0.5), math.floor((y + dy + 12) / 0.75)
                is_near = math.hypot(dx, dy) <= max(1, length / 2)
                if points and not math.isnan(vx) and is_near and 0 <= row < 100 and 0 <= column < 48:
                    errors = np.abs(predicted[:, row, column] - (vx, vy))
                    terms.append(np.where(errors < 4, errors**2 / 8, errors - 2).sum())
    targets = batched_targets(task, labels)
    assert targets["points"].isnan().any() and 50 < len(terms) < targets["points"][..., 0].isfinite().sum()
    assert task.losses(bev, targets, Ops())["velocity"].item() == pytest.approx(3 * np.mean(terms), rel=1e-5)


@pytest.mark.parametrize("count", [0, 1])
def test_without_a_known_velocity_every_weight_gets_a_gradient_of_zero(labels, count):
    """DDP would stop at a weight without a gradient."""
    task = VelocityTask(GRID, 8, weight=1)
    targets = batched_targets(task, [own[np.arange(count)] for own in labels])
    loss = task.losses(torch.randn(2, 8, 100, 48), targets, Ops())["velocity"]
    loss.backward()
    assert loss == 0 and all((weight.grad == 0).all() for weight in task.parameters())


def test_the_map_trains_the_temporal_stage_and_is_not_run_for_a_prediction(world):
    model, batch = model_and_batch(world, *WITH_MAP, samples=(1, 2))
    model.losses(batch, Ops())["velocity"].backward()
    assert model.temporal.mix.weight.grad.any()

    model.tasks["velocity"].head.register_forward_hook(lambda *_: pytest.fail("the map was computed"))
    with torch.no_grad():
        assert model.eval()(batch.frame, Ops()).outputs == {}
