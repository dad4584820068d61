"""A training step runs its forward and backward pass eagerly, or on a GPU as one CUDA graph.

Python takes longer to launch a step's thousands of kernels than a GPU takes to run them. A graph is launched
once. Its gradients reach the weights through autograd, so accumulation, clipping and DDP work as ever.
"""

import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.utils._pytree import tree_flatten, tree_leaves

from flashbev_det.core.batch import Batch, Carried, Tensors, map_tensors
from flashbev_det.core.device import NOT_CAPTURING
from flashbev_det.core.errors import require
from flashbev_det.data.dataset import padding_of
from flashbev_det.models import DenseHead, DepthNet, ImageEncoder, SparseHead
from flashbev_det.models.fusing import has_hooks, is_known_code
from flashbev_det.parts import BEVModel, CameraBranch, MaskTask, UNetDecoder
from flashbev_det.parts.capacities import SparseLayer, capacity_for, overflow_flags, sparse_layers, watching
from flashbev_det.parts.capture import capture
from flashbev_det.settings.ops import Ops
from flashbev_det.training.flags import Flag
from flashbev_ops import Sites

log = logging.getLogger(__name__)

_WATCHED = 10  # So many batches run eagerly, and show which tensors differ in length.
_MARGIN = 1.25  # Those get so many times the longest length so far.
_PASSIVE_CALLBACKS = (
    "flashbev_det.",
    *(
        f"pytorch_lightning.callbacks.{name}"
        for name in ("early_stopping", "lr_monitor", "model_", "progress.", "rich_model_summary", "timer")
    ),
)

Inputs = tuple[Batch, Carried | None]


class StepLosses(NamedTuple):
    total: Tensor
    terms: Tensors  # Weighted, and without gradients.
    carried: Carried | None


class WeightedLosses(nn.Module):
    """This module computes a model's losses, each times its factor in `loss_weights`, and their sum."""

    def __init__(self, model: BEVModel, ops: Ops, factors: Mapping[str, float]) -> None:
        super().__init__()
        self.model = model
        self.ops = ops
        self.factors = factors

    def forward(self, batch: Batch, carried: Carried | None) -> StepLosses:
        losses, carried = self.model.step(batch, carried, self.ops)
        for name, loss in losses.items():
            require(isinstance(loss, Tensor) and loss.ndim == 0, f"the loss {name} must be a scalar tensor")
        unknown = [name for name in self.factors if name not in losses]
        require(not unknown, f"loss_weights: the terms are {', '.join(losses)}, and not {', '.join(unknown)}")
        losses |= {name: losses[name] * factor for name, factor in self.factors.items()}
        total = torch.stack(list(losses.values())).sum()
        return StepLosses(total, {name: loss.detach() for name, loss in losses.items()}, carried)


class Step:
    """A step gives a batch's losses, whose total is ready for `backward`.

    Args:
        captures: Whether to replay a graph, once the batches' shapes are known. A model that must wait for
            the device is found out then, and stays eager.
        scaler: In float16, that which will scale the total.
    """

    def __init__(self, losses: WeightedLosses, captures: bool, scaler: GradScaler | None = None) -> None:
        self.losses = losses
        self.captures = captures
        self.scaler = scaler or GradScaler(enabled=False)
        self.shapes: _Shapes | None = None
        self.graph: _Graph | None = None
        self.capacities = dict.fromkeys(sparse_layers(losses.model.branches), 0)

    def __call__(self, batch: Batch) -> StepLosses:
        model = self.losses.model
        inputs = batch, model.carried
        outputs = (self._replayed(inputs) if self.captures else None) or self._eagerly(inputs)
        model.carried = outputs.carried
        return outputs

    def release(self) -> None:
        """Free the graph's memory for other work. The next batch captures it again."""
        self.graph = None

    def _eagerly(self, inputs: Inputs) -> StepLosses:
        """Run without a graph. If there is to be one, measure the capacities that it needs for this batch."""
        if not self.captures:
            return self.losses(*inputs)

        def note(layer: SparseLayer, features: Tensor, sites: Sites) -> None:
            self.capacities[layer] = max(self.capacities[layer], capacity_for(len(sites), _MARGIN - 1))

        self.release()
        with watching(list(self.capacities), note):
            return self.losses(*inputs)

    def _replayed(self, inputs: Inputs) -> StepLosses | None:
        """Replay a graph that fits the batch, or give None if there is none yet, or if it overflows."""
        if self.shapes is None or not self.shapes.is_like(inputs):
            self.release()
            self.shapes = _Shapes(inputs)
        if self.shapes.grows_by(inputs):
            self.release()
        if self.graph is None and self.shapes.batches > _WATCHED:
            self._capture(self.shapes.padded(inputs))
        return self.graph(inputs) if self.graph else None

    def _capture(self, inputs: Inputs) -> None:
        try:
            self.graph = _Graph(self.losses, inputs, self.capacities, self.scaler)
        except RuntimeError as error:  # If a kernel has failed, the eager step raises this again.
            log.info("The step does not fit a CUDA graph, and runs eagerly: %s", str(error).splitlines()[0])
            self.captures = False


