"""Symbolic terms describe where a value is read, and how to compute it there.

A point is one position that a gather reads, such as the (sample, x, y) of a selected cell. Its window is the
range of cells needed around it: one cell, unless a convolution needs the neighbours. A value "at N points"
has the shape (N, *its own shape), with each indexed axis cut down to the window's width.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node


@dataclass(frozen=True)
class Call:
    """The rewritten graph will make this call. An argument may be a `Call`, `At`, `Node` or `Size`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class Shared(Call):
    """The rewritten graph makes this call only once, however many branches use its result."""


@dataclass(frozen=True)
class Axis:
    """An indexed axis has each point's index (N,), and the window's first and last offset from there."""

    index: Shared
    first: int = 0
    last: int = 0

    @property
    def is_window(self) -> bool:
        return (self.first, self.last) != (0, 0)


Read = tuple[Axis | None, ...]  # One entry per axis of a value; None if that axis is read in full.


@dataclass(frozen=True)
class At:
    """This is a node's value at some points. A bare `Node` stands for its full value."""

    node: Node
    read: Read


def call(function: Callable[..., Any], *args: Any) -> Call:
    return Call(function, args)


def shared(function: Callable[..., Any], *args: Any) -> Shared:
    return Shared(function, args)


def needs(term: Any) -> Iterator[At | Node]:
    """Yield the graph values that a term is computed from."""
    if isinstance(term, At | Node):
        yield term
    elif isinstance(term, Call):
        yield from needs((term.args, term.kwargs))
    elif isinstance(term, tuple | list):
        for part in term:
            yield from needs(part)


def substitute(term: Any, old: At, new: Any) -> Any:
    """Return the term with `new` wherever it has `old`."""
    if isinstance(term, Call):
        return type(term)(term.function, substitute(term.args, old, new), substitute(term.kwargs, old, new))
    if isinstance(term, tuple | list):
        return tuple(substitute(part, old, new) for part in term)
    return new if isinstance(term, At) and term == old else term
