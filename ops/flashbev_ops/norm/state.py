"""Both forms of a norm take its weights and its running statistics like this."""

from typing import Literal, NamedTuple

from torch import Tensor

Activation = Literal["relu", "gelu"] | None


class NormState(NamedTuple):
    """This is a batch norm, or without running statistics an instance norm. Its tensors are (C,)."""

    eps: float
    scale: Tensor | None = None
    shift: Tensor | None = None
    mean: Tensor | None = None  # The running statistics, which each call updates in place.
    variance: Tensor | None = None
    momentum: float = 0.0
    calls: Tensor | None = None  # A scalar that counts the updates.