class _Shapes:
    """This follows the shapes of a run's batches, which may differ only in the axis that `collate` pads."""

    def __init__(self, inputs: Inputs) -> None:
        self.layout = _layout(inputs)
        self.lengths = [_length(each) for each in _tensors(inputs)]
        self.is_ragged = [False] * len(self.lengths)
        self.batches = 0

    def is_like(self, inputs: Inputs) -> bool:
        return _layout(inputs) == self.layout

    def grows_by(self, inputs: Inputs) -> bool:
        """Take note of a batch, and tell whether it needs other lengths than those so far."""
        self.batches += 1
        grows = False
        for number, length in enumerate(map(_length, _tensors(inputs))):
            held = self.lengths[number]
            if length > held or (length < held and not self.is_ragged[number]):
                self.lengths[number] = 8 * math.ceil(_MARGIN * max(length, held) / 8)
                self.is_ragged[number] = True
                grows = True
        return grows

    def padded(self, inputs: Inputs) -> Inputs:
        """Copy the inputs into new tensors of the full lengths."""
        lengths = iter(self.lengths)

        def room_for(given: Tensor) -> Tensor:
            length = next(lengths)
            if length == _length(given):
                return given.clone()
            room = given.new_empty(len(given), length, *given.shape[2:])
            _fill(room, given)
            return room

        return map_tensors(room_for, inputs)


class _Graph:
    """This is a captured forward and backward pass, which keeps the given `inputs` as its own."""

    def __init__(
        self,
        losses: WeightedLosses,
        inputs: Inputs,
        capacities: Mapping[SparseLayer, int],
        scaler: GradScaler,
    ) -> None:
        self.scaler = scaler
        self.inputs = _tensors(inputs)
        weights = {name: weight for name, weight in losses.named_parameters() if weight.requires_grad}
        device = self.inputs[0].device

        self.buffers = list(losses.buffers()) if capacities else []
        self.spares = [buffer.clone() for buffer in self.buffers]  # They undo a replay that overflowed.
        self.overflow = Flag(device)

        def passes() -> tuple[StepLosses, Tensors]:
            _copy(self.spares, self.buffers)
            # The weights themselves are tied to the usual stream by DDP, and a capture may not touch that.
            aliases: Tensors = {name: nn.Parameter(weight.detach()) for name, weight in weights.items()}
            with overflow_flags(list(capacities)) as flags:
                outputs = torch.func.functional_call(losses, aliases, inputs)
            if flags:
                self.overflow.send(torch.stack(list(flags.values())).any())
            with torch.autocast(device.type, enabled=False):
                scaled = scaler.scale(outputs.total)
                found = torch.autograd.grad(scaled, list(aliases.values()), allow_unused=True)
            gradients = {
                name: _laid_out_as(weights[name], gradient)
                for name, gradient in zip(weights, found, strict=True)
                if gradient is not None
            }
            return outputs._replace(total=outputs.total.detach()), gradients

        with NOT_CAPTURING, _rehearsal(losses, device), _holding(capacities):
            passes()  # A first call may wait, to fill a cache.
            with _refusing_to_wait():
                passes()
            self.graph, (self.outputs, gradients) = capture(passes, warm_ups=0)
        self.weights = [weights[name] for name in gradients]
        self.gradients = list(gradients.values())

    def __call__(self, inputs: Inputs) -> StepLosses | None:
        """Replay the graph. If the batch has more voxels than it holds, undo that and give None."""
        for own, given in zip(self.inputs, _tensors(inputs), strict=True):
            _fill(own, given)
        self.graph.replay()
        if self.overflow:
            _copy(self.buffers, self.spares)
            return None
        outputs = map_tensors(Tensor.clone, self.outputs)
        scale = self.scaler.scale(torch.ones_like(outputs.total))
        return outputs._replace(
            total=_WithGradients.apply(outputs.total, self.gradients, scale, *self.weights)
        )


