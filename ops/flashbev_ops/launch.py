"""Kernels are launched with little work for the host, which is what an eager caller mostly waits for.

Triton's search for a compiled kernel costs several times the launch itself.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

_MOST_REMEMBERED = 1024  # For one kernel. It bounds the memory of a caller whose strides never repeat.
# The direct launch relies on Triton's internals. Add a release here once `pytest -m gpu` has passed with it.
_CHECKED_TRITONS = ("3.6.",)


def wrap_triton(kernel: Any, out: Tensor) -> Any:
    """Return what launches `kernel` on the GPU of its result `out`, which is fake during a trace.

    The kernel's first parameters must be its tensors and then its `do_not_specialize` integers, all given by
    position. This has torch's name, by which torch finds the kernels for its cache keys.
    """
    if type(out) is not Tensor:
        return torch.library.wrap_triton(kernel)
    key = id(kernel), out.get_device()
    if key not in _LAUNCHERS:
        _LAUNCHERS[key] = _Launcher(kernel, key[1]) if out.is_cuda else kernel
    return _LAUNCHERS[key]


class _Launcher:
    """A launcher keeps Triton's compiled kernel for each set of dtypes and of specialised arguments."""

    def __init__(self, kernel: Any, device: int) -> None:
        import triton
        from triton.runtime import driver

        self.is_checked = triton.__version__.startswith(_CHECKED_TRITONS)
        self.kernel = kernel
        self.device = device
        self.stream_of = driver.active.get_current_stream
        self.is_only_gpu = torch.cuda.device_count() == 1
        self.tensors = self.variables = 0  # The numbers of leading arguments, which the first launch counts.
        self.compiled: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, (*grid, 1, 1)[:3])

    def _launch(self, grid: tuple[int, ...], *values: Any, **named: Any) -> None:
        if not self.tensors:
            tensors = len(list(takewhile(lambda each: each is None or isinstance(each, Tensor), values)))
            self.variables = tensors + sum(each.do_not_specialize for each in self.kernel.params)
            self.tensors = tensors
        given = values[: self.tensors]
        sizes = values[self.tensors : self.variables]
        addresses = [each if each is None else each.data_ptr() for each in given]
        dtypes = [each if each is None else each.dtype for each in given]
        key = *dtypes, values[self.variables :], *named.values()
        # Triton compiles apart for unaligned tensors and for 64-bit integers. Those take the usual way.
        is_usual = math.gcd(16, *filter(None, addresses)) == 16 and max(0, 0, *sizes) < 2**31
        known = self.compiled.get(key) if is_usual else None
        if known and (self.is_only_gpu or torch.cuda.current_device() == self.device):
            run, handles, rest, _ = known
            run(*grid, self.stream_of(self.device), *handles, *addresses, *sizes, *rest)
            return
        with torch.cuda.device(self.device):
            kernel = self.kernel[grid](*values, **named)
        if is_usual and self.is_checked:
            if len(self.compiled) >= _MOST_REMEMBERED:
                self.compiled.clear()
            rest = (
                *values[self.variables :],
                *(named[each.name] for each in self.kernel.params[len(values) :]),
            )
            # This is how Inductor launches too. The three Nones stand for Triton's profiling hooks.
            run = kernel.run
            self.compiled[key] = (
                run,
                (kernel.function, kernel.packed_metadata, None, None, None),
                rest,
                kernel,
            )


_LAUNCHERS: dict[tuple[int, int], Any] = {}  # By a kernel's id, since its own hash is slow, and a GPU.


def architecture_of(tensor: Tensor) -> int:
    """Return the compute capability of the tensor's GPU, as 90 for sm_90, or 0 under the interpreter."""
    return _architecture(tensor.get_device())


@cache
def _architecture(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device) if device >= 0 else (0, 0)
    return 10 * major + minor
