"""In training, a norm runs as one op with the sum and the activation that follow it.

The networks are timm's and PyTorch's own modules, so those that we know get another `forward` for a while.
A module with any other layer, or with a hook, runs as it is written.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
from timm.layers import DropPath
from timm.models import FeatureListNet
from timm.models import resnet as timm_resnet
from torch import Tensor, nn
from torchvision.models import resnet as torchvision_resnet

from flashbev_det.models.layers import BatchNorm, StridedPointwise, fuses, layers_in, normalized
from flashbev_det.settings.ops import Ops
from flashbev_ops.lowlevel import Activation, uses_kernels

_BLOCKS = timm_resnet.BasicBlock, timm_resnet.Bottleneck, torchvision_resnet.BasicBlock
_CONVOLUTIONS = (nn.Conv2d, StridedPointwise)
_NORMS = (nn.BatchNorm2d, BatchNorm)
_IDLE = (nn.Identity, DropPath)  # These do nothing in evaluation.
_STEM_OWNERS = timm_resnet.ResNet, FeatureListNet  # These call their first three layers once each, in order.
_KNOWN_CODE = "flashbev_det.", "flashbev_ops.", "timm.", "torch.", "torchvision."

_Forwards = Iterator[tuple[nn.Module, Callable[[Tensor], Tensor]]]


@contextmanager
def fusing_layers(model: nn.Module, ops: Ops) -> Iterator[None]:
    """Fuse the layers of a model in training mode within the block, if `ops` asks for that.

    Gradient checkpointing would run them again after the block, in the other form. So a model that has it
    stays as it is, and so does one with a user's part, which may have it.
    """
    device = next(model.parameters()).device
    is_wanted = model.training and uses_kernels(ops.layers, device) and not torch.compiler.is_compiling()
    if not is_wanted or any(
        not is_known_code(part) or vars(part).get("grad_checkpointing") for part in model.modules()
    ):
        yield
        return
    with layers_in("fused"):
        forwards = dict(_fused_forwards(model))
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        try:
            yield
        finally:
            for module in forwards:
                del vars(module)["forward"]


def is_known_code(part: nn.Module) -> bool:
    """Tell whether a module's class is ours or a library's that we build on, and so not a user's."""
    return type(part).__module__.startswith(_KNOWN_CODE)


def run_in_order(layers: Iterable[nn.Module], maps: Tensor) -> Tensor:
    """Run layers as `nn.Sequential` does, but each norm that `fuses` together with its activation."""
    waiting = list(layers)
    while waiting:
        layer = waiting.pop(0)
        activation = _activation(waiting[0]) if waiting and fuses(layer) else None
        if activation and not has_hooks(layer, waiting[0]):
            maps = normalized(layer, maps, activation=activation)
            waiting.pop(0)
        else:
            maps = layer(maps)
    return maps


def is_plain_block(block: nn.Module) -> bool:
    """Tell whether a module is a ResNet's block of nothing but convolutions, batch norms and ReLUs."""
    if type(block) not in _BLOCKS or has_hooks(block):
        return False
    pairs = conv_norm_pairs(block)
    layers = {
        name: layer for name, layer in block.named_children() if not any(layer in pair for pair in pairs)
    }
    if (shortcut := layers.pop("downsample", None)) is not None:
        steps = shortcut_steps(shortcut)
        if type(shortcut) is not nn.Sequential or len(steps) != 2:
            return False
        pairs.append((steps[0], steps[1]))
    return all(_is_plain_pair(*pair) for pair in pairs) and all(
        type(layer) in ((nn.ReLU,) if name.startswith(("act", "relu")) else _IDLE)
        for name, layer in layers.items()
    )


def shortcut_steps(shortcut: nn.Module) -> list[Any]:
    return [each for each in shortcut.children() if type(each) is not nn.Identity]


def plain_stem(network: nn.Module) -> list[Any]:
    """Give the convolution, the norm and the ReLU that begin timm's ResNet, if `network` is one."""
    layers = dict(islice(network.named_children(), 3))
    if type(network) not in _STEM_OWNERS or list(layers) != ["conv1", "bn1", "act1"]:
        return []
    conv, norm, activation = stem = list(layers.values())
    return stem if _is_plain_pair(conv, norm) and type(activation) is nn.ReLU and not has_hooks(*stem) else []


def _fused_forwards(module: nn.Module) -> _Forwards:
    if not module.training or "forward" in vars(module) or module._compiled_call_impl:
        return
    if is_plain_block(module):
        if all(fuses(norm) for _, norm in conv_norm_pairs(module)):
            yield module, partial(_run_block, module)
        return
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        yield module, partial(run_in_order, module)
    elif (stem := plain_stem(module)) and fuses(stem[1]):
        yield stem[1], partial(normalized, stem[1], activation="relu")
        yield stem[2], lambda maps: maps
    for child in module.children():
        yield from _fused_forwards(child)


def _run_block(block: Any, maps: Tensor) -> Tensor:
    shortcut = maps if block.downsample is None else block.downsample(maps)
    *inner, (last_conv, last_norm) = conv_norm_pairs(block)
    for conv, norm in inner:
        maps = normalized(norm, conv(maps), activation="relu")
    if getattr(block, "drop_path", None) is None:
        return normalized(last_norm, last_conv(maps), shortcut, "relu")
    return (block.drop_path(normalized(last_norm, last_conv(maps))) + shortcut).relu_()


def conv_norm_pairs(block: nn.Module) -> list[tuple[Any, Any]]:
    layers = block._modules
    return [(layers[f"conv{n}"], layers[f"bn{n}"]) for n in "123" if f"conv{n}" in layers]


def _activation(layer: nn.Module) -> Activation:
    if type(layer) is nn.GELU and layer.approximate == "none":
        return "gelu"
    return "relu" if type(layer) is nn.ReLU else None


def _is_plain_pair(conv: nn.Module, norm: nn.Module) -> bool:
    if type(conv) not in _CONVOLUTIONS or type(norm) not in _NORMS:
        return False
    return conv.padding_mode == "zeros" and isinstance(conv.padding, tuple) and norm.running_mean is not None


def has_hooks(*modules: nn.Module) -> bool:
    return any(
        each._forward_hooks or each._forward_pre_hooks or each._backward_hooks
        for module in modules
        for each in module.modules()
    )
