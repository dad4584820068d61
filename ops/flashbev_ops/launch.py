"""Launches kernels with little work for the host, which is what an eager caller mostly waits for.

PyTorch's dispatcher and Triton's search for a compiled kernel each cost several times the launch itself.
"""

import math
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

Function = TypeVar("Function", bound=Callable[..., Any])


def operator(function: Function) -> Function:
    """Registers `function` as `torch.ops.flashbev.NAME` for compilers. An eager call goes around that."""
    registered = torch.library.triton_op(f"flashbev::{function.__name__}", function, mutates_args=())

    @wraps(function)
    def call(first: Tensor, *rest: Any) -> Any:
        traced = torch.compiler.is_compiling() or type(first) not in (Tensor, nn.Parameter)
        return (registered if traced else function)(first, *rest)

    return cast(Function, call)


def wrap_triton(kernel: Any, out: Tensor) -> Any:
    """What to launch `kernel` through, given its result `out`, which is not a real tensor during a trace.

    The kernel's parameters must be its tensors, then its `do_not_specialize` integers, then its constants,
    all given by position. This has torch's name, by which torch finds the kernels for its cache keys.
    """
    if type(out) is not Tensor:
        return torch.library.wrap_triton(kernel)
    key = id(kernel), out.get_device()
    if key not in _LAUNCHERS:
        _LAUNCHERS[key] = _Launcher(kernel, key[1]) if out.is_cuda else kernel
    return _LAUNCHERS[key]


class _Launcher:
    """Remembers Triton's compiled kernel for each set of dtypes and constants, on one GPU."""

    def __init__(self, kernel: Any, device: int) -> None:
        from triton.runtime import driver

        self.kernel, self.device, self.stream_of = kernel, device, driver.active.get_current_stream
        self.is_only_gpu = torch.cuda.device_count() == 1
        self.tensors = sum(not (each.is_constexpr or each.do_not_specialize) for each in kernel.params)
        self.variables = sum(not each.is_constexpr for each in kernel.params)
        self.compiled: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, (*grid, 1, 1)[:3])

    def _launch(self, grid: tuple[int, ...], *values: Any, num_warps: int = 4, num_stages: int = 3) -> None:
        tensors, numbers = values[: self.tensors], values[self.tensors :]
        addresses = [None if each is None else each.data_ptr() for each in tensors]
        dtypes = [None if each is None else each.dtype for each in tensors]
        key = *dtypes, values[self.variables :], num_warps, num_stages
        # Triton compiles apart for unaligned tensors and for 64-bit integers. Those take the usual way.
        is_aligned = math.gcd(16, *filter(None, addresses)) == 16
        is_usual = is_aligned and max(values[self.tensors : self.variables]) < 2**31
        known = self.compiled.get(key) if is_usual else None
        if known and (self.is_only_gpu or torch.cuda.current_device() == self.device):
            # This is how Inductor launches too. The three Nones stand for Triton's profiling hooks.
            run, function, metadata, _ = known
            run(
                *grid, self.stream_of(self.device), function, metadata, None, None, None, *addresses, *numbers
            )
            return
        with torch.cuda.device(self.device):
            kernel = self.kernel[grid](*values, num_warps=num_warps, num_stages=num_stages)
        if is_usual:
            self.compiled[key] = kernel.run, kernel.function, kernel.packed_metadata, kernel


_LAUNCHERS: dict[tuple[int, int], Any] = {}  # By a kernel's id, since its own hash is slow, and a GPU.


def architecture_of(tensor: Tensor) -> int:
    """The compute capability of the tensor's GPU, as 90 for sm_90. It is 0 under Triton's interpreter."""
    return _architecture(tensor.get_device())


@cache
def _architecture(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device) if device >= 0 else (0, 0)
    return 10 * major + minor
