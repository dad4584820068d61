"""Launches kernels with little work for the host, which is what an eager caller mostly waits for.

PyTorch's dispatcher and Triton's search for a compiled kernel each cost several times the launch itself.
"""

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
    if not out.is_cuda:
        return kernel
    if (key := (id(kernel), out.get_device())) not in _LAUNCHERS:
        _LAUNCHERS[key] = _Launcher(kernel, key[1])
    return _LAUNCHERS[key]


class _Launcher:
    """Remembers Triton's compiled kernel for each set of dtypes and constants, on one GPU."""

    def __init__(self, kernel: Any, device: int) -> None:
        from triton.runtime import driver

        self.kernel, self.device, self.stream_of = kernel, device, driver.active.get_current_stream
        self.tensors = sum(not (each.is_constexpr or each.do_not_specialize) for each in kernel.params)
        self.variables = sum(not each.is_constexpr for each in kernel.params)
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, (*grid, 1, 1)[:3])

    def _launch(
        self, grid: tuple[int, ...], *arguments: Any, num_warps: int = 4, num_stages: int = 3
    ) -> None:
        addresses: list[int | None] = []
        dtypes: list[torch.dtype | None] = []
        low_bits = 0
        for tensor in arguments[: self.tensors]:
            address = None if tensor is None else tensor.data_ptr()
            addresses += (address,)
            dtypes += (None if tensor is None else tensor.dtype,)
            low_bits |= address or 0
        # Triton compiles apart for unaligned tensors and for 64-bit integers. Those take the usual way.
        is_usual = not low_bits & 15 and max(arguments[self.tensors : self.variables]) < 2**31
        key = *dtypes, *arguments[self.variables :], num_warps, num_stages
        compiled = self.compiled.get(key) if is_usual else None
        if compiled is not None and torch.cuda.current_device() == self.device:
            compiled[grid](*addresses, *arguments[self.tensors :], stream=self.stream_of(self.device))
            return
        with torch.cuda.device(self.device):
            compiled = self.kernel[grid](*arguments, num_warps=num_warps, num_stages=num_stages)
        if is_usual:
            self.compiled[key] = compiled


_LAUNCHERS: dict[tuple[int, int], _Launcher] = {}  # By a kernel's id, since its own hash is slow, and a GPU.


def architecture_of(tensor: Tensor) -> int:
    """The compute capability of the tensor's GPU, as 90 for sm_90. It is 0 under Triton's interpreter."""
    return _architecture(tensor.get_device()) if tensor.is_cuda else 0


@cache
def _architecture(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
