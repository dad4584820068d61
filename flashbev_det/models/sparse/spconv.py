"""With `ops.sparse_conv=spconv`, that library convolves. Nothing else imports it."""

import logging
import re
from functools import cache
from importlib import import_module

import numpy as np
import torch
from torch import Tensor, nn

from flashbev_det.core.errors import UserError, require
from flashbev_ops import Sites
from flashbev_ops.lowlevel import Window

_REMEDY = "or use ops.sparse_conv=fused"


@cache
def check_spconv(device_type: str) -> None:
    """Refuse the cases in which spconv is missing, would crash, or would give wrong results."""
    try:
        import spconv
    except ImportError as error:
        raise UserError(f"spconv cannot be imported ({error}): install it, {_REMEDY}") from error
    release = tuple(map(int, re.findall(r"\d+", spconv.__version__)[:3]))
    require(
        release >= (2, 3, 8) or np.__version__.startswith("1."),
        f"spconv {spconv.__version__} crashes beside numpy {np.__version__}: "
        f"install spconv 2.3.8 or later, {_REMEDY}",
    )
    require(device_type == "cuda", f"spconv can give wrong results on a CPU: run on a GPU, {_REMEDY}")
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)  # Advice meant for its authors.


def convolve(features: Tensor, sites: Sites, weight: Tensor, window: Window) -> tuple[Tensor, Sites]:
    """Convolve as `sparse_conv` does, but there must be a site, and new sites come in no particular order."""
    check_spconv(features.device.type)
    # We convert, because spconv does so only in training, and then to float16 even for bfloat16, whose
    # unscaled gradients would vanish.
    half = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.float16
    dtype = torch.float16 if half else torch.float32
    layer = _layer(window, features.shape[1], len(weight)).train(torch.is_grad_enabled())
    with torch.autocast("cuda", enabled=False), torch.cuda.device_of(features):
        layout = sites.indices, list(sites.shape), sites.batch
        tensor = import_module("spconv.pytorch").SparseConvTensor
        sparse = tensor(features.to(dtype).contiguous(), *layout, indice_dict=sites.tables.get("spconv"))
        result = torch.func.functional_call(layer, {"weight": weight.to(dtype).contiguous()}, (sparse,))
    if window.submanifold:
        sites.tables["spconv"] = result.indice_dict
        return result.features, sites
    return result.features, Sites(result.indices, result.spatial_shape, sites.batch)


@cache
def _layer(window: Window, in_channels: int, out_channels: int) -> nn.Module:
    """Build a layer to lend our weights to, so that checkpoints are the same with and without spconv."""
    sizes = len(window.kernel), in_channels, out_channels, *map(list, window[:3])
    kind = {"subm": True, "indice_key": "submanifold"} if window.submanifold else {}
    with torch.random.fork_rng(devices=[]):  # Its unused weights must not move the run's random stream.
        return import_module("spconv.pytorch.conv").SparseConvolution(*sizes, bias=False, **kind)
