"""Batch-norm statistics that span all processes of a run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class SharedStatistics(TorchFunctionMode):
    """Within this context every batch norm in training is synchronised, on any device.

    `nn.SyncBatchNorm` would miss the heads' packed norms, which are no modules, and needs a GPU.
    """

    active = False

    def __enter__(self) -> Any:
        SharedStatistics.active = True
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        SharedStatistics.active = False
        super().__exit__(*error)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.batch_norm and kwargs.pop("training"):  # It hands on all but three arguments by name.
            return _batch_norm(*args, **kwargs)
        return func(*args, **kwargs)


def has_statistics(rows: int) -> bool:
    """Whether a norm in training can use the batch's. With shared ones it must, or the others would wait."""
    return rows > 1 or SharedStatistics.active


def _batch_norm(
    values: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    axes, channels = [0, *range(2, values.ndim)], values.shape[1]
    dtype = torch.promote_types(values.dtype, torch.float32)
    # These two reductions save only `values` for the backward pass, and take an empty batch.
    total, root = values.sum(axes, dtype=dtype), torch.linalg.vector_norm(values, dim=axes, dtype=dtype)
    own_count = torch.full_like(total, values.numel() // channels)
    total, squares, count = _SumOverProcesses.apply(torch.stack([total, root.square(), own_count]))
    mean = total / count.clamp(min=1)
    variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            share = momentum * (count > 1).to(dtype)
            running_mean.lerp_(mean, share)
            running_var.lerp_(variance * count / (count - 1).clamp(min=1), share)

    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = channels, *[1] * (values.ndim - 2)
    return torch.addcmul(shift.view(shape), values, scale.view(shape)).to(values.dtype)


class _SumOverProcesses(torch.autograd.Function):
    """Its own transpose."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    backward = forward
