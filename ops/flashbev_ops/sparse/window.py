"""A window is the geometry of a convolution."""

from collections.abc import Sequence
from typing import NamedTuple

Sizes = int | Sequence[int]
MAX_KERNEL = 5  # A neighbour pattern has one of 31 bits for each line of taps, and 5 x 5 lines fit.


class Window(NamedTuple):
    """Along each axis, tap t of output cell o reads the input cell `o * stride - padding + t`."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    submanifold: bool

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = zip(shape, self.kernel, self.stride, self.padding, strict=True)
        result = tuple((size + 2 * padding - kernel) // stride + 1 for size, kernel, stride, padding in sizes)
        if min(result) < 1:
            raise ValueError(
                f"a kernel of {self.kernel} with padding {self.padding} exceeds a map of {shape}"
            )
        return result


def window_of(kernel: tuple[int, ...], stride: Sizes | None, padding: Sizes | None) -> Window:
    """Check the arguments of `sparse_conv` that describe the window."""
    centred = tuple(size // 2 for size in kernel)
    steps = per_axis("stride", 1 if stride is None else stride, len(kernel), 1)
    margins = centred if padding is None else per_axis("padding", padding, len(kernel), 0)
    if not all(1 <= size <= MAX_KERNEL for size in kernel):
        raise ValueError(f"a kernel's sizes must be from 1 to {MAX_KERNEL}, not {kernel}")
    if stride is None and (margins != centred or not all(size % 2 for size in kernel)):
        raise ValueError(f"a submanifold convolution needs odd sizes and no other padding, not {kernel}")
    return Window(kernel, steps, margins, stride is None)


def per_axis(name: str, value: Sizes, axes: int, lowest: int) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, Sequence) else (value,) * axes
    if len(sizes) != axes or not all(isinstance(size, int) and lowest <= size <= 1024 for size in sizes):
        raise ValueError(f"{name} must be 1 or {axes} integers from {lowest} to 1024, not {value!r}")
    return sizes
