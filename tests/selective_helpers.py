"""Small heads whose names say nothing, and a check that does not trust the plan."""

from collections import Counter

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode


class Wired(nn.Module):
    """`wiring(self, *inputs)` on the given layers, with no weight or statistic at its neutral default."""

    def __init__(self, wiring, **layers):
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            self.add_module(name, layer)
        for tensor in self.state_dict().values():
            if tensor.is_floating_point():
                tensor += 0.3 * torch.rand_like(tensor)
        self.double().eval()

    def forward(self, *inputs, **options):
        return self.wiring(self, *inputs, **options)


def mlp(outputs, *middle):
    return nn.Sequential(nn.Linear(6, 7), *(middle or [nn.ReLU()]), nn.Linear(7, outputs))


def noise(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def work_saved(plain, optimized, *inputs, **options):
    """Asserts equal results and equal effects on the inputs. Returns how many fewer products it took."""
    runs = []
    optimized(*tree_map_only(torch.Tensor, torch.clone, inputs), **options)  # Any new proof is made now.
    for module in (plain, optimized):
        own = tree_map_only(torch.Tensor, torch.clone, inputs)
        with torch.random.fork_rng(devices=[]), torch.no_grad(), FlopCounterMode(display=False) as counter:
            runs.append(((module(*own, **options), own), counter.get_total_flops()))
    (want, all_rows), (got, selected_rows) = runs
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-9, equal_nan=True)
    return all_rows - selected_rows


class _Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        computes_nothing = function._opname in ("_unsafe_view", "_assert_tensor_metadata", "empty")
        if not function.is_view and not computes_nothing:
            self.counts[function._opname] += 1
        return function(*args, **(kwargs or {}))


def launches(module, *inputs):
    """Counts the operators of one call by name, apart from views and others that compute nothing."""
    with torch.no_grad():
        module(*inputs)  # Any new proof is made now.
        with _Launches() as mode:
            module(*inputs)
    return mode.counts
