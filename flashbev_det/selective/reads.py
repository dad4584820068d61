"""The proof's terms: where a value is read, and how to compute it there.

A value that is read at N points has the shape (N, *its own), except that each indexed axis holds only
the point's window, which is one place wide unless a convolution needs its neighbours.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node


@dataclass(frozen=True)
class Call:
    """A call that the rewritten graph will make. An argument may be a `Call`, `At`, `Node` or `Size`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class Shared(Call):
    """A call that is made once, however many branches want it."""


@dataclass(frozen=True)
class Axis:
    """An indexed axis: each point's place on it (N,), and the window's first and last offset from there."""

    place: Shared
    first: int = 0
    last: int = 0

    @property
    def is_window(self) -> bool:
        return (self.first, self.last) != (0, 0)


Read = tuple[Axis | None, ...]  # None for an axis that is read whole.


@dataclass(frozen=True)
class At:
    """A node's value at some points. A bare `Node` stands for its whole value."""

    node: Node
    read: Read


def call(function: Callable[..., Any], *args: Any) -> Call:
    return Call(function, args)


def shared(function: Callable[..., Any], *args: Any) -> Shared:
    return Shared(function, args)


def needs(term: Any) -> Iterator[At | Node]:
    """The values that a term is computed from."""
    if isinstance(term, At | Node):
        yield term
    elif isinstance(term, Call):
        yield from needs((term.args, term.kwargs))
    elif isinstance(term, tuple | list):
        for part in term:
            yield from needs(part)
