"""`model.also_without` trains on each sample twice, and runs the other sensors' branches once."""

import pytest
import torch
from helpers import ALL_SENSORS, TINY, TINY_FUSION, open_residual_blocks, train_settings
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from flashbev_det.core.errors import UserError
from flashbev_det.data.augment.dropout import Failure
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import collate
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.parts.build import build_model
from flashbev_det.settings.ops import Ops


def failed(item, *sensors):
    failure = Failure(sensors)
    past = tuple(map(failure.applied, item.frame.past))
    return item._replace(frame=failure.applied(item.frame)._replace(past=past))


class InFloat64(TorchFunctionMode):
    """In float32, rounding flips a few ReLUs, and so moves the gradient by a percent."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result.double() if getattr(result, "dtype", None) == torch.float32 else result


def losses_and_gradient(model, items):
    with InFloat64():  # Cloning the batch in this mode converts it.
        losses = model.double().losses(tree_map_only(torch.Tensor, torch.clone, collate(items)), Ops())
    gradients = torch.autograd.grad(sum(losses.values()), list(model.parameters()))
    return losses, torch.cat([each.flatten() for each in gradients])


@pytest.mark.parametrize("lost", [["lidar"], ["cameras", "radar"]])
def test_it_equals_a_batch_that_holds_each_sample_with_and_without_the_sensors(world, lost):
    parts = ["model/time=aligned", "model/velocity=map", "model/depth=bins", "model.depth.bins=8"]
    settings = train_settings(*ALL_SENSORS, *parts, f"+model.also_without=[{','.join(lost)}]")
    model = build_model(settings.model, pretrained=False)
    open_residual_blocks(model)
    dataset = build_dataset(open_dataset(world, None), settings.data, model.needs(), "train", augment=False)
    whole, bare = dataset[1], failed(dataset[4], *set(model.sensors) - set(lost))

    batches = {name: [] for name in model.branches}
    for name, branch in model.branches.items():
        branch.register_forward_pre_hook(lambda _, args, name=name: batches[name].append(len(args[0].lidar)))
    got, got_gradient = losses_and_gradient(model, [whole, bare])
    for name, branch in model.branches.items():
        assert set(batches[name]) == {4 if branch.sensors[0] in lost else 2}

    model.also_without = ()
    want, want_gradient = losses_and_gradient(model, [whole, bare, failed(whole, *lost), bare])
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert (got_gradient - want_gradient).norm() < 1e-6 * want_gradient.norm()


@pytest.mark.parametrize(
    ("model", "value"),
    [
        (TINY_FUSION, "[radar]"),
        (TINY_FUSION, "[lidar,cameras]"),
        (TINY_FUSION, "lidar"),
        (TINY, "[cameras]"),
    ],
)
def test_it_must_list_some_of_the_models_sensors(model, value):
    with pytest.raises(UserError, match="also_without must be a list of some of"):
        build_model(train_settings(*model, f"+model.also_without={value}").model, pretrained=False)
