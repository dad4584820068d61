"""The tensor functions that a rewritten graph calls. `reads` describes the layout of a value at points."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

Window = tuple[Tensor, int, int]  # The fields of an `Axis`.


def locate_index(*indices: Tensor) -> tuple[Tensor, ...]:
    """The places that `value[indices]` reads, one tensor an axis, in the shape of the points."""
    places: list[Tensor] = []
    for index in indices:
        places += index.nonzero().unbind(1) if index.dtype in (torch.bool, torch.uint8) else [index]
    device = max((place.device for place in places), key=lambda device: device.type != "cpu")
    return torch.broadcast_tensors(*[place.to(device, torch.long) for place in places])


def locate_gather(index: Tensor, along: int, axes: Sequence[int], sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """Likewise for a gather whose index varies only on `axes`, where the value has `sizes`."""
    index = index.reshape([index.shape[axis] for axis in axes]).long()
    places = [
        index if axis == along else _along(torch.arange(size, device=index.device)[:count], place, len(axes))
        for place, (axis, size, count) in enumerate(zip(axes, sizes, index.shape, strict=True))
    ]
    return torch.broadcast_tensors(*places)


def count(points: Sequence[Tensor]) -> int:
    return points[0].numel()


def place_on(points: Sequence[Tensor], axis: int, size: int) -> Tensor:
    """(N,), with negative indices counted from the end."""
    place = points[axis].flatten()
    return torch.where(place < 0, place + size, place)


def ravel(places: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    flat = places[0]
    for place, size in zip(places[1:], sizes[1:], strict=True):
        flat = flat * size + place
    return flat


def unravel(flat: Tensor, sizes: Sequence[int], axis: int) -> Tensor:
    place = flat // math.prod(sizes[axis + 1 :]) if axis + 1 < len(sizes) else flat
    return place % sizes[axis] if axis else place


def take(value: Tensor, read: Sequence[Window | None]) -> Tensor:
    """A whole value at points. Where a window leaves the value, it repeats the border."""
    windows = {axis: window for axis, window in enumerate(read) if window}
    axes, indices = list(windows), []
    for position, (axis, window) in enumerate(windows.items()):
        places = _places(window, position, len(axes))
        indices.append(places.clamp(0, value.shape[axis] - 1) if any(window[1:]) else places)
    front = list(range(len(axes)))
    taken = value.movedim(axes, front)[tuple(indices)]
    return taken.movedim([axis + 1 for axis in front], [axis + 1 for axis in axes])


def inside(windows: Sequence[Window | None], sizes: Sequence[int | None]) -> Tensor:
    """Where the windows lie on a value of `sizes`."""
    masks = []
    for axis, (window, size) in enumerate(zip(windows, sizes, strict=True)):
        if window and size is not None:
            places = _places(window, axis, len(windows))
            masks.append((places >= 0) & (places < size))
    return reduce(torch.logical_and, masks)


def with_rank(value: Tensor, rank: int) -> Tensor:
    """Lines up a value of fewer axes for broadcasting."""
    return value[(slice(None), *[None] * (rank + 1 - value.ndim))]


def reshape(value: Tensor, sizes: Sequence[int]) -> Tensor:
    return value.reshape(value.shape[0], *sizes)


def fold(value: Tensor) -> Tensor:
    """Makes the points part of the batch, for an operation that wants its channels second."""
    return value.flatten(0, 1)


def unfold(result: Tensor, value: Tensor) -> Tensor:
    return result.unflatten(0, value.shape[:2])


def arrange(value: Tensor, points: Sequence[Tensor], axes: Sequence[int], to: Sequence[int]) -> Tensor:
    """Drops the indexed `axes`, and puts the points' own axes at `to`, as a gather's result has them."""
    rest = value.squeeze([axis + 1 for axis in axes])
    return rest.reshape((*points[0].shape, *rest.shape[1:])).movedim(list(range(len(to))), list(to))


def fit(value: Tensor, sizes: Sequence[int]) -> Tensor:
    """A gather reads only as far as its index reaches, and repeats what its index repeats."""
    return value[tuple(map(slice, sizes))].expand(sizes)


def own_copy(value: Tensor, order: Sequence[int]) -> Tensor:
    """New memory with the axes in `order`, as the gather left it, because later code may view or write it."""
    copy = value.permute(list(order)).clone(memory_format=torch.contiguous_format)
    return copy.movedim(list(range(len(order))), list(order))


def _places(window: Window, axis: int, rank: int) -> Tensor:
    """(N, *rank axes), with the window along `axis`."""
    place, first, last = window
    place = _along(place, 0, rank + 1)
    if (first, last) == (0, 0):
        return place
    return place + _along(torch.arange(first, last + 1, device=place.device), axis + 1, rank + 1)


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector[(*[None] * axis, slice(None), *[None] * (rank - axis - 1))]