class _WithGradients(torch.autograd.Function):
    """This makes a loss depend on the weights, by the gradients of `scale` times that loss."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], scale: Tensor, *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        ctx.scale = scale
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        """The products are new tensors, so the next replay cannot change an accumulated gradient."""
        return None, None, None, *torch._foreach_mul(ctx.gradients, factor / ctx.scale)


def suits_graph(trainer: Trainer) -> bool:
    """Tell whether a fit can do without its model's Python code, which a replay skips.

    A user's part may keep a state or draw random numbers there, and a callback may change the model.
    """
    module = trainer.lightning_module
    return (
        all(map(is_known_code, module.modules()))
        and not has_hooks(module)
        and all(type(each).__module__.startswith(_PASSIVE_CALLBACKS) for each in trainer.callbacks)  # type: ignore[attr-defined]
    )


def regions(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the parts whose shapes never change, which `compile=true` compiles."""
    for part in model.modules():
        if isinstance(part, ImageEncoder):
            yield from (*_blocks(part.backbone), part.neck)
        elif isinstance(part, CameraBranch) and not isinstance(part.encoder, ImageEncoder):
            yield part.encoder
        elif isinstance(part, DepthNet):
            yield part
        elif isinstance(part, SparseHead | DenseHead):
            yield from (part.heat, part.box)
        elif isinstance(part, UNetDecoder | MaskTask):
            yield part.head if isinstance(part, MaskTask) else part


def _blocks(backbone: nn.Module) -> Iterator[nn.Module]:
    """Yield a backbone's blocks. Equal ones share one compiled graph, which saves minutes."""
    for layer in backbone.children():
        if isinstance(layer, nn.Sequential):
            yield from layer
        else:
            yield from [layer] if isinstance(layer, nn.BatchNorm2d) else _blocks(layer)


@contextmanager
def _rehearsal(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Let a model run without a trace in its norms' statistics, the random numbers or autocast's cache."""
    buffers = {buffer: buffer.clone() for buffer in model.buffers()}
    kind = device.type
    try:
        with (
            torch.random.fork_rng([device] if kind == "cuda" else []),
            torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False),
        ):
            yield
    finally:
        for buffer, before in buffers.items():
            buffer.copy_(before)


@contextmanager
def _holding(capacities: Mapping[SparseLayer, int]) -> Iterator[None]:
    """Give the layers their capacities for a while. Validations and eager steps need none."""
    for layer, capacity in capacities.items():
        layer.capacity = capacity
    try:
        yield
    finally:
        for layer in capacities:
            layer.capacity = None


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Raise where the host would wait for the GPU. Within a capture, that would spoil the CUDA context."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy with one launch for each type. A list of several types would take one for each tensor."""
    for dtype in dict.fromkeys(each.dtype for each in targets):
        into, out_of = [[each for each in tensors if each.dtype == dtype] for tensors in (targets, sources)]
        torch._foreach_copy_(into, out_of)


def _laid_out_as(weight: Tensor, gradient: Tensor) -> Tensor:
    return gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)


def _tensors(inputs: Inputs) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if leaf is not None]


def _layout(inputs: Inputs) -> tuple[object, ...]:
    """Describe all of a batch's structure but the lengths of its tensors."""
    leaves, structure = tree_flatten(inputs)
    shapes = [each is None or (each.dtype, each.device, each.shape[:1], each.shape[2:]) for each in leaves]
    return structure, *shapes


def _length(tensor: Tensor) -> int:
    return tensor.shape[1] if tensor.ndim > 1 else 0


def _fill(room: Tensor, given: Tensor) -> None:
    if room.shape == given.shape:
        room.copy_(given)
    else:
        room[:, : _length(given)] = given
        room[:, _length(given) :] = padding_of(given)
