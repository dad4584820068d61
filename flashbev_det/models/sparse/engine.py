"""Sparse convolution by spconv."""

import importlib.util
from functools import cache

import torch
from torch import Tensor, nn

from flashbev_det.models.sparse.sites import Sites
from flashbev_ops.backend import Backend


def uses_spconv(backend: Backend, device: torch.device) -> bool:
    """spconv gives wrong results on a CPU with two threads, and has wheels for x86-64 Linux only."""
    return backend == "fused" and device.type == "cuda" and importlib.util.find_spec("spconv") is not None


def convolve(rows: Tensor, sites: Sites, weight: Tensor, stride: int | None) -> tuple[Tensor, Sites]:
    """See `SparseConv`. There must be a row. New sites come in no particular order."""
    from spconv.pytorch import SparseConvTensor

    # We convert, because spconv does so only in training, and then to float16 even for bfloat16, whose
    # unscaled gradients would vanish.
    half = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.float16
    dtype = torch.float16 if half else torch.float32
    layer = _layer(len(sites.shape), rows.shape[1], len(weight), stride).train(torch.is_grad_enabled())
    with torch.autocast("cuda", enabled=False), torch.cuda.device_of(rows):
        sparse = SparseConvTensor(
            rows.to(dtype).contiguous(),
            sites.indices,
            list(sites.shape),
            sites.batch,
            indice_dict=sites.neighbours.get("spconv"),
        )
        result = torch.func.functional_call(layer, {"weight": weight.to(dtype).contiguous()}, (sparse,))
    if stride is None:
        sites.neighbours["spconv"] = result.indice_dict
        return result.features, sites
    return result.features, Sites(result.indices, tuple(result.spatial_shape), sites.batch)


@cache
def _layer(axes: int, in_channels: int, out_channels: int, stride: int | None) -> nn.Module:
    """An engine to lend our weights to, so that checkpoints are the same with and without spconv."""
    from spconv.pytorch.conv import SparseConvolution

    kind = {"subm": True, "indice_key": "submanifold"} if stride is None else {"stride": stride}
    with torch.random.fork_rng(devices=[]):  # Its unused weights must not move the run's random stream.
        return SparseConvolution(axes, in_channels, out_channels, 3, padding=1, bias=False, **kind)
