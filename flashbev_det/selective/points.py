"""A rewritten graph calls these tensor functions at run time. `reads` defines points and their layout."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

Window = tuple[Tensor, int, int]  # The fields of an `Axis`.


def locate_index(*indices: Tensor) -> tuple[Tensor, ...]:
    """Return the coordinates that `value[indices]` reads: one tensor per indexed axis, all of one shape."""
    coords: list[Tensor] = []
    for index in indices:
        coords += index.nonzero().unbind(1) if index.dtype in (torch.bool, torch.uint8) else [index]
    device = max((coord.device for coord in coords), key=lambda device: device.type != "cpu")
    return torch.broadcast_tensors(*[coord.to(device, torch.long) for coord in coords])


def locate_gather(index: Tensor, along: int, axes: Sequence[int], sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """Return the coordinates that a `gather` reads, whose index varies only on `axes` of these `sizes`."""
    index = index.reshape([index.shape[axis] for axis in axes]).long()
    coords = [
        index if axis == along else _along(torch.arange(size, device=index.device)[:count], i, len(axes))
        for i, (axis, size, count) in enumerate(zip(axes, sizes, index.shape, strict=True))
    ]
    return torch.broadcast_tensors(*coords)


def count(points: Sequence[Tensor]) -> int:
    return points[0].numel()


def indices_on(points: Sequence[Tensor], axis: int, size: int) -> Tensor:
    """Return the points' indices (N,) on one axis, with negative indices wrapped around."""
    index = points[axis].flatten()
    return torch.where(index < 0, index + size, index)


def ravel(indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    flat = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = flat * size + index
    return flat


def unravel(flat: Tensor, sizes: Sequence[int], axis: int) -> Tensor:
    index = flat // math.prod(sizes[axis + 1 :]) if axis + 1 < len(sizes) else flat
    return index % sizes[axis] if axis else index


def take(value: Tensor, read: Sequence[Window | None]) -> Tensor:
    """Read a fully computed value at points. Where a window extends past the edge, the border is repeated."""
    windows = {axis: window for axis, window in enumerate(read) if window}
    axes = list(windows)
    indices = []
    for position, (axis, window) in enumerate(windows.items()):
        index = _window_indices(window, position, len(axes))
        indices.append(index.clamp(0, value.shape[axis] - 1) if any(window[1:]) else index)
    front = list(range(len(axes)))
    taken = value.movedim(axes, front)[tuple(indices)]
    return taken.movedim([axis + 1 for axis in front], [axis + 1 for axis in axes])


def inside(windows: Sequence[Window | None], sizes: Sequence[int | None]) -> Tensor:
    """Return a mask of the windows' cells that lie inside a tensor of shape `sizes`."""
    masks = []
    for axis, (window, size) in enumerate(zip(windows, sizes, strict=True)):
        if window and size is not None:
            indices = _window_indices(window, axis, len(windows))
            masks.append((indices >= 0) & (indices < size))
    return reduce(torch.logical_and, masks)


def with_rank(value: Tensor, rank: int) -> Tensor:
    """Insert axes of size 1 after the point axis, so that the value broadcasts against `rank` axes."""
    return value[(slice(None), *[None] * (rank + 1 - value.ndim))]


def reshape(value: Tensor, sizes: Sequence[int]) -> Tensor:
    return value.reshape(value.shape[0], *sizes)


def fold(value: Tensor) -> Tensor:
    """Merge the point axis into the batch axis, for an operation that expects its channels on axis 1."""
    return value.flatten(0, 1)


def unfold(result: Tensor, value: Tensor) -> Tensor:
    return result.unflatten(0, value.shape[:2])


def arrange(value: Tensor, points: Sequence[Tensor], axes: Sequence[int], to: Sequence[int]) -> Tensor:
    """Lay a value out like a gather's result: drop the indexed `axes`, and put the index's axes at `to`."""
    rest = value.squeeze([axis + 1 for axis in axes])
    return rest.reshape((*points[0].shape, *rest.shape[1:])).movedim(list(range(len(to))), list(to))


def fit(value: Tensor, sizes: Sequence[int]) -> Tensor:
    """Crop and expand to `sizes`, because a gather's index may be shorter than its source, or repeated."""
    return value[tuple(map(slice, sizes))].expand(sizes)


def own_copy(value: Tensor, order: Sequence[int]) -> Tensor:
    """Copy into the memory `order` of the original gather's result, which later code may view or write."""
    copy = value.permute(list(order)).clone(memory_format=torch.contiguous_format)
    return copy.movedim(list(range(len(order))), list(order))


def _window_indices(window: Window, axis: int, rank: int) -> Tensor:
    """Return each window's indices, shaped (N, 1, ..., 1) with the window along `axis` of the `rank` axes."""
    index, first, last = window
    index = _along(index, 0, rank + 1)
    if (first, last) == (0, 0):
        return index
    return index + _along(torch.arange(first, last + 1, device=index.device), axis + 1, rank + 1)


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector[(*[None] * axis, slice(None), *[None] * (rank - axis - 1))]
