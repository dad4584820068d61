import pytest
import torch
from torch import nn

from flashbev_det.core.errors import UserError
from flashbev_det.models.layers import MaskedBatchNorm, synchronise


@pytest.mark.parametrize("shape", [(9, 4), (9, 4, 2, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_a_masked_norm_is_batch_norm_of_the_marked_entries(shape, seed):
    torch.manual_seed(seed)
    values, cotangent = 3 + torch.randn(2, *shape, dtype=torch.float64)
    mask = torch.randperm(9) < 2 + 3 * seed
    values[~mask] = torch.nan
    norm, plain = (
        MaskedBatchNorm(4).double(),
        (nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d)(4).double(),
    )
    got, want = norm(values.requires_grad_(), mask)[mask], plain(values[mask])
    gradients = [
        torch.autograd.grad(out, (values, *layer.parameters()), cotangent[mask])
        for out, layer in ((got, norm), (want, plain))
    ]
    torch.testing.assert_close(
        (got, gradients[0], norm.state_dict()), (want, gradients[1], plain.state_dict())
    )


@pytest.mark.parametrize("count", [0, 1])
def test_too_few_entries_get_the_running_statistics(count):
    norm, values = MaskedBatchNorm(2, eps=0), torch.full((count, 2), 7.0)
    norm.running_mean += 1
    norm.running_var *= 4
    assert norm(values).tolist() == [[3, 3]] * count
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([1, 1], [4, 4])


def test_a_norm_that_cannot_be_synchronised_is_refused():
    class Own(nn.BatchNorm2d):
        def forward(self, maps):
            return 2 * super().forward(maps)

    with pytest.raises(UserError, match="cannot synchronise 0, which is a Own"):
        synchronise(nn.Sequential(Own(2)))
